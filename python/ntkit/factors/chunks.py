"""Factors that exceed the memory budget: computed for a range of samples whenever it is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TypeAlias

import torch
from torch import Tensor

from ntkit.arrays import equal_pairs, nearly_equal
from ntkit.errors import NTKError, NTKMemoryError, NTKValueError
from ntkit.factors.inputs import part_of, require_finite_input, without_leading_one
from ntkit.factors.isolation import ordinary_torch
from ntkit.factors.jacobian import Factors, ParameterFactors
from ntkit.factors.meter import OverBudget
from ntkit.factors.parameters import Selection
from ntkit.factors.products import push
from ntkit.memory import format_bytes, working_budget

# From x, the share of the budget that it may take, and whether the model has been probed on it.
Evaluate: TypeAlias = Callable[[Tensor, float, bool], Factors]

_SHARE = 0.3  # Two chunks are held at once, beside temporaries.
_LARGEST = 2**28  # Bytes in a chunk. Larger ones are no faster.


class _Witness:
    """Tells one Jacobian from another: each sample's output, and its change along one direction."""

    def __init__(self, outputs_suffice: bool) -> None:
        self._outputs_suffice = outputs_suffice
        self._directions: dict[int, Tensor] = {}

    def __call__(self, factors: Factors) -> Tensor:
        """(1 or 2, samples, outputs)."""
        if self._outputs_suffice:
            return factors.output[None]
        for entry in factors.parameters:
            if id(entry.parameter) not in self._directions:
                generator = torch.Generator("cpu").manual_seed(len(self._directions))
                drawn = torch.randn(1, entry.gradient.size, generator=generator, device="cpu")
                self._directions[id(entry.parameter)] = drawn.to(factors.output)
        change = factors.output.new_zeros(*factors.output.shape, 1)
        directions = [self._directions[id(entry.parameter)] for entry in factors.parameters]
        with ordinary_torch(factors.device):
            push([entry.gradient for entry in factors.parameters], directions, change)
        return torch.stack([factors.output, change[..., 0]])


@dataclass(frozen=True)
class Recomputed(Factors):
    """`parameters` hold no samples."""

    evaluate: Evaluate
    x: Tensor
    size: int  # Samples in a chunk.
    values: tuple[tuple[str, Tensor, Tensor], ...]  # Each parameter's name, itself, and a copy.
    witness: _Witness
    seen: Tensor  # By the witness, at first.

    @property
    def ranges(self) -> list[slice]:
        return even_ranges(self.samples, self.size)

    def part(self, samples: slice) -> Factors:
        return self.chunk(samples)

    def chunk(self, samples: slice) -> Factors:
        equal = equal_pairs([(now, then) for _, now, then in self.values])
        for (name, now, then), same in zip(self.values, equal, strict=True):
            if not same or now.requires_grad != then.requires_grad:
                raise _changed(f"'{name}'")
        factors = self.evaluate(part_of(self.x, samples), float("inf"), True)
        if not self.agrees(factors, samples):
            raise _changed("the model")
        wanted = {id(entry.parameter) for entry in self.parameters}
        return factors.only(lambda entry: id(entry.parameter) in wanted)

    def agrees(self, factors: Factors, samples: slice) -> bool:
        pairs = zip(self.witness(factors), self.seen, strict=True)
        return all(
            nearly_equal(now, then[samples], then, samples in self.ranges) for now, then in pairs
        )


def in_chunks(
    evaluate: Evaluate, x: Tensor, name: str, per_sample: int, selection: Selection, chain: bool
) -> Recomputed:
    """Goes through every chunk once, so that any fault is found now. `per_sample` is in bytes. A
    plain `chain` is decided by its parameters alone."""
    x = x.detach().clone()
    require_finite_input(x, name)
    size = samples = len(without_leading_one(x))
    why = (
        f"The factors of {samples:,} samples need at least {format_bytes(per_sample * samples)}, "
        "more than the memory budget allows, so they are computed in chunks."
    )
    while True:
        room = min(_SHARE * working_budget(x.device), max(_LARGEST, 64 * per_sample))
        size = min(int(room // per_sample), size * 3 // 4)
        if size < 2:
            raise too_large(2 * per_sample / _SHARE, "even two samples at a time", x.device)
        try:
            witness = _Witness(outputs_suffice=chain)
            seen, entries = _first_pass(evaluate, x, size, witness, why)
            break
        except OverBudget as over:
            per_sample = max(per_sample, over.per_sample)

    values = tuple(
        (key, p, p.detach().clone().requires_grad_(p.requires_grad)) for key, p in selection.named()
    )
    factors = Recomputed(
        seen[0], entries, selection.coverage(entries), evaluate, x, size, values, witness, seen
    )
    shifted = slice(size // 2, size // 2 + max(size - 1, 2))
    if not factors.agrees(evaluate(part_of(x, shifted), float("inf"), True), shifted):
        raise NTKValueError(
            f"ntk: a sample's gradient depends on where it is in the batch. {why} Raise the budget."
        )
    return factors


def even_ranges(samples: int, size: int) -> list[slice]:
    """The last may have one more, but never just one: that could pass for a batch (1, N, d)."""
    return [slice(*ends) for ends in pairwise([*range(0, max(samples - 1, 1), size), samples])]


def _first_pass(
    evaluate: Evaluate, x: Tensor, size: int, witness: _Witness, why: str
) -> tuple[Tensor, tuple[ParameterFactors, ...]]:
    seen, entries = [], {}
    for rows in even_ranges(len(without_leading_one(x)), size):
        try:
            factors = evaluate(part_of(x, rows), _SHARE * (size + 1) / size, False)
        except NTKError as error:
            where = f"This is in the chunk that starts at row {rows.start:,}."
            raise type(error)(f"{error} {why} {where}") from error
        seen.append(witness(factors))
        for entry in factors.parameters:
            if id(entry.parameter) not in entries or entry.gradient.explicit:
                bare = entry.gradient._replace(uses=(), projection=None)
                entries[id(entry.parameter)] = entry._replace(gradient=bare)
        del factors
    return torch.cat(seen, 1), tuple(entries.values())


def too_large(size: float, what: str, device: torch.device) -> NTKMemoryError:
    return NTKMemoryError(
        f"ntk: computing the factors of {what} needs {format_bytes(size)}, and the memory budget "
        f"is {format_bytes(working_budget(device))}. Raise it, or choose fewer parameters by "
        "params=."
    )


def _changed(what: str) -> NTKValueError:
    return NTKValueError(
        f"Kernel: {what} has changed since this kernel was made, and its factors, which exceed the "
        "memory budget, must be computed again. Make the kernel from a copy.deepcopy of the model."
    )


@dataclass(frozen=True)
class _Joined(Factors):
    parts: tuple[Factors, ...]

    @property
    def ranges(self) -> list[slice]:
        return [
            slice(*ends)
            for ends in pairwise(accumulate((p.samples for p in self.parts), initial=0))
        ]

    def chunk(self, samples: slice) -> Factors:
        return self.parts[self.ranges.index(samples)]


def joined(parts: Sequence[Factors], like: Factors) -> Factors:
    """Factors that are held whole, one after another."""
    output = torch.cat([like.output[:0], *(part.output for part in parts)])
    return _Joined(output, like.parameters, like.coverage, tuple(parts))
