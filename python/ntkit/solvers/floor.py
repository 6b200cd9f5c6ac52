"""Bounds the rounding error of eigenvalues. docs/precision.md gives the reasoning."""

import math
from dataclasses import dataclass

from ntkit.solvers.printing import bound, described


@dataclass(frozen=True)
class Estimate:
    """Holds a number and an interval that contains its true value.

    `min_eigenvalue`, `condition_number` and the methods of `Spectrum` return one. It prints to six
    digits, with the bounds rounded outwards.

    Attributes:
        value: The best estimate, or NaN if it is not `resolved`.
        lower, upper: Bounds on the true value, rounding included. They hold even if `value` is NaN.
        resolved: Whether the bounds are close enough for `value` to mean something.
        reason: Why it is not resolved, and what to do about that. For an exact zero it gives the
            cause. Otherwise it is empty.

    >>> import ntkit, torch
    >>> ntkit.min_eigenvalue(torch.tensor([[2.0, 1.0], [1.0, 2.0]], dtype=torch.float64))
    Estimate(value=1, lower=0.999999, upper=1.00001, resolved=True)
    """

    value: float
    lower: float
    upper: float
    resolved: bool
    reason: str

    def __repr__(self) -> str:
        names = "value", "lower", "upper", "resolved", *["reason"] * bool(self.reason)
        lower, upper = bound(self.lower, upper=False), bound(self.upper, upper=True)
        return described(self, *names, lower=lower, upper=upper)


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
