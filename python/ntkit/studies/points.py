"""Supplies the points that a study runs on, which are drawn at random or are the user's own."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ntkit.arrays import Array, as_tensor, require_finite
from ntkit.errors import NTKValueError, require_choice, require_count
from ntkit.memory import require_memory
from ntkit.networks.coordinates import grid

DRAWN = ("gaussian", "sphere", "grid")


def as_points(given: Array, caller: str, name: str) -> Tensor:
    """Check the user's points, and copy them to a float64 matrix on the CPU, one point a row."""
    x = as_tensor(given, caller, name).detach()
    if x.ndim not in (1, 2) or x.numel() == 0:
        raise NTKValueError(
            f"{caller}: {name} must have one point a row, not shape {tuple(x.shape)}."
        )
    require_finite(x, caller, name)
    with torch.inference_mode(False):
        return x.reshape(len(x), -1).to("cpu", torch.float64, copy=True)


def as_signal(x: Array, y: Array, caller: str) -> tuple[Tensor, Tensor]:
    points, values = as_points(x, caller, "x"), as_points(y, caller, "y")
    if len(points) != len(values):
        raise NTKValueError(f"{caller}: x has {len(points):,} rows and y has {len(values):,}.")
    return points, values


@dataclass(frozen=True)
class Population:
    kind: str  # `gaussian`, `sphere`, `grid` or `given`.
    dimension: int
    given: Tensor | None = None

    @staticmethod
    def of(caller: str, data: str | Array, input_dim: int | None, default_dim: int) -> "Population":
        if input_dim is not None:
            require_count(caller, "input_dim", input_dim)
        if isinstance(data, str):
            require_choice(caller, "data", data, DRAWN)
            return Population(data, int(input_dim or (2 if data == "grid" else default_dim)))
        given = as_points(data, caller, "data")
        if input_dim not in (None, given.shape[1]):
            raise NTKValueError(
                f"{caller}: input_dim is {input_dim}, and the data's is {given.shape[1]}."
            )
        return Population("given", given.shape[1], given)

    @property
    def needs_bias(self) -> bool:
        """Tell whether x and −x may both occur. A network with no biases can confuse the two."""
        return self.kind in ("grid", "given")

    def sizes(self, caller: str, wanted: list[int]) -> list[int]:
        """Check the wanted numbers of points. For a grid, round each to that of a whole grid."""
        if self.given is not None and max(wanted) > len(self.given):
            raise NTKValueError(
                f"{caller}: samples goes up to {max(wanted):,}, and the data has only "
                f"{len(self.given):,} points."
            )
        sizes = wanted
        if self.kind == "grid":
            if min(map(self._side, wanted)) < 2:
                raise NTKValueError(
                    f"{caller}: a grid in {self.dimension} dimensions needs 2^{self.dimension} "
                    f"points, and samples starts at {min(wanted):,}."
                )
            sizes = sorted({self._side(n) ** self.dimension for n in wanted})
        n = sizes[-1]
        what = f"{caller}: the kernel of {n:,} points"
        need = 8 * n * (n + self.dimension)
        require_memory(need, torch.device("cpu"), what, "Use fewer samples.")
        return sizes

    def fitting(self, sizes: list[int]) -> list[int]:
        """Scale a study's default sizes down, so that the largest fits the user's data."""
        if self.given is None or max(sizes) <= len(self.given):
            return sizes
        return sorted({max(n * len(self.given) // max(sizes), 1) for n in sizes})

    def usable(self, sizes: list[int]) -> list[int]:
        """Cap a study's default sizes at the user's data, and drop those too small for a grid."""
        if self.given is not None:
            return [min(n, len(self.given)) for n in sizes]
        return [n for n in sizes if self.kind != "grid" or self._side(n) > 1] or sizes

    def draw(self, n: int, *seeds: int) -> Tensor:
        # Not torch's generator, with which one seed would make the points equal to the weights.
        generator = np.random.default_rng([n, *seeds])
        if self.given is not None:
            return self.given[np.sort(generator.choice(len(self.given), n, replace=False))]
        if self.kind == "grid":
            return grid(*[self._side(n)] * self.dimension, dtype=torch.float64)
        x = torch.from_numpy(generator.standard_normal((n, self.dimension)))
        if self.kind == "sphere":  # Of the Gaussian points' usual length.
            x *= math.sqrt(self.dimension) / x.norm(dim=1, keepdim=True)
        return x

    def _side(self, n: int) -> int:
        return round(n ** (1 / self.dimension))
