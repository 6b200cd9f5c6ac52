"""Real training, on the whole batch and torch's mean squared error."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn


def loss_of(network: nn.Module, x: Tensor, y: Tensor) -> float:
    """NaN if it has diverged."""
    loss = float(nn.functional.mse_loss(network(x).detach(), y))
    return loss if math.isfinite(loss) else math.nan


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def descend(
    network: nn.Module, x: Tensor, y: Tensor, optimiser: torch.optim.Optimizer, steps: int
) -> Iterator[int]:
    """Gives the number of steps taken, after each."""
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        nn.functional.mse_loss(network(x), y).backward()
        optimiser.step()
        yield step


def train_with_adam(network: nn.Module, x: Tensor, y: Tensor, steps: int, rate: float) -> None:
    """The rate falls to zero along half a cosine, so that the last step is no matter of luck."""
    optimiser = torch.optim.Adam(
        trainable(network), rate, fused=not any(p.is_complex() for p in trainable(network))
    )
    for step in descend(network, x, y, optimiser, steps):
        optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
