"""Solves the damped normal equations (JᵀJ + μ I) δ = −Jᵀr, for one μ after another."""

import math

import torch
from torch import Tensor

from ntkit.solvers.cholesky import Cholesky
from ntkit.solvers.conjugate_gradients import conjugate_gradients
from ntkit.solvers.parameter_side import side_fits
from ntkit.solvers.protocol import Operator
from ntkit.solvers.stages import Stages
from ntkit.training.search import Linear, Solve

_ROOM = 1.15  # Matrices: the one that is factorised, and the panels.
_MOST_ITERATIONS = 200
_SLACK = 0.03  # What an iteration may leave unsolved, of the residuals that J can reach.


def linear_system(operator: Operator, stages: Stages) -> Linear:
    """Form the smaller of JᵀJ and K, or neither if it exceeds the memory budget."""
    if side_fits(operator, _ROOM):
        return Direct(operator, operator.parameter_gram(stages.take(0.6))[0])
    if operator.fits(_ROOM):
        return Direct(operator, operator.dense(stages.take(0.6) or False))
    return MatrixFree(operator)


class Direct:
    """Holds JᵀJ, or else K, with which δ = −Jᵀ(K + μ I)⁻¹ r. Each μ costs one factorisation."""

    is_direct = True

    def __init__(self, operator: Operator, matrix: Tensor) -> None:
        self._operator, self._is_kernel = operator, len(matrix) == operator.size
        self.trace, self._cholesky = float(matrix.trace()), Cholesky(matrix)

    def jvp(self, tangents: Tensor) -> Tensor:
        return self._operator.jvp(tangents)

    def solver(self, ridge: float, stages: Stages) -> Solve | None:
        if not self._cholesky.factorise(-ridge, stages.take(0.5)):
            return None
        solve, vjp = self._cholesky.solve, self._operator.vjp
        return (lambda r: -vjp(solve(r))) if self._is_kernel else (lambda r: -solve(vjp(r)))


class MatrixFree:
    """Solves with K + μ I by preconditioned conjugate gradients, through the factors alone."""

    is_direct = False

    def __init__(self, operator: Operator) -> None:
        self._operator, self.trace = operator, float(operator.diagonal().sum())

    def jvp(self, tangents: Tensor) -> Tensor:
        return self._operator.jvp(tangents)

    def solver(self, ridge: float, stages: Stages) -> Solve | None:
        operator = self._operator
        iterate = conjugate_gradients(operator, ridge, _MOST_ITERATIONS, 0, stages.take(0.1))

        def solve(residual: Tensor) -> Tensor:
            # Near a minimum most of r is beyond J's reach. At least this share of it is not.
            reached = operator.vjp(residual).norm() / residual.norm() / math.sqrt(self.trace)
            tolerance = max(_SLACK * float(reached), torch.finfo(torch.float64).eps)
            return -operator.vjp(iterate(residual, tolerance, stages.take(0.5)))

        return solve
