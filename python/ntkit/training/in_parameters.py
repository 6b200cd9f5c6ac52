"""Moves a linearised network's parameters along the modes of JᵀJ, which is smaller than K if there
are more rows than parameters. The outputs move by K w(K) r, and that is J w(JᵀJ) Jᵀr."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ntkit.kernel.gram import Gram
from ntkit.kernel.parameter_gram import flat_jvp, flat_vjp, parameter_gram
from ntkit.solvers.stages import Stages
from ntkit.training.linearised import Linearised, modes_of


@dataclass(frozen=True)
class InParameters(Linearised):
    """Holds the modes of JᵀJ, so that its coefficients are changes of the parameters."""

    squares: Tensor  # The diagonal of JᵀJ.

    @staticmethod
    def of(gram: Gram, ridge: float, stages: Stages) -> "InParameters":
        train = gram.between(gram.right)
        matrix, _ = parameter_gram(train, stages.take(0.5))
        squares, test = matrix.diagonal().clone(), None if gram.left is gram.right else gram
        modes = modes_of(matrix, ridge, train, stages.take(0.9))
        return InParameters(train, test, modes, ridge, squares)

    def _pull(self, columns: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        return flat_vjp(self.train, columns.to(dtype)).double()

    def _fitted(self, coefficients: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        return flat_jvp(self.train, coefficients.to(dtype)).double()

    def _push(self, coefficients: Tensor, dtype: torch.dtype) -> Tensor:
        fitted, test = self._fitted(coefficients, dtype), self.test
        if test is None:
            return fitted
        sizes, rows = self.train.left.sizes, coefficients.T.to(dtype)
        named = dict(zip(sizes, rows.split([*sizes.values()], 1), strict=True))
        tangents = {ours: named[theirs] for ours, theirs in test.partners.items()}
        return torch.cat([fitted, test.left.jvp(tangents, rows.T, test.backend).double()])

    def _direct(self, weights: Tensor, residual: Tensor) -> Tensor:
        return self._push(self._scale(weights, self._pull(residual)), torch.float64)

    def _checked(
        self, weights: Tensor, residual: Tensor, limit: bool, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        left_out = bool((weights[:, self._hidden] == 0).all() and self._hidden.any())

        def weighed(gradients: Tensor) -> Tensor:
            step = self._scale(weights, gradients)
            # The eigenvectors hold a little of the directions that no training point sees. A test
            # point may see them, and only a product with Jᵀ is free of them.
            return self._pull(self._fitted(self._inverse(step), dtype), dtype) if left_out else step

        gradient = self._pull(residual, dtype)
        coefficients = weighed(gradient)
        moves, rows = self._push(coefficients, dtype), len(residual)
        if not limit:
            expected = self._scale(weights * self.modes.values, gradient)
            return moves, self._push(weighed(expected - self._pull(moves[:rows], dtype)), dtype)

        def correction(coefficients: Tensor, fitted: Tensor) -> Tensor:
            return weighed(self._pull(residual - fitted, dtype) - self.ridge * coefficients)

        return self._refined(coefficients, moves, correction, dtype)

    def _hidden_parts(self, columns: Tensor) -> Tensor:
        for _ in range(4):
            columns = columns - self._fitted(self._inverse(self._pull(columns)))
        return columns

    def _column_squares(self) -> Tensor:
        return self.squares
