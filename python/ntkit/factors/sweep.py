"""Factors of a chain of layers in closed form: one pass forward and one back, with no graph."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ntkit.errors import NTKValueError, plural
from ntkit.factors.chain import Layer
from ntkit.factors.jacobian import Use
from ntkit.factors.parameters import Selection


class Arithmetic(Protocol):
    """What the sweep needs of a backend."""

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right.T`, in new, contiguous memory."""

    def activate(
        self, z: Tensor, bias: Tensor | None, activation: str, s: float
    ) -> tuple[Tensor, Tensor]:
        """`activation(s (z + bias))` and its derivative in z. May overwrite z."""


def numbers_per_sample(layers: Sequence[Layer]) -> int:
    """The most that the sweep holds at once: features, slopes and backprops."""
    return sum(2 * layer.fan_in + layers[-1].fan_out * layer.fan_out for layer in layers)


def as_rows(layers: Sequence[Layer], x: Tensor, name: str) -> Tensor:
    """x as (samples, features)."""
    wanted = layers[0].fan_in
    if x.ndim == 3 and len(x) == 1:
        x = x[0]
    elif x.ndim == 1 and wanted == 1:
        x = x.unsqueeze(1)
    if x.ndim != 2 or x.shape[1] != wanted:
        has = plural(x.shape[1], "feature") if x.ndim == 2 else f"shape {tuple(x.shape)}"
        raise NTKValueError(
            f"ntk: {name} has {has}, and the model takes {plural(wanted, 'feature')}: "
            f"shape (N, {wanted})."
        )
    return x


def sweep(
    layers: Sequence[Layer], x: Tensor, selection: Selection, arithmetic: Arithmetic
) -> tuple[list[tuple[Tensor, list[Use]]], Tensor]:
    """Each selected parameter with its use, and the output. x is kept, and sets the precision."""

    def values(parameter: Tensor) -> Tensor:
        return parameter.detach() if parameter.dtype == x.dtype else parameter.detach().to(x.dtype)

    weights = [values(layer.weight).T if layer.flipped else values(layer.weight) for layer in layers]
    features, slopes = [x], []
    for layer, weight in zip(layers, weights, strict=True):
        z = arithmetic.multiply(features[-1], weight)
        bias = None if layer.bias is None else values(layer.bias)
        if layer.activation is None:
            output = z if bias is None else z.add_(bias)
        else:
            s = 1.0 if layer.s is None else layer.s
            activated, slope = arithmetic.activate(z, bias, layer.activation, s)
            features.append(activated)
            slopes.append(slope)

    samples, outputs = output.shape
    backprops = torch.eye(outputs, dtype=x.dtype, device=x.device).expand(samples, -1, -1)
    found: list[tuple[Tensor, list[Use]]] = []
    for layer, weight in zip(reversed(layers), reversed(weights), strict=True):
        if layer.bias is not None and selection.includes(layer.bias):
            found.append((layer.bias, [Use(None, backprops)]))
        inputs = features.pop()
        if selection.includes(layer.weight):
            transposed = layer.fan_in > 1 and (layer.flipped or layer.fan_out == 1)
            found.append((layer.weight, [Use(inputs.unsqueeze(1), backprops, transposed)]))
        if not slopes:
            break
        slope = slopes.pop().unsqueeze(1)
        if layer.activation is None:  # The last layer, whose backprops are the identity.
            backprops = slope.mul_(weight) if outputs == 1 else (slope * weight).contiguous()
        else:
            pulled = arithmetic.multiply(backprops.flatten(0, 1), weight.T)
            backprops = pulled.view(samples, outputs, layer.fan_in).mul_(slope)
    return found[::-1], output
