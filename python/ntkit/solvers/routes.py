"""Defines what each route to a spectrum is asked, and what it answers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ntkit.solvers.enclosure import EPS, Enclosure, Interval
from ntkit.solvers.floor import Rounding
from ntkit.solvers.protocol import Operator


@dataclass(frozen=True)
class Question:
    """Holds a kernel, what is wanted of it, and what every route needs to know first."""

    operator: Operator
    vectors: int
    targets: Tensor  # (this rank's rows, any number), in float64. Their squares sum to 1.
    seed: int
    diagonal: Tensor
    trace: float
    in_factors: float  # The Frobenius norm of the factors' rounding.

    @staticmethod
    def of(
        operator: Operator, seed: int, vectors: int = 0, targets: Tensor | None = None
    ) -> "Question":
        """Ask about the factors as they are, with no allowance for their rounding."""
        diagonal = operator.diagonal()
        trace = float(operator.ranks.sum(diagonal.sum()))
        targets = diagonal.new_zeros(len(diagonal), 0) if targets is None else targets
        return Question(operator, vectors, targets, seed, diagonal, trace, 0.0)

    @property
    def rank(self) -> int:
        """Count the eigenvalues that are not zero by rank."""
        return min(self.operator.size, self.operator.parameters or self.operator.size)

    def trace_bounds(self, eps: float = EPS) -> Interval:
        in_sums = (eps + EPS * (math.sqrt(self.operator.size) + 8)) * self.trace
        return Rounding(in_sums, self.in_factors).bounds(self.trace)


class Answer(NamedTuple):
    """Holds what a route has found."""

    route: str
    enclosure: Enclosure
    rounding: Rounding
    vectors: Tensor  # (this rank's rows, as many as were asked for), in float64.
    energy: Tensor  # The targets' share along the eigenvector of each of the enclosure's values.
    quotient: float  # yᵀ K y, summed over the targets.
    risk: float = 0.0  # The probability that the upper bounds do not hold.


def completed(question: Question, resolved: Tensor) -> Tensor:
    """Make nearly orthonormal eigenvectors exactly so, and add random ones that are orthogonal to
    them until there are as many as were asked for. Those belong to eigenvalues that are zero, or
    that rounding hides."""
    operator, vectors = question.operator, resolved
    if missing := question.vectors - resolved.shape[1]:
        vectors = torch.cat([resolved, operator.random(missing, seed=2)], 1)
    for _ in range(2 if question.vectors else 0):
        factor = torch.linalg.cholesky(operator.ranks.inner(vectors, vectors), upper=True)
        for band in vectors.split(1024):
            band.copy_(torch.linalg.solve_triangular(factor, band, upper=True, left=False))
    return vectors
