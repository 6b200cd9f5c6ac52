"""Finds where training ends by solving one linear system, which needs no eigenvectors."""

import math

import torch
from torch import Tensor

from ntkit.errors import NTKValueError
from ntkit.kernel.gram import Gram
from ntkit.solvers.methods import Method, methods
from ntkit.solvers.protocol import Operator
from ntkit.solvers.stages import Stages

_MOST_ITERATIONS = 1000
_MOST_REFINEMENTS = 6
_REDUCTION = 0.03  # Of the defect in each correction, which is enough to tell the error's size.


def regress(
    operator: Operator, gram: Gram, residual: Tensor, ridge: float, allowed: float, stages: Stages
) -> tuple[Tensor, Tensor]:
    """Return how far the outputs move, and an estimate of the error, as `Linearised.moves` does.
    `operator` is the kernel of `gram`'s right side. It stops once the error is within `allowed`."""
    if ridge == 0 and (cause := operator.singular()):
        raise NTKValueError(
            f"predict: the kernel is singular, because {cause}, and its eigenvectors do not fit in "
            "memory. Pass a positive ridge."
        )
    unit = float(residual.abs().max()) or 1.0  # So that no square overflows or vanishes.
    for method in methods(operator, ridge, 1, _MOST_ITERATIONS, 0, stages, "predict"):
        moves, errors = _refined(
            method, operator, gram, residual / unit, ridge, allowed / unit, stages
        )
        if float(errors.max()) <= allowed / unit:
            break
        del method
    return unit * moves, unit * errors


def _refined(
    method: Method,
    operator: Operator,
    gram: Gram,
    residual: Tensor,
    ridge: float,
    allowed: float,
    stages: Stages,
) -> tuple[Tensor, Tensor]:
    """Correct the solution until a correction hardly moves the outputs. The last one's effect is
    the estimate of the error, since a small defect says little about the test points."""
    rows, defect, before = len(residual), residual, math.inf
    coefficients = torch.zeros_like(residual)
    moves = residual.new_zeros(rows + (0 if gram.left is gram.right else gram.shape[0]), 1)
    for done in range(_MOST_REFINEMENTS):
        goal = _REDUCTION if done else min(allowed, _REDUCTION)
        step = method.solve(defect, goal, stages.take(0.7))
        change = operator.times(step, torch.float64)
        if gram.left is not gram.right:
            change = torch.cat([change, gram.matmul(step)])
        coefficients, moves = coefficients + step, moves + change
        last, defect = defect, residual - moves[:rows] - ridge * coefficients
        errors, size = change.abs(), float(change.abs().max())
        stalled = not method.is_direct and bool(defect.norm() > 0.5 * last.norm())
        if stalled:  # Then a small correction is no sign of a small error.
            errors[:rows] += defect.abs()
        if stalled or (done and size <= allowed) or not size < before:
            break
        before = size
    return moves, errors
