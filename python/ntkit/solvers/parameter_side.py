"""Works with the P × P matrix JᵀJ in place of a kernel K = J Jᵀ that has more rows than that.

The two have the same eigenvalues, but for K's N − P zeros. If JᵀJ v = λ v, then J v / √λ is a unit
eigenvector of K, and a vector y has the coefficient vᵀ Jᵀy / √λ along it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ntkit.memory import ALWAYS_FITS, chosen_budget, working_budget
from ntkit.progress import Progress
from ntkit.solvers.floor import Rounding
from ntkit.solvers.protocol import Operator

_TEMPORARIES = 1 / 8  # The share of the budget that adding up JᵀJ takes for chunks of rows.
_WHILE_ADDING = 1.4  # Matrices: JᵀJ, and the distinct entries of its weights' own blocks.


def side_fits(operator: Operator, matrices: float) -> bool:
    """Return whether the operator is a kernel with more rows than parameters, and every rank has a
    budget for so many float64 copies of JᵀJ."""
    if operator.parameters is None or not 0 < operator.parameters < operator.size:
        return False
    size = max(matrices, _WHILE_ADDING) * 8 * operator.parameters**2 / (1 - _TEMPORARIES)
    small = size <= min(ALWAYS_FITS, chosen_budget())
    return all(operator.ranks.gather(small or size <= working_budget(operator.device)))


@dataclass(frozen=True)
class ParameterSide:
    """Holds JᵀJ in float64. It is exactly symmetric, and the same on every rank."""

    matrix: Tensor  # It is the caller's to overwrite.
    trace: float
    in_sums: float  # Adding it up has moved no eigenvalue by more than this.

    @staticmethod
    def of(operator: Operator, report: Progress = None) -> "ParameterSide":
        """Add the matrix up, for an operator that `side_fits`."""
        matrix, in_sums = operator.parameter_gram(report)
        return ParameterSide(matrix, float(matrix.trace()), in_sums)

    def rounding(self, largest: float, in_factors: float) -> Rounding:
        """Return how far the sums, a dense solver and the factors move the eigenvalues, given λ_max
        and the operator's `factor_error`."""
        eps = torch.finfo(torch.float64).eps
        solver = Rounding.of(len(self.matrix), largest, self.trace, eps, in_factors)
        return Rounding(solver.in_sums + self.in_sums, in_factors)
