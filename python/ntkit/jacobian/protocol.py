"""Defines the Jacobian of a model's outputs by its parameters, wherever its factors are kept."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ntkit.full_precision import ordinary_torch
from ntkit.jacobian.parts import Bilinear, Choose, Cost, Part, summed, total_cost
from ntkit.ranks import ALONE, Ranks

J = TypeVar("J", bound="Jacobian")


class Multiplier(Protocol):
    """Lists what a vjp or jvp needs of a backend. Both arrays are (samples, outputs, k)."""

    def vjp(self, queue: Sequence[Bilinear], vectors: Tensor) -> None: ...

    def jvp(self, queue: Sequence[Bilinear], out: Tensor) -> None: ...


class Parameter(NamedTuple):
    """Describes one parameter, which is a range of the Jacobian's columns."""

    tensor: Tensor | None  # For its identity alone; its values may have changed since.
    name: str
    layer: str
    shape: tuple[int, ...]
    size: int  # Its real entries.


@dataclass(frozen=True, eq=False)
class Jacobian(ABC):
    """Holds a model's Jacobian in factored form, with a row for each output of each sample in turn.
    It comes in blocks of samples, and only one block has to be in memory."""

    output: Tensor  # The model's, (samples, outputs).
    parameters: tuple[Parameter, ...]  # In the order of the forward pass.
    coverage: dict[str, str]  # As `Kernel.coverage`.

    @property
    @abstractmethod
    def ranges(self) -> list[slice]:
        """List the samples of each block."""

    @abstractmethod
    def block(self, samples: slice) -> "Held":
        """Return one of the `ranges`, evaluated and in memory."""

    @abstractmethod
    def cost(self) -> Cost: ...

    @property
    def samples(self) -> int:
        return self.output.shape[0]

    @property
    def outputs(self) -> int:
        return self.output.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self.output.dtype

    @property
    def device(self) -> torch.device:
        return self.output.device

    @property
    def ranks(self) -> Ranks:
        """Return the processes that each hold some of the samples."""
        return ALONE

    @property
    def extent(self) -> tuple[int, int]:
        """Return the index of this rank's first sample among all ranks', and their total."""
        return 0, self.samples

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Map the name of each parameter that any rank's samples reach to its size."""
        return {parameter.name: parameter.size for parameter in self.parameters}

    def blocks(self) -> Iterator[tuple[slice, "Held"]]:
        return ((samples, self.block(samples)) for samples in self.ranges)

    def grouped(self, samples: slice) -> "Held":
        """Return the rows of `block`, grouped into the samples that the model was given. That
        differs only in a stack with unequal outputs, where it is the cheaper of the two."""
        return self.block(samples)

    @property
    def longest_section(self) -> float:
        """Return the most samples that `section` can be asked for within the memory budget."""
        lengths = [span.stop - span.start for span in self.ranges]
        return max(lengths) if len(lengths) > 1 else math.inf

    def columns(self, more: Sequence[Parameter] = ()) -> "Jacobian":
        """Return a Jacobian with no rows, which has this one's parameters and any `more`."""
        own = (*self.parameters, *more)
        return Stacked(self.output.new_empty(0, self.outputs), own, self.coverage, ())

    def section(self, samples: slice) -> "Jacobian":
        """Return the Jacobian of any range of samples, in memory."""
        return self.take(torch.arange(samples.start, samples.stop, device="cpu"))

    def take(self, samples: Tensor) -> "Stacked":
        """Return the Jacobian of some samples, whose indices ascend and are on the host."""
        taken = []
        for span in self.ranges:
            if len(own := samples[(samples >= span.start) & (samples < span.stop)]):
                block, own = self.grouped(span), (own - span.start).to(self.device)
                is_alike = block.outputs == self.outputs
                taken.append(block.select(own) if is_alike else block.as_rows(own))
                del block
        return Stacked.of(taken, like=self)

    def only(self: J, names: Collection[str]) -> J:
        """Return the columns of some of the parameters."""
        kept = tuple(parameter for parameter in self.parameters if parameter.name in names)
        coverage = {parameter.name: self.coverage[parameter.name] for parameter in kept}
        return dataclasses.replace(self, parameters=kept, coverage=coverage)

    def vjp(self, vectors: Tensor, backend: Multiplier, traced: bool = False) -> dict[str, Tensor]:
        """Return Jᵀ V by parameter, each (k, size), for V of shape (rows, k) and in its dtype.

        If `traced`, V has a row for each sample, and meets each output in turn. The results then
        follow one another, (outputs × k, size).
        """
        totals: dict[str, Tensor] = {}
        with ordinary_torch(self.device):
            for block, groups, own in self._with_rows(vectors, traced):
                queue: list[Bilinear] = []
                pending = {
                    name: [[part.vjp(own, queue) for part in group.parts[name]] for group in groups]
                    for name in block.sizes
                }
                backend.vjp(queue, own)
                for name, by_group in pending.items():
                    sums = [summed([result() for result in results]) for results in by_group]
                    pulled = sums[0] if len(sums) == 1 else torch.cat(sums)
                    totals[name] = totals[name] + pulled if name in totals else pulled
        return totals

    def jvp(
        self,
        tangents: Mapping[str, Tensor],
        like: Tensor,
        backend: Multiplier,
        traced: bool = False,
    ) -> Tensor:
        """Return J T, (rows, k), for T as `vjp` gives it. `like` has its dtype and k columns."""
        with ordinary_torch(self.device):
            out = like.new_zeros(self.samples if traced else self.output.numel(), like.shape[1])
            for block, groups, own in self._with_rows(out, traced):
                queue: list[Bilinear] = []
                for name in (name for name in block.sizes if name in tangents):
                    by_group = tangents[name].unflatten(0, (len(groups), out.shape[1]))
                    for group, tangent in zip(groups, by_group, strict=True):
                        for part in group.parts[name]:
                            part.jvp(tangent, own, queue)
                backend.jvp(queue, own)
        return out

    def _with_rows(
        self, columns: Tensor, traced: bool
    ) -> Iterator[tuple["Held", list["Held"], Tensor]]:
        """Yield each block, its outputs one by one if `traced`, and its rows of `columns`."""
        start = 0
        for block in map(self.grouped, self.ranges):
            shape = block.samples, 1 if traced else block.outputs
            own = columns[start : (start := start + shape[0] * shape[1])].unflatten(0, shape)
            apart = range(block.outputs) if traced and block.outputs > 1 else ()
            yield block, [block.select(outputs=slice(a, a + 1)) for a in apart] or [block], own


@dataclass(frozen=True, eq=False)
class Held(Jacobian):
    """Keeps all of a Jacobian's factors in memory, as one block."""

    parts: Mapping[str, tuple[Part, ...]]  # By the parameter's name.

    @property
    def ranges(self) -> list[slice]:
        return [slice(0, self.samples)]

    def block(self, samples: slice) -> "Held":
        return self

    def cost(self) -> Cost:
        return total_cost([part for name in self.sizes for part in self.parts[name]])

    def section(self, samples: slice) -> "Held":
        return self.select(samples)

    def select(self, samples: Tensor | slice = slice(None), outputs: slice = slice(None)) -> "Held":
        return self.mapped(lambda t: (t if t.shape[1] == 1 else t[:, outputs])[samples])

    def as_rows(self, rows: Tensor) -> "Held":
        """Return these rows, each as a sample with one output."""
        samples, outputs = rows // self.outputs, rows % self.outputs
        return self.mapped(lambda t: t[samples, outputs % t.shape[1]].unsqueeze(1))

    def mapped(self, choose: Choose) -> "Held":
        """Apply a function to each tensor that has a row for each sample."""
        made: dict[int, Tensor] = {}  # A weight and its bias go on sharing one tensor.

        def once(tensor: Tensor) -> Tensor:
            if id(tensor) not in made:
                made[id(tensor)] = choose(tensor)
            return made[id(tensor)]

        parts = {name: tuple(part.select(once) for part in self.parts[name]) for name in self.sizes}
        return Held(choose(self.output), self.parameters, self.coverage, parts)


@dataclass(frozen=True, eq=False)
class Stacked(Jacobian):
    """Joins blocks of samples that are each in memory, one after another."""

    held: tuple[Held, ...]

    @staticmethod
    def of(blocks: Sequence[Held], like: Jacobian) -> "Stacked":
        output = torch.cat([like.output[:0], *(block.output.to(like.dtype) for block in blocks)])
        return Stacked(output, like.parameters, like.coverage, tuple(blocks))

    @property
    def ranges(self) -> list[slice]:
        ends = accumulate((block.samples for block in self.held), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    def block(self, samples: slice) -> Held:
        return self.held[self.ranges.index(samples)].only(self.sizes)

    def cost(self) -> Cost:
        return max((block.cost() for _, block in self.blocks()), default=Cost(0, 0))


@dataclass(frozen=True, eq=False)
class Chunked(Jacobian):
    """Evaluates a block whenever it is needed, because all would exceed the memory budget."""

    evaluate: Callable[[slice], Held]
    size: int  # Samples in a block.
    block_cost: Cost

    @property
    def ranges(self) -> list[slice]:
        return even_ranges(self.samples, self.size)

    def block(self, samples: slice) -> Held:
        return self.evaluate(samples).only(self.sizes)

    def cost(self) -> Cost:
        # A product evaluates each block twice, at about the cost of a vjp and a jvp each time.
        return self.block_cost._replace(product=3 * self.block_cost.product)

    @property
    def longest_section(self) -> float:
        return self.size if len(self.ranges) > 1 else math.inf

    def section(self, samples: slice) -> Held:
        return self.block(samples)


def even_ranges(samples: int, size: int) -> list[slice]:
    """Cut the samples into ranges of `size`. The last may have one more, but never just one, on
    which many models squeeze the wrong axis."""
    return [slice(*ends) for ends in pairwise([*range(0, max(samples - 1, 1), size), samples])]
