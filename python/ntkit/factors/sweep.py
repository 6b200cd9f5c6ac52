"""Factors of an unmodified `MLP` in closed form: one pass forward and one back, with no graph."""

from typing import Protocol, TypeGuard, cast

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_state

from ntkit.errors import NTKValueError, plural
from ntkit.factors.jacobian import Use
from ntkit.factors.parameters import Selection
from ntkit.networks.activations import ACTIVATIONS
from ntkit.networks.mlp import MLP


class Arithmetic(Protocol):
    """What the sweep needs of a backend."""

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right.T`, in new, contiguous memory."""

    def activate(
        self, z: Tensor, bias: Tensor | None, activation: str, s: float
    ) -> tuple[Tensor, Tensor]:
        """`activation(s (z + bias))` and its derivative in z. May overwrite z."""


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_FORWARDS = {MLP: MLP.forward, nn.Linear: nn.Linear.forward}


def has_closed_form(model: object) -> TypeGuard[MLP]:
    """Whether `model` computes exactly what the sweep assumes. If not, its graph is read."""
    if type(model) is not MLP or any(getattr(module_state, f"_global{h}") for h in _HOOKS):
        return False
    if type(model.s) not in (int, float) or model.activation not in ACTIVATIONS:
        return False
    layers = _layers(model)
    if not layers or any(type(layer) is not nn.Linear for layer in layers):
        return False
    for module in (model, *layers):
        replaced = getattr(module.forward, "__func__", None) is not _FORWARDS[type(module)]
        if replaced or any(getattr(module, hooks) for hooks in _HOOKS):
            return False

    seen: set[int] = set()
    width = layers[0].weight.shape[-1]
    for layer in layers:
        weight, bias = layer.weight, layer.bias
        if weight.shape[1:] != (width,) or (bias is not None and bias.shape != weight.shape[:1]):
            return False
        width = len(weight)
        for parameter in (weight,) if bias is None else (weight, bias):
            if type(parameter) is not nn.Parameter or not parameter.is_floating_point():
                return False
            if parameter._backward_hooks or id(parameter) in seen:
                return False
            seen.add(id(parameter))
    return True


def sweep_size(model: MLP) -> tuple[int, int]:
    """The number of outputs, and how many numbers the sweep holds for each sample."""
    shapes = [layer.weight.shape for layer in _layers(model)]
    outputs = shapes[-1][0]
    backprops = [outputs * fan_out for fan_out, _ in shapes]
    return outputs, 2 * sum(fan_in for _, fan_in in shapes) + sum(backprops)


def as_rows(model: MLP, x: Tensor, name: str) -> Tensor:
    """x as (samples, features)."""
    wanted = _layers(model)[0].weight.shape[1]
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
    model: MLP, x: Tensor, selection: Selection, arithmetic: Arithmetic
) -> tuple[list[tuple[Tensor, list[Use]]], Tensor]:
    """Each selected parameter with its use, and the output. x is kept, and sets the precision."""
    layers = _layers(model)
    weights = [layer.weight.detach().to(x.dtype) for layer in layers]
    biases = [None if layer.bias is None else layer.bias.detach().to(x.dtype) for layer in layers]

    features, slopes = [x], []
    for weight, bias in zip(weights[:-1], biases, strict=False):
        z = arithmetic.multiply(features[-1], weight)
        values, slope = arithmetic.activate(z, bias, model.activation, model.s)
        features.append(values)
        slopes.append(slope)
    output = arithmetic.multiply(features[-1], weights[-1])
    if biases[-1] is not None:
        output += biases[-1]

    samples, outputs = output.shape
    backprops = torch.eye(outputs, dtype=x.dtype, device=x.device).expand(samples, -1, -1)
    found: list[tuple[Tensor, list[Use]]] = []
    for index in reversed(range(len(layers))):
        layer, weight = layers[index], weights[index]
        if layer.bias is not None and selection.includes(layer.bias):
            found.append((layer.bias, [Use(None, backprops)]))
        if selection.includes(layer.weight):
            row_vector = len(weight) == 1 and weight.shape[1] > 1
            found.append((layer.weight, [Use(features[index].unsqueeze(1), backprops, row_vector)]))
        if index == 0:
            break
        slope = slopes.pop().unsqueeze(1)
        if layer is layers[-1]:  # Its backprops are the identity.
            backprops = slope.mul_(weight) if outputs == 1 else (slope * weight).contiguous()
        else:
            pulled = arithmetic.multiply(backprops.flatten(0, 1), weight.T)
            backprops = pulled.unflatten(0, (samples, outputs)).mul_(slope)
    return found[::-1], output


def _layers(model: MLP) -> list[nn.Linear]:
    return cast(list[nn.Linear], list(model.layers))
