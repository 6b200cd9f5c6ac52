"""Presents a user's matrix or `Kernel` as an `Operator`."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ntkit.arrays import FLOATS, Array, as_tensor, like, require_finite
from ntkit.errors import NTKTypeError, NTKValueError
from ntkit.full_precision import ordinary_torch
from ntkit.kernel import parameter_gram, subset
from ntkit.kernel.factor_rounding import factor_rounding
from ntkit.kernel.operator import Kernel, state_of
from ntkit.kernel.sensitivity import factor_error
from ntkit.kernel.singular import why_singular
from ntkit.kernel.state import State
from ntkit.memory import allocate, chosen_budget
from ntkit.progress import Progress, ProgressOption
from ntkit.solvers.eigh import require_solver_memory, solver_device
from ntkit.solvers.protocol import Operator

Symmetric: TypeAlias = Kernel | Array

_READ_COST = 16  # Reading a number from memory takes about as long as this many operations.
_BAND = 256  # The most rows of a matrix that are copied at a time.


class _MatrixOperator(Operator):
    def __init__(self, matrix: Tensor, given: object, is_kernel: bool = False) -> None:
        self._matrix, self._given, self.is_kernel = matrix, given, is_kernel
        self.dtype, self.factor_dtype, self.device = matrix.dtype, matrix.dtype, matrix.device
        self.size, self.rows = len(matrix), slice(0, len(matrix))

    def times(self, vectors: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        with ordinary_torch(self.device):
            columns = vectors.to(dtype)
            bands = self._matrix.split(self.size if dtype == self.dtype else _band(self.size))
            return torch.cat([band.to(dtype) @ columns for band in bands]).to(vectors.dtype)

    def dense(self, progress: ProgressOption = None) -> Tensor:
        return allocate(self._matrix.shape, torch.float64, self.device).copy_(self._matrix)

    def diagonal(self) -> Tensor:
        return self._matrix.diagonal().to(torch.float64, copy=True)

    def bands(self, rows: Tensor, width: int) -> Iterator[tuple[slice, Tensor]]:
        rows = rows.to(self.device)
        for start in range(0, self.size, width):
            band = slice(start, min(start + width, self.size))
            yield band, self._matrix[:, band][rows].double()

    def part(self, rows: Tensor) -> tuple[Operator, Tensor]:
        own = _MatrixOperator(self.block(rows, square=True), self._given, self.is_kernel)
        return own, torch.arange(len(rows), device="cpu")

    def entry_cost(self) -> float:
        return _READ_COST

    def to_diagonalise(self, caller: str, matrices: int) -> Tensor:
        require_solver_memory(caller, self.size, matrices - 1, self.dtype, self.device)
        return self._matrix

    def magnitude(self) -> float:
        return max(float(self._matrix.max()), -float(self._matrix.min()))

    def block(self, indices: Tensor, square: bool = False) -> Tensor:
        indices = indices.to(self.device)
        return self._matrix[indices[:, None] if square else slice(None), indices].double()

    def singular(self) -> str | None:
        zeros = (self._matrix.diagonal() == 0).nonzero()
        if len(zeros) and not self._matrix[zeros[0]].any():
            return f"row {int(zeros[0])} is zero"
        keys = self.times(self.random(1, seed=0), torch.float64)[:, 0]
        order = keys.argsort(stable=True)
        close = (keys[order].diff() <= 1e-12 * keys.abs().max()).nonzero()[:32, 0]
        for i, j in (sorted(order[at : at + 2].tolist()) for at in close):
            if torch.equal(self._matrix[i], self._matrix[j]):
                return f"rows {i} and {j} are equal"
        return None

    def factor_error(self) -> float:
        return 0.0

    def product_cost(self) -> float:
        return _READ_COST * self.size**2 / 4

    def give(self, result: Tensor) -> Any:
        return like(result, self._given)


class _KernelOperator(Operator):
    is_kernel = True

    def __init__(self, state: State) -> None:
        self._state, self._gram, jacobian = state, state.gram, state.gram.left
        self.dtype, self.factor_dtype, self.device = (
            state.gram.dtype,
            jacobian.dtype,
            jacobian.device,
        )
        self.ranks, self.together = jacobian.ranks, state.gram.rows_per_sample
        start, self.size = (self.together * samples for samples in jacobian.extent)
        self.rows = slice(start, start + self.together * jacobian.samples)
        self.parameters = parameter_gram.column_count(state.gram)

    def times(self, vectors: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._gram.matmul(vectors.to(dtype or self.dtype)).to(vectors.dtype)

    def dense(self, progress: ProgressOption = None) -> Tensor:
        return self._gram.at(torch.float64).dense(progress=progress)

    def diagonal(self) -> Tensor:
        return self._gram.at(torch.float64).diagonal()

    def bands(self, rows: Tensor, width: int) -> Iterator[tuple[slice, Tensor]]:
        return self.bands_of(self, rows, width)

    def bands_of(self, part: Operator, rows: Tensor, width: int) -> Iterator[tuple[slice, Tensor]]:
        assert isinstance(part, _KernelOperator)
        return subset.bands(self._gram, part._gram.left, rows, width)

    def part(self, rows: Tensor) -> tuple[Operator, Tensor]:
        samples, places = subset.samples_of(rows, self.together)
        gram = subset.restricted(self._gram, samples)
        return _KernelOperator(self._state._replace(gram=gram, recipe=None)), places

    def entry_cost(self) -> float:
        jacobian = self._gram.left
        own = 2.0 * jacobian.cost().entry * (jacobian.outputs // self.together)
        return max(*self.ranks.gather(own), 1.0)

    def to_diagonalise(self, caller: str, matrices: int) -> Tensor:
        """Form the matrix. A GPU that cannot diagonalise it sends it to the host block by block."""
        self.ranks.require_alone(f"Kernel: {caller}")
        where = solver_device(self.size, self.dtype, self.device, held=1)
        require_solver_memory(caller, self.size, matrices, self.dtype, where)
        elsewhere = where != self.device
        return self._gram.dense(
            allocate(self._gram.shape, self.dtype, where) if elsewhere else None
        )

    def magnitude(self) -> float:
        diagonal = self._gram.diagonal()
        return max(self.ranks.gather(float(diagonal.max()) if len(diagonal) else 0.0))

    def block(self, indices: Tensor, square: bool = False) -> Tensor:
        if square:  # Each rank has the parameters that its own rows need, and may lack others.
            part = self.part(indices)[0]
            return part.whole(part.dense(False))
        chosen = self._gram.left.take(indices[:: self.together] // self.together)
        return self._gram.between(self._gram.left, chosen).at(torch.float64).dense(progress=False)

    def singular(self) -> str | None:
        return why_singular(self._gram, self._state.recipe)

    def factor_error(self) -> float:
        return factor_error(self._gram, self._state.recipe)

    def product_cost(self) -> float:
        jacobian = self._gram.left
        return 4 * jacobian.samples * jacobian.cost().product * (jacobian.outputs // self.together)

    def parameter_gram(self, report: Progress = None) -> tuple[Tensor, float]:
        return parameter_gram.parameter_gram(self._gram, report)

    def parameter_gram_cost(self) -> float:
        return parameter_gram.parameter_gram_cost(self._gram)

    def vjp(self, vectors: Tensor) -> Tensor:
        return parameter_gram.flat_vjp(self._gram, vectors)

    def jvp(self, tangents: Tensor) -> Tensor:
        return parameter_gram.flat_jvp(self._gram, tangents)

    def normal(self, tangents: Tensor) -> Tensor:
        return subset.normal_product(self._gram, tangents)

    def factor_rounding(self, trace: float) -> float:
        return factor_rounding(self._gram, self._state.recipe, trace)

    def for_products(self, count: int) -> Operator:
        jacobian = self._gram.left
        entry = jacobian.cost().entry + count * _READ_COST / 4
        if self.size**2 * entry >= count * self.product_cost() or not self.fits(2):
            return self
        return _MatrixOperator(self._gram.dense(), None, is_kernel=True)

    def give(self, result: Tensor) -> Any:
        return self._state.give(result)


def kernel_operator(state: State) -> Operator:
    """Wrap a kernel that ntkit has made for itself, and so has no `Kernel`."""
    return _KernelOperator(state)


def _band(size: int) -> int:
    """Return how many rows of a matrix may be copied at a time."""
    return max(int(min(_BAND, chosen_budget() / (64 * size))), 1)


def as_operator(given: Symmetric, caller: str, any_size: bool = False) -> Operator:
    """Check a user's matrix or `Kernel`, and wrap it as an `Operator`. Unless `any_size`, refuse
    one that is empty, or whose entries cannot be squared in float64."""
    if isinstance(given, Kernel):
        operator: Operator = _KernelOperator(state_of(given))
    elif callable(given):
        raise NTKTypeError(
            f"{caller}: it takes a Kernel or a matrix, not a model ({type(given).__name__}). Pass "
            "ntkit.Kernel(model, x)."
        )
    else:
        operator = _MatrixOperator(checked_matrix(given, caller, copies=0), given)
    if any_size:
        return operator
    if operator.size == 0:
        raise NTKValueError(f"{caller}: the kernel has no rows.")
    size = operator.magnitude() if operator.dtype == torch.float64 else 0
    if size and not 1e-100 < size < 1e100:
        raise NTKValueError(
            f"{caller}: entries of size {size:.0e} have squares beyond float64. Rescale it."
        )
    return operator


def as_columns(given: Array, operator: Operator, caller: str, name: str) -> tuple[Tensor, Tensor]:
    """Check a user's targets, and return them as they are shaped and as (this rank's rows, k)."""
    rows, outputs = operator.rows.stop - operator.rows.start, operator.together
    with operator.ranks.together():
        y = as_tensor(given, caller, name).detach()
        require_finite(y, caller, name)
    width, by_row = math.prod(y.shape[1:]), y.ndim in (1, 2) and len(y) == rows
    by_sample = y.ndim > 1 and (len(y) * outputs, width) == (rows, outputs)
    with operator.ranks.together():
        if not (by_row or by_sample):
            more = f", or ({rows // outputs}, {outputs}) by sample and output" * (outputs > 1)
            hint = f" If its entries are in the order of the rows, pass {name}.reshape(-1)."
            raise NTKValueError(
                f"{caller}: {name} has shape {tuple(y.shape)}, and must be ({rows},) or "
                f"({rows}, k){more}." + hint * (y.numel() == rows)
            )
    # On a rank with no rows both may hold, and the others decide.
    flat = not all(operator.ranks.gather(by_row)) and by_sample
    return y, y.reshape(rows, 1 if flat else width)


def checked_matrix(given: object, caller: str, copies: int) -> Tensor:
    """Return a user's matrix as a float tensor. Raise unless it is square, finite and symmetric,
    and memory has room for so many more `copies`."""
    matrix = as_tensor(given, caller, "the matrix").detach()
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise NTKValueError(f"{caller}: the matrix must be square, not {tuple(matrix.shape)}.")
    dtype = matrix.dtype if matrix.dtype in FLOATS else torch.float64
    require_solver_memory(
        caller, len(matrix), copies + (dtype != matrix.dtype), dtype, matrix.device
    )
    matrix = matrix.to(dtype)
    require_finite(matrix, caller, "the matrix")
    _require_symmetric(matrix, caller)
    return matrix


def _require_symmetric(matrix: Tensor, caller: str) -> None:
    """Raise unless the matrix is symmetric to rounding. LAPACK reads one triangle, and would
    silently answer for a different matrix."""
    if len(matrix) == 0:
        return
    allowed = 1024 * torch.finfo(matrix.dtype).eps * max(float(matrix.max()), -float(matrix.min()))
    for start in range(0, len(matrix), band := _band(len(matrix))):
        gaps = (matrix[start : start + band] - matrix[:, start : start + band].T).abs_()
        if gaps.max() > allowed:
            i, j = divmod(int(gaps.argmax()) + start * len(matrix), len(matrix))
            raise NTKValueError(
                f"{caller}: the matrix is not symmetric: [{i}, {j}] is {matrix[i, j]:.9g} and "
                f"[{j}, {i}] is {matrix[j, i]:.9g}."
            )
