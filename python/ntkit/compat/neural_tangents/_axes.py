"""Works out which axes a kernel has, given `trace_axes` and `diagonal_axes`.

An ordinary axis of the output appears twice, a diagonal one once, and a traced one vanishes and
divides the kernel by its length.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

import torch
from torch import Tensor

from ntkit.errors import NTKValueError

Axes: TypeAlias = int | Sequence[int]


def axis_set(axes: Axes, rank: int, name: str) -> set[int]:
    listed = list(axes) if isinstance(axes, Sequence) else [axes]
    if not all(isinstance(axis, Integral) and -rank <= axis < rank for axis in listed):
        raise NTKValueError(f"ntk: {name}={axes!r} does not fit an output with {rank} axes.")
    return {int(axis) % rank for axis in listed}


@dataclass
class Arrangement:
    """Lays out the kernel of two outputs. Its fields number their axes with the samples' first."""

    left: tuple[int, ...]  # The outputs' shapes.
    right: tuple[int, ...]
    traced: set[int]
    diagonal: set[int]
    places: list[int]  # The number that each axis has in the function's own output.

    @staticmethod
    def of(
        left: Sequence[int],
        right: Sequence[int],
        sample_axis: int,
        trace_axes: Axes,
        diagonal_axes: Axes,
    ) -> "Arrangement":
        """Check the user's axes, which count the samples' axis as number `sample_axis`."""
        places = [sample_axis, *(axis for axis in range(len(left)) if axis != sample_axis)]
        traced = axis_set(trace_axes, len(left), "trace_axes")
        diagonal = axis_set(diagonal_axes, len(left), "diagonal_axes")
        if traced & diagonal:
            raise NTKValueError(
                f"ntk: axis {min(traced & diagonal)} is in both trace_axes and diagonal_axes. The "
                "first is (-1,) by default: pass trace_axes=()."
            )
        traced, diagonal = ({places.index(axis) for axis in axes} for axes in (traced, diagonal))
        for axis in traced | diagonal:
            if left[axis] != right[axis]:
                raise NTKValueError(
                    f"ntk: axis {places[axis]} is traced or diagonal, and so must be as long for "
                    f"x1 as for x2, not {left[axis]} and {right[axis]}."
                )
        return Arrangement(tuple(left), tuple(right), traced, diagonal, places)

    def is_paired(self, axis: int) -> bool:
        return axis in self.traced or axis in self.diagonal

    @property
    def divisor(self) -> int:
        return math.prod(self.left[axis] for axis in self.traced)

    def labels(self) -> tuple[list[int], list[int], list[int]]:
        """Return einsum's labels for the left output's axes, the right's and the kernel's."""
        left = [2 * place for place in self.places]
        right = [label + (not self.is_paired(axis)) for axis, label in enumerate(left)]
        kept = {*left, *right} - {left[axis] for axis in self.traced}
        return left, right, sorted(kept)

    def outer(self, one: Tensor, other: Tensor) -> Tensor:
        left, right, kept = self.labels()
        return torch.einsum(one, left, other, right, kept) / self.divisor

    def from_diagonal(self, diagonal: Tensor) -> Tensor:
        """Arrange a kernel given as (N, M, O), when every axis but the samples' is diagonal."""
        left, right, kept = self.labels()
        full = diagonal.reshape(*diagonal.shape[:2], *self.left[1:])
        return torch.einsum(full, [left[0], right[0], *left[1:]], kept).contiguous()

    def from_blocks(self, blocks: Tensor) -> Tensor:
        """Arrange a kernel given as (N, M, O, O), or as (N, O, O) if the samples are paired."""
        left, right, kept = self.labels()
        samples = left[:1] if self.is_paired(0) else [left[0], right[0]]
        full = blocks.reshape(*blocks.shape[: len(samples)], *self.left[1:], *self.right[1:])
        result = torch.einsum(full, [*samples, *left[1:], *right[1:]], kept)
        return (result / self.divisor if self.traced else result).contiguous()
