"""Diagonalises a dense matrix, on its own device if that has room, and otherwise on the host."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ntkit.arrays import dtype_name
from ntkit.errors import NTKMemoryError
from ntkit.memory import ALWAYS_FITS, chosen_budget, format_bytes, require_memory, working_budget

T = TypeVar("T")
_HOST = torch.device("cpu")

# In matrices beyond the one that is given: cuSOLVER's copy and workspace, and LAPACK's workspace.
_DEVICE_EXTRA, _HOST_WORKSPACE = 7, 2
# Both libraries count their workspace in 32 bits. cuSOLVER has been reported to work at 23,000 rows
# and to fail above about 25,000. LAPACK's divide and conquer needs 2 N² numbers for eigenvectors.
_MOST_DEVICE_ROWS, _MOST_DIVIDED_ROWS = 23_000, 32_766


def solver_device(rows: int, dtype: torch.dtype, device: torch.device, held: int) -> torch.device:
    """Choose where to diagonalise a matrix: on `device` if there is room, else on the host. `held`
    counts the matrices of this size that the caller has yet to make on `device`."""
    size = (held + _DEVICE_EXTRA) * rows * rows * dtype.itemsize
    fits = size <= min(ALWAYS_FITS, chosen_budget()) or size <= working_budget(device)
    return device if fits and rows <= _MOST_DEVICE_ROWS else _HOST


def require_solver_memory(
    caller: str, rows: int, matrices: int, dtype: torch.dtype, device: torch.device, spare: int = 0
) -> None:
    """Raise unless a job that diagonalises a kernel fits. `matrices` is how many it takes on a CPU,
    LAPACK's workspace included. A GPU need not hold that workspace if the host can. The memory
    budget must also leave the room of `spare` more, for the caller's factors."""
    what = f"{caller}: the spectrum of a {rows:,} × {rows:,} {dtype_name(dtype)} kernel"
    size, held = rows * rows * dtype.itemsize, max(matrices - _HOST_WORKSPACE, min(matrices, 1))
    if (needed := (matrices + spare) * size) > chosen_budget():
        raise NTKMemoryError(
            f"{what} needs {format_bytes(needed)}, and the memory budget is "
            f"{format_bytes(chosen_budget())}. Raise it, or use fewer points."
        )
    if device.type != "cpu":
        require_memory(held * size, device, f"{what} on {device}", "Use fewer points, or the CPU.")
    if device.type == "cpu" or solver_device(rows, dtype, device, held) == _HOST:
        require_memory(matrices * size, _HOST, what, "Use fewer points.")


def eigvalsh(matrix: Tensor) -> Tensor:
    """Return the ascending eigenvalues of a symmetric matrix, or of each in a stack."""
    values = _on_device(torch.linalg.eigvalsh, matrix)
    if values is None:
        values = torch.linalg.eigvalsh(_on_host(matrix, 2))
    return values.to(matrix.device)


def eigh(matrix: Tensor, overwrite: bool = False) -> tuple[Tensor, Tensor]:
    """Return the ascending eigenvalues of a symmetric matrix, and its eigenvectors as columns. If
    `overwrite`, the matrix may be destroyed, which saves a copy."""
    pair = _on_device(torch.linalg.eigh, matrix)
    if pair is None:
        copied = not matrix.is_cpu
        pair = _lapack(_on_host(matrix, 1 + _HOST_WORKSPACE), overwrite or copied)
    return pair[0].to(matrix.device), pair[1].to(matrix.device)


def _on_device(solver: Callable[[Tensor], T], matrix: Tensor) -> T | None:
    if matrix.is_cpu or solver_device(matrix.shape[-1], matrix.dtype, matrix.device, 0) == _HOST:
        return None
    try:
        return solver(matrix)
    except RuntimeError:  # No memory for the workspace after all, or a size that it refuses.
        return None


def _on_host(matrix: Tensor, matrices: int) -> Tensor:
    if not matrix.is_cpu:
        require_solver_memory("ntk", matrix.shape[-1], matrices, matrix.dtype, _HOST)
    return matrix.cpu()


def _lapack(matrix: Tensor, overwrite: bool) -> tuple[Tensor, Tensor]:
    divided = len(matrix) <= _MOST_DIVIDED_ROWS
    if len(matrix) < 2 or (divided and not overwrite):  # SciPy 1.11 fails on one row.
        return torch.linalg.eigh(matrix)
    from scipy import linalg

    # The transpose is the order that LAPACK can overwrite, so torch's lower triangle is its upper.
    values, vectors = linalg.eigh(
        matrix.numpy().T,
        lower=False,
        overwrite_a=overwrite,
        check_finite=False,
        driver="evd" if divided else "evr",
    )
    return torch.from_numpy(values), torch.from_numpy(vectors)
