"""Finds the largest eigenpairs by a block Krylov method, from matrix-vector products alone.

The basis grows by the residuals of the pairs that have not converged, which spans what block
Lanczos would, and is cut back to the best Ritz vectors when it is full. A block as wide as the
number of pairs finds every copy of a repeated eigenvalue, which ARPACK's single vector can miss.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ntkit.ranks import Ranks
from ntkit.solvers.eigh import eigh

_NARROWEST = 4
_FEWEST_STEPS = 5


class RitzPairs(NamedTuple):
    """Holds approximate eigenpairs, and the norms of their residuals."""

    values: Tensor  # Descending.
    vectors: Tensor
    residuals: Tensor
    converged: bool


def largest_pairs(
    times: Callable[[Tensor], Tensor],
    start: Tensor,
    count: int,
    tolerance: float,
    noise: float,
    most_products: int,
    capacity: int,
    ranks: Ranks,
    working: int = 0,
    trusted: bool = False,
) -> RitzPairs:
    """Find the `count` largest eigenpairs of the operator `times`, from the columns of `start`.

    A pair has converged when its residual is within `tolerance` of its own value, or `noise` of
    the largest. The basis holds `capacity` vectors, and at least `working` pairs are improved.
    A `trusted` start is known to leave out no direction with a larger eigenvalue.
    """
    working = max(working, count, start.shape[1] * trusted)
    with ranks.together():
        basis, images = (start.new_empty(capacity, len(start)).T for _ in range(2))
    projected = start.new_zeros(capacity, capacity)
    size, products, steps, new = 0, 0, 0, _orthonormal(start, basis[:, :0], ranks)
    while True:
        added, size = slice(size, size + new.shape[1]), size + new.shape[1]
        basis[:, added], images[:, added] = new, times(new)
        products += new.shape[1]
        projected[added, :size] = ranks.inner(images[:, added], basis[:, :size])
        values, mixes = (ranks.from_first(t.flip(-1)) for t in eigh(projected[:size, :size]))

        vectors = basis[:, :size] @ mixes[:, :working]
        errors = (images[:, :size] @ mixes[:, :working]).addcmul_(
            vectors, values[:working], value=-1
        )
        residuals = ranks.norms(errors)
        settled = residuals <= (tolerance * values[:working].abs()).clamp(
            min=noise * values.abs().max()
        )
        # A random start can have a small residual with a larger eigenvalue hidden in it.
        young, steps = steps < _FEWEST_STEPS and not trusted, steps + 1
        if trusted:  # A larger eigenvalue could still hide in the start's spare pairs.
            settled[count:] |= values[count:working] + residuals[count:] <= values[count - 1]
        converged = bool(settled[: working if trusted else count].all())
        if going := (young or not converged) and products < most_products:
            # Once every start has been improved twice, narrower steps reach a higher degree sooner.
            width = working if products < 3 * working else max(working // 2, _NARROWEST)
            chosen = errors if converged else errors[:, ~settled]
            new = _orthonormal(chosen[:, :width], basis[:, :size], ranks)
        if not going or new.shape[1] == 0:
            return RitzPairs(values[:count], vectors[:, :count], residuals[:count], converged)

        if size + new.shape[1] > capacity:
            kept = min(max(capacity // 2, working), capacity - 1)
            new = new[:, : capacity - kept]
            for block in (*basis.split(8192), *images.split(8192)):
                block[:, :kept] = block[:, :size] @ mixes[:, :kept]
            projected[:kept, :kept], size = values[:kept].diag(), kept


def _orthonormal(vectors: Tensor, against: Tensor, ranks: Ranks) -> Tensor:
    """Return an orthonormal basis of the part of `vectors` that is orthogonal to `against`. It
    takes two passes, because rounding in the first puts a little of `against` back."""
    for least in (1e-14, 1e-2):
        vectors = vectors / ranks.norms(vectors).clamp(min=1e-300)
        vectors = vectors - against @ ranks.inner(against, vectors)
        sizes, mixes = map(ranks.from_first, eigh(ranks.inner(vectors, vectors)))
        vectors = vectors @ (mixes * sizes.clamp(min=least).rsqrt())[:, sizes > least]
    return vectors
