"""Defines the symmetric operator that every solver works on, be it a matrix or a `Kernel`."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ntkit.memory import ALWAYS_FITS, chosen_budget, working_budget
from ntkit.progress import Progress
from ntkit.ranks import ALONE, Ranks


class Operator(ABC):
    """Stands for a symmetric matrix that may never be formed.

    Vectors are columns, and under a process group they hold this rank's rows.
    """

    size: int
    rows: slice  # This rank's.
    dtype: torch.dtype
    factor_dtype: torch.dtype  # The precision of what its entries are computed from.
    device: torch.device
    ranks: Ranks = ALONE
    is_kernel: bool  # It is positive semidefinite by construction.
    together = 1  # `block` takes its indices in runs of so many: the rows of one sample.
    parameters: int | None = None  # The columns of J, if it is held as J Jᵀ.

    @abstractmethod
    def times(self, vectors: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return K V in V's dtype. The sums are taken in `dtype`, by default the operator's."""

    @abstractmethod
    def dense(self) -> Tensor:
        """Form the matrix, in new float64 memory."""

    @abstractmethod
    def to_diagonalise(self, caller: str, matrices: int) -> Tensor:
        """Return the matrix in its own dtype, on the device that can diagonalise it. It may be the
        user's own. `matrices` is as for `require_solver_memory`."""

    @abstractmethod
    def magnitude(self) -> float:
        """Return the size of the largest entry."""

    @abstractmethod
    def block(self, indices: Tensor, square: bool = False) -> Tensor:
        """Return some columns in float64: this rank's rows, or if `square` the same indices."""

    @abstractmethod
    def singular(self) -> str | None:
        """Say why the matrix is exactly singular, if that can be seen without factorising it."""

    @abstractmethod
    def factor_error(self) -> float:
        """Estimate ‖ΔJ‖, the rounding error of the Jacobian behind it."""

    @abstractmethod
    def product_cost(self) -> float:
        """Return the operations that a product with one vector takes."""

    @abstractmethod
    def give(self, result: Tensor) -> Any:
        """Return a result as the kind of array that the user gave."""

    # These four need `parameters`.

    def parameter_gram(self, report: Progress = None) -> tuple[Tensor, float]:
        """Return JᵀJ in new float64 memory, summed over the ranks, and a bound on the 2-norm of
        its rounding."""
        raise NotImplementedError

    def parameter_gram_cost(self) -> float:
        """Return the operations that `parameter_gram` takes, on all ranks together."""
        raise NotImplementedError

    def vjp(self, vectors: Tensor) -> Tensor:
        """Return Jᵀ V, (parameters, k), summed over the ranks and in V's dtype."""
        raise NotImplementedError

    def jvp(self, tangents: Tensor) -> Tensor:
        """Return this rank's rows of J T, for T of shape (parameters, k) and in its dtype."""
        raise NotImplementedError

    def for_products(self, count: int) -> "Operator":
        """Return this operator or its dense matrix, whichever multiplies `count` vectors sooner."""
        return self

    def landmarks(self, count: int, seed: int) -> Tensor:
        """Draw about `count` random row numbers, ascending and in whole samples, for `block`."""
        generator, each = torch.Generator("cpu").manual_seed(seed), self.together
        order = torch.randperm(self.size // each, generator=generator, device="cpu")
        starts = each * order[: count // each].sort().values
        return (starts[:, None] + torch.arange(each, device="cpu")).flatten()

    def first_rows(self, count: int) -> Tensor:
        """Return about the first `count` row numbers, in whole samples and at least one."""
        whole = max(count // self.together, 1) * self.together
        return torch.arange(min(whole, self.size), device="cpu")

    def fits(self, matrices: float) -> bool:
        """Return whether there is one process, with a budget for so many float64 copies of K."""
        size = matrices * 8 * self.size**2
        small = size <= min(ALWAYS_FITS, chosen_budget())
        return self.ranks.size == 1 and (small or size <= working_budget(self.device))

    def columns_that_fit(self, share: float) -> int:
        """Count the float64 vectors that fit in a share of the budget, on every rank."""
        own = share * working_budget(self.device) / 8 / max(self.rows.stop - self.rows.start, 1)
        return int(min(self.ranks.gather(min(own, self.size))))

    def random(self, count: int, seed: int, signs: bool = False) -> Tensor:
        """Draw float64 vectors that do not depend on the device or on how rows are shared out."""
        generator, length = (
            torch.Generator("cpu").manual_seed(seed),
            self.rows.stop - self.rows.start,
        )
        columns = torch.empty(count, length, dtype=torch.float64, device="cpu")
        for column in columns:
            drawn = torch.randn(self.size, generator=generator, dtype=torch.float32, device="cpu")
            column.copy_(drawn[self.rows])
        return (torch.ones_like(columns).copysign(columns) if signs else columns).T.to(self.device)
