"""Finds a step that lowers a sum of squares, by the method of Levenberg and Marquardt.

The damped step v minimises ‖r + J v‖² + μ‖v‖². The residual also bends along it, by
r(θ + d) − r − J d, and the same factorisation gives the step that allows for that bend. Doing so
once is geodesic acceleration (Transtrum and Sethna). Repeating it follows a curved valley much
further, and costs only an evaluation of the residuals each time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from torch import Tensor

from ntkit.solvers.stages import Stages

# Takes a change of the parameters, and gives the residuals there. Both are float64 columns.
Evaluate: TypeAlias = Callable[[Tensor], Tensor]
Solve: TypeAlias = Callable[[Tensor], Tensor]  # From residuals to their damped step.

# A damping is μ over the kernel's trace, so it does not depend on the residuals' scale.
FIRST_DAMPING = 1e-12
LEAST_DAMPING, MOST_DAMPING = 1e-17, 1.0  # Of those that are kept for the next step.
_HOPELESS = 1e20
_MOST_CORRECTIONS = 8
_WORTHWHILE = 0.02  # The share of the predicted decrease for which a correction is made.
_SHORTER = (1 / 2, 1 / 4, 1 / 8)  # Lengths that are tried before a new factorisation.
_UP, _JUMP = 2, 1e3  # The damping grows at least by the first, and for a bad trial by the second.
_DEAR = 30  # It grows by this after an iteration that fell short, as each try takes long.
_UNSEEN = 1e-15  # A smaller share of a float64 sum is rounding.


class Linear(Protocol):
    """Stands for the Jacobian J of the residuals."""

    trace: float  # Of J Jᵀ.
    is_direct: bool  # Whether a solve is cheap, once `solver` has returned.

    def jvp(self, tangents: Tensor) -> Tensor: ...

    def solver(self, ridge: float, stages: Stages) -> Solve | None:
        """Return r ↦ −(JᵀJ + ridge I)⁻¹ Jᵀr, or None if rounding leaves no such function."""


class Outcome(NamedTuple):
    """Holds the result of a search."""

    change: Tensor | None  # Of the parameters. None if nothing lowers the loss.
    damping: float  # For the next step.
    promised: float  # The largest decrease that the linearised residuals predicted.


def sum_of_squares(column: Tensor) -> float:
    """Return the loss of some residuals, which is infinite if they hold a NaN."""
    loss = float(column.square().sum())
    return math.inf if math.isnan(loss) else loss


def search(
    linear: Linear, evaluate: Evaluate, residual: Tensor, damping: float, stages: Stages
) -> Outcome:
    """Raise the damping until a step lowers the loss, or is too short to."""
    loss, promised, growth, first = sum_of_squares(residual), 0.0, 2.0 * _UP, damping
    while damping < _HOPELESS:
        ridge, excess = damping * linear.trace, 1.0 if linear.is_direct else _DEAR
        if (solve := linear.solver(ridge, stages)) is not None:
            step = solve(residual)
            image = linear.jvp(step)
            slope, curvature = -2 * float((residual * image).sum()), sum_of_squares(image)
            predicted, if_exact = slope - curvature, curvature + 2 * ridge * sum_of_squares(step)
            if predicted > if_exact / 2:  # Else rounding, or too few iterations, spoilt the solve.
                if predicted <= _UNSEEN * loss:
                    break
                promised = max(promised, predicted)
                bent, reached = _corrected(linear, solve, evaluate, residual, step, image)
                if reached < loss:
                    return _found(bent, damping * _factor(loss, reached, predicted), promised)
                for length in _SHORTER:
                    change = length * step + length**2 * (bent - step)
                    if (reached := sum_of_squares(evaluate(change))) < loss:
                        return _found(change, damping * _UP / length, promised)
                excess = min(math.sqrt(reached / loss), _JUMP)
            del solve
        damping, growth = damping * max(growth, excess), 2 * growth
    if first > FIRST_DAMPING:  # A step can also be too short for its gain to show.
        again = search(linear, evaluate, residual, FIRST_DAMPING, stages)
        return again._replace(promised=max(promised, again.promised))
    return Outcome(None, first, promised)


def _factor(loss: float, reached: float, predicted: float) -> float:
    """Return what a full step multiplies the damping by. This is Nielsen's rule, except that after
    a good step the damping falls as fast as the loss, which keeps convergence quadratic."""
    gain = min((loss - reached) / predicted, 1)
    factor = max(1 / 3, 1 - (2 * gain - 1) ** 3)
    return min(factor, reached / loss) if gain > 1 / 2 else factor


def _found(change: Tensor, damping: float, promised: float) -> Outcome:
    return Outcome(change, min(max(damping, LEAST_DAMPING), MOST_DAMPING), promised)


def _corrected(
    linear: Linear, solve: Solve, evaluate: Evaluate, residual: Tensor, step: Tensor, image: Tensor
) -> tuple[Tensor, float]:
    """Allow for the residuals' bend for as long as that helps. Return the step and its loss.
    `image` is J times `step`."""
    ideal = sum_of_squares(residual + image)
    worthwhile = _WORTHWHILE * (sum_of_squares(residual) - ideal)
    best, there = step, evaluate(step)
    least = sum_of_squares(there)
    for done in range(_MOST_CORRECTIONS if linear.is_direct else 0):
        if not ideal + min(worthwhile, ideal) < least < math.inf:
            break
        change = step + solve(there - residual - (linear.jvp(best) if done else image))
        there = evaluate(change)
        if not (gain := least - sum_of_squares(there)) > 0:
            break
        best, least = change, sum_of_squares(there)
        if gain < min(worthwhile, least):
            break
    return best, least
