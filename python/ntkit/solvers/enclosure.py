"""Holds bounds on every eigenvalue of a kernel, and derives bounds on sums over the eigenvalues.

Among the spectra that keep to the bounds and have the right trace, one is the most concentrated and
one the flattest: the first majorises all others, and all majorise the second. A sum of a concave or
convex function of the eigenvalues takes its extremes at these two.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ntkit.solvers.floor import Rounding

Floats: TypeAlias = NDArray[np.float64]
Interval: TypeAlias = tuple[float, float]

EPS = float(np.finfo(np.float64).eps)


def lowered(values: Floats, rounding: Rounding) -> Floats:
    """Return the lower ends of `Rounding.bounds`."""
    return (np.sqrt((values - rounding.in_sums).clip(0)) - rounding.in_factors).clip(0) ** 2


def raised(values: Floats, rounding: Rounding) -> Floats:
    """Return the upper ends of `Rounding.bounds`."""
    return (np.sqrt(values.clip(0) + rounding.in_sums) + rounding.in_factors) ** 2


@dataclass(frozen=True)
class Enclosure:
    """Holds the leading eigenvalues, each in an interval, and what is known of the others."""

    values: Floats  # Descending, as are the bounds.
    lower: Floats
    upper: Floats
    beyond: float  # No later eigenvalue exceeds it.
    rank: int  # All eigenvalues after so many are exactly zero.
    trace: Interval

    def padded(self, count: int) -> tuple[Floats, Floats, Floats]:
        """Return the first `count` values, lower bounds and upper bounds."""
        arrays = np.zeros((3, count))
        arrays[2, : self.rank] = self.beyond
        for array, known in zip(arrays, (self.values, self.lower, self.upper), strict=True):
            array[: len(known)] = known[:count]
        return arrays[0], arrays[1], arrays[2]

    def entropy(self) -> Interval:
        """Bound the entropy of the eigenvalues' shares of the trace, which must not be zero."""
        _, lower, upper = self.padded(self.rank)
        least, most = self.trace
        shares = lower / most, (upper / least).clip(max=1) if least else np.ones_like(upper)
        return entropy(_concentrated(*shares, 1.0)), entropy(_flattest(*shares, 1.0))

    def log_gain(self, ridge: float) -> Interval:
        """Bound the sum of log(λ + ridge) over the first `rank` eigenvalues."""
        bounds = self.padded(self.rank)[1:]
        ends = _concentrated(*bounds, self.trace[0]), _flattest(*bounds, self.trace[1])
        return log_sum(ends[0], ridge), log_sum(ends[1], ridge)

    def norm(self) -> Interval:
        """Bound the Frobenius norm."""
        bounds = self.padded(self.rank)[1:]
        ends = _flattest(*bounds, self.trace[0]), _concentrated(*bounds, self.trace[1])
        return float(np.linalg.norm(ends[0])), float(np.linalg.norm(ends[1]))

    def counts_above(self, thresholds: Floats) -> tuple[Floats, Floats]:
        """Bound the number of eigenvalues that reach each positive threshold."""
        _, lower, upper = self.padded(self.rank)
        spare, least, most = max(self.trace[1] - lower.sum(), 0.0), [], []
        for threshold in thresholds:
            # Each that is lifted to the threshold uses up some of the trace.
            lifted = np.cumsum((threshold - lower[upper >= threshold]).clip(0))
            least.append((lower >= threshold).sum())
            most.append((lifted <= spare).sum())
        return np.array(least, np.float64), np.array(most, np.float64)


def entropy(shares: Floats) -> float:
    positive = shares[shares > 0]
    return float(-(positive * np.log(positive)).sum())


def log_sum(values: Floats, ridge: float) -> float:
    return float(np.log(values + ridge).sum()) if ridge or values.all() else -math.inf


def _concentrated(lower: Floats, upper: Floats, total: float) -> Floats:
    """Give what the lower bounds leave of the total to the largest eigenvalues first."""
    room = upper - lower
    return lower + (total - lower.sum() - (np.cumsum(room) - room)).clip(0, room)


def _flattest(lower: Floats, upper: Floats, total: float) -> Floats:
    """Give what the lower bounds leave of the total to the smallest eigenvalues first."""
    if not len(upper) or not upper[0]:
        return upper
    low, high = math.log(upper[0]) - 200, math.log(upper[0])
    for _ in range(62):
        level = (low + high) / 2
        enough = np.clip(math.exp(level), lower, upper).sum() >= total
        low, high = (low, level) if enough else (level, high)
    return np.clip(math.exp(high), lower, upper)
