"""Finds the top of the spectrum of a kernel too large to diagonalise, and bounds the rest."""

import math
from collections.abc import Callable
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ntkit.kernel.operator import Kernel, state_of
from ntkit.solvers.density import Measure, lanczos
from ntkit.solvers.floor import Estimate, Rounding, condition_number
from ntkit.solvers.operators import as_operator
from ntkit.solvers.smallest import smallest
from ntkit.solvers.top import top_pairs
from ntkit.studies.spectrum import Rest, Spectrum, described, energy_along, variation

_PROBES, _STEPS, _THRESHOLDS = 2, 20, 60


def top_of_spectrum(
    net: nn.Module,
    x: Tensor,
    target: NDArray[np.float64] | None,
    report: Callable[[str], object],
    top: int,
    bottom: bool,
) -> Spectrum:
    """Find the `top` largest eigenpairs and bound the rest. With `bottom`, also look for λ_min."""
    (name, s), start = described(net), perf_counter()
    report(f"{name}: computing the factors of {len(x):,} points")
    kernel = Kernel(net, x, outputs="trace")
    kernel_seconds, products = perf_counter() - start, 0
    operator, trace = as_operator(kernel, "spectrum"), float(kernel.trace())

    def counting(what: str) -> Callable[[int], None]:
        def heard(more: int) -> None:
            nonlocal products
            if products // 16 != (products + more) // 16 or products == 0:
                report(f"{name}: {what}, {products} products so far")
            products += more

        return heard

    pairs = top_pairs(operator, top, callback=counting(f"finding the top {top}"))
    if not pairs.converged:
        report(f"{name}: the top eigenpairs have not converged, and are rough")
    values, vectors = pairs.values.flip(0).cpu().numpy(), pairs.vectors.cpu()
    largest, signal = float(values[-1]), variation(target)

    starts = operator.random(_PROBES, seed=0, signs=True)
    if signal is not None:
        starts = torch.cat([starts, torch.from_numpy(signal).to(x.device)[:, None]], 1)
    measures = lanczos(operator, starts, _STEPS, counting("sampling the rest"))
    least = Estimate(math.nan, 0.0, largest, False, "not looked for")
    if bottom:
        report(f"{name}: looking for λ_min")
        least, _ = smallest(operator, "spectrum")
    in_factors = operator.factor_error()
    # Products are summed in blocks, so their rounding does not grow with the number of rows.
    rounding = Rounding.of(1, largest, 0.0, torch.finfo(x.dtype).eps, in_factors)
    at_top = Rounding(rounding.in_sums + float(pairs.residuals[0]), in_factors)

    lowest = min(
        measure.nodes()[0][min(1, len(measure.diagonal) - 1)] for measure in measures[:_PROBES]
    )
    highest = max(values[0], rounding.floor)
    thresholds = np.geomspace(highest, min(max(lowest, rounding.floor), highest), _THRESHOLDS)
    counts = len(x) * np.mean([_above(measure, thresholds) for measure in measures[:_PROBES]], 0)
    counts = (counts + np.array([-2, 2]) * np.sqrt(2 * counts / _PROBES)).clip(top, len(x))
    return Spectrum(
        activation=name,
        s=s,
        rows=len(x),
        eigenvalues=values,
        floor=rounding.floor,
        smallest=least,
        condition=condition_number(largest, at_top, least),
        trace=trace,
        modes=vectors.T.numpy(),
        energy=energy_along(signal, vectors.flip(1)),
        backend=state_of(kernel).gram.backend.label,
        kernel_seconds=kernel_seconds,
        rest=Rest(thresholds, counts, None if signal is None else _above(measures[-1], thresholds)),
    )


def _above(measure: Measure, thresholds: NDArray[np.float64]) -> NDArray[np.float64]:
    return 1 - np.array([measure.share_below(threshold)[::-1] for threshold in thresholds])
