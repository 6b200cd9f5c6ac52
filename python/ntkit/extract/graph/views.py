"""Follows values that all samples share through operations that only rearrange or rescale them."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.torch_internals import rounds, saved, saved_index

RESHAPES = frozenset(
    {"Alias", "Clone", "ReshapeAlias", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View"}
)
TRANSPOSES = ("T", "Transpose", "Permute")


@dataclass(eq=False)
class Shared:
    """Stands for a parameter, or a value derived from parameters before it meets the data."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    leaves: dict[int, Tensor]  # The parameters behind it, by id.
    node: Any = None  # None for a parameter.
    output: int = 0  # Which of the node's.
    kind: str = ""
    operands: list["View | None"] = field(default_factory=list)  # None for a constant.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class View(NamedTuple):
    """Describes a graph node whose value is `scale` times a shared value, in some shape."""

    origin: Shared
    shape: tuple[int, ...]
    flipped: bool = False  # It has two long axes, which have changed places.
    scale: float | Tensor = 1.0  # A tensor if it is on a GPU, where reading it would wait.
    repeated: bool = False  # Its last two axes are the value, and the rest are copies, for a bmm.

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.scale, Tensor) or self.scale != 1


def long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


def long_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def follow(view: View, node: Any, kind: str, operand: int, shape: tuple[int, ...]) -> View | None:
    """Return what `node` makes of `view`, its only shared operand, or None if that is no view."""
    if kind in TRANSPOSES:
        return _transposed(view, axis_order(node, kind, len(shape)), shape)
    if view.repeated:
        same = (kind in RESHAPES or kind == "Expand") and shape[-2:] == view.shape[-2:]
        return view._replace(shape=shape) if same else None
    if long_shape(view.shape) != long_shape(shape):
        is_matrix = len(long_shape(view.shape)) == len(long_shape(view.shape[-2:])) == 2
        if kind == "Expand" and is_matrix:
            return view._replace(shape=shape, repeated=True)
        return view._replace(shape=shape) if kind in RESHAPES and not view.flipped else None
    if kind in RESHAPES or kind == "Expand":
        factor: float | Tensor = 1.0
    elif kind == "Neg":
        factor = -1.0
    elif kind == "Mul" or (kind == "Div" and operand == 0):
        constant = other_operand(node, operand)
        if isinstance(constant, Tensor):
            # A constant with axes may be a batch of one sample, which makes this a gain.
            if constant.ndim > 0 or constant.is_complex():
                return None
            real = view.origin.dtype.to_real()
            constant = constant.item() if constant.is_cpu else constant.detach().to(real, copy=True)
        by_zero = not isinstance(constant, Tensor) and constant == 0
        if isinstance(constant, complex) or (kind == "Div" and (by_zero or rounds(node))):
            return None
        factor = constant if kind == "Mul" else 1 / constant
    else:
        return None
    return View(view.origin, shape, view.flipped, view.scale * factor)


def _transposed(view: View, order: list[int], shape: tuple[int, ...]) -> View | None:
    before = [len(shape) - 2, len(shape) - 1] if view.repeated else long_axes(view.shape)
    after = order[-2:] if view.repeated else [axis for axis in order if axis in before]
    if after != before and (len(before) != 2 or after != before[::-1]):
        return None
    return View(view.origin, shape, view.flipped != (after != before), view.scale, view.repeated)


def other_operand(node: Any, operand: int) -> Any:
    """Return the tensor or number that a Mul or Div node saved beside the given operand."""
    return saved(node, "other" if operand == 0 else "self")


def axis_order(node: Any, kind: str, rank: int) -> list[int]:
    order = list(range(rank))
    if kind == "T" or rank == 0:
        return order[::-1]
    if kind == "Permute":
        return [axis % rank for axis in saved_index(node, "dims")]
    first, second = saved_index(node, "dim0"), saved_index(node, "dim1")
    order[first], order[second] = order[second], order[first]
    return order
