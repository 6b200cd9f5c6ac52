"""Applies a function of a kernel, such as its inverse, through its eigenpairs, or modes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ntkit.errors import warn
from ntkit.progress import Progress
from ntkit.solvers.eigh import eigh
from ntkit.solvers.tridiagonal import decompose

# The share of a result that rounding may decide without a warning, by the worst-case estimate.
_UNTOLD = {torch.float32: 1e-2, torch.float64: 1e-5}
_QUICK_ROWS = 2048  # More are diagonalised in steps, between which Ctrl-C is heard.


@dataclass(frozen=True)
class Modes:
    """Holds the eigenpairs of K + ridge I, in float64."""

    values: Tensor  # Ascending, and not negative.
    vectors: Tensor
    floor: float  # Rounding may have moved each eigenvalue by this much, whatever the ridge.
    dtype: torch.dtype  # Of K's entries.

    @staticmethod
    def of(matrix: Tensor, ridge: float, report: Progress = None, destroy: bool = False) -> "Modes":
        """Diagonalise K. That takes the memory of four float64 matrices, K's own included. Pass
        `destroy` for a contiguous float64 matrix that is no longer needed."""
        diagonal = matrix.diagonal().clone()
        if destroy and len(matrix) > _QUICK_ROWS:
            found = decompose(matrix, len(matrix), matrix[:, :0], report)
            values, vectors = found.values.flip(0), matrix.copy_(found.vectors.flip(1))
        else:
            values, vectors = eigh(matrix.double())
        floor = 0.0
        if len(values):
            solver = torch.finfo(torch.float64).eps * float(values[-1])
            entries = torch.finfo(matrix.dtype).eps * float(diagonal.max())
            floor = max((math.sqrt(len(values)) + 8) * max(solver, entries), -2 * float(values[0]))
        return Modes(values.clamp(min=0) + ridge, vectors, floor, matrix.dtype)

    def scale(self, weights: Tensor, columns: Tensor) -> Tensor:
        """Multiply each mode of `columns` by its weight. `weights` is (times, modes), and the
        result is (times, rows, columns)."""
        return (((columns.T @ self.vectors) * weights.unsqueeze(1)) @ self.vectors.T).mT

    def lost(self, weights: Tensor) -> Tensor:
        """Mark the weights that rounding decides: those of modes below the floor, unless a ridge or
        a finite time bounds them. Each weight is at most about 1 / λ."""
        return (self.values <= self.floor) & ~(weights * self.floor < 1)

    def trusted(self, weights: Tensor, caller: str, remedy: str) -> Tensor:
        """Return the weights with zeros for those that are `lost`, and warn if rounding matters.
        A matrix alone cannot tell a mode that rounding hides from one that is truly zero."""
        lost = self.lost(weights)
        if lost.any():
            self.warn_of(lost, caller, remedy)
        elif weights.numel() and (share := self.floor * float(weights.max())) > _UNTOLD[self.dtype]:
            warn(
                f"{caller}: the kernel is so ill-conditioned that rounding may move the result by "
                f"up to {share:.0e} of its size. Raise {remedy}"
                + (", or use float64." if self.dtype == torch.float32 else ".")
            )
        return weights.masked_fill(lost, 0)

    def inverse(self, caller: str, remedy: str) -> Tensor:
        """Return the weights of the pseudo-inverse, which is where gradient descent ends."""
        return self.trusted(1 / self.values, caller, remedy)

    def warn_of(self, lost: Tensor, caller: str, remedy: str) -> None:
        """Warn that the modes marked by `lost` are left out."""
        warn(
            f"{caller}: {int(lost.sum(-1).max()):,} of the kernel's {len(self.values):,} "
            f"eigenvalues are below the rounding floor, {self.floor:.0e}, so the result leaves "
            f"their modes out. Set {remedy} well above that, or centre and scale the inputs."
        )
