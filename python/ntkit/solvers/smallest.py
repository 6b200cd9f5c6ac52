"""Finds the smallest eigenvalue, with bounds on it. docs/precision.md gives the reasoning."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from ntkit.errors import NTKValueError, require_number
from ntkit.memory import format_bytes
from ntkit.progress import Progress, ProgressOption, reporting
from ntkit.ranks import ALONE
from ntkit.solvers import floor
from ntkit.solvers.cholesky import Cholesky
from ntkit.solvers.floor import Estimate, Rounding
from ntkit.solvers.inverse_lanczos import NARROWEST, bracket_by_lanczos
from ntkit.solvers.krylov import largest_pairs
from ntkit.solvers.operators import Symmetric, as_operator
from ntkit.solvers.protocol import Operator
from ntkit.solvers.stages import Stages
from ntkit.solvers.top import top_pairs

_ROOM = 1.15  # Matrices: K, and the factorisation's panels.
_WIDTH = 1e-6  # The relative width of the bracket to aim for.
_BLOCK, _ROUNDS = 4, 40
_FEW = 256  # So many rows are factorised again sooner than they are iterated on.
_PART = 2048  # Rows that bound λ_min, of a kernel that does not fit or would take long.


def min_eigenvalue(
    kernel: Symmetric, *, tolerance: float | None = None, progress: ProgressOption = None
) -> Estimate:
    """Find the smallest eigenvalue of a `Kernel` or a positive semidefinite matrix, with an
    interval that counts the rounding in the factors, in the sums and in the solver.

    It needs memory for one float64 matrix, and the time of two Cholesky factorisations. A zero by
    rank or by repeated points is found at once, at any size. Where rounding hides the value, or
    the matrix does not fit, `resolved` is False, `value` is NaN and `reason` gives the remedy.

    Args:
        kernel: A `Kernel`, best made with `dtype=torch.float64`, or a matrix.
        tolerance: The interval's width as a share of the value, before rounding widens it. By
            default it is 1e-6. From 1e-3 up, one factorisation is usually enough. The lower bound
            is then not proved, but fails with a probability below 1e-12.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.

    Returns:
        An `Estimate`, with `value`, `lower`, `upper`, `resolved` and `reason`. The value is found
        from above, so it lies nearer `upper` than `lower`, unless rounding sets the width.

    >>> import torch
    >>> from ntkit import min_eigenvalue
    >>> estimate = min_eigenvalue(torch.tensor([[2.0, 1.0], [1.0, 2.0]], dtype=torch.float64))
    >>> round(estimate.value, 9), estimate.lower < 1 < estimate.upper
    (1.0, True)
    """
    if tolerance is not None:
        require_number("min_eigenvalue", "tolerance", tolerance)
        if tolerance >= 1:
            raise NTKValueError(
                "min_eigenvalue: tolerance is a share of the value, and must be below 1, not "
                f"{tolerance}."
            )
    operator = as_operator(kernel, "min_eigenvalue")
    with reporting(progress, "min_eigenvalue") as report:
        return smallest(operator, "min_eigenvalue", float(tolerance or _WIDTH), report)[0]


def condition_number(kernel: Symmetric, *, progress: ProgressOption = None) -> Estimate:
    """Compute λ_max / λ_min of a `Kernel` or a positive semidefinite matrix, with its interval.

    Args:
        kernel: A `Kernel`, best made with `dtype=torch.float64`, or a matrix.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.

    Returns:
        An `Estimate`. It is resolved if `min_eigenvalue`'s is, and infinite if λ_min is zero.

    >>> import torch
    >>> from ntkit import condition_number
    >>> round(condition_number(torch.tensor([[2.0, 1.0], [1.0, 2.0]])).value, 4)
    3.0
    """
    operator = as_operator(kernel, "condition_number")
    with reporting(progress, "condition_number") as report:
        bottom, rounding = smallest(operator, "condition_number", report=Stages(report).take(0.85))
        if bottom.upper == 0:
            return Estimate(math.inf, math.inf, math.inf, True, bottom.reason)
        top, rounding = largest(operator, rounding)
        return floor.condition_number(top, rounding.bounds(top), bottom)


def largest(operator: Operator, rounding: Rounding) -> tuple[float, Rounding]:
    """Return λ_max, and `rounding` widened by that eigenpair's residual."""
    pair = top_pairs(operator, 1, tolerance=max(1e-9, 64 * torch.finfo(operator.dtype).eps))
    image = operator.times(pair.vectors, torch.float64)
    value = operator.ranks.inner(pair.vectors, image)[0]
    residual = float(operator.ranks.norms(image - value * pair.vectors))
    return float(value), replace(rounding, in_sums=rounding.in_sums + residual)


def smallest(
    operator: Operator, caller: str, width: float = _WIDTH, report: Progress = None
) -> tuple[Estimate, Rounding]:
    """Return the estimate of λ_min, and the rounding that its interval allows for."""
    if cause := operator.singular():
        if not operator.is_kernel and operator.fits(_ROOM):
            _bracket_of(operator.dense(), operator, 0.0, caller)  # It may be indefinite as well.
        return zero(cause), Rounding(0.0, 0.0)
    if operator.ranks.size > 1:
        raise NTKValueError(f"{caller}: the factorisation needs the whole kernel, without group=.")

    in_factors = operator.factor_error()
    fits = operator.fits(_ROOM)
    if not fits or (operator.is_kernel and operator.size > 4 * _PART):
        part, rounding = _from_a_part(operator, in_factors, caller)
        if not fits or part.upper <= rounding.bounds(rounding.floor)[1]:
            return part, rounding
    stages = Stages(report)
    matrix = operator.dense(stages.take(0.25) or False)
    low, high, rounding = _bracket_of(matrix, operator, in_factors, caller, width, stages.take(1))
    return _estimate_of(low, high, rounding, operator), rounding


def zero(cause: str) -> Estimate:
    return Estimate(0.0, 0.0, 0.0, True, cause)


def _estimate_of(low: float, high: float, rounding: Rounding, operator: Operator) -> Estimate:
    """Widen bounds on the computed matrix's λ_min into an estimate of the exact kernel's."""
    lower, upper = rounding.bounds(low)[0], rounding.bounds(high)[1]
    if low > rounding.floor:
        return Estimate(high, lower, upper, True, "")
    return Estimate(math.nan, lower, upper, False, why_hidden(operator, rounding))


def _from_a_part(operator: Operator, in_factors: float, caller: str) -> tuple[Estimate, Rounding]:
    """Bound λ_min from above by that of a principal submatrix, which cannot be smaller."""
    count = min(_PART, math.isqrt(operator.columns_that_fit(0.25) * operator.size))
    indices = operator.first_rows(count)  # On a grid they are neighbours, which bound it best.
    _, high, rounding = _bracket_of(
        operator.block(indices, square=True), operator, in_factors, caller
    )
    reason = (
        f"the float64 kernel needs {format_bytes(_ROOM * 8 * operator.size**2)}, more than the "
        f"memory budget, so the bound comes from {len(indices):,} rows; raise the budget"
    )
    reason = why_hidden(operator, rounding) if high <= rounding.floor else reason
    return Estimate(math.nan, 0.0, rounding.bounds(high)[1], False, reason), rounding


def _bracket_of(
    matrix: Tensor,
    operator: Operator,
    in_factors: float,
    caller: str,
    width: float = _WIDTH,
    report: Progress = None,
) -> tuple[float, float, Rounding]:
    """Return lower and upper bounds on the computed matrix's λ_min, and its rounding. The upper
    bound is the better estimate. The matrix is overwritten."""
    norm, trace = float(torch.linalg.matrix_norm(matrix)), float(matrix.diagonal().abs().sum())
    rounding = Rounding.of(len(matrix), norm, trace, torch.finfo(torch.float64).eps, in_factors)
    if not operator.is_kernel and operator.dtype == torch.float32:  # Its entries are rounded.
        entries = torch.finfo(torch.float32).eps * (8 * norm + trace)
        rounding = replace(rounding, in_sums=rounding.in_sums + entries)
    if norm == 0:
        return 0.0, 0.0, rounding

    high, cholesky = float(matrix.diagonal().min()), Cholesky(matrix)
    stages, loose = Stages(report), width >= NARROWEST and len(matrix) > _FEW
    if not cholesky.factorise(0.0, stages.take(0.75 if loose else 0.4)):
        if not operator.is_kernel and not cholesky.factorise(-2 * rounding.in_sums):
            raise NTKValueError(
                f"{caller}: the matrix has a negative eigenvalue that rounding cannot explain, so "
                "it is no kernel. Use ntkit.eigenvalues."
            )
        return 0.0, 0.0, rounding
    if loose:
        bracket = bracket_by_lanczos(cholesky.solve, matrix, width, stages.take(0.8))
        # Whether λ_min is above the floor must not depend on the width that was asked for.
        if bracket and not bracket[0] <= rounding.floor < bracket[1]:
            return (*bracket, rounding)
    bracket = _narrow(cholesky, matrix, high, min(width, _WIDTH), rounding, stages)
    return (*bracket, rounding)


def _narrow(
    cholesky: Cholesky,
    matrix: Tensor,
    high: float,
    width: float,
    rounding: Rounding,
    stages: Stages,
) -> tuple[float, float]:
    """Narrow the bounds on λ_min. Inverse iteration lowers the upper one, and a factorisation
    that succeeds just below it raises the lower one."""
    generator, low, rows = torch.Generator("cpu").manual_seed(0), 0.0, len(matrix)
    start = torch.randn(
        rows, min(_BLOCK, rows), generator=generator, dtype=torch.float64, device="cpu"
    ).to(matrix.device)
    for _ in range(_ROUNDS):
        stages.take(0.25)
        pairs = largest_pairs(
            cholesky.solve,
            start,
            1,
            max(width / 4, 1e-12),
            0.0,
            30 * _BLOCK,
            32 * _BLOCK,
            ALONE,
            _BLOCK,
        )
        inverse, residual = float(pairs.values[0]), float(pairs.residuals[0])
        high = min(high, low + 1 / inverse)
        wanted = max(width * high, 2 * rounding.in_sums)
        if high <= rounding.floor or high - low <= wanted:
            break
        shift = min(low + 1 / (inverse + residual), high - wanted / 2)
        # It fails if a smaller eigenvalue was missed.
        while shift > low and not cholesky.factorise(shift, stages.take(0.9)):
            high, shift = shift, low if shift - low <= wanted else (low + shift) / 2
        low = max(low, shift)
        if high - low <= wanted:
            break
    return low, max(high, low)


def why_hidden(operator: Operator, rounding: Rounding) -> str:
    """Say why an eigenvalue below the floor is not resolved, and what to do."""
    hidden = f"below the rounding floor, {rounding.floor:.1g}"
    single = operator.factor_dtype == torch.float32
    if single and not operator.is_kernel:
        return f"{hidden}, of float32 entries; pass a Kernel made with dtype=torch.float64"
    if single:
        return f"{hidden}, of float32 factors; make the Kernel with dtype=torch.float64"
    if rounding.in_factors**2 > rounding.in_sums:
        return (
            f"{hidden}, as the model amplifies rounding even in float64; use smaller weights or s"
        )
    return f"{hidden}, of float64; use fewer or better separated points, or a higher frequency s"
