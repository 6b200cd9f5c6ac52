"""Checks that a sample's output depends on that sample alone, and names the cause if not.

The backward pass cannot see this: statistics of the input, or a random mask, are constants to it.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ntkit.arrays import nearly_equal, on_host
from ntkit.errors import NTKError, NTKValueError
from ntkit.extract.batch import Batch
from ntkit.extract.graph.backward import differentiate, flat_gradients, random_cotangent
from ntkit.extract.graph.dataflow import Dataflow
from ntkit.extract.graph.forward import ModelFailure, Run, Runner
from ntkit.extract.graph.ownership import Layout, find_layouts
from ntkit.extract.randomness import python_random_state
from ntkit.torch_internals import BatchNorm

_RANDOM_REPEATS = 64


def is_proven(run: Run, batch: Batch, runner: Runner) -> bool:
    """Return whether samples are proven not to interact, for a graph that keeps them apart.

    The graph must hold all that the model did with the data. No single run shows what Python code
    drew or counted, so a run on one sample must also make the same calls and give the same output.
    """
    if run.dataflow is None or not run.dataflow.lies_in(run.graph.steps):
        return False
    state, again = python_random_state(), Dataflow(runner.sandbox.stand_ins)
    if runner.sandbox.draws.are_possible() or runner.sandbox.met_hooks():
        return False  # A user's hook that records activations expects those of a whole batch.
    row = _central_rows(batch.points())[1]  # One at an extreme would share the batch's range.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It may complain of so small a batch.
            single = runner.rows(batch.take(row), again).detach()
    except (ModelFailure, NTKError):
        return False
    if python_random_state() != state or not run.dataflow.is_repeated_by(again):
        return False
    whole = run.output.detach()
    return nearly_equal(single, whole.index_select(0, row), whole)


class Probe:
    """Runs a second batch in which most rows have changed, and compares the rest.

    The batch keeps its shape, so the rounding stays the same and a function may close over data
    with a row per sample. Changed rows are copies of a kept one, so they stay in the model's
    domain. Kept rows lie near the centre, so the batch's range changes as well as its moments.
    """

    def __init__(
        self, run: Run, batch: Batch, layouts: Sequence[Layout | None], independent: bool
    ) -> None:
        """Unless `independent`, every row is kept, and so only randomness is found."""
        self._batch = self._changed = batch
        if independent:
            self._kept, farthest = _central_rows(batch.points())
            source = torch.arange(len(batch), device=batch.device).where(self._kept, farthest)
            self._changed = batch.take(source)
        else:
            self._kept = torch.ones(len(batch), dtype=torch.bool, device=batch.device)
        self._shapes, self._in_order = [site.shape for site in run.graph.sites], _in_order(layouts)
        # A weight or a gain that starts at zero hides what is before it from the output alone.
        leaves = list(run.graph.reached.values())
        least = on_host([leaf.detach().to_dense().abs().min() for leaf in leaves if leaf.numel()])
        self._leaves = [] if all(least) else leaves
        self._expected = self._observe(run.output)

    def check(self, runner: Runner) -> Tensor:
        """Raise if the kept rows change, and otherwise return the second run's output."""
        state = python_random_state()
        second = runner.rows(self._changed)
        # A model that draws random numbers may act on them only now and then.
        draws = runner.sandbox.draws.by_the_model() or python_random_state() != state
        repeats = _RANDOM_REPEATS if draws else 1
        if not (agrees := self._agrees(runner, second)):
            runner.rewinds = True  # It may count its calls, or iterate as spectral_norm does.
            agrees = self._agrees(runner, second := runner.rows(self._changed))
            repeats = max(repeats, _RANDOM_REPEATS if agrees else 1)
        if agrees and repeats == 1:
            return second
        random = not all(self._agrees(runner, runner.rows(self._batch)) for _ in range(repeats))
        if agrees and not random:
            return second
        where, remedy = _culprit(runner, self._batch, self._changed, self._kept.nonzero()[:, 0])
        if random:
            raise NTKValueError(
                f"ntk: the forward pass is random{where}: two calls on the same input differ, so "
                f"there is no one kernel. {remedy or 'Fix the noise, or turn it off.'}"
            )
        if self._batch.axis:
            where += (
                f" ({self._batch.describe()} counts as {len(self._batch):,} samples, as in SIREN, "
                "and not as one)"
            )
        raise NTKValueError(
            f"ntk: samples interact{where}, so the kernel would depend on the batch. "
            f"{remedy or 'Replace statistics of the batch by constants.'} Or pass "
            "independent=False to ntk or Kernel, for the kernel of this one batch."
        )

    def _agrees(self, runner: Runner, output: Tensor) -> bool:
        seen = self._observe(output)
        if _same(self._expected, seen):
            return True
        run = runner.read(output, output)
        same_shapes = [site.shape for site in run.graph.sites] == self._shapes
        if self._in_order and same_shapes and _in_order(find_layouts(run).layouts):
            return False
        # The model sorts or routes its rows, which then meet other rounding.
        return all(map(nearly_equal, seen, self._expected, self._expected))

    def _observe(self, output: Tensor) -> list[Tensor]:
        """Return the kept rows' outputs, and if need be a random mix of their gradients."""
        dropped = ~self._kept.unsqueeze(1)
        seen = [output.detach().masked_fill(dropped, 0)]
        if self._leaves and output.requires_grad:
            v = random_cotangent(output).masked_fill_(dropped, 0)
            seen.append(
                torch.cat(flat_gradients(self._leaves, differentiate(output, self._leaves, v)))
            )
        return seen


def _in_order(layouts: Sequence[Layout | None]) -> bool:
    return all(layout is None or layout.table is None for layout in layouts)


def _central_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Choose a scattered half of the inner half of the rows, without waiting for the device.

    Returns a mask of them, and the number of the one that is farthest from the mean.
    """
    flat = rows if rows.is_floating_point() else rows.float()
    eligible = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    if flat.numel() > 0:
        # Pass over rows that hold a column's extreme; if all do, those that hold the batch's.
        low, high = flat.amin(0), flat.amax(0)
        for least, most in ((low.min(), high.max()), (low, high)):
            ordinary = ((flat == least) == (flat == most)).all(1)
            eligible = torch.where(ordinary.any(), ordinary, eligible)
    inner = functional.pad(eligible[1:-1], (1, min(len(rows) - 1, 1)))  # As in x - x[0].
    eligible = torch.where(inner.any(), inner, eligible)

    order = torch.linalg.vector_norm(flat - flat.mean(0), dim=1).argsort(stable=True)
    eligible = eligible[order]
    ranks = eligible.cumsum(0).mul_(eligible)  # From 1, and 0 if not eligible.
    chosen = _scattered_half(len(rows), rows.device)[ranks]
    farthest = order[(ranks * chosen).argmax(0, keepdim=True)]
    return torch.empty_like(chosen).scatter_(0, order, chosen), farthest


@functools.lru_cache(maxsize=8)
def _scattered_half(rows: int, device: torch.device) -> Tensor:
    """Mark about half of the ranks from 1 to half the rows, and always the first."""
    ranks = torch.arange(rows + 1, device=device)
    return (ranks == 1) | ((ranks > 0) & (2 * ranks <= rows + 1) & (random_cotangent(ranks) < 0))


def _same(ones: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Return whether the tensors agree in pairs, to the last bits. NaN is reported later."""
    verdicts = []
    for one, other in zip(ones, others, strict=False):
        if one.shape != other.shape:
            return False
        if one.is_cpu and torch.equal(one, other):
            continue
        close = one == other
        if one.is_floating_point() and one.numel() > 0:  # Atomic sums on a GPU are not repeatable.
            allowed = 32 * torch.finfo(one.dtype).eps * one.nan_to_num(0, 0, 0).abs().max()
            close |= ((one - other).abs() <= allowed) | (one.isnan() & other.isnan())
        verdicts.append(close.all())
    return all(on_host(verdicts))


def _culprit(runner: Runner, x: Batch, changed: Batch, kept: Tensor) -> tuple[str, str | None]:
    """Name the first module whose kept rows come in the same and go out different, and a remedy."""
    samples = len(x)
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def kept_rows(value: object) -> Tensor | None:
        if not isinstance(value, Tensor) or samples not in value.shape[:2]:
            return None
        return value.detach().index_select(value.shape.index(samples), kept)

    inputs: dict[int, Tensor | None] = {}  # Taken beforehand: a module may work in place.

    def observe(module: nn.Module, arguments: tuple[Any, ...], result: object) -> None:
        if result is None:
            inputs[id(module)] = kept_rows(arguments[0]) if arguments else None
        elif (given := inputs.get(id(module))) is not None and (
            rows := kept_rows(result)
        ) is not None:
            calls.append((module, given, rows))

    runner.sandbox.observer = observe
    runner.output(x)
    half = len(calls)
    runner.output(changed)

    model = runner.sandbox.model
    names = (
        {id(m): name for name, m in model.named_modules()} if isinstance(model, nn.Module) else {}
    )
    for (module, given, returned), again in zip(calls[:half], calls[half:], strict=False):
        if again[0] is module and _same([given], [again[1]]) and not _same([returned], [again[2]]):
            return _describe(module, names.get(id(module)))
    return " in the model", None


def _describe(module: nn.Module, name: str | None) -> tuple[str, str | None]:
    kind, remedy = type(module).__name__, None
    if isinstance(module, BatchNorm) and module.running_mean is None:
        kind, remedy = f"{kind} with no running statistics", "Use track_running_stats=True."
    elif module.training and type(module).__module__.startswith("torch.nn"):
        kind, remedy = f"{kind} in training mode", "Call model.eval()."
    return (f" in '{name}' ({kind})" if name else f" in {kind}"), remedy
