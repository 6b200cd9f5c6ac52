"""Computes the kernel that a network tends to as its layers widen.

The usual recursion carries covariances, and takes E(u − v)² as a difference of them. Each periodic
layer multiplies that cancellation by about s², so this one carries E(u − v)² and E(u + v)² instead.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import Array, as_tensor, dtype_name, like, require_finite, working_dtype
from ntkit.errors import NTKValueError, require_choice, require_count, require_number
from ntkit.memory import require_memory
from ntkit.networks.activations import ACTIVATIONS

_CALLER = "infinite_width_ntk"
_BLOCK_ENTRIES = 2**18


class _Moments(NamedTuple):
    """Holds the second moments of one unit's values u and v at two points."""

    left: Tensor  # E u², a column.
    right: Tensor  # E v², a row.
    apart: Tensor  # E (u − v)²
    together: Tensor  # E (u + v)²
    product: Tensor  # E u v

    def affine(self, weight: float, bias: float) -> _Moments:
        """Return the moments after a linear layer whose weights and bias have these variances."""
        shares = (1, 1, 0, 4, 1)
        return _Moments(*(weight * m + share * bias for m, share in zip(self, shares, strict=True)))


def infinite_width_ntk(
    x1: Array,
    x2: Array | None = None,
    *,
    depth: int,
    activation: str = "cos",
    s: float | None = None,
    w_std: float = 1.0,
    b_std: float = 0.0,
) -> Any:
    """Compute the NTK of an infinitely wide network with one output, in closed form.

    Every layer computes z = w_std · h Wᵀ / √fan_in + b_std · b, with standard normal W and b, which
    are the parameters. Hidden layers give `activation(s * z)`.

    Args:
        x1: N points, of shape (N, d).
        x2: M points, of shape (M, d). None means x1.
        depth: The number of hidden layers.
        activation: `cos`, `sin` or `relu`.
        s: The frequency. By default it is 30 for `cos` and `sin`, and 1 for `relu`.
        w_std: The scale of the weights in the formula above.
        b_std: The scale of the biases. Zero means that there are none.

    Returns:
        The (N, M) kernel, as a tensor or a NumPy array as x1 is. It is computed in float64, and
        returned in float32 if the points are.

    >>> import torch
    >>> from ntkit import infinite_width_ntk
    >>> infinite_width_ntk(torch.ones(1, 4), depth=1, activation="relu").tolist()
    [[1.0]]
    """
    require_choice(_CALLER, "activation", activation, ("cos", "sin", "relu"))
    require_count(_CALLER, "depth", depth, least=0)
    s = ACTIVATIONS[activation].default_s if s is None else s
    require_number(_CALLER, "s", s)
    require_number(_CALLER, "w_std", w_std)
    require_number(_CALLER, "b_std", b_std, zero=True)
    left = _points(x1, "x1")
    right = left if x2 is None else _points(x2, "x2")
    if left.shape[1] != right.shape[1] or left.device != right.device:
        raise NTKValueError(
            f"{_CALLER}: x1 has {left.shape[1]} coordinates, on {left.device}, and x2 has "
            f"{right.shape[1]}, on {right.device}."
        )
    dtype = working_dtype(x for x in (left, right) if x.is_floating_point()) or torch.float64
    what = f"{_CALLER}: a {len(left):,} × {len(right):,} kernel"
    require_memory(len(left) * len(right) * dtype.itemsize, left.device, what, "Use fewer points.")

    result = torch.empty(len(left), len(right), dtype=dtype, device=left.device)
    rows, v = max(_BLOCK_ENTRIES // max(len(right), 1), 1), right.double()
    s, weight, bias = float(s), float(w_std) * float(w_std), float(b_std) * float(b_std)
    for u, block in zip(left.double().split(rows), result.split(rows), strict=True):
        moments = _of_inputs(u, v).affine(weight, bias)
        kernel = moments.product
        for _ in range(depth):
            scaled = moments.affine(s * s, 0.0)
            values, slopes = _relu(scaled) if activation == "relu" else _wave(scaled, activation)
            moments = values.affine(weight, bias)
            kernel = moments.product + weight * s * s * slopes * kernel
        if not block.copy_(kernel).isfinite().all():
            raise NTKValueError(f"{_CALLER}: the kernel overflows {dtype_name(dtype)}.")
    return like(result, x1)


def _points(given: Array, name: str) -> Tensor:
    x = as_tensor(given, _CALLER, name).detach()
    if x.ndim not in (1, 2) or 0 in x.shape[1:]:
        raise NTKValueError(f"{_CALLER}: {name} must have shape (N, d), not {tuple(x.shape)}.")
    require_finite(x, _CALLER, name)
    return x if x.ndim == 2 else x[:, None]


def _of_inputs(u: Tensor, v: Tensor) -> _Moments:
    apart, together = (
        torch.cdist(u, other, compute_mode="donot_use_mm_for_euclid_dist").square()
        for other in (v, -v)
    )
    squares = u.square().sum(1)[:, None], v.square().sum(1)[None]
    # Not u vᵀ, whose rounding would differ between the two triangles.
    return _Moments(*squares, apart, together, (together - apart) / 4).affine(1 / u.shape[1], 0.0)


def _wave(z: _Moments, activation: str) -> tuple[_Moments, Tensor]:
    """Return the moments after a cosine or sine, and the mean product of its derivatives."""
    near, far = torch.exp(-z.apart / 2), torch.exp(-z.together / 2)  # E cos(u ∓ v)
    not_near, not_far = -torch.expm1(-z.apart / 2), -torch.expm1(-z.together / 2)
    uneven = (torch.expm1(-z.left) - torch.expm1(-z.right)).square() / 2
    sines = [-torch.expm1(-2 * square) / 2 for square in (z.left, z.right)]  # E sin²
    even, odd = (near + far) / 2, torch.where(near + far > 1, not_far - not_near, near - far) / 2
    if activation == "cos":
        apart, together = not_near * not_far + uneven, (1 + near) * (1 + far) + uneven
        return _Moments(1 - sines[0], 1 - sines[1], apart, together, even), odd
    apart, together = not_near * (1 + far) - uneven, (1 + near) * not_far - uneven
    return _Moments(sines[0], sines[1], apart.clamp(min=0), together.clamp(min=0), odd), even


def _relu(z: _Moments) -> tuple[_Moments, Tensor]:
    lengths = z.left.sqrt(), z.right.sqrt()
    area, uneven = lengths[0] * lengths[1], (lengths[0] - lengths[1]).square()
    angle = 2 * torch.atan2(*((m - uneven).clamp(min=0).sqrt() for m in (z.apart, z.together)))
    sine, cosine = angle.sin(), angle.cos()
    product = area * (sine + (math.pi - angle) * cosine) / (2 * math.pi)
    bent = 2 * (angle / 2).sin().square() - (sine - angle * cosine) / math.pi
    apart = uneven / 2 + area * bent
    values = _Moments(z.left / 2, z.right / 2, apart, apart + 4 * product, product)
    return values, (math.pi - angle) / (2 * math.pi)
