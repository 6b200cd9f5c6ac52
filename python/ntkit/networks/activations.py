"""Defines the built-in activations and their derivatives."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


class Activation(NamedTuple):
    """Holds an activation function, its derivative and its default frequency."""

    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor, Tensor], Tensor]  # From the argument and the value.
    default_s: float = 1.0


# Near zero the derivative of sin(u)/u cancels, so the Taylor series is used there. At this radius
# the first term left out is below 1e-19.
_SINC_RADIUS = 0.5
_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(9)]
_SINC_SLOPE_SERIES = [2 * k * c for k, c in enumerate(_SINC_SERIES)][1:]


def _polynomial(coefficients: list[float], x: Tensor) -> Tensor:
    total = torch.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def _split_at_radius(u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a mask of the small entries, and u for the series and for the closed form. Each copy
    holds a harmless value where the other is used, so that no gradient is NaN."""
    small = u.abs() < _SINC_RADIUS
    return small, torch.where(small, u, 0.0), torch.where(small, 1.0, u)


def _gaussian(u: Tensor) -> Tensor:
    if has_torch_function_unary(u):  # One operation, to whatever traces the network.
        return handle_torch_function(_gaussian, (u,), u)
    return torch.exp(-u * u)


def _sinc(u: Tensor) -> Tensor:
    if has_torch_function_unary(u):
        return handle_torch_function(_sinc, (u,), u)
    small, near, far = _split_at_radius(u)
    return torch.where(small, _polynomial(_SINC_SERIES, near * near), torch.sin(far) / far)


def _sinc_slope(u: Tensor, value: Tensor) -> Tensor:
    small, near, far = _split_at_radius(u)
    series = near * _polynomial(_SINC_SLOPE_SERIES, near * near)
    return torch.where(small, series, (torch.cos(far) - value) / far)


ACTIVATIONS = {
    "cos": Activation(torch.cos, lambda u, _: -torch.sin(u), default_s=30.0),
    "sin": Activation(torch.sin, lambda u, _: torch.cos(u), default_s=30.0),
    "relu": Activation(torch.relu, lambda u, _: (u > 0).to(u.dtype)),
    "tanh": Activation(torch.tanh, lambda _, value: 1 - value * value),
    "gaussian": Activation(_gaussian, lambda u, value: -2 * u * value),
    "sinc": Activation(_sinc, _sinc_slope),
}
