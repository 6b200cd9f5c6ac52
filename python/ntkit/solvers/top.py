"""Finds the largest eigenvalues and their eigenvectors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.errors import NTKMemoryError, require_count, require_number, warn
from ntkit.solvers.eigh import eigh
from ntkit.solvers.krylov import RitzPairs, largest_pairs
from ntkit.solvers.operators import Symmetric, as_operator
from ntkit.solvers.protocol import Operator

_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-8}
_NOISE = 32  # A product's rounding error, in units of ε λ_max.
_SPARE = 2  # Vectors in the first block beyond those asked for.


class Eigenpairs(NamedTuple):
    """Holds the largest eigenvalues, their eigenvectors, and how well each pair has converged."""

    values: Any  # Descending.
    vectors: Any  # (rows, k), orthonormal.
    residuals: Any  # ‖K v − λ v‖. Each value is within its residual of an eigenvalue.
    converged: bool


def top_eigenpairs(
    kernel: Symmetric,
    k: int,
    *,
    tolerance: float | None = None,
    max_products: int | None = None,
    seed: int = 0,
) -> Eigenpairs:
    """Find the k largest eigenvalues of a `Kernel` or a symmetric matrix, with eigenvectors.

    The matrix is formed only if that is quicker and it fits in the memory budget.

    Args:
        tolerance: For each residual, relative to its eigenvalue: by default 1e-3 in float32
            and 1e-8 in float64. A residual at float64's rounding level of the largest passes too.
            Products are summed in float64 where float32 could not meet it.
        max_products: After so many, it warns and gives what it has. By default, 100 (k + 10).

    >>> top_eigenpairs(torch.diag(torch.tensor([1.0, 3.0, 2.0])), 2).values.tolist()
    [3.0, 2.0]
    """
    operator = as_operator(kernel, "top_eigenpairs")
    with operator.ranks.together():
        require_count("top_eigenpairs", "k", k, most=operator.size)
        require_count("top_eigenpairs", "seed", seed, least=0)
        if tolerance is not None:
            require_number("top_eigenpairs", "tolerance", tolerance)
        if max_products is not None:
            require_count("top_eigenpairs", "max_products", max_products)
    settings = k, tolerance, max_products, seed
    operator.ranks.require_same(
        settings, "top_eigenpairs: every rank must pass the same arguments."
    )
    pairs = top_pairs(operator, int(k), tolerance, max_products, int(seed))
    if not pairs.converged:
        worst = float((pairs.residuals / pairs.values.abs()).max())
        warn(
            f"top_eigenpairs: not converged: a residual is {worst:.1g} of its eigenvalue. Raise "
            "max_products or the tolerance."
        )
    elif operator.is_kernel:
        pairs = _without_noise(operator, pairs)
    values, vectors, residuals = (
        operator.give(t.to(operator.dtype).contiguous()) for t in pairs[:3]
    )
    return Eigenpairs(values, vectors, residuals, pairs.converged)


def top_pairs(
    operator: Operator,
    k: int,
    tolerance: float | None = None,
    most_products: int | None = None,
    seed: int = 0,
    callback: Callable[[int], object] | None = None,
) -> RitzPairs:
    """Find the k largest eigenpairs in float64. `callback` gets each product's vector count."""
    if operator.size <= max(256, 10 * k) and operator.fits(5):
        pairs = _from_all(operator.dense(), k)
    else:
        block = min(k + _SPARE, operator.size)
        # The basis and its image, beside as much again for temporaries.
        capacity = min(
            max(8 * block, 48), 4 * block + operator.size, operator.columns_that_fit(0.25)
        )
        if capacity < min(2 * block, operator.size):
            raise NTKMemoryError(
                f"top_eigenpairs: the memory budget has room for {capacity:,} vectors, and {k:,} "
                f"pairs need {2 * block:,}. Raise it, or ask for fewer."
            )
        goal = tolerance or _TOLERANCES[operator.dtype]
        left, start = most_products or 100 * (k + 10), operator.random(block, seed)

        def iterate(quick: Operator, dtype: torch.dtype, start: Tensor) -> RitzPairs:
            def times(vectors: Tensor) -> Tensor:
                nonlocal left
                left -= vectors.shape[1]
                if callback is not None:
                    callback(vectors.shape[1])
                return quick.times(vectors, dtype)

            noise = _NOISE * torch.finfo(dtype).eps
            return largest_pairs(times, start, k, goal, noise, left, capacity, operator.ranks)

        pairs = iterate(operator.for_products(7 * k + 20), operator.dtype, start)
        sizes, noise = pairs.values.abs(), _NOISE * torch.finfo(operator.dtype).eps
        narrow = operator.dtype == torch.float32
        if narrow and pairs.converged and noise * sizes.max() > goal * sizes.min():
            # Pairs that only noise has settled start afresh, so that no repeated one is missed.
            known = goal * sizes >= noise * sizes.max()
            start[:, :k] = torch.where(known, pairs.vectors, start[:, :k])
            pairs = iterate(operator, torch.float64, start)
    # An eigenvector's sign is arbitrary, so it is fixed by a vector that has no symmetry.
    signs = operator.ranks.inner(operator.random(1, seed=1), pairs.vectors)
    values = pairs.values.clamp(min=0) if operator.is_kernel else pairs.values
    return pairs._replace(
        values=values, vectors=torch.where(signs < 0, -pairs.vectors, pairs.vectors)
    )


def _without_noise(operator: Operator, pairs: RitzPairs) -> RitzPairs:
    """Set to zero a kernel's values that are zero, and warn of any that rounding hides.

    Through the factors, vᵀ K v is ‖Jᵀv‖², which stays accurate far below the rounding of K itself.
    """
    largest, eps = float(pairs.values[0]), torch.finfo(operator.factor_dtype).eps
    noise = _NOISE * torch.finfo(torch.float64).eps * largest
    floor = max(1000 * noise, (256 * eps) ** 2 * largest)
    if not (low := pairs.values < floor).any():
        return pairs
    vectors, least = pairs.vectors[:, low], float(pairs.values[~low][-1])
    squares = operator.ranks.sum((vectors * operator.times(vectors, torch.float64)).sum(0))
    if (squares <= (2 * noise) ** 2 / least + (4 * eps) ** 2 * largest).all():
        return pairs._replace(values=pairs.values.masked_fill(low, 0))
    wider = ", or make the Kernel with dtype=torch.float64" * (eps > 1e-10)
    warn(
        f"top_eigenpairs: not converged: rounding spoils the values below {floor:.0e}. Ask for "
        f"k={int((~low).sum())}{wider}."
    )
    return pairs._replace(converged=False)


def _from_all(matrix: Tensor, k: int) -> RitzPairs:
    values, vectors = (t[..., -k:].flip(-1) for t in eigh(matrix))
    return RitzPairs(values, vectors, (matrix @ vectors - vectors * values).norm(dim=0), True)
