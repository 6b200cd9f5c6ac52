"""Finds the largest eigenvalues and their eigenvectors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.errors import NTKMemoryError, require_count, require_number, warn
from ntkit.progress import Progress, ProgressOption, reporting
from ntkit.solvers.head_start import starting_vectors
from ntkit.solvers.krylov import RitzPairs, largest_pairs
from ntkit.solvers.operators import Symmetric, as_operator
from ntkit.solvers.printing import described
from ntkit.solvers.protocol import Operator
from ntkit.solvers.stages import Stages
from ntkit.solvers.tridiagonal import decompose

_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-8}
_NOISE = 32  # A product's rounding error, in units of ε λ_max.
_SPARE = 2  # Vectors in the first block beyond those asked for.


class Eigenpairs(NamedTuple):
    """Holds the largest eigenvalues and their eigenvectors. `top_eigenpairs` returns it.

    Attributes:
        values: The k largest eigenvalues, descending.
        vectors: Their orthonormal eigenvectors, as the columns of a (rows, k) array.
        residuals: ‖K v − λ v‖ for each pair. Each value is within its residual of an eigenvalue.
        converged: Whether every residual meets the tolerance, and rounding hides no value.
    """

    values: Any
    vectors: Any
    residuals: Any
    converged: bool

    def __repr__(self) -> str:
        return described(self, *self._fields)


def top_eigenpairs(
    kernel: Symmetric,
    k: int,
    *,
    tolerance: float | None = None,
    max_products: int | None = None,
    seed: int = 0,
    progress: ProgressOption = None,
) -> Eigenpairs:
    """Find the k largest eigenvalues of a `Kernel` or a symmetric matrix, with eigenvectors.

    The matrix is formed only if that is quicker and it fits in the memory budget. A large
    `Kernel` starts from the landmark columns of `spectrum`, which saves most of the products.

    Args:
        kernel: A `Kernel` or a symmetric matrix.
        k: How many pairs.
        tolerance: The largest residual to accept, relative to its eigenvalue: by default 1e-3 in
            float32 and 1e-8 in float64. A residual at float64's rounding level of the largest
            passes too. Products are summed in float64 where float32 could not meet it.
        max_products: After this many products with the kernel, it warns and returns what it has.
            The default is 100 (k + 10). Finding the landmarks' start does not count.
        seed: The seed of the starting vectors.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.

    Returns:
        A named tuple of the `values`, descending; the `vectors`, of shape (rows, k); their
        `residuals`; and whether all have `converged`.

    >>> import torch
    >>> from ntkit import top_eigenpairs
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
    with reporting(progress, "top_eigenpairs") as report:
        pairs = top_pairs(operator, int(k), tolerance, max_products, int(seed), report=report)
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
    report: Progress = None,
) -> RitzPairs:
    """Find the k largest eigenpairs in float64."""
    stages = Stages(report)
    if operator.size <= max(256, 10 * k) and operator.fits(5):
        pairs = _from_all(operator.dense(stages.take(0.25) or False), k, stages.take(1))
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
        left, near = most_products or 100 * (k + 10), None
        if (quickest := operator.for_products(7 * k + 20)) is operator:
            widest = min(2 * block, capacity // 2)
            near = starting_vectors(operator, k, max(widest, k), goal, seed, stages.take(0.5))

        def iterate(quick: Operator, dtype: torch.dtype, start: Tensor) -> RitzPairs:
            def times(vectors: Tensor) -> Tensor:
                nonlocal left
                left -= vectors.shape[1]
                stages.take(min(vectors.shape[1] / (4 * block), 0.5))
                return quick.times(vectors, dtype)

            noise = _NOISE * torch.finfo(dtype).eps
            limits = goal, noise, left, capacity
            return largest_pairs(times, start, k, *limits, operator.ranks, trusted=start is near)

        start = operator.random(block, seed) if near is None else near
        pairs = iterate(quickest, operator.dtype, start)
        sizes, noise = pairs.values.abs(), _NOISE * torch.finfo(operator.dtype).eps
        narrow = operator.dtype == torch.float32
        if narrow and pairs.converged and noise * sizes.max() > goal * sizes.min():
            # Pairs that only noise has settled start afresh, so that no repeated one is missed.
            if near is None:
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


def _from_all(matrix: Tensor, k: int, report: Progress) -> RitzPairs:
    every, vectors, _ = decompose(matrix.clone(), k, matrix[:, :0], report)
    values = every[:k]
    return RitzPairs(values, vectors, (matrix @ vectors - vectors * values).norm(dim=0), True)
