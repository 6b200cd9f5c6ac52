"""Functions of a kernel, applied through its eigenpairs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ntkit.errors import warn
from ntkit.solvers.eigh import eigh


@dataclass(frozen=True)
class Modes:
    """The eigenpairs of K + ridge I, in float64."""

    values: Tensor  # Ascending, and not negative.
    vectors: Tensor
    floor: float  # Eigenvalues up to this are rounding noise.

    @staticmethod
    def of(matrix: Tensor, ridge: float) -> "Modes":
        values, vectors = eigh(matrix.double())
        largest = float(values[-1]) if len(values) else 0.0
        floor = torch.finfo(matrix.dtype).eps * (math.sqrt(len(values)) + 8) * largest
        return Modes(values.clamp(min=0) + ridge, vectors, floor if ridge == 0 else 0.0)

    def scale(self, weights: Tensor, columns: Tensor) -> Tensor:
        """(times, rows, columns): each mode of `columns` times its weight, (times, modes)."""
        return self.vectors @ (weights.unsqueeze(2) * (self.vectors.T @ columns))

    def inverse(self, caller: str, remedy: str) -> Tensor:
        """The weights of the pseudo-inverse, which is where gradient descent ends."""
        kept = self.values > self.floor
        # A kernel of low rank has a gap above the floor. A smooth one just runs into it.
        if not kept.all() and (self.values[kept][:1] < 1000 * self.floor).any():
            warn(
                f"{caller}: {int((~kept).sum()):,} of the kernel's {len(kept):,} eigenvalues are "
                f"below the rounding floor, so the limit leaves their modes out. Set {remedy} to "
                "decide."
            )
        return torch.where(kept, 1 / self.values, 0.0)
