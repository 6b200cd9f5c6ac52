"""Chooses among the ways to solve (K + ridge I) x = y, and sets each one up."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ntkit.errors import NTKValueError
from ntkit.progress import Progress
from ntkit.solvers.cholesky import Cholesky
from ntkit.solvers.conjugate_gradients import conjugate_gradients
from ntkit.solvers.parameter_side import ParameterSide, side_fits
from ntkit.solvers.protocol import Operator
from ntkit.solvers.stages import Stages

_ROOM = 1.15  # Matrices: the one that is factorised, and the panels.
_QUICK = 8192**3 / 3  # So many operations take seconds, and are spent without trying another way.
_WORTH_TRYING = 200  # Iterations that a factorisation must cost, for them to be tried first.
_MOST_REFINEMENTS = 8


class Method(NamedTuple):
    """Solves the system for float64 columns."""

    # It takes the columns, the relative residual that an iteration aims for, and a callback.
    solve: Callable[[Tensor, float, Progress], Tensor]
    is_direct: bool


def methods(
    operator: Operator,
    ridge: float,
    columns: int,
    iterations: int,
    seed: int,
    stages: Stages,
    caller: str,
) -> Iterator[Method]:
    """Yield the method that is likely to be quickest for so many columns. If the caller asks again,
    because that fell short, yield a surer one if there is any."""

    def iterative(most: int) -> Method:
        return Method(conjugate_gradients(operator, ridge, most, seed, stages.take(0.2)), False)

    by_rows = by_side = math.inf
    if operator.fits(_ROOM):
        by_rows = operator.size**2 * operator.entry_cost() / 2 + operator.size**3 / 3
    if ridge > 0 and operator.parameters and side_fits(operator, _ROOM):
        by_side = operator.parameter_gram_cost() + operator.parameters**3 / 3
    if (cost := min(by_rows, by_side)) == math.inf:
        yield iterative(iterations)
        return
    affordable = int(cost / max(operator.shared_product_cost() * columns, 1))
    if ridge > 0 and affordable >= _WORTH_TRYING and cost > _QUICK:
        yield iterative(min(iterations, affordable // 2))

    if by_side < by_rows:
        matrix = ParameterSide.of(operator, stages.take(0.8)).matrix
    else:
        matrix = operator.dense(stages.take(0.3) or False)
    noise = torch.finfo(torch.float64).eps * float(matrix.diagonal().abs().sum())
    cholesky = Cholesky(matrix)
    if all(operator.ranks.gather(cholesky.factorise(-ridge, stages.take(0.8)))):
        through = partial(_through_parameters, operator, cholesky, ridge)
        solve = through if by_side < by_rows else cholesky.solve
        yield Method(lambda targets, goal, report: solve(targets), True)
    elif by_rows == math.inf:
        del matrix, cholesky
        yield iterative(iterations)
    else:
        raise NTKValueError(
            f"{caller}: K + {ridge:g} I is not positive definite, to rounding. Pass a larger "
            f"ridge: in float64 a kernel needs up to about {100 * noise:.0e}."
        )


def _through_parameters(operator: Operator, cholesky: Cholesky, ridge: float, y: Tensor) -> Tensor:
    """Return (y − J w) / ridge, where (JᵀJ + ridge I) w = Jᵀy and `cholesky` is of that matrix.

    The difference cancels, and a small ridge magnifies what is left. So it is corrected along with
    w, and never formed afresh, which makes the residual as small as K's own factor would.
    """
    left, before = y.clone(), y.new_full((y.shape[1],), math.inf)
    w = y.new_zeros(operator.parameters or 0, y.shape[1])
    for _ in range(_MOST_REFINEMENTS):
        step = operator.ranks.from_first(cholesky.solve(operator.vjp(left) - ridge * w))
        sizes = operator.ranks.norms(change := operator.jvp(step))
        if not (better := sizes < before / 2).any():
            break
        left -= change.where(better, 0)
        w, before = w + step.where(better, 0), sizes.where(better, 0)
    return left / ridge
