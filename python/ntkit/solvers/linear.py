"""Solves linear systems whose matrix is a kernel plus a ridge."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import Array, like
from ntkit.errors import NTKValueError, require_count, require_number, warn
from ntkit.progress import Progress, ProgressOption, reporting, share_of
from ntkit.solvers.methods import Method, methods
from ntkit.solvers.operators import Symmetric, as_columns, as_operator
from ntkit.solvers.printing import described
from ntkit.solvers.protocol import Operator
from ntkit.solvers.stages import Stages

_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-6}
_MOST_DOUBT = 1e-3  # The share of a solution that rounding may decide.


class Solution(NamedTuple):
    """Holds the solution of a linear system, and says how good it is. `solve` returns it.

    Attributes:
        solution: α, shaped like y.
        residual: ‖(K + ridge I) α − y‖ / ‖y‖ in the worst column, for α as it is returned.
        converged: Whether the residual meets the tolerance, and rounding does not decide α.
    """

    solution: Any
    residual: float
    converged: bool

    def __repr__(self) -> str:
        return described(self, *self._fields)


def solve(
    kernel: Symmetric,
    y: Array,
    *,
    ridge: float = 0.0,
    tolerance: float | None = None,
    max_iterations: int = 1000,
    seed: int = 0,
    progress: ProgressOption = None,
) -> Solution:
    """Solve (K + ridge I) α = y, for a vector or a block of columns, with no hidden jitter.

    It works in float64. It factorises K, or the parameters' JᵀJ if that is smaller. If neither
    fits in the memory budget, or where that may be quicker, it uses conjugate gradients with a
    Nyström preconditioner.

    Args:
        kernel: A `Kernel`, or a positive semidefinite matrix.
        y: (rows,), or (rows, k) for k systems. For a `Kernel` of N samples with O outputs, it may
            also be one system's targets as the model gives them, (N, O).
        ridge: The number that is added to K's diagonal. A singular kernel needs a positive one.
        tolerance: The largest relative residual to accept; by default 1e-3 in float32 and 1e-6 in
            float64. If it is not met, `converged` is False and there is a warning.
        max_iterations: The most iterations of conjugate gradients.
        seed: The seed with which the preconditioner's columns are drawn.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.

    Returns:
        A named tuple of the `solution`, shaped like y and in the kernel's dtype; its relative
        `residual`; and whether it has `converged`.

    Raises:
        NTKError: If the system is singular, naming the cause.

    >>> import torch
    >>> from ntkit import solve
    >>> solve(torch.eye(2), torch.tensor([2.0, 4.0]), ridge=3).solution.tolist()
    [0.5, 1.0]
    """
    operator = as_operator(kernel, "solve")
    with operator.ranks.together():
        require_number("solve", "ridge", ridge, zero=True)
        require_number("solve", "tolerance", 1 if tolerance is None else tolerance)
        require_count("solve", "max_iterations", max_iterations)
        require_count("solve", "seed", seed, least=0)
    given, targets = as_columns(y, operator, "solve", "y")
    settings = given.shape[1:], targets.shape[1], ridge, tolerance, max_iterations, seed
    operator.ranks.require_same(
        settings, "solve: every rank must pass the same arguments and columns."
    )
    if ridge == 0 and (cause := operator.singular()):
        raise NTKValueError(
            f"solve: the kernel is singular, because {cause}. Pass a positive ridge."
        )

    goal = tolerance or _TOLERANCES[operator.dtype]
    with reporting(progress, "solve") as report:
        stages, how = Stages(report), (targets.shape[1], int(max_iterations), int(seed))
        for method in methods(operator, float(ridge), *how, stages, "solve"):
            heard = stages.take(0.9)
            result, residual, doubt = _solved(operator, targets, float(ridge), goal, method, heard)
            if residual <= goal:
                break
            del method
    if not (converged := residual <= goal):
        wider = ", or make the kernel in float64" if operator.dtype == torch.float32 else ""
        warn(
            f"solve: not converged: the relative residual is {residual:.1g}. Raise the ridge or "
            f"max_iterations{wider}."
        )
    elif not (converged := doubt <= max(goal, _MOST_DOUBT)):
        warn(
            "solve: not converged: the system is so ill-conditioned that rounding moves the "
            f"solution by about {doubt:.0e} of its size. Raise the ridge."
        )
    return Solution(like(result.reshape(given.shape), y), residual, converged)


def _solved(
    operator: Operator, y: Tensor, ridge: float, goal: float, method: Method, report: Progress
) -> tuple[Tensor, float, float]:
    """Return the solution, its worst relative residual, and for a direct method the share of it
    that a step of iterative refinement would change."""
    ranks, residual, doubt = operator.ranks, 0.0, 0.0

    def defect(found: Tensor, targets: Tensor) -> Tensor:
        return operator.times(found, torch.float64) + ridge * found - targets

    def worst_share(errors: Tensor, of: Tensor) -> float:
        sizes, norms = ranks.norms(errors), ranks.norms(of)
        return max(torch.where(norms > 0, sizes / norms, 0).tolist(), default=0.0)

    result = torch.empty(y.shape, dtype=operator.dtype, device=operator.device)
    # Each column takes some fifteen temporaries.
    width = max(operator.columns_that_fit(0.01) if y.shape[1] > 1 else 1, 1)
    groups = list(zip(y.split(width, 1), result.split(width, 1), strict=True))
    for done, (given, own) in enumerate(groups):
        targets = given.to(operator.device, torch.float64)
        # Each column is solved at a size near one, so that no square overflows or vanishes.
        sizes = torch.cat([targets.abs(), targets.new_zeros(1, targets.shape[1])]).amax(0).cpu()
        units = 2.0 ** torch.stack(ranks.gather(sizes)).amax(0).frexp().exponent.to(targets)
        found = method.solve(targets := targets / units, goal, share_of(report, done, len(groups)))
        if method.is_direct:
            doubt = max(doubt, worst_share(method.solve(defect(found, targets), goal, None), found))
        found = own.copy_(found * units).nan_to_num_(0, 0, 0).double() / units
        share = worst_share(defect(found, targets), targets)
        residual = max(residual, math.inf if math.isnan(share) else share)
    return result, residual, doubt
