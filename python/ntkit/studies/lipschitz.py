"""Measures empirical Lipschitz constants: the largest norm of a Jacobian by the input."""

import math

import torch
from torch import Tensor, nn

from ntkit.networks.activations import ACTIVATIONS
from ntkit.networks.mlp import MLP
from ntkit.solvers.eigh import eigvalsh

_JACOBIAN_ENTRIES = 2**22  # Held at once.


@torch.no_grad()
def of_layers(net: MLP, x: Tensor, wanted: range) -> list[float]:
    """Return the Lipschitz constants of the wanted layers' outputs. The first layer is number 0.

    The Jacobians are carried forward through the layers, with shape (samples, inputs, units).
    """
    layers = [layer for layer in net.layers if isinstance(layer, nn.Linear)]
    activation, largest = ACTIVATIONS[net.activation], dict.fromkeys(wanted, 0.0)
    first = layers[0].weight.T
    if len(first) > first.shape[1]:  # Rotating the input changes no norm, and leaves fewer rows.
        first = torch.linalg.qr(first.cpu()).R.to(first)
    widest = max(layer.out_features for layer in layers)
    for values in x.split(max(_JACOBIAN_ENTRIES // (len(first) * widest), 1)):
        jacobians = first.expand(len(values), -1, -1)
        for k, layer in enumerate(layers[: wanted.stop]):
            jacobians = jacobians @ layer.weight.T if k else jacobians
            if layer is not layers[-1]:
                arguments = net.s * layer(values)
                values = activation.value(arguments)
                jacobians = jacobians * (net.s * activation.slope(arguments, values))[:, None]
            if k in wanted:
                largest[k] = max(largest[k], _largest_norm(jacobians))
    return list(largest.values())


def of_output(model: nn.Module, x: Tensor) -> float | None:
    """Return the output's Lipschitz constant, or None if the model detaches its input."""
    x = x.clone().requires_grad_()
    rows = [
        torch.autograd.grad(output.sum(), x, retain_graph=True, allow_unused=True)[0]
        for output in model(x).T
    ]
    return None if any(row is None for row in rows) else _largest_norm(torch.stack(rows, 1))


def _largest_norm(jacobians: Tensor) -> float:
    """Return the largest spectral norm in a stack of matrices, from their smaller Grams."""
    wide = jacobians if jacobians.shape[1] <= jacobians.shape[2] else jacobians.mT
    return math.sqrt(max(float(eigvalsh(wide @ wide.mT)[:, -1].max()), 0.0))
