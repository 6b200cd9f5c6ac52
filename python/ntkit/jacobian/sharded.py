"""Spreads a Jacobian's samples over the ranks of a process group."""

import dataclasses
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from ntkit.errors import NTKValueError
from ntkit.jacobian.parts import Cost
from ntkit.jacobian.protocol import Held, Jacobian, Multiplier, Stacked
from ntkit.ranks import Ranks


@dataclass(frozen=True, eq=False)
class Sharded(Jacobian):
    """Holds this rank's blocks and rows of a Jacobian, while `vjp` and `take` cover all ranks'.
    Parameters are matched by name."""

    local: Jacobian
    group: Ranks
    counts: tuple[int, ...]  # Each rank's samples.
    all_sizes: dict[str, int]  # In one order on every rank.

    @staticmethod
    def of(
        local: Jacobian, ranks: Ranks, settings: object, tensors: Mapping[str, Tensor]
    ) -> "Sharded":
        """Join the ranks' Jacobians. They must agree in `settings`, and in any shared `tensors`."""
        marks = {name: _mark(tensor) for name, tensor in tensors.items()}
        told = ranks.gather((local.samples, (settings, local.outputs), local.sizes, marks))
        first: dict[str, object] = {}
        for rank, (_, theirs, _, marks) in enumerate(told):
            differing = [
                f"'{name}'" for name, mark in marks.items() if first.setdefault(name, mark) != mark
            ]
            if theirs != told[0][1] or differing:
                raise NTKValueError(
                    f"Kernel: rank {rank} differs from the others in "
                    f"{differing[0] if differing else 'its arguments or its number of outputs'}. "
                    "Every rank must hold the same model: use one seed, or broadcast it."
                )
        sizes = {name: size for _, _, theirs, _ in told for name, size in theirs.items()}
        counts = tuple(samples for samples, *_ in told)
        return Sharded(local.output, local.parameters, local.coverage, local, ranks, counts, sizes)

    @property
    def ranks(self) -> Ranks:
        return self.group

    @property
    def extent(self) -> tuple[int, int]:
        *starts, total = accumulate(self.counts, initial=0)
        return starts[self.group.rank], total

    @cached_property
    def sizes(self) -> dict[str, int]:
        return self.all_sizes

    @property
    def ranges(self) -> list[slice]:
        return self.local.ranges

    def block(self, samples: slice) -> Held:
        return self.local.block(samples)

    def grouped(self, samples: slice) -> Held:
        return self.local.grouped(samples)

    def cost(self) -> Cost:
        return self.local.cost()

    def only(self, names: Collection[str]) -> "Sharded":
        sizes = {name: size for name, size in self.sizes.items() if name in names}
        return dataclasses.replace(
            super().only(names), local=self.local.only(names), all_sizes=sizes
        )

    def vjp(self, vectors: Tensor, backend: Multiplier, traced: bool = False) -> dict[str, Tensor]:
        """Return Jᵀ V summed over the ranks, which exchange one gradient for each vector."""
        k, sizes = vectors.shape[1] * (self.outputs if traced else 1), self.sizes
        with self.group.together():
            own = self.local.vjp(vectors, backend, traced)
            each = [own[n] if n in own else vectors.new_zeros(k, size) for n, size in sizes.items()]
            flat = torch.cat(each, 1)
        return dict(zip(sizes, self.group.sum(flat).split([*sizes.values()], 1), strict=True))

    def jvp(
        self,
        tangents: Mapping[str, Tensor],
        like: Tensor,
        backend: Multiplier,
        traced: bool = False,
    ) -> Tensor:
        with self.group.together():
            return self.local.jvp(tangents, like, backend, traced)

    def take(self, samples: Tensor) -> Stacked:
        """Give every rank the Jacobian of some samples, whose indices count over all ranks."""
        with self.group.together():
            taken = self.local.take(samples - self.extent[0])
            own = [block.mapped(Tensor.cpu) for block in taken.held]
        received = []
        for theirs in self.group.gather([(block.output, block.parts) for block in own]):
            for output, parts in theirs:
                shared = tuple(one for one in self.parameters if one.name in parts)
                block = Held(output, shared, self.coverage, parts)
                received.append(block.mapped(lambda tensor: tensor.to(self.device)))
        return Stacked.of(received, like=self)


def local_of(jacobian: Jacobian) -> Jacobian:
    """Return this rank's rows alone."""
    return jacobian.local if isinstance(jacobian, Sharded) else jacobian


def _mark(tensor: Tensor) -> tuple[object, ...]:
    """Return a checksum that is equal for equal tensors, and the same on any device."""
    values = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return tuple(tensor.shape), zlib.crc32(values.data)
