"""Checks that a sample's output depends on that sample alone, and names the cause if not.

The backward pass cannot see this: statistics of the input, or a random mask, are constants to it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ntkit.arrays import nearly_equal, on_host
from ntkit.errors import NTKValueError
from ntkit.factors.capture.backward import differentiate, flat_gradients, random_cotangent
from ntkit.factors.capture.forward import Run, Runner
from ntkit.factors.capture.ownership import Layout, find_layouts
from ntkit.factors.isolation import python_random_state

_RANDOM_REPEATS = 64


class Probe:
    """A second batch in which most rows have changed, and what the first gave for the rest.

    The batch keeps its shape, so the rounding stays the same and a function may close over data
    with a row per sample. Changed rows are copies of a kept one, so they stay in the model's
    domain. Kept rows lie near the centre, so the batch's range changes as well as its moments.
    """

    def __init__(self, run: Run, layouts: Sequence[Layout | None]) -> None:
        self._x = run.x
        rows = run.x.movedim(run.sample_axis, 0)
        self._kept, farthest = _central_rows(rows)
        source = torch.where(self._kept, torch.arange(len(rows), device=rows.device), farthest)
        self._changed = run.x.index_select(run.sample_axis, source)
        self._shapes, self._in_order = [site.shape for site in run.graph.sites], _in_order(layouts)
        # A weight or a gain that starts at zero hides what is before it from the output alone.
        leaves = list(run.graph.reached.values())
        nonzero = on_host([leaf.detach().to_dense().all() for leaf in leaves])
        self._leaves = [] if all(nonzero) else leaves
        self._expected = self._observe(run)

    def check(self, runner: Runner, rewind: Callable[[], None]) -> Run:
        """Raises if the kept rows change. Returns the second run. `rewind` puts the model's state
        back as it was at first."""
        state = _random_state(self._x.device)
        second = runner(self._changed)
        # A model that draws random numbers may act on them only now and then.
        repeats = 1 if _random_state(self._x.device) == state else _RANDOM_REPEATS
        if not (agrees := self._agrees(second)):
            runner.before = rewind  # It may count its calls, or iterate as spectral_norm does.
            agrees = self._agrees(second := runner(self._changed))
            repeats = max(repeats, _RANDOM_REPEATS if agrees else 1)
        if agrees and repeats == 1:
            return second
        random = not all(self._agrees(runner(self._x)) for _ in range(repeats))
        if agrees and not random:
            return second
        where, remedy = _culprit(runner, self._x, self._changed, self._kept.nonzero()[:, 0])
        if random:
            raise NTKValueError(
                f"ntk: the forward pass is random{where}: two calls on the same input differ, so "
                f"there is no one kernel. {remedy or 'Fix the noise, or turn it off.'}"
            )
        raise NTKValueError(
            f"ntk: samples interact{where}, so the kernel would depend on the batch. "
            f"{remedy or 'Replace statistics of the batch by constants.'}"
        )

    def _agrees(self, run: Run) -> bool:
        seen = self._observe(run)
        if _same(self._expected, seen):
            return True
        same_shapes = [site.shape for site in run.graph.sites] == self._shapes
        if self._in_order and same_shapes and _in_order(find_layouts(run).layouts):
            return False
        # The model sorts or routes its rows, which then meet other rounding.
        return all(map(nearly_equal, seen, self._expected, self._expected))

    def _observe(self, run: Run) -> list[Tensor]:
        """The kept rows' outputs, and if need be a random combination of their gradients."""
        dropped = ~self._kept.unsqueeze(1)
        seen = [run.output.detach().masked_fill(dropped, 0)]
        if self._leaves and run.output.requires_grad:
            v = random_cotangent(run.output).masked_fill_(dropped, 0)
            seen.append(
                torch.cat(flat_gradients(self._leaves, differentiate(run.output, self._leaves, v)))
            )
        return seen


def _in_order(layouts: Sequence[Layout | None]) -> bool:
    return all(layout is None or layout.table is None for layout in layouts)


def _random_state(device: torch.device) -> object:
    states = [
        torch.get_rng_state(),
        *([] if device.type == "cpu" else [getattr(torch, device.type).get_rng_state(device)]),
    ]
    return [state.numpy().tobytes() for state in states], python_random_state()


def _central_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Choose a scattered half of the inner half of the rows, without waiting for the device.

    Returns a mask of them, and the number of the one that is farthest from the mean.
    """
    flat = rows.reshape(len(rows), -1)
    flat = flat if flat.is_floating_point() else flat.float()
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
    ranks = eligible[order].cumsum(0).mul_(eligible[order])  # From 1, and 0 if not eligible.
    heads = random_cotangent(flat.new_empty(len(rows) + 1))[ranks] < 0
    chosen = (ranks > 0) & (ranks <= (len(rows) + 1) // 2) & (heads | (ranks == 1))
    farthest = order[(ranks * chosen).argmax(0, keepdim=True)]
    return torch.empty_like(chosen).scatter_(0, order, chosen), farthest


def _same(ones: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Whether the tensors agree in pairs, to the last bits. NaN is reported later."""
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


def _culprit(runner: Runner, x: Tensor, changed: Tensor, kept: Tensor) -> tuple[str, str | None]:
    """The first module whose kept rows come in the same and go out different; and the remedy."""
    samples = x.shape[1] if x.ndim > 2 and len(x) == 1 else len(x)
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []

    def kept_rows(value: object) -> Tensor | None:
        if not isinstance(value, Tensor) or samples not in value.shape[:2]:
            return None
        return value.detach().index_select(value.shape.index(samples), kept)

    inputs: dict[int, Tensor | None] = {}  # Taken beforehand: a module may work in place.

    def before(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        inputs[id(module)] = kept_rows(arguments[0]) if arguments else None

    def after(module: nn.Module, _: object, result: object) -> None:
        given, returned = inputs.get(id(module)), kept_rows(result)
        if given is not None and returned is not None:
            calls.append((module, given, returned))

    hooks = nn.modules.module
    with hooks.register_module_forward_pre_hook(before), hooks.register_module_forward_hook(after):
        runner.output(x)
        half = len(calls)
        runner.output(changed)

    model = runner.model
    names = (
        {id(m): name for name, m in model.named_modules()} if isinstance(model, nn.Module) else {}
    )
    for (module, given, returned), again in zip(calls[:half], calls[half:], strict=False):
        if again[0] is module and _same([given], [again[1]]) and not _same([returned], [again[2]]):
            return _describe(module, names.get(id(module)))
    return " in the model", None


def _describe(module: nn.Module, name: str | None) -> tuple[str, str | None]:
    kind, remedy = type(module).__name__, None
    if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
        kind, remedy = f"{kind} with no running statistics", "Use track_running_stats=True."
    elif module.training and type(module).__module__.startswith("torch.nn"):
        kind, remedy = f"{kind} in training mode", "Call model.eval()."
    return (f" in '{name}' ({kind})" if name else f" in {kind}"), remedy
