"""Computes the whole spectrum, by a dense eigendecomposition."""

from typing import Any

import torch

from ntkit.errors import warn
from ntkit.solvers.eigh import eigvalsh
from ntkit.solvers.operators import Symmetric, as_operator


def eigenvalues(kernel: Symmetric) -> Any:
    """Compute all eigenvalues of a `Kernel` or a symmetric matrix, ascending, in its dtype.

    They are computed in float64. Values below the rounding floor, a small multiple of ε λ_max, are
    noise and may be negative; `min_eigenvalue` tells whether the smallest is. If only float32 fits
    in memory, that is used, with a warning if it leaves some values in doubt.

    >>> eigenvalues(torch.tensor([[2.0, 1.0], [1.0, 2.0]])).tolist()
    [1.0, 3.0]
    """
    operator = as_operator(kernel, "eigenvalues", any_size=True)
    narrow = operator.dtype == torch.float32
    if narrow and operator.size and operator.fits(2):
        return operator.give(eigvalsh(operator.dense()).float())
    values = eigvalsh(operator.to_diagonalise("eigenvalues", 2)).to(operator.device)
    if narrow and operator.size:
        doubtful = 1000 * torch.finfo(torch.float32).eps * float(values.abs().max())
        if (values.abs() < doubtful).any():
            warn(
                "eigenvalues: only float32 fits in the memory budget, and its rounding spoils the "
                f"values below about {doubtful:.0e}. Raise the budget, or use top_eigenpairs."
            )
    return operator.give(values)
