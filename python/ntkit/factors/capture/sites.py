"""The places where a parameter meets the data, and the factors that can be read there."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.factors.capture.views import View, long_axes, other_operand

# For each matrix product: its left and right operands' positions, and the names they are saved by.
PRODUCTS = {
    "Addmm": ((1, "_saved_mat1"), (2, "_saved_mat2")),
    "Mm": ((0, "_saved_self"), (1, "_saved_mat2")),
    "Bmm": ((0, "_saved_self"), (1, "_saved_mat2")),
    "Mv": ((0, "_saved_self"), (1, "_saved_vec")),
}


class Site(NamedTuple):
    """The parameter's gradient from this node is `backprops(gradient)ᵀ features`, summed over
    rows. Which sample each row belongs to is not known yet.
    """

    node: Any
    leaf: Tensor
    shape: tuple[int, ...]  # Of the node's value.
    axis: int | None  # The axis of that value along which the backprops run; None if one wide.
    features: Tensor | None = None  # (rows, in). None stands for ones.
    transposed: bool = False
    gain: Tensor | float = 1.0  # Multiplies the gradient at the node.

    @property
    def rows(self) -> int:
        return math.prod(length for axis, length in enumerate(self.shape) if axis != self.axis)

    def backprops(self, gradient: Tensor) -> Tensor:
        """(rows, out), from the gradient with respect to the node's value."""
        if isinstance(self.gain, Tensor) or self.gain != 1:
            gradient = gradient * self.gain
        if self.axis is None:
            return gradient.reshape(gradient.numel(), 1)
        if gradient.ndim == 2 and self.axis == 1:
            return gradient
        return gradient.movedim(self.axis, -1).unsqueeze(0).flatten(0, -2)


def read_site(
    view: View, node: Any, kind: str, operand: int, shape: tuple[int, ...]
) -> Site | None:
    """None if the parameter's gradient has no factored form here."""
    if kind == "Addmm" and operand == 0:
        return _broadcast_site(view, node, shape, node._saved_beta)
    if kind in PRODUCTS:
        return _product_site(view, node, kind, operand, shape)
    if kind in ("Add", "Sub"):
        alpha = node._saved_alpha * (-1 if kind == "Sub" else 1) if operand == 1 else 1
        return _broadcast_site(view, node, shape, alpha)
    if kind == "Mul":
        other = other_operand(node, operand)
        return _broadcast_site(view, node, shape, other)
    return None


def _broadcast_site(view: View, node: Any, shape: tuple[int, ...], gain: Any) -> Site | None:
    """A bias or a gain: one number, or a vector along one axis."""
    axes = long_axes(view.shape)
    if len(axes) > 1:
        return None
    if isinstance(gain, Tensor):
        gain = gain.detach()
    axis = axes[0] + len(shape) - len(view.shape) if axes else None
    return Site(node, view.leaf, shape, axis, gain=gain if view.scale == 1 else gain * view.scale)


def _product_site(
    view: View, node: Any, kind: str, operand: int, shape: tuple[int, ...]
) -> Site | None:
    if kind == "Bmm" and shape[0] != 1:
        return None
    (_, left_name), (right_operand, right_name) = PRODUCTS[kind]
    on_right = operand == right_operand
    saved = getattr(node, left_name if on_right else right_name)
    if saved.is_sparse or saved.is_sparse_csr:
        return None
    # What the graph did not compute may be the user's own memory, and change later.
    features = saved.detach() if saved.grad_fn and not saved._is_view() else saved.detach().clone()
    if features._is_zerotensor():  # Autograd's zero that has no memory.
        features = torch.zeros(features.shape, dtype=features.dtype, device=features.device)
    if kind == "Bmm":
        features = features[0]
    if kind == "Mv":
        axis = None if on_right else 0
        features = features if on_right else features.unsqueeze(0)
    else:
        axis = len(shape) - (1 if on_right else 2)
        features = features if on_right else features.T

    scale = view.scale * (node._saved_alpha if kind == "Addmm" else 1)
    matrix = len(long_axes(view.shape)) == 2
    transposed = on_right != view.flipped if matrix else features.shape[1] > 1
    return Site(
        node, view.leaf, shape, axis, features if scale == 1 else features * scale, transposed
    )
