"""Following a parameter through the operations that only rearrange or rescale it."""

from typing import Any, NamedTuple

from torch import Tensor

RESHAPES = frozenset(
    {"Alias", "Clone", "ReshapeAlias", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View"}
)


class View(NamedTuple):
    """A graph node whose value is `scale` times a parameter, up to axes of length one."""

    leaf: Tensor
    shape: tuple[int, ...]
    flipped: bool = False  # The two longer axes have changed places.
    scale: float = 1.0


def long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


def follow(view: View, node: Any, kind: str, operand: int, shape: tuple[int, ...]) -> View | None:
    """What `node` makes of `view`, its only differentiable operand, if that is a view again."""
    before = long_axes(view.shape)
    if len(before) > 2:
        return None
    if kind in ("T", "Transpose", "Permute"):
        order = [axis for axis in _axis_order(node, kind, len(shape)) if axis in before]
        return View(view.leaf, shape, view.flipped != (order != before), view.scale)
    if [view.shape[axis] for axis in before] != [shape[axis] for axis in long_axes(shape)]:
        return None
    if kind in RESHAPES or kind == "Expand":
        factor = 1.0
    elif kind == "Neg":
        factor = -1.0
    elif kind == "Mul" or (kind == "Div" and operand == 0):
        constant = other_operand(node, operand)
        if isinstance(constant, Tensor):
            # A constant with axes may be a batch of one sample, which makes this a gain.
            if constant.ndim > 0 or constant.is_complex():
                return None
            constant = constant.item()
        if isinstance(constant, complex) or (kind == "Div" and not divides_plainly(node, constant)):
            return None
        factor = float(constant) if kind == "Mul" else 1 / float(constant)
    else:
        return None
    return View(view.leaf, shape, view.flipped, view.scale * factor)


def other_operand(node: Any, operand: int) -> Any:
    """The tensor or number that a Mul or Div node saved beside the given operand."""
    return node._saved_other if operand == 0 else node._saved_self


def divides_plainly(node: Any, divisor: float) -> bool:
    return divisor != 0 and getattr(node, "_saved_rounding_mode", None) is None


def _axis_order(node: Any, kind: str, rank: int) -> list[int]:
    def axis(saved: int) -> int:  # Negative axes are saved as unsigned 64-bit numbers.
        return (saved - 2**64 if saved >= 2**63 else saved) % rank

    order = list(range(rank))
    if kind == "T" or rank == 0:
        return order[::-1]
    if kind == "Permute":
        return [axis(saved) for saved in node._saved_dims]
    first, second = axis(node._saved_dim0), axis(node._saved_dim1)
    order[first], order[second] = second, first
    return order
