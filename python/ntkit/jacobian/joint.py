"""Puts the rows of several Jacobians one after another, each times its weight."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from ntkit.full_precision import ordinary_torch
from ntkit.jacobian.parts import Cost, summed
from ntkit.jacobian.protocol import Held, Jacobian, Parameter, Stacked
from ntkit.jacobian.soundness import without_repeats


@dataclass(frozen=True, eq=False)
class Member:
    """Holds one of the Jacobians of a `Joint`."""

    jacobian: Jacobian  # Without its weight, and with its own names.
    weight: float
    names: Mapping[str, str]  # The joint's name for each of its own.
    weighted: Stacked | None  # It is made once if the factors are in memory.

    @staticmethod
    def of(jacobian: Jacobian, weight: float, names: Mapping[str, str]) -> "Member":
        weighted = None
        if isinstance(jacobian, Held | Stacked):
            blocks = [_weighted(block, weight) for _, block in jacobian.blocks()]
            weighted = Stacked.of(blocks, like=jacobian)
        return Member(jacobian, weight, names, weighted)

    def block(self, samples: slice) -> Held:
        if self.weighted is not None:
            return self.weighted.block(samples)
        return _weighted(self.jacobian.block(samples), self.weight)

    def only(self, joint_names: Collection[str]) -> "Member":
        names = {own: name for own, name in self.names.items() if name in joint_names}
        weighted = self.weighted and self.weighted.only(names)
        return Member(self.jacobian.only(names), self.weight, names, weighted)

    def weight_rounding(self) -> float:
        """Bound the Frobenius norm of what multiplying the factors by the weight has rounded."""
        if abs(math.frexp(self.weight)[0]) in (0, 0.5):
            return 0.0
        norm = partial(torch.linalg.vector_norm, dim=2, dtype=torch.float64)
        total = self.jacobian.output.new_zeros((), dtype=torch.float64)
        for _, block in self.jacobian.blocks():
            for name in block.sizes:
                total += summed([part.norms(norm) for part in block.parts[name]]).square().sum()
        # The weight is rounded to the factors' dtype, and so is each product.
        return torch.finfo(self.jacobian.dtype).eps * abs(self.weight) * math.sqrt(total)


@dataclass(frozen=True, eq=False)
class Joint(Jacobian):
    """Has its members' rows in turn, and the columns of all their parameters.

    If the members differ in their number of outputs, each of its rows counts as a sample with one
    output. `grouped` then gives the members' own blocks, in which outputs share their features.
    Its dtype is that of the least precise member.
    """

    members: tuple[Member, ...]

    @staticmethod
    def of(
        members: Sequence[Member], parameters: Sequence[Parameter], coverage: dict[str, str]
    ) -> "Joint":
        widths = {member.jacobian.outputs for member in members}
        outputs = widths.pop() if len(widths) == 1 else 1
        dtype = min((member.jacobian.dtype for member in members), key=lambda own: own.itemsize)
        each = [(m.jacobian.output * m.weight).to(dtype).reshape(-1, outputs) for m in members]
        return Joint(torch.cat(each), tuple(parameters), coverage, tuple(members))

    def with_members(self, jacobians: Sequence[Jacobian]) -> "Joint":
        """Return the joint of other evaluations of its members, without their weights."""
        pairs = zip(jacobians, self.members, strict=True)
        members = [Member.of(jacobian, 1.0, member.names) for jacobian, member in pairs]
        return Joint.of(members, self.parameters, self.coverage)

    @cached_property
    def spans(self) -> list[slice]:
        """List the samples of each member."""
        spans, stop = [], 0
        for member in self.members:
            spans.append(slice(stop, stop := stop + member.jacobian.output.numel() // self.outputs))
        return spans

    @cached_property
    def _places(self) -> dict[tuple[int, int], tuple[Member, slice]]:
        """Map the ends of each block to its member, and to its range there."""
        places = {}
        for member, span in zip(self.members, self.spans, strict=True):
            each = member.jacobian.outputs // self.outputs
            for own in member.jacobian.ranges:
                places[span.start + each * own.start, span.start + each * own.stop] = member, own
        return {ends: place for ends, place in places.items() if ends[0] < ends[1]} or places

    @property
    def ranges(self) -> list[slice]:
        return [slice(*ends) for ends in self._places]

    @property
    def longest_section(self) -> float:
        return min(
            member.jacobian.longest_section * (member.jacobian.outputs // self.outputs)
            for member in self.members
        )

    def grouped(self, samples: slice) -> Held:
        member, span = self._places[samples.start, samples.stop]
        block = member.block(span)
        parts = {member.names[name]: block.parts[name] for name in block.sizes}
        parameters = tuple(parameter for parameter in self.parameters if parameter.name in parts)
        return Held(block.output, parameters, self.coverage, parts)

    def block(self, samples: slice) -> Held:
        block = self.grouped(samples)
        if block.outputs == self.outputs:
            return block
        return block.as_rows(torch.arange(block.output.numel(), device=self.device))

    def cost(self) -> Cost:
        jacobians = [member.jacobian for member in self.members]
        product = sum(jacobian.samples * jacobian.cost().product for jacobian in jacobians)
        entry = max(jacobian.cost().entry for jacobian in jacobians)
        return Cost(math.ceil(product / max(self.samples, 1)), entry)

    def only(self, names: Collection[str]) -> "Joint":
        members = tuple(member.only(names) for member in self.members)
        return dataclasses.replace(super().only(names), members=members)


def _weighted(block: Held, weight: float) -> Held:
    """Multiply the backprops. The features are not copied, and what was shared stays shared."""
    if weight == 1:
        return block
    made: dict[int, Tensor] = {}

    def times(tensor: Tensor) -> Tensor:
        if id(tensor) not in made:
            made[id(tensor)] = (without_repeats(tensor) * weight).expand_as(tensor)
        return made[id(tensor)]

    with ordinary_torch(block.device):
        parts = {
            name: tuple(part.with_backprops(times) for part in block.parts[name])
            for name in block.sizes
        }
        return Held(block.output * weight, block.parameters, block.coverage, parts)
