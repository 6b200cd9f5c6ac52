"""Computes the whole spectrum, by a dense eigendecomposition."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ntkit.errors import NTKMemoryError, warn
from ntkit.progress import Progress, ProgressOption, reporting
from ntkit.solvers.eigh import eigvalsh
from ntkit.solvers.operators import Symmetric, as_operator
from ntkit.solvers.parameter_side import ParameterSide, side_fits
from ntkit.solvers.protocol import Operator
from ntkit.solvers.stages import Stages
from ntkit.solvers.tridiagonal import VALUES_COST, decompose


def eigenvalues(kernel: Symmetric, *, progress: ProgressOption = None) -> Any:
    """Compute all eigenvalues of a kernel, in ascending order.

    They are computed in float64. Values below the rounding floor, a small multiple of ε λ_max, are
    noise and may be negative; `min_eigenvalue` tells whether the smallest is. If only float32 fits
    in memory, that is used, with a warning if it leaves some values in doubt.

    With N rows and P < N parameters, they come from the P × P matrix JᵀJ where that is quicker or
    K does not fit, and the other N − P are exact zeros.

    Args:
        kernel: A `Kernel`, or a symmetric matrix.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.

    Returns:
        The N eigenvalues in the kernel's dtype, as a tensor, or as a NumPy array if the kernel was
        made from one.

    >>> import torch
    >>> from ntkit import eigenvalues
    >>> eigenvalues(torch.tensor([[2.0, 1.0], [1.0, 2.0]])).tolist()
    [1.0, 3.0]
    """
    operator = as_operator(kernel, "eigenvalues", any_size=True)
    with reporting(progress, "eigenvalues") as report:
        way = _from_parameters if _side_is_better(operator) else _from_rows
        return operator.give(way(operator, Stages(report)).to(operator.dtype))


def _side_is_better(operator: Operator) -> bool:
    if operator.parameters is None or not side_fits(operator, 2):
        return False
    saved = VALUES_COST * (operator.size**3 - operator.parameters**3)
    return not operator.fits(2) or operator.parameter_gram_cost() < saved


def _from_parameters(operator: Operator, stages: Stages) -> Tensor:
    assert operator.parameters is not None
    adding = operator.parameter_gram_cost()
    heard = stages.take(adding / (adding + VALUES_COST * operator.parameters**3))
    matrix = ParameterSide.of(operator, heard).matrix
    with operator.ranks.together():
        values = _destroying(matrix, stages.take(1))
    values = operator.ranks.from_first(values)
    return torch.cat([values.new_zeros(operator.size - len(values)), values]).sort().values


def _from_rows(operator: Operator, stages: Stages) -> Tensor:
    narrow = operator.dtype == torch.float32
    if operator.size and operator.fits(2):
        return _destroying(operator.dense(stages.take(0.2) or False), stages.take(1))
    try:
        matrix = operator.to_diagonalise("eigenvalues", 2)
    except NTKMemoryError as error:
        given = "kernel" if operator.is_kernel else "ntkit.Kernel(model, x)"
        raise NTKMemoryError(
            f"{str(error).partition('. ')[0]}. Use ntkit.spectrum({given}, k) for the k largest, "
            "which needs far less."
        ) from None
    is_ours = operator.is_kernel and operator.size and not narrow
    values = (_destroying(matrix, stages.take(1)) if is_ours else eigvalsh(matrix)).to(
        operator.device
    )
    if narrow and operator.size:
        doubtful = 1000 * torch.finfo(torch.float32).eps * float(values.abs().max())
        if (values.abs() < doubtful).any():
            warn(
                "eigenvalues: only float32 fits in the memory budget, and its rounding spoils the "
                f"values below about {doubtful:.0e}. Raise the budget, or use ntkit.spectrum."
            )
    return values


def _destroying(matrix: Tensor, report: Progress) -> Tensor:
    """Return the ascending eigenvalues of a float64 matrix, in steps that Ctrl-C can stop."""
    return decompose(matrix, 0, matrix[:, :0], report).values.flip(0)
