"""Moves a linearised network's outputs along the kernel's modes, and measures the error of that.

Forming K = J Jᵀ squares J's condition number, so its small modes are partly rounding noise.
Products with J itself are more accurate. They correct the modes, or show that they cannot.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ntkit.kernel.gram import Gram
from ntkit.kernel.parameter_gram import flat_vjp
from ntkit.progress import Progress
from ntkit.solvers.modes import Modes
from ntkit.solvers.stages import Stages

_GAP = 1000  # A kernel of low rank has no eigenvalue within this factor above the floor.
_MOST_REFINEMENTS = 8
_PROBES = 4


def modes_of(matrix: Tensor, ridge: float, train: Gram, report: Progress) -> Modes:
    """Diagonalise K or JᵀJ, with a floor that also allows for the rounding of `train`'s factors.
    The matrix is destroyed."""
    modes = Modes.of(matrix, ridge, report, destroy=True)
    # Rounded factors lift an eigenvalue that is zero to about this.
    lifted = (4 * torch.finfo(train.left.dtype).eps) ** 2 * float((modes.values - ridge).sum())
    return replace(modes, floor=modes.floor + lifted)


@dataclass(frozen=True)
class Linearised:
    """Holds the training kernel, both as factors and as modes, and the test points' kernel."""

    train: Gram
    test: Gram | None
    modes: Modes
    ridge: float

    @staticmethod
    def of(gram: Gram, ridge: float, stages: Stages) -> "Linearised":
        """Diagonalise the kernel of `gram`'s right side. A different left side is the test set."""
        train = gram.between(gram.right)
        matrix = train.dense(progress=stages.take(0.1) or False)
        modes = modes_of(matrix, ridge, train, stages.take(0.9))
        return Linearised(train, None if gram.left is gram.right else gram, modes, ridge)

    def moves(
        self, weights: Tensor, residual: Tensor, limit: bool, negligible: float
    ) -> tuple[Tensor, Tensor]:
        """Return how far the outputs move, and an estimate of the error, which is zero if a warning
        has been given. Each is (training rows and then test rows, times).

        The move is K w(K) times `residual`, a column, and `weights` holds w at each time and mode.
        If `limit`, there is one time, and w(K) is the inverse of K + ridge I. The error is not
        measured if even its worst case is `negligible`.
        """
        modes, lost = self.modes, self.modes.lost(weights)
        floor = max(modes.floor, torch.finfo(self.train.left.dtype).eps * float(modes.values[-1]))
        size = float(residual.abs().max())
        if negligible == math.inf or floor * float(weights.max()) * size < negligible:
            moves = self._direct(weights, residual)
            return moves, torch.zeros_like(moves)
        if (reachable := self._without_null_part(residual)) is not None:
            residual, lost = reachable, self._hidden
        elif lost.any():
            modes.warn_of(lost, "predict", "ridge" if limit else "steps=None and a ridge")
            moves = self._direct(weights.masked_fill(lost, 0), residual)
            return moves, torch.zeros_like(moves)

        weights = weights.masked_fill(lost, 0)
        moves, errors = self._checked(weights, residual, limit, torch.float64)
        # The same problem at another scale, in the factors' precision, is rounded differently.
        scale = math.sqrt(0.5) / max(size, 1e-300)
        again, _ = self._checked(weights, scale * residual, limit, self.train.left.dtype)
        return moves, errors.abs() + (again / scale - moves).abs()

    @property
    def _hidden(self) -> Tensor:
        return self.modes.values - self.ridge <= self.modes.floor

    @property
    def _least(self) -> float:
        """The least eigenvalue that is not hidden."""
        return float((self.modes.values - self.ridge).masked_fill(self._hidden, math.inf).min())

    @property
    def _has_gap(self) -> bool:
        """Whether some modes are hidden, and all others are far above them."""
        return bool(self._hidden.any()) and self._least >= _GAP * self.modes.floor

    def _scale(self, weights: Tensor, columns: Tensor) -> Tensor:
        """Weigh the modes of one column for each time, or of each time's own column."""
        return self.modes.vectors @ (weights.T * (self.modes.vectors.T @ columns))

    def _push(self, coefficients: Tensor, dtype: torch.dtype) -> Tensor:
        """Multiply by the kernel of all points against the training points, through the factors."""
        grams = [self.train] if self.test is None else [self.train, self.test]
        return torch.cat([gram.matmul(coefficients.to(dtype)) for gram in grams]).double()

    def _direct(self, weights: Tensor, residual: Tensor) -> Tensor:
        fitted = self._scale(weights * (self.modes.values - self.ridge), residual)
        if self.test is None:
            return fitted
        return torch.cat([fitted, self.test.matmul(self._scale(weights, residual))])

    def _checked(
        self, weights: Tensor, residual: Tensor, limit: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Return the moves and their error, from the defect between the modes and the factors."""
        rows, coefficients = len(residual), self._scale(weights, residual)
        moves = self._push(coefficients, dtype)
        if not limit:
            fitted = self._scale(weights * self.modes.values, residual)
            defect, moves[:rows] = fitted - moves[:rows], fitted
            errors = self._push(self._scale(weights, defect), dtype)
            errors[:rows] -= defect
            return moves, errors

        def correction(coefficients: Tensor, fitted: Tensor) -> Tensor:
            return self._scale(weights, residual - fitted - self.ridge * coefficients)

        return self._refined(coefficients, moves, correction, dtype)

    def _refined(
        self,
        coefficients: Tensor,
        moves: Tensor,
        correction: Callable[[Tensor, Tensor], Tensor],
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """Refine the limit iteratively, and return its moves and their last change. `correction`
        takes the coefficients and the training rows' moves."""
        before = math.inf
        for _ in range(_MOST_REFINEMENTS):
            step = correction(coefficients, moves[: self.train.shape[0]])
            change = self._push(step, dtype)
            size = float(change.abs().max())
            if not size < before:
                break
            coefficients, moves, before = coefficients + step, moves + change, size
            if size <= 1e-13 * float(moves.abs().max()):
                break
        return moves, change

    def _without_null_part(self, residual: Tensor) -> Tensor | None:
        """Take away the residual's part in the modes below the floor, if Jᵀ takes it to zero. Then
        no training moves it, as with repeated points or too few parameters. Else give None."""
        if not self._has_gap:
            return None
        # The residual alone may have too little of a mode to show that it is real.
        parts = self._hidden_parts(torch.cat([residual, self._probes(seed=1)], 1))
        trace = (self.modes.values - self.ridge).sum()
        noise = 64 * torch.finfo(self.train.left.dtype).eps * trace.sqrt() * parts.norm(dim=0)
        # Each parameter is judged by the length of its own column of J.
        shares = (self._column_squares() / self._least).sqrt().clamp(max=1)
        for part, allowed in zip(parts.split(1, 1), noise, strict=True):
            if (flat_vjp(self.train, part)[:, 0].abs() > allowed * shares).any():
                return None
        return residual - parts[:, :1]

    def _inverse(self, columns: Tensor) -> Tensor:
        """Apply the pseudo-inverse, without the ridge."""
        values = self.modes.values - self.ridge
        return self._scale(torch.where(self._hidden, 0, 1 / values)[None], columns)

    def _hidden_parts(self, columns: Tensor) -> Tensor:
        """Take away from columns what K's modes above the floor hold of them."""
        parts = self._scale(self._hidden[None], columns)
        for _ in range(3):  # The eigenvectors hold a little of the other modes.
            parts -= self._inverse(self.train.matmul(parts))
        return parts

    def _column_squares(self) -> Tensor:
        """Estimate the squared length of each column of J."""
        return flat_vjp(self.train, self._probes(seed=0)).square().mean(1)

    def _probes(self, seed: int) -> Tensor:
        generator = torch.Generator("cpu").manual_seed(seed)
        drawn = torch.randn(self.train.shape[0], _PROBES, generator=generator, device="cpu")
        return drawn.to(self.modes.values)
