"""Evaluates a model in chunks of samples, when its factors exceed the memory budget."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ntkit.arrays import equal_pairs, nearly_equal
from ntkit.backend.portable import Backend
from ntkit.errors import NTKError, NTKMemoryError, NTKValueError
from ntkit.extract.batch import Batch
from ntkit.extract.footprint import Footprint, TooLarge
from ntkit.extract.graph.forward import ModelFailure, Runner
from ntkit.extract.meter import OverBudget
from ntkit.extract.positions import position_suspect
from ntkit.extract.selection import Selection
from ntkit.jacobian.parts import Cost
from ntkit.jacobian.protocol import Chunked, Held, Parameter, even_ranges
from ntkit.memory import format_bytes, working_budget

# It takes a batch, its share of the budget, and whether the model has been probed on it already.
Evaluate: TypeAlias = Callable[[Batch, float, bool], Held]
Sandboxed: TypeAlias = Callable[[Callable[[Runner], Any], Batch], Any]  # See `Extractor`.

_SHARE = 0.3  # Two chunks are held at once, beside temporaries.
_LARGEST = 2**28  # Bytes in a chunk. Larger ones are no faster.


def in_chunks(
    evaluate: Evaluate,
    batch: Batch,
    per_sample: int,
    most: int | None,
    selection: Selection,
    sandboxed: Sandboxed | None,
) -> Chunked:
    """Go through every chunk once, so that any fault is found now. `per_sample` is in bytes, and
    `most` limits a chunk's samples. A plain chain has no `sandboxed`, and needs no checks."""
    batch.require_finite()
    size = most or len(batch) * 3 // 4
    why = (
        f"The factors of {len(batch):,} samples need at least "
        f"{format_bytes(per_sample * len(batch))}, more than the memory budget allows, so they are "
        "computed in chunks."
    )
    while True:
        room = min(_SHARE * working_budget(batch.device), max(_LARGEST, 64 * per_sample))
        if (size := min(int(room // per_sample), size)) < 2:
            raise too_large(2 * per_sample / _SHARE, "even two samples at a time", batch.device)
        try:
            return _Chunks(evaluate, batch, size, sandboxed).first_pass(selection, why)
        except OverBudget as over:
            per_sample, size = max(per_sample, over.per_sample), size * 3 // 4


class _Chunks:
    """Evaluates any range of samples again, and raises unless it gives what it gave at first."""

    def __init__(
        self, evaluate: Evaluate, batch: Batch, size: int, sandboxed: Sandboxed | None
    ) -> None:
        self._evaluate, self._batch, self._size, self._sandboxed = evaluate, batch, size, sandboxed
        self._ranges = even_ranges(len(batch), size)
        self._tangents: dict[str, Tensor] = {}

    def _block(self, samples: slice, share: float, probed: bool) -> Held:
        """Evaluate a chunk. Its parts must suit the whole batch, and not only its few samples."""
        block = self._evaluate(self._batch.slice(samples), share, probed)
        parts = {name: tuple(part.settled() for part in own) for name, own in block.parts.items()}
        return dataclasses.replace(block, parts=parts)

    def first_pass(self, selection: Selection, why: str) -> Chunked:
        seen, explicit, cost, size = [], set(), Cost(0, 0), self._size
        parameters: dict[str, Parameter] = {}
        for rows in self._ranges:
            try:
                block = self._block(rows, _SHARE * (size + 1) / size, False)
            except NTKError as error:
                where = f"This is in the chunk that starts at row {rows.start:,}."
                raise type(error)(f"{error} {why} {where}") from error
            seen.append(self._witness(block))
            parameters |= {parameter.name: parameter for parameter in block.parameters}
            explicit |= {name for name, way in block.coverage.items() if way == "explicit"}
            cost = max(cost, block.cost())
            del block
        self._seen = torch.cat(seen, 1)
        self._values = [
            (name, p, p.detach().clone(), p.requires_grad) for name, p in selection.parameters()
        ]
        if self._sandboxed is not None and (fault := self._position_fault(self._sandboxed)):
            raise NTKValueError(
                f"ntk: {fault}. {why} Raise the budget, or make the model treat all rows alike: "
                "take out any minibatching of its own, and tell kinds of row apart by an input, as "
                "in ntkit.Inputs(x, is_boundary)."
            )
        coverage = selection.coverage(parameters, explicit)
        return Chunked(self._seen[0], tuple(parameters.values()), coverage, self, size, cost)

    def _position_fault(self, sandboxed: Sandboxed) -> str | None:
        """Say why the chunks may not give what the whole batch would."""
        batch, size = self._batch, self._size
        agrees = bool(self._agrees(slice(size // 2, size // 2 + max(size - 1, 2))))
        with suppress(NTKError):  # The model may need more rows than two.
            agrees = agrees and bool(self._agrees(slice(len(batch) - 2, len(batch))))
        if not agrees:
            return "a sample's gradient depends on where it is in the batch"
        if suspect := sandboxed(lambda runner: position_suspect(runner, batch), batch):
            whole = sandboxed(self._whole_witness, batch)
            if whole is None or not all(map(nearly_equal, whole, self._seen, self._seen)):
                outcome = "cannot be run" if whole is None else "gives other results"
                return (
                    f"a sample's gradient may depend on where it is in the batch: {suspect}, and a "
                    f"check on the whole batch {outcome}"
                )
        return None

    def _whole_witness(self, runner: Runner) -> list[Tensor] | None:
        """Compute the witness of the whole batch in forward mode, which keeps no graph. Return None
        if even that does not fit, or if the model has no forward mode."""
        stand_ins, batch = runner.sandbox.stand_ins, self._batch
        run, few, _ = runner.first(batch.slice(self._ranges[0]))
        if run.graph.has_user_code:  # Forward mode does not see that.
            return None
        cast = iter(few.tensors)
        del run
        footprint = Footprint(limit=0.8 * working_budget(batch.device))
        with suppress(TooLarge, ModelFailure, RuntimeError), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.script")  # From torch's own first use.
            with forward_ad.dual_level():
                for name, parameter, _, _ in self._values:
                    own = stand_ins.of(parameter).requires_grad_(False)
                    if name in self._tangents:
                        tangent = self._tangents[name].view_as(own)
                        own.copy_(forward_ad.make_dual(own.clone(), tangent))
                with footprint:
                    rows = runner.rows(batch.mapped(lambda tensor: tensor.to(next(cast).dtype)))
                output, change = forward_ad.unpack_dual(rows)
                return None if change is None else [output.detach(), change.detach()]
        return None

    def __call__(self, samples: slice) -> Held:
        equal = equal_pairs([(now, then) for _, now, then, _ in self._values])
        for (name, now, _, trainable), same in zip(self._values, equal, strict=True):
            if not same or now.requires_grad != trainable:
                raise changed(f"'{name}'")
        if not (block := self._agrees(samples)):
            raise changed("the model")
        return block

    def _agrees(self, samples: slice) -> Held | None:
        block = self._block(samples, math.inf, True)
        pairs, tight = zip(self._witness(block), self._seen, strict=True), samples in self._ranges
        same = all(nearly_equal(now, then[samples], then, tight) for now, then in pairs)
        return block if same else None

    def _witness(self, block: Held) -> Tensor:
        """Return what tells one Jacobian from another, (1 or 2, samples, outputs): each sample's
        output, and its change along one direction."""
        if self._sandboxed is None:
            return block.output[None]
        for name, size in block.sizes.items():
            if name not in self._tangents:
                generator = torch.Generator("cpu").manual_seed(len(self._tangents))
                drawn = torch.randn(1, size, generator=generator, device="cpu")
                self._tangents[name] = drawn.to(block.output)
        change = block.jvp(self._tangents, block.output[:, :1], Backend())
        return torch.stack([block.output, change.view_as(block.output)])


def too_large(size: float, what: str, device: torch.device) -> NTKMemoryError:
    return NTKMemoryError(
        f"ntk: computing the factors of {what} needs {format_bytes(size)}, and the memory budget "
        f"is {format_bytes(working_budget(device))}. Raise it, or choose fewer parameters by "
        "params=."
    )


def changed(what: str) -> NTKValueError:
    return NTKValueError(
        f"Kernel: {what} has changed since this kernel was made, and its factors, which exceed the "
        "memory budget, must be computed again. Make the kernel from a copy.deepcopy of the model."
    )
