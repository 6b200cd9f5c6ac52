"""Fits labels without training, by a network of twice the width: (f(θ + εδ) − f(θ)) / ε."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ntkit.kernel.operator import Kernel
from ntkit.networks.factories import copy_of
from ntkit.networks.mlp import MLP
from ntkit.solvers.modes import Modes
from ntkit.studies.descent import trainable


def direction(
    network: nn.Module, x: Tensor, y: Tensor, kernel: Kernel
) -> tuple[list[Tensor], float]:
    """Solve J δ = y by least squares. Return δ, a tensor per parameter, and ‖J δ − y‖ / ‖y‖."""
    modes = Modes.of(kernel.dense(), 0.0)
    weights = torch.where(modes.values > modes.floor, 1 / modes.values, 0.0)
    alpha = modes.scale(weights[None], y.reshape(-1, 1)).flatten()
    delta = torch.autograd.grad(
        network(x), trainable(network), alpha.view_as(y), materialize_grads=True
    )
    return list(delta), float((kernel @ alpha - y.flatten()).norm() / y.norm())


class Difference(nn.Module):
    """Computes (moved(x) − still(x)) / ε, for networks whose layers cannot be merged into one."""

    def __init__(self, moved: nn.Module, still: nn.Module, epsilon: float) -> None:
        super().__init__()
        self.moved, self.still, self.epsilon = moved, still, epsilon

    def forward(self, x: Tensor) -> Tensor:
        return (self.moved(x) - self.still(x)) / self.epsilon


@torch.no_grad()
def doubled(network: nn.Module, delta: Sequence[Tensor], epsilon: float) -> nn.Module:
    """Build the network that computes (f(θ + εδ) − f(θ)) / ε.

    For an `MLP` it is an `MLP` of twice the width, whose hidden weights are block diagonal.
    """
    moved = copy_of(network)
    for parameter, step in zip(trainable(moved), delta, strict=True):
        parameter.add_(step, alpha=epsilon)
    if not isinstance(network, MLP) or len(network.layers) == 1:
        return Difference(moved, copy_of(network), epsilon)

    ours, theirs = moved.state_dict(), network.state_dict()
    last, state = f"layers.{len(network.layers) - 1}.", {}
    for name, one in ours.items():
        other, is_bias = theirs[name], one.ndim == 1
        if name.startswith(last):
            state[name] = (one - other if is_bias else torch.cat([one, -other], 1)) / epsilon
        elif is_bias or name.startswith("layers.0."):
            state[name] = torch.cat([one, other])
        else:
            state[name] = torch.block_diag(one, other)
    weights = [value for value in state.values() if value.ndim == 2]
    widths = [weights[0].shape[1], *map(len, weights)]
    bias = len(state) > len(weights)
    wide = MLP(widths, network.activation, network.s, bias=bias, dtype=torch.float64)
    wide.load_state_dict(state)
    return wide.to(weights[0].device)
