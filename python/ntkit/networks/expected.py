"""Computes the mean kernel of an `MLP` over its random initialisation, in closed form.

Layer l adds (F F'ᵀ + 1) ∘ (G G'ᵀ) to the kernel. Replacing each Gram by its mean gives a recursion
over the layers. With n units below, weights of variance v, and preactivations z and z',

    K ← n · E φ(sz) φ(sz') + 1 + n v s² · E φ'(sz) φ'(sz') · K,

where the 1 is a bias's. Each periodic layer magnifies a difference between z and z' by about s, so
the recursion carries E (z − z')² and E (z + z')² themselves, and never subtracts covariances.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import Array, as_tensor, dtype_name, like, require_finite, working_dtype
from ntkit.errors import NTKTypeError, NTKValueError, require_choice, require_count, require_number
from ntkit.memory import require_memory
from ntkit.networks.activations import ACTIVATIONS
from ntkit.networks.initialisations import INITIALISATIONS, weight_variance

CLOSED_FORMS = ("cos", "sin", "relu")
_CALLER = "expected_ntk"
_BLOCK_ENTRIES = 2**16


class _Four(NamedTuple):
    """Holds one statistic of u − v, u + v, 2u and 2v, for a unit's values u and v at two points."""

    minus: Tensor  # (rows, columns)
    plus: Tensor  # (rows, columns)
    left: Tensor  # (rows, 1)
    right: Tensor  # (1, columns)

    def times(self, factor: float) -> _Four:
        return _Four(*(factor * entry for entry in self))


# A bias is the same at both points, so it cancels in u − v and counts twice in the other three.
_BIAS_COUNTS = (0, 2, 2, 2)


def expected_ntk(
    x1: Array,
    x2: Array | None = None,
    *,
    widths: Sequence[int],
    activation: str = "cos",
    s: float | None = None,
    init: str = "siren",
    bias: bool = True,
) -> Any:
    """Return the mean of `ntk(MLP(widths, activation, s, init, bias, seed), x1, x2)` over seeds.

    For `cos` and `sin` it is exact with one hidden layer. With more, its error falls as one over
    the hidden widths. For `relu` it also takes uniform weights and biases as normal ones of the
    same variance, which costs a few percent where the points have few coordinates.

    Args:
        x1, x2: The points, of shapes (N, d) and (M, d). None means x1.
        widths: The input dimension d, each hidden width, and the number of outputs.
        activation: `cos`, `sin` or `relu`.
        s: The frequency. By default it is 30 for `cos` and `sin`, and 1 for `relu`.
        init: `siren`, `he`, `lecun` or `unit`, as for `MLP`.
        bias: Whether the layers have biases.

    Returns:
        The (N, M) kernel, as a tensor or a NumPy array as x1 is. It is computed in float64, and
        returned in float32 if the points are. With several outputs, each has this mean kernel,
        and the mean between two outputs is zero.

    >>> import torch
    >>> from ntkit import expected_ntk
    >>> x = torch.ones(1, 4)
    >>> expected_ntk(x, widths=[4, 10, 1], activation="relu", init="he", bias=False).tolist()
    [[14.0]]
    """
    require_choice(_CALLER, "activation", activation, CLOSED_FORMS)
    require_choice(_CALLER, "init", init, INITIALISATIONS)
    s = ACTIVATIONS[activation].default_s if s is None else s
    require_number(_CALLER, "s", s)
    sizes = _checked_widths(widths)
    left = _checked_points(x1, "x1", sizes[0])
    right = left if x2 is None else _checked_points(x2, "x2", sizes[0])
    if left.device != right.device:
        raise NTKValueError(f"{_CALLER}: x1 is on {left.device}, and x2 is on {right.device}.")
    dtype = working_dtype(x for x in (left, right) if x.is_floating_point()) or torch.float64
    what = f"{_CALLER}: a {len(left):,} × {len(right):,} kernel"
    require_memory(len(left) * len(right) * dtype.itemsize, left.device, what, "Use fewer points.")

    result = torch.empty(len(left), len(right), dtype=dtype, device=left.device)
    left, right, step = left.double(), right.double(), max(_BLOCK_ENTRIES // max(len(right), 1), 1)
    for start in range(0, len(left), step):
        rows, first = slice(start, start + step), start if x2 is None else 0
        block = _block(left[rows], right[first:], sizes, activation, float(s), init, bool(bias))
        if x2 is None:  # Only the upper triangle is computed, so the result is exactly symmetric.
            corner = block[:, : len(block)]
            corner.copy_(corner.triu() + corner.triu(1).T)
            result[first:, rows] = block.T
        result[rows, first:] = block
        if not result[rows, first:].isfinite().all():
            raise NTKValueError(f"{_CALLER}: the kernel overflows {dtype_name(dtype)}.")
    return like(result, x1)


def _checked_widths(widths: Any) -> list[int]:
    try:
        sizes = list(widths.tolist() if hasattr(widths, "tolist") else widths)
    except TypeError:
        raise NTKTypeError(
            f"{_CALLER}: widths must be a list, such as [2, 256, 1], not {widths!r}."
        ) from None
    for size in sizes:
        require_count(_CALLER, "each of widths", size)
    if len(sizes) < 2:
        raise NTKValueError(
            f"{_CALLER}: widths must include the input's and the output's, and it is {sizes}."
        )
    return [int(size) for size in sizes]


def _checked_points(given: Array, name: str, dimension: int) -> Tensor:
    x = as_tensor(given, _CALLER, name).detach()
    x = x[:, None] if x.ndim == 1 and dimension == 1 else x
    if x.shape[1:] != (dimension,):
        raise NTKValueError(
            f"{_CALLER}: widths starts with the input dimension, {dimension}, so {name} must have "
            f"shape (N, {dimension}), not {tuple(x.shape)}."
        )
    require_finite(x, _CALLER, name)
    return x


def _block(
    x1: Tensor, x2: Tensor, widths: list[int], activation: str, s: float, init: str, bias: bool
) -> Tensor:
    """Run the recursion for every pair of a row of x1 and a row of x2."""
    kernel = x1 @ x2.T + float(bias)
    norms = _squared_norms(x1, x2)  # Of the features below the current layer.
    for depth, (fan_in, units) in enumerate(pairwise(widths[:-1])):
        # The mean squares of s times the weights' share of the preactivations, and s times the
        # bias's largest value.
        squares = norms.times(s * s * weight_variance(init, fan_in, s, first=depth == 0))
        reach = s / math.sqrt(fan_in) if bias else 0.0
        if activation == "relu":
            variance = reach * reach / 3
            biased = (m + k * k * variance for m, k in zip(squares, _BIAS_COUNTS, strict=True))
            values, product, slopes = _through_relu(_Four(*biased))
        else:
            if init == "siren" and depth == 0:
                gaps = _uniform_gaps(x1 * (s / fan_in), x2 * (s / fan_in))
            else:  # Normal weights give normal sums, and so nearly do many uniform ones.
                gaps = _Four(*(-torch.expm1(-m / 2) for m in squares))
            values, product, slopes = _through_wave(_with_bias(gaps, reach), activation)
        gain = units * s * s * weight_variance(init, units, s, first=False)
        kernel = units * product + float(bias) + gain * slopes * kernel
        norms = values.times(units)
    return kernel


def _squared_norms(x1: Tensor, x2: Tensor) -> _Four:
    direct = "donot_use_mm_for_euclid_dist"
    minus, plus = (torch.cdist(x1, other, compute_mode=direct).square() for other in (x2, -x2))
    return _Four(minus, plus, 4 * x1.square().sum(1)[:, None], 4 * x2.square().sum(1)[None])


def _uniform_gaps(x1: Tensor, x2: Tensor) -> _Four:
    """Return 1 − E cos(w · t) for weights w uniform in ±1. The mean is a product of sincs."""
    means = [x1.new_ones(())] * 4
    for u, v in zip(x1.T[:, :, None], x2.T[:, None], strict=True):
        arguments = (u - v, u + v, 2 * u, 2 * v)
        means = [
            mean * torch.where(t == 0, 1.0, t.sin() / t)
            for mean, t in zip(means, arguments, strict=True)
        ]
    return _Four(*(1 - mean for mean in means))


def _with_bias(gaps: _Four, reach: float) -> _Four:
    """Add a bias that is uniform in ±reach, which multiplies each mean cosine by a sinc."""
    factors = (math.sin(k * reach) / (k * reach) if k * reach else 1.0 for k in _BIAS_COUNTS)
    return _Four(*(gap * c + (1 - c) for gap, c in zip(gaps, factors, strict=True)))


def _through_wave(gaps: _Four, activation: str) -> tuple[_Four, Tensor, Tensor]:
    """Take 1 − E cos of the arguments through a cosine or a sine.

    Returns the values' mean squares, the values' mean product, and the slopes' mean product.
    """
    sines = (gaps.plus - gaps.minus) / 2  # E sin u sin v
    cosines = 1 - (gaps.plus + gaps.minus) / 2  # E cos u cos v
    both = (gaps.left + gaps.right) / 2  # E sin² u + E sin² v
    # Where u = ±v, the values are equal or opposite. No rounding may be left there to magnify.
    equal, opposite = gaps.minus == 0, gaps.plus == 0
    if activation == "cos":
        minus = (gaps.plus - both + gaps.minus).clamp(min=0).masked_fill(equal | opposite, 0)
        values = _Four(minus, 2 - both + 2 * cosines, 4 - 2 * gaps.left, 4 - 2 * gaps.right)
        return values, cosines, sines
    minus = (both - gaps.plus + gaps.minus).clamp(min=0).masked_fill(equal, 0)
    plus = (both - gaps.minus + gaps.plus).clamp(min=0).masked_fill(opposite, 0)
    return _Four(minus, plus, 2 * gaps.left, 2 * gaps.right), sines, cosines


def _through_relu(squares: _Four) -> tuple[_Four, Tensor, Tensor]:
    """Take normal arguments' mean squares through a ReLU, with results as `_through_wave`'s.

    The means are Cho and Saul's arc-cosine kernels, of the angle between the two arguments.
    """
    a, b = squares.left.sqrt() / 2, squares.right.sqrt() / 2  # The standard deviations.
    unequal = (a - b).square()
    across, along = ((m - unequal).clamp(min=0).sqrt() for m in (squares.minus, squares.plus))
    angle = 2 * torch.atan2(across, along)
    overlap = angle.sin() / math.pi + (1 - angle / math.pi) * angle.cos()  # From 1 down to 0.
    minus = unequal / 2 + a * b * (1 - overlap).clamp(min=0)
    product = a * b * overlap / 2
    values = _Four(minus, minus + 4 * product, squares.left / 2, squares.right / 2)
    return values, product, (1 - angle / math.pi) / 2
