"""Defines the symmetric operator that every solver works on, be it a matrix or a `Kernel`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ntkit.memory import ALWAYS_FITS, chosen_budget, working_budget
from ntkit.progress import Progress, ProgressOption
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
    def dense(self, progress: ProgressOption = None) -> Tensor:
        """Form the matrix, in new float64 memory."""

    @abstractmethod
    def diagonal(self) -> Tensor:
        """Return this rank's entries of the diagonal, in float64."""

    @abstractmethod
    def bands(self, rows: Tensor, width: int) -> Iterator[tuple[slice, Tensor]]:
        """Return K[rows, band] in new float64 memory, for one band of about `width` of this rank's
        rows after another. `rows` is on the host. The ranks do not communicate between bands."""

    @abstractmethod
    def part(self, rows: Tensor) -> tuple["Operator", Tensor]:
        """Return a principal submatrix that has these rows, held in memory, and their numbers in
        it. Both lists are on the host."""

    @abstractmethod
    def entry_cost(self) -> float:
        """Return the operations that one entry takes. A row's factors are at most as many numbers,
        and the answer is the same on every rank."""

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

    # These six need `parameters`.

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

    def normal(self, tangents: Tensor) -> Tensor:
        """Return JᵀJ T, in T's dtype."""
        raise NotImplementedError

    def bands_of(
        self, part: "Operator", rows: Tensor, width: int
    ) -> Iterator[tuple[slice, Tensor]]:
        """Return the `bands` of some rows of a `part`, which saves evaluating them again."""
        raise NotImplementedError

    def factor_rounding(self, trace: float) -> float:
        """Estimate the Frobenius norm of ΔJ closely and in little memory, given the trace. It is
        zero where there is no model to measure it on."""
        return 0.0

    def whole(self, own: Tensor) -> Tensor:
        """Give every rank all the rows of an array, of which each has its own."""
        if self.ranks.size == 1:
            return own
        padded = own.new_zeros(self.size, *own.shape[1:])
        padded[self.rows] = own
        return self.ranks.sum(padded)

    def shared_budget(self) -> float:
        """Return the bytes that every rank may use."""
        return min(self.ranks.gather(working_budget(self.device)))

    def shared_product_cost(self) -> float:
        """Return the operations that a product with one vector takes on all ranks together."""
        return sum(self.ranks.gather(self.product_cost()))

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
