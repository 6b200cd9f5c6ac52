"""Measures how much a kernel or a signal has at each frequency, with waves on their points."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ntkit.kernel.operator import Kernel

_MOST_AXES, _MOST_FREQUENCIES = 8, 24


def points_per_axis(x: Tensor) -> float:
    """Count the points along a grid's finest axis. Scattered points count as a square grid."""
    distinct = [len(column.unique()) for column in x.T]
    return max(distinct) if math.prod(distinct) <= len(x) else len(x) ** (1 / x.shape[1])


class Waves(NamedTuple):
    cycles: list[int]  # Across the points' extent, up to the most that they can show.
    vectors: Tensor  # (points, frequencies, axes × 2), with unit norm at each frequency.

    @staticmethod
    def on(x: Tensor) -> "Waves":
        """Make cosines and sines along each axis of the points x.

        A Hann window keeps the far larger response at low frequencies out of the high ones.
        """
        most = max(int(points_per_axis(x) / 2), 2)
        cycles = [0, *np.unique(np.geomspace(1, most, _MOST_FREQUENCIES).round().astype(int))]
        axes = x[:, :_MOST_AXES]
        low, high = axes.aminmax(dim=0)
        places = (axes - low) / torch.where(high > low, high - low, 1.0)
        margin = 1 / (2 * most)  # So that the outermost points have some weight.
        window = torch.sin(math.pi * (places + margin) / (1 + 2 * margin)).square()[:, None]
        phases = 2 * math.pi * x.new_tensor(cycles)[:, None] * places[:, None]
        vectors = torch.cat([window * phases.cos(), window * phases.sin()], 2)
        return Waves([int(k) for k in cycles], vectors / vectors.square().sum((0, 2), True).sqrt())

    def response(self, kernel: Kernel | Tensor) -> list[float]:
        """Return vᵀ K v for each frequency's waves v. Gradient descent learns v at that rate."""
        images = (kernel @ self.vectors.flatten(1)).view_as(self.vectors)
        return (images * self.vectors).sum((0, 2)).tolist()

    def power(self, y: Tensor) -> list[float]:
        amounts = torch.einsum("nfa,nc->fac", self.vectors, y - y.mean(0))
        return amounts.square().sum((1, 2)).tolist()
