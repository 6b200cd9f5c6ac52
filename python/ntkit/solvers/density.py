"""Estimates a histogram of the eigenvalues, by landmarks and stochastic Lanczos quadrature."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ntkit.errors import NTKMemoryError, NTKValueError, require_count
from ntkit.progress import ProgressOption, reporting
from ntkit.solvers.enclosure import Enclosure, Floats
from ntkit.solvers.head_start import coarse_enclosure
from ntkit.solvers.operators import Symmetric, as_operator
from ntkit.solvers.parameter_side import ParameterSide, side_fits
from ntkit.solvers.printing import described
from ntkit.solvers.protocol import Operator
from ntkit.solvers.stages import Stages
from ntkit.solvers.tridiagonal import decompose

_FOR_LANDMARKS = 0.25  # They may add this share to the cost of the products.


class Density(NamedTuple):
    """Holds a histogram of the eigenvalues, with error bars. `spectral_density` returns it.

    Attributes:
        edges: The bins + 1 edges, log-spaced from the rounding floor, or λ_min, to λ_max.
        counts: The number of eigenvalues in each bin. They sum to the number of rows, as the first
            bin takes in all that is below its edge.
        errors: For each count, a bound on the quadrature's error plus two standard errors of the
            sampling. They are zero where the counts are exact.
        converged: Whether, in every bin, the quadrature's error is the smaller of those two parts
            or is below one eigenvalue.
    """

    edges: Any
    counts: Any
    errors: Any
    converged: bool

    def __repr__(self) -> str:
        return described(self, *self._fields)


class Measure(NamedTuple):
    """Holds the tridiagonal matrix of one Lanczos run. It approximates the spectral measure of the
    starting vector, which is that vector's squared weight on each eigenvalue."""

    diagonal: Floats
    beside: Floats  # As long as the diagonal. The last is zero if nothing is left unknown.

    def nodes(self) -> tuple[Floats, Floats]:
        """Return the nodes and weights of the Gauss quadrature rule."""
        return _nodes_and_weights(self.diagonal, self.beside[:-1])

    def share_below(self, threshold: float) -> tuple[float, float]:
        """Return lower and upper bounds on the weight below `threshold`. They are the
        Chebyshev–Markov–Stieltjes bounds, from the Gauss–Radau rule that has a node there."""
        nodes, vectors = _eigenpairs(self.diagonal, self.beside[:-1])
        if self.beside[-1] == 0 or threshold in nodes:
            share = float((vectors[0] ** 2)[nodes < threshold].sum())
            return share, share + float((vectors[0] ** 2)[nodes == threshold].sum())
        last = threshold + self.beside[-1] ** 2 * (vectors[-1] ** 2 / (nodes - threshold)).sum()
        nodes, weights = _nodes_and_weights(np.append(self.diagonal, last), self.beside)
        own = int(np.abs(nodes - threshold).argmin())
        return float(weights[:own].sum()), float(weights[: own + 1].sum())


def spectral_density(
    kernel: Symmetric,
    *,
    bins: int = 32,
    probes: int = 8,
    steps: int = 64,
    seed: int = 0,
    progress: ProgressOption = None,
) -> Density:
    """Estimate the number of eigenvalues in each of `bins` log-spaced bins, with error bars.

    The method is stochastic Lanczos quadrature, in about `probes` × `steps` products with the
    kernel. If finding every eigenvalue costs less, it does that, and the counts are exact. For a
    large `Kernel` it also uses the landmark columns of `spectrum`, which narrow the error bars at
    the top. At the bottom of the spectrum the bars can be as large as the counts.

    Args:
        kernel: A `Kernel` or a positive semidefinite matrix.
        bins: The number of bins.
        probes: The number of random starting vectors. More of them lessen the noise.
        steps: The number of Lanczos steps from each. More reach further down the spectrum, and
            allow more landmarks.
        seed: The seed of the starting vectors and the landmarks.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.

    Returns:
        A named tuple of the bins' `edges`, of shape (bins + 1,); the `counts` and their `errors`,
        of shape (bins,); and whether the quadrature has `converged`.

    >>> import torch
    >>> from ntkit import spectral_density
    >>> spectral_density(torch.diag(torch.tensor([1.0, 2.0, 100.0])), bins=2).counts.tolist()
    [2.0, 1.0]
    """
    operator, caller = as_operator(kernel, "spectral_density"), "spectral_density"
    with operator.ranks.together():
        for name, value, least in (
            ("bins", bins, 1),
            ("probes", probes, 2),
            ("steps", steps, 2),
            ("seed", seed, 0),
        ):
            require_count(caller, name, value, least)
    settings = bins, probes, steps, seed
    operator.ranks.require_same(settings, f"{caller}: every rank must pass the same arguments.")
    with reporting(progress, caller) as report:
        stages, products = Stages(report), int(probes * steps)
        if (values := _all_values(operator, products, stages)) is not None:
            edges = _edges(values.min(), values.max(), bins, operator)
            counts = np.histogram(values.clip(edges[0], edges[-1]), edges)[0].astype(np.float64)
            errors, converged = np.zeros_like(counts), True
        else:
            known = coarse_enclosure(
                operator, _FOR_LANDMARKS * products, int(seed), stages.take(0.2)
            )
            measures = _sampled(operator, int(probes), int(steps), int(seed), stages)
            lowest = min(measure.nodes()[0][0] for measure in measures)
            # A Ritz value is too small by no more than its residual.
            highest = max(_highest(measure) for measure in measures)
            edges = _edges(min(lowest, 0.0), highest, bins, operator)
            noise = _noise(operator) * highest
            counts, errors, converged = _binned(measures, known, edges, operator.size, noise)
    given = (
        operator.give(torch.from_numpy(array).to(operator.device))
        for array in (edges, counts, errors)
    )
    return Density(next(given), next(given), next(given), converged)


def _all_values(operator: Operator, products: int, stages: Stages) -> Floats | None:
    """Return every eigenvalue, if that fits and costs less than so many products."""
    size, allowed = operator.size, max(products * operator.shared_product_cost(), 1e9)
    width = operator.parameters or size
    if side_fits(operator, 2) and operator.parameter_gram_cost() + 4 * width**3 <= allowed:
        matrix = ParameterSide.of(operator, stages.take(0.6)).matrix
    elif operator.fits(2) and 4 * size**3 <= allowed:
        matrix = operator.dense(stages.take(0.25) or False)
    else:
        return None
    with operator.ranks.together():
        values = decompose(matrix, 0, matrix[:, :0], stages.take(1)).values
    return np.pad(operator.ranks.from_first(values).cpu().numpy(), (0, size - len(values)))


def _sampled(
    operator: Operator, probes: int, steps: int, seed: int, stages: Stages
) -> list[Measure]:
    left = probes * steps

    def heard(more: int) -> None:
        nonlocal left
        stages.take(more / left)
        left -= more

    starts = operator.random(probes, seed, signs=True)
    return lanczos(operator.for_products(left), starts, steps, heard)


def lanczos(
    operator: Operator, starts: Tensor, steps: int, callback: Callable[[int], object] | None = None
) -> list[Measure]:
    """Run Lanczos from each column of `starts`, with full reorthogonalisation, as many at once as
    fit in memory. `callback` gets the number of vectors in each product."""
    steps = min(steps, operator.size)
    room = operator.columns_that_fit(0.5)
    together = starts.shape[1] if room == operator.size else room // steps
    if together == 0:
        raise NTKMemoryError(
            f"spectral_density: the memory budget has room for {room:,} steps, not {steps:,}."
        )
    return [m for some in starts.split(together, 1) for m in _runs(operator, some, steps, callback)]


def _runs(
    operator: Operator, starts: Tensor, steps: int, callback: Callable[[int], object] | None
) -> list[Measure]:
    ranks, runs = operator.ranks, starts.shape[1]
    with ranks.together():
        basis = starts.new_empty(runs, steps, len(starts))
    diagonal, beside = (starts.new_zeros(runs, steps) for _ in range(2))
    current, noise = starts / ranks.norms(starts), _noise(operator)
    for step in range(steps):
        if callback is not None:
            callback(runs)
        basis[:, step], known = current.T, basis[:, : step + 1].mT
        rest = operator.times(current).T.unsqueeze(2)
        for _ in range(2):
            along = ranks.inner(known, rest)
            diagonal[:, step] += along[:, step, 0]
            rest = rest - known @ along
        lengths = ranks.norms(rest[:, :, 0].T)
        beside[:, step] = torch.where(lengths > noise * diagonal.abs().amax(1), lengths, 0)
        current = torch.where(beside[:, step] > 0, rest[:, :, 0].T / lengths, 0)
        if not beside[:, step].any():
            break
    measures = []
    for own, next_to in zip(diagonal.cpu().numpy(), beside.cpu().numpy(), strict=True):
        length = 1 + int(np.append(next_to[:-1], 0).argmin())  # Up to the first zero.
        measures.append(Measure(own[:length], next_to[:length]))
    return measures


def _noise(operator: Operator) -> float:
    """Return the rounding error of a product, as a share of λ_max."""
    return 8 * torch.finfo(operator.dtype).eps


def _eigenpairs(diagonal: Floats, beside: Floats) -> tuple[Floats, Floats]:
    return np.linalg.eigh(np.diag(diagonal) + np.diag(beside, -1))


def _nodes_and_weights(diagonal: Floats, beside: Floats) -> tuple[Floats, Floats]:
    nodes, vectors = _eigenpairs(diagonal, beside)
    return nodes, vectors[0] ** 2


def _highest(measure: Measure) -> float:
    nodes, vectors = _eigenpairs(measure.diagonal, measure.beside[:-1])
    return float(nodes[-1] + abs(measure.beside[-1] * vectors[-1, -1]))


def _edges(lowest: float, highest: float, bins: int, operator: Operator) -> Floats:
    eps = torch.finfo(operator.dtype).eps
    if highest <= 0 or (lowest < -(eps**0.5) * highest and not operator.is_kernel):
        raise NTKValueError(
            "spectral_density: log-spaced bins need a positive semidefinite, nonzero matrix."
        )
    margin = 1 + max(64 * eps, 1e-9)
    return np.geomspace(
        max(lowest / margin, _noise(operator) * highest), highest * margin, bins + 1
    )


def _binned(
    measures: list[Measure], known: Enclosure | None, edges: Floats, size: int, noise: float
) -> tuple[Floats, Floats, bool]:
    """Return counts, errors and convergence. An eigenvalue within `noise` of an edge may lie on
    either side of it. The quadrature's bounds are narrowed to those that are `known`."""
    inner = [
        [(m.share_below(edge - noise)[0], m.share_below(edge + noise)[1]) for edge in edges[1:-1]]
        for m in measures
    ]
    bounds = size * np.array([[(0, 0), *shares, (1, 1)] for shares in inner])  # (probes, edges, 2)
    fewest, most = np.zeros(len(edges)), np.full(len(edges), float(size))  # Below each edge.
    if known is not None:
        most[1:-1], fewest[1:-1] = size - np.array(known.counts_above(edges[1:-1]))
    most[0], fewest[-1] = 0, size
    bounds = bounds.clip(fewest[:, None], most[:, None])
    each = np.diff(np.maximum.accumulate(bounds.mean(2), axis=1), axis=1)
    unknown = (bounds[..., 1] - bounds[..., 0]).mean(0) / 2
    counts, quadrature = each.mean(0), unknown[:-1] + unknown[1:]
    # A few probes may agree by chance, so their spread counts as no less than theory's: a bin with
    # c eigenvalues has a variance of up to 2 c (1 - c / size).
    variance = np.maximum(
        each.var(0, ddof=1), 2 * np.maximum(counts, 1) * (1 - counts / size).clip(0)
    )
    sampling = 2 * np.sqrt(variance) / math.sqrt(len(measures))
    # Where landmarks pin a count down, no error can be larger than they allow.
    certain = np.maximum(most[1:] - fewest[:-1] - counts, counts - (fewest[1:] - most[:-1]).clip(0))
    converged = bool((quadrature <= np.maximum(sampling, 1)).all())
    return counts, np.minimum(quadrature + sampling, certain), converged
