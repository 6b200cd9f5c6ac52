"""Trains a network on the whole batch, with torch's mean squared error as the loss."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn


def loss_of(network: nn.Module, x: Tensor, y: Tensor) -> float:
    """Return the mean squared error on (x, y), or NaN if it is not finite."""
    loss = float(nn.functional.mse_loss(network(x).detach(), y))
    return loss if math.isfinite(loss) else math.nan


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def descend(
    network: nn.Module, x: Tensor, y: Tensor, optimiser: torch.optim.Optimizer, steps: int
) -> Iterator[int]:
    """Take `steps` steps of the optimiser, and after each yield how many have been taken."""
    for step in range(1, steps + 1):
        optimiser.zero_grad()
        nn.functional.mse_loss(network(x), y).backward()
        optimiser.step()
        yield step


def train_with_adam(network: nn.Module, x: Tensor, y: Tensor, steps: int, rate: float) -> None:
    """Train the network in place, by all the steps of `adam_steps`."""
    for _ in adam_steps(network, x, y, steps, rate):
        pass


def adam_steps(network: nn.Module, x: Tensor, y: Tensor, steps: int, rate: float) -> Iterator[int]:
    """Train the network in place with Adam, and after each step yield how many have been taken.

    The rate falls to zero along half a cosine, so that the final loss is no matter of luck.
    """
    optimiser = torch.optim.Adam(
        trainable(network), rate, fused=not any(p.is_complex() for p in trainable(network))
    )
    for step in descend(network, x, y, optimiser, steps):
        optimiser.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * step / steps)) / 2
        yield step
