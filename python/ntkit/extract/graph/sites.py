"""Reads factors at the sites: the graph's nodes where a value that samples share meets the data."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.extract.graph.convolution import Convolution
from ntkit.extract.graph.indexing import LOOKUPS, grid_corners, positions_taken
from ntkit.extract.graph.views import View, long_axes, other_operand
from ntkit.torch_internals import base_of, results_of, saved

# For each matrix product: its left and right operands' positions, and the names they are saved by.
PRODUCTS = {
    "Addmm": ((1, "mat1"), (2, "mat2")),
    "Addmv": ((1, "mat"), (2, "vec")),
    "Baddbmm": ((1, "batch1"), (2, "batch2")),
    "Mm": ((0, "self"), (1, "mat2")),
    "Bmm": ((0, "self"), (1, "mat2")),
    "Mv": ((0, "self"), (1, "vec")),
}
# Called by hand, these nodes give an operand's gradient before it is summed over the broadcast.
_UNSUMMED = {
    *("Div", "Rsub", "Pow", "Addcmul", "Addcdiv", "Lerp", "Where", "Maximum", "Minimum", "Clamp"),
    *("Atan2", "Hypot", "Logaddexp", "Remainder", "Complex", "Polar", "PreluKernel"),
}
ELEMENTWISE = {"Add", "Sub", "Mul", *_UNSUMMED}
# Torch makes some nodes only on a GPU. Those of cuDNN and MIOpen are met only in a graph that the
# user built, since ntkit turns these libraries off while it runs a model.
LAYER_NORMS = ("NativeLayerNorm", "FusedRmsNorm")
BATCH_NORMS = ("NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm")
_NORMALISATIONS = (*LAYER_NORMS, *BATCH_NORMS, "NativeGroupNorm")
_GRID_SAMPLERS = ("GridSampler2D", "GridSampler3D", "CudnnGridSampler")
_RECURRENT_CELLS = ("ThnnFusedLstmCell", "ThnnFusedGruCell")
# The factors at these nodes follow from the operation's definition. Those at any other rest on how
# torch has implemented it, and are checked against autograd in every call.
_BY_DEFINITION = {
    *PRODUCTS,
    *("Add", "Sub", "Mul", "Expand", "Convolution", "Embedding"),
    *("NativeLayerNorm", "NativeBatchNorm", "NativeGroupNorm"),
}


class Site(NamedTuple):
    """Describes one use of a shared value. Its gradient there is `backprops(gradient)ᵀ features`,
    summed over rows. Which sample each row belongs to is not known yet."""

    node: Any
    kind: str
    view: View
    shape: tuple[int, ...]  # Of the node's value.
    axes: tuple[int, ...]  # Those that the backprops run along. The others count the rows.
    operand: int = 0  # Which of the node's the view is.
    features: Tensor | None = None  # (rows, in). None stands for ones, or for the patches.
    borrowed: bool = False  # The features may be the user's own memory, and change later.
    transposed: bool = False
    gain: Tensor | float | Callable[[Tensor], Tensor] = 1.0  # Acts on the gradient at the node.
    # Of a lookup: the entries that each value blends, (rows, out, corners), and their weights.
    positions: Tensor | None = None
    weights: Tensor | None = None
    convolution: Convolution | None = None
    # It gives the backprops summed over each image, (images, out), with no temporary.
    by_image: Callable[[Tensor], Tensor] | None = None

    @property
    def needs_check(self) -> bool:
        return self.kind not in _BY_DEFINITION

    @property
    def width(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def fan_in(self) -> int | None:
        """Count the features, if there are any."""
        if self.convolution is not None:
            return math.prod(self.convolution.weight_shape[1:])
        return None if self.features is None else self.features.shape[1]

    def lent_features(self) -> Tensor:
        """Return the features, (rows, in), in memory that may be the user's and change later."""
        if self.convolution is not None:
            return self.convolution.patches().flatten(0, 1)
        assert self.features is not None
        return self.features

    def own_features(self) -> Tensor:
        features = self.lent_features()
        return features.clone() if self.borrowed else features

    @property
    def rows(self) -> int:
        return math.prod(n for axis, n in enumerate(self.shape) if axis not in self.axes)

    def gained(self, gradient: Tensor) -> Tensor:
        """Return the backprops in the shape of the node's value, from the gradient by that."""
        if callable(self.gain):
            return self.gain(gradient)
        return gradient * self.gain if isinstance(self.gain, Tensor) or self.gain != 1 else gradient

    def backprops(self, gradient: Tensor) -> Tensor:
        """Return the backprops, (rows, out), from the gradient by the node's value."""
        gradient = self.gained(gradient)
        if gradient.ndim == 2 and self.axes == (1,):
            return gradient
        last = tuple(range(-len(self.axes), 0))
        return gradient.movedim(self.axes, last).reshape(self.rows, self.width)


def read_site(
    view: View, node: Any, kind: str, operand: int, shape: tuple[int, ...]
) -> Site | None:
    """Return the site where `view` enters `node`, or None if its gradient has no factored form."""
    site = Site(node, kind, view, shape, (), operand)
    if kind in PRODUCTS and operand >= PRODUCTS[kind][0][0]:
        return _product(site, kind, operand)
    if view.repeated:
        return None
    if kind in PRODUCTS:
        return _broadcast(site, _conjugate(saved(node, "beta")))
    if kind in ("Add", "Sub"):
        alpha = saved(node, "alpha") * (-1 if kind == "Sub" else 1) if operand == 1 else 1
        return _broadcast(site, _conjugate(alpha))
    if kind == "Mul":
        return _broadcast(site, _conjugate(other_operand(node, operand)))
    if kind == "Expand":
        return _broadcast(site, 1.0)
    if kind in _UNSUMMED:
        return _broadcast(site, lambda gradient: _call(node, gradient, operand))
    if kind in _NORMALISATIONS and operand > 0:
        return _normalisation(site, kind, operand)
    if kind == "Convolution" and operand > 0:
        return _convolution(site) if operand == 1 else site._replace(axes=(1,))
    if kind in LOOKUPS and not view.origin.dtype.is_complex:
        return site._replace(positions=positions_taken(node, kind, view).reshape(-1, 1, 1))
    if kind in _GRID_SAMPLERS and operand == 0 and (corners := grid_corners(node, kind, view)):
        return site._replace(axes=(1,), positions=corners[0], weights=corners[1])
    if kind in _RECURRENT_CELLS and operand >= 3:
        return _cell_bias(site, operand)
    return None


def _cell_bias(site: Site, operand: int) -> Site | None:
    """Return the site of a recurrent cell's bias: the product, operand 0 or 1, that it joins."""
    product, output = site.node.next_functions[operand - 3]
    if product is None or output != 0:
        return None
    return Site(product, site.kind, site.view, tuple(results_of(product)[0].shape), (1,))


def _conjugate(value: Any) -> Any:
    return value.detach().conj() if isinstance(value, Tensor) else value.conjugate()


def _call(node: Any, gradient: Tensor, operand: int) -> Tensor:
    with torch.no_grad():
        results = node(gradient)
    result = results if isinstance(results, Tensor) else results[operand]
    # Anything else is already summed. Zeros make the self-check send it the explicit way.
    return result if result is not None and result.shape == gradient.shape else gradient * 0


def _broadcast(site: Site, gain: Any) -> Site:
    """Complete the site of a value that is broadcast over the data, such as a bias or a gain."""
    shift = len(site.shape) - len(site.view.shape)
    return site._replace(axes=tuple(a + shift for a in long_axes(site.view.shape)), gain=gain)


def alpha_of(node: Any, kind: str) -> Any:
    """Return the number that a matrix product is scaled by. Only those with a bias have one."""
    return saved(node, "alpha") if PRODUCTS[kind][0][0] else 1


def _product(site: Site, kind: str, operand: int) -> Site | None:
    rank, batched = len(site.shape), kind in ("Bmm", "Baddbmm")
    if site.view.repeated != (batched and site.shape[0] != 1):
        return None
    (_, left_name), (right_operand, right_name) = PRODUCTS[kind]
    on_right = operand == right_operand
    own = saved(site.node, left_name if on_right else right_name)
    site = site._replace(borrowed=own.grad_fn is None or base_of(own) is not None)
    features = own.detach()
    if features.layout != torch.strided:
        return None
    if rank == 1:
        axes, features = ((), features) if on_right else ((0,), features.unsqueeze(0))
    else:
        axes, features = ((rank - 1,), features) if on_right else ((rank - 2,), features.mT)
    if batched:
        features = features.flatten(0, 1)
    if (alpha := alpha_of(site.node, kind)) != 1:
        features = features * alpha
    return site._replace(axes=axes, features=features.conj(), transposed=on_right)


def _normalisation(site: Site, kind: str, operand: int) -> Site | None:
    """Complete the site of a normalisation's bias, or of its gain on the normalised input."""
    node, rank = site.node, len(site.shape)
    by_layer = kind in LAYER_NORMS
    site = site._replace(axes=tuple(range(rank - len(site.view.shape), rank)) if by_layer else (1,))
    if operand == 2:
        return site
    x = saved(node, "input").detach()
    if kind in BATCH_NORMS:
        if saved(node, "training"):
            return None
        eps = saved(node, "eps") if kind == "NativeBatchNorm" else saved(node, "epsilon")
        column = -1, *[1] * (rank - 2)
        mean = saved(node, "running_mean").detach().clone().view(column)
        inverse = (saved(node, "running_var").detach() + eps).rsqrt().view(column)
    elif kind == "FusedRmsNorm":
        mean, inverse = 0, saved(node, "result1").detach().reshape(-1, 1)
    else:
        mean, inverse = (saved(node, n).detach().reshape(-1, 1) for n in ("result1", "result2"))
    shape = site.shape

    def gain(gradient: Tensor) -> Tensor:
        if not x.numel():
            return gradient
        rows = x if kind in BATCH_NORMS else x.reshape(len(inverse), -1)
        return (rows - mean).mul_(inverse).reshape(shape).mul_(gradient)

    if kind in BATCH_NORMS and x.is_cpu and x.is_contiguous() and mean.dtype == x.dtype:
        site = site._replace(by_image=partial(_gain_by_image, x, mean, inverse))
    return site._replace(gain=gain)


def _gain_by_image(x: Tensor, mean: Tensor, inverse: Tensor, gradient: Tensor) -> Tensor:
    """Differentiate a batch normalisation that has a channel for each one of each image."""
    shape = 1, x.shape[0] * x.shape[1], -1
    statistics = (t.flatten().repeat(len(x)) for t in (mean, inverse))
    pulled: Tensor = torch.ops.aten.native_batch_norm_backward(
        *(gradient.contiguous().view(shape), x.view(shape), x.new_ones(shape[1]), None, None),
        *(*statistics, True, 0.0, [False, True, False]),
    )[1]
    return pulled.view(x.shape[:2])


def _convolution(site: Site) -> Site | None:
    """Complete the site of a convolution's weight, as a linear layer on every patch."""
    node = site.node
    if saved(node, "groups") != 1 or saved(node, "transposed") or site.view.origin.dtype.is_complex:
        return None
    return site._replace(
        axes=(1,), convolution=Convolution.of(node, site.view.shape), borrowed=True
    )
