"""Spells out the fused operations whose higher derivatives torch gets wrong or lacks.

The normalisations save their statistics as constants, so their second or third derivative is
partial, with no error. In elementary operations every order is right, and each gain and bias has a
site of the simplest kind.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ntkit.torch_internals import fused_weight_norm

# Autograd nodes that show a fused form to have run where no function mode sees, as in TorchScript.
UNSOUND_NODES = ("WeightNormInterfaceBackward", "NormBackwardBackward")


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, after: int = 0) -> Tensor:
    """Apply a gain and a bias, whose last axis has `after` more of x's after it."""
    index = (..., *[None] * after)
    x = x if weight is None else x * (weight[index] if after else weight)
    return x if bias is None else x + (bias[index] if after else bias)


def _standardised(x: Tensor, axes: Sequence[int], eps: float, centred: bool = True) -> Tensor:
    x = x - x.mean(tuple(axes), keepdim=True) if centred else x
    return x * (x.square().mean(tuple(axes), keepdim=True) + eps).rsqrt()


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _affine(_standardised(input, range(-len(normalized_shape), 0), eps), weight, bias)


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return _affine(_standardised(input, range(-len(normalized_shape), 0), eps, False), weight, None)


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    groups = _standardised(input.flatten(1).unflatten(1, (num_groups, -1)), [2], eps)
    return _affine(groups.reshape(input.shape), weight, bias, input.ndim - 2)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    after = input.ndim - 2
    if training:  # The running statistics are stand-ins, so nobody would see their update.
        x = _standardised(input, [0, *range(2, input.ndim)], eps)
    else:
        x = _affine(
            _affine(input, None, -running_mean, after), (running_var + eps).rsqrt(), None, after
        )
    return _affine(x, weight, bias, after)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _embedding(*args: Any, sparse: bool = False, **options: Any) -> Tensor:
    return functional.embedding(*args, **options)  # A sparse gradient has no derivative.


PLAIN_FORMS: dict[object, Callable[..., Tensor]] = {
    functional.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    functional.group_norm: _group_norm,
    functional.batch_norm: _batch_norm,
    functional.embedding: _embedding,
    fused_weight_norm: weight_norm,
}
