"""Whole spectra, from a dense eigendecomposition."""

from typing import Any

import torch
from torch import Tensor

from ntkit.arrays import FLOATS, Array, as_tensor, like, require_finite
from ntkit.errors import NTKValueError
from ntkit.kernel.operator import Kernel
from ntkit.memory import allocate
from ntkit.spectra.eigh import eigvalsh, require_solver_memory, solver_device

_BAND = 1024  # Rows compared at a time, so that the symmetry check needs no second matrix.


def eigenvalues(kernel: Kernel | Array) -> Any:
    """All eigenvalues of a `Kernel` or a symmetric matrix, ascending, in its own precision.

    Values below the rounding floor, a small multiple of ε λ_max, are noise and may be negative.
    In float32 that is usually the whole bottom of the spectrum: use `dtype=torch.float64`.

    >>> eigenvalues(torch.tensor([[2.0, 1.0], [1.0, 2.0]])).tolist()
    [1.0, 3.0]
    """
    if isinstance(kernel, Kernel):
        kernel._require_whole("eigenvalues")
        return kernel._give(
            eigvalsh(dense_to_diagonalise(kernel, "eigenvalues", 2)).to(kernel.device)
        )
    return like(eigvalsh(checked_matrix(kernel, "eigenvalues", copies=1)), kernel)


def dense_to_diagonalise(kernel: Kernel, caller: str, matrices: int) -> Tensor:
    """Form the kernel where it will be diagonalised: a GPU sends it to the host block by block if
    it cannot do that itself. `matrices` is as for `require_solver_memory`."""
    where = solver_device(kernel.shape[0], kernel.dtype, kernel.device, held=1)
    require_solver_memory(caller, kernel.shape[0], matrices, kernel.dtype, where)
    return kernel._dense(
        None if where == kernel.device else allocate(kernel.shape, kernel.dtype, where)
    )


def checked_matrix(given: object, caller: str, copies: int) -> Tensor:
    """Square, finite, symmetric, and float32 or float64; with room for so many more of it."""
    matrix = as_tensor(given, caller, "the matrix").detach()
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise NTKValueError(f"{caller}: the matrix must be square, not {tuple(matrix.shape)}.")
    dtype = matrix.dtype if matrix.dtype in FLOATS else torch.float64
    require_solver_memory(
        caller, len(matrix), copies + (dtype != matrix.dtype), dtype, matrix.device
    )
    matrix = matrix.to(dtype)
    require_finite(matrix, caller, "the matrix")
    _require_symmetric(matrix, caller)
    return matrix


def _require_symmetric(matrix: Tensor, caller: str) -> None:
    """LAPACK reads one triangle, and would silently answer for a different matrix."""
    if len(matrix) == 0:
        return
    allowed = 1024 * torch.finfo(matrix.dtype).eps * max(float(matrix.max()), -float(matrix.min()))
    for start in range(0, len(matrix), _BAND):
        gaps = (matrix[start : start + _BAND] - matrix[:, start : start + _BAND].T).abs_()
        if gaps.max() > allowed:
            i, j = divmod(int(gaps.argmax()) + start * len(matrix), len(matrix))
            raise NTKValueError(
                f"{caller}: the matrix is not symmetric: [{i}, {j}] is {matrix[i, j]:.9g} and "
                f"[{j}, {i}] is {matrix[j, i]:.9g}."
            )
