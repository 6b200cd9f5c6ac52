"""Whole spectra, from a dense eigendecomposition."""

from typing import Any

from ntkit.solvers.eigh import eigvalsh
from ntkit.solvers.operators import Symmetric, as_operator


def eigenvalues(kernel: Symmetric) -> Any:
    """Compute all eigenvalues of a `Kernel` or a symmetric matrix, ascending, in its own precision.

    Values below the rounding floor, a small multiple of ε λ_max, are noise and may be negative.
    In float32 that is usually the whole bottom of the spectrum: use `dtype=torch.float64`.

    >>> import torch
    >>> eigenvalues(torch.tensor([[2.0, 1.0], [1.0, 2.0]])).tolist()
    [1.0, 3.0]
    """
    operator = as_operator(kernel, "eigenvalues", any_size=True)
    return operator.give(eigvalsh(operator.to_diagonalise("eigenvalues", 2)).to(operator.device))
