"""Finds all eigenvalues of a dense matrix, with only the eigenvectors that are asked for.

Most of a full eigendecomposition's time and memory go into the eigenvectors. Here the matrix is
reduced to a tridiagonal T = Qᵀ K Q in its own memory, one panel at a time so that Ctrl-C is heard,
and Q and T's eigenvectors are applied to a few columns without being formed.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ntkit.memory import require_memory
from ntkit.progress import Progress
from ntkit.solvers.eigh import eigh, eigvalsh, solver_device
from ntkit.solvers.lapack import call, iterate

Floats: TypeAlias = NDArray[np.float64]

# For n rows, each takes as long as so many times n³ operations of a product.
VALUES_COST, VECTORS_COST = 3, 8

_SMALL = 128  # Rows for which a whole eigendecomposition is as quick.
_PANEL, _REFLECTORS = 32, 128
_FEW = 1 / 12  # Up to this share of the eigenvectors, inverse iteration is the quicker way.
_MOST_DIVIDED_ROWS = 46_000  # Beyond, divide and conquer's workspace cannot be counted in 32 bits.


class Decomposition(NamedTuple):
    """Holds all eigenvalues of a matrix, and what was asked of its eigenvectors."""

    values: Tensor  # Descending.
    vectors: Tensor  # The first few, as columns.
    squares: Tensor  # The squared length of the given columns along each eigenvector.


def matrices_needed(rows: int, vectors: int, columns: int) -> float:
    """Count the matrices of this size that `decompose` holds on the host, the given one too."""
    return 1.1 + (2 if vectors > _FEW * rows else 3 * vectors / rows) + 3 * columns / rows


def decompose(matrix: Tensor, vectors: int, columns: Tensor, report: Progress) -> Decomposition:
    """Diagonalise a symmetric float64 matrix, which is destroyed. `columns` is
    (rows, any number)."""
    rows, device = len(matrix), matrix.device
    if rows <= _SMALL or solver_device(rows, matrix.dtype, device, 0).type != "cpu":
        if not vectors and not columns.shape[1]:
            return Decomposition(eigvalsh(matrix).flip(0), matrix[:, :0], matrix.new_zeros(rows))
        values, every = eigh(matrix)
        squares = (every.T @ columns).square().sum(1).flip(0)
        return Decomposition(values.flip(0), every[:, rows - vectors :].flip(1), squares)
    if not matrix.is_cpu:
        size = int(8 * rows**2 * matrices_needed(rows, vectors, columns.shape[1]))
        what = f"ntk: diagonalising {rows:,} rows on the host, as {device} has no room,"
        require_memory(size, torch.device("cpu"), what, "Lower the memory budget.")
    found = _on_host(matrix.cpu().contiguous(), vectors, columns.cpu(), report)
    return Decomposition(*(tensor.to(device) for tensor in found))


def _on_host(matrix: Tensor, count: int, columns: Tensor, report: Progress) -> Decomposition:
    from scipy.linalg import eigh_tridiagonal

    rows, scale = len(matrix), max(abs(float(end)) for end in matrix.aminmax()) or 1.0
    diagonal, beside, factors = _reduce(matrix.div_(scale).numpy(), report)
    if count > _FEW * rows:
        values, every = _all_pairs(diagonal, beside)
        vectors = torch.from_numpy(every[:, rows - count :]).flip(1)
        del every
    else:
        values = eigh_tridiagonal(diagonal, beside, eigvals_only=True, lapack_driver="sterf")
        vectors = matrix.new_zeros(rows, 0)
        if count:
            wanted = {"select": "i", "select_range": (rows - count, rows - 1)}
            vectors = torch.from_numpy(eigh_tridiagonal(diagonal, beside, **wanted)[1]).flip(1)

    squares = matrix.new_zeros(rows)
    if columns.shape[1]:
        # Within a repeated eigenvalue, the squares must be along the vectors that are returned.
        rest = _reflect(matrix, factors, columns.clone(), back=False)
        along = vectors.T @ rest
        if count < rows:
            rest.addmm_(vectors, along, alpha=-1)
            squares = torch.from_numpy(_squares(diagonal, beside, values, rest.numpy()))
            squares[count] += squares[:count].sum()
        squares[:count] = along.square().sum(1)
    vectors = _reflect(matrix, factors, vectors, back=True)
    return Decomposition(torch.from_numpy(values).flip(0) * scale, vectors, squares)


def _reduce(a: Floats, report: Progress) -> tuple[Floats, Floats, Floats]:
    """Return T's diagonal and subdiagonal, and the scalar factors of Q's reflectors. These are left
    in the rows of `a`, which LAPACK sees as columns. The loop is that of its dsytrd."""
    rows = len(a)
    beside, factors, work = np.zeros(rows), np.zeros(rows), np.zeros((_PANEL, rows))
    for first in range(0, rows, _PANEL):
        left, width = rows - first, min(_PANEL, rows - first)
        own = a[first, first:], rows
        call("dlatrd", "L", left, width, *own, beside[first:], factors[first:], work, rows)
        if (last := first + width) < rows:
            sides = a[first, last:], rows, work[0, width:], rows
            call("dsyr2k", "L", "N", left - width, width, -1.0, *sides, 1.0, a[last, last:], rows)
        if report is not None:
            report(0.9 * (1 - ((left - width) / rows) ** 3))
    return a.diagonal().copy(), beside[:-1], factors[:-1]


def _all_pairs(diagonal: Floats, beside: Floats) -> tuple[Floats, Floats]:
    """Return T's ascending eigenvalues and its eigenvectors, by divide and conquer. SciPy's own
    choice before 1.16 does not converge on many repeated eigenvalues."""
    from scipy.linalg import eigh_tridiagonal

    if (rows := len(diagonal)) > _MOST_DIVIDED_ROWS:
        values, vectors = eigh_tridiagonal(diagonal, beside, lapack_driver="stemr")
        return values, vectors
    values, vectors = diagonal.copy(), np.zeros((rows, rows), order="F")
    work, indices = np.empty(rows**2 + 4 * rows + 1), np.empty(5 * rows + 3)
    spaces = work, len(work), indices, len(indices)
    iterate("dstedc", "I", rows, values, beside.copy(), vectors, rows, *spaces)
    return values, vectors


def _reflect(matrix: Tensor, factors: Floats, columns: Tensor, back: bool) -> Tensor:
    """Multiply the columns in place by Qᵀ, or if `back` by Q."""
    firsts = range(0, len(factors) if columns.shape[1] else 0, _REFLECTORS)
    for first in reversed(firsts) if back else firsts:
        own = torch.from_numpy(factors[first : first + _REFLECTORS])
        reflectors = matrix[first : first + len(own), first + 1 :].T
        for some in columns[first + 1 :].split(4 * _REFLECTORS, 1):
            some.copy_(torch.ormqr(reflectors, own, some, transpose=not back))
    return columns


def _squares(diagonal: Floats, beside: Floats, values: Floats, columns: Floats) -> Floats:
    """Return the squared length of the columns along each of T's eigenvectors, from the largest.

    A shifted T is B Bᵀ for a bidiagonal B, whose left singular vectors are T's eigenvectors. The QR
    iteration for B applies its rotations to the columns, and needs no square array.
    """
    from scipy.linalg.lapack import dpttrf

    rows, shift = len(diagonal), 1e-3 * (np.abs(values).max() or 1.0) - values[0]
    pivots, multipliers, _ = dpttrf(diagonal + shift, beside)
    own, unused = np.sqrt(pivots), np.zeros(1)
    rotated = np.array(columns, order="F")
    sizes, bidiagonal = (rows, 0, 0, columns.shape[1]), (own, multipliers * own[:-1])
    arrays = unused, 1, unused, 1, rotated, rows, np.zeros(4 * rows)
    iterate("dbdsqr", "L", *sizes, *bidiagonal, *arrays)
    return np.square(rotated).sum(1)
