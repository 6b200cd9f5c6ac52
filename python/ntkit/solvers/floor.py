"""Bounds the rounding error of eigenvalues. docs/precision.md gives the reasoning."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    """Holds a number and an interval that contains its true value. If it is not `resolved`,
    `reason` says why and what to do. For an exact zero, `reason` gives the cause."""

    value: float  # NaN unless resolved.
    lower: float
    upper: float
    resolved: bool
    reason: str


@dataclass(frozen=True)
class Rounding:
    """Says how far rounding can have moved a kernel's eigenvalues."""

    in_sums: float  # The sums and the solver move λ by at most this.
    in_factors: float  # ‖ΔJ‖: the factors move √λ by at most this.

    @staticmethod
    def of(rows: int, largest: float, trace: float, eps: float, in_factors: float) -> "Rounding":
        """Estimate the rounding of a kernel from its size, λ_max and trace."""
        return Rounding(eps * ((math.sqrt(rows) + 8) * largest + trace), in_factors)

    @property
    def floor(self) -> float:
        """The rounding floor is the least computed eigenvalue whose lower bound is half of it."""
        # The root of sqrt(λ - in_sums) - in_factors = sqrt(λ / 2).
        a, b = self.in_sums, self.in_factors
        return 2 * (b + math.sqrt(2 * b * b + a)) ** 2

    def bounds(self, computed: float) -> tuple[float, float]:
        """Return the interval that holds the true value of a computed eigenvalue."""
        low = math.sqrt(max(computed - self.in_sums, 0)) - self.in_factors
        high = math.sqrt(max(computed, 0) + self.in_sums) + self.in_factors
        return max(low, 0) ** 2, high**2


def condition_number(largest: float, bounds: tuple[float, float], smallest: Estimate) -> Estimate:
    """Divide λ_max by λ_min, carrying the intervals of both. `bounds` are those of λ_max."""

    def ratio(above: float, below: float) -> float:
        return above / below if below else math.inf

    low, high = bounds
    lower, upper = max(ratio(low, smallest.upper), 1.0), ratio(high, smallest.lower)
    return Estimate(
        ratio(largest, smallest.value), lower, upper, smallest.resolved, smallest.reason
    )
