"""Linear systems with a kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import Array, as_tensor, like, require_finite
from ntkit.errors import NTKValueError, require_count, require_number, warn
from ntkit.solvers.cholesky import Cholesky
from ntkit.solvers.conjugate_gradients import conjugate_gradients
from ntkit.solvers.operators import Symmetric, as_operator
from ntkit.solvers.protocol import Operator

_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-6}
_WORTH_TRYING = 200  # Iterations that a factorisation must cost, for them to be tried first.


class Solution(NamedTuple):
    solution: Any  # Shaped like y.
    residual: float  # ‖(K + ridge I) α − y‖ / ‖y‖, in the worst column, of α as it is given.
    converged: bool


def solve(
    kernel: Symmetric,
    y: Array,
    *,
    ridge: float = 0.0,
    tolerance: float | None = None,
    max_iterations: int = 1000,
    seed: int = 0,
) -> Solution:
    """Solves (K + ridge I) α = y, for a vector or a block of columns. Nothing is added to `ridge`.

    It works in float64: by Cholesky if K fits in the memory budget, and otherwise, or where that
    may be quicker, by conjugate gradients with a Nyström preconditioner.

    Args:
        tolerance: For the relative residual; by default 1e-3 in float32 and 1e-6 in float64. If it
            is not met, `converged` is False and there is a warning.

    Raises:
        NTKError: If the system is singular, naming the cause.

    >>> solve(torch.eye(2), torch.tensor([2.0, 4.0]), ridge=3).solution.tolist()
    [0.5, 1.0]
    """
    operator = as_operator(kernel, "solve")
    with operator.ranks.together():
        require_number("solve", "ridge", ridge, zero=True)
        require_number("solve", "tolerance", 1 if tolerance is None else tolerance)
        require_count("solve", "max_iterations", max_iterations)
        require_count("solve", "seed", seed, least=0)
        given, rows = as_tensor(y, "solve", "y").detach(), operator.rows.stop - operator.rows.start
        if given.ndim not in (1, 2) or len(given) != rows:
            raise NTKValueError(
                f"solve: y has shape {tuple(given.shape)}, and must be ({rows},) or ({rows}, k)."
            )
        require_finite(given, "solve", "y")
    settings = given.shape[1:], ridge, tolerance, max_iterations, seed
    operator.ranks.require_same(
        settings, "solve: every rank must pass the same arguments and columns."
    )
    if ridge == 0 and (cause := operator.singular()):
        raise NTKValueError(
            f"solve: the kernel is singular, because {cause}. Pass a positive ridge."
        )

    targets = (given if given.ndim == 2 else given[:, None]).to(operator.device, torch.float64)
    # Each column is solved at a size near one, so that no square overflows or vanishes.
    sizes = torch.cat([targets.abs(), targets.new_zeros(1, targets.shape[1])]).amax(0).cpu()
    units = 2.0 ** torch.stack(operator.ranks.gather(sizes)).amax(0).frexp().exponent.to(targets)
    goal = tolerance or _TOLERANCES[operator.dtype]
    found, residual = _best_way(
        operator, targets / units, units, float(ridge), goal, int(max_iterations), int(seed)
    )
    if not residual <= goal:
        wider = ", or make the kernel in float64" if operator.dtype == torch.float32 else ""
        warn(
            f"solve: not converged: the relative residual is {residual:.1g}. Raise the ridge or "
            f"max_iterations{wider}."
        )
    result = (found * units).to(operator.dtype)
    with operator.ranks.together():
        require_finite(result, "solve", "the solution")
    return Solution(like(result.reshape(given.shape), y), residual, residual <= goal)


def _best_way(
    operator: Operator,
    targets: Tensor,
    units: Tensor,
    ridge: float,
    goal: float,
    iterations: int,
    seed: int,
) -> tuple[Tensor, float]:
    def judged(found: Tensor) -> tuple[Tensor, float]:
        found = (found * units).to(operator.dtype).double().nan_to_num(0, 0, 0) / units
        errors = operator.times(found, torch.float64) + ridge * found - targets
        sizes, norms = operator.ranks.norms(errors), operator.ranks.norms(targets)
        return found, max(torch.where(norms > 0, sizes / norms, 0).tolist(), default=0.0)

    if not operator.fits(1.15):
        return judged(conjugate_gradients(operator, targets, ridge, goal, iterations, seed))
    affordable = int(operator.size**3 / 3 / max(operator.product_cost() * targets.shape[1], 1))
    if ridge > 0 and affordable >= _WORTH_TRYING and operator.size > 8192:
        tried = judged(
            conjugate_gradients(
                operator, targets, ridge, goal, min(iterations, affordable // 2), seed
            )
        )
        if tried[1] <= goal:
            return tried

    matrix = operator.dense()
    noise = torch.finfo(torch.float64).eps * float(matrix.diagonal().abs().sum())
    cholesky = Cholesky(matrix)
    if not cholesky.factorise(-ridge):
        raise NTKValueError(
            f"solve: K + {ridge:g} I is not positive definite, to rounding. Pass a larger ridge: "
            f"in float64 a kernel needs up to about {100 * noise:.0e}."
        )
    return judged(cholesky.solve(targets))
