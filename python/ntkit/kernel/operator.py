"""`Kernel`: the kernel as an operator that holds only its factors."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ntkit.arrays import (
    Array,
    Input,
    as_tensor,
    dtype_name,
    holds_tensors,
    like,
    nonfinite_rows,
    require_finite,
)
from ntkit.errors import NTKTypeError, NTKValueError, require_choice, warn
from ntkit.extract.selection import Params
from ntkit.jacobian.matching import doubt_about
from ntkit.jacobian.sharded import Sharded
from ntkit.kernel.destination import host_array
from ntkit.kernel.disk import write_kernel
from ntkit.kernel.gram import Gram
from ntkit.kernel.loading import load_state
from ntkit.kernel.partial_file import checked_path
from ntkit.kernel.request import Request
from ntkit.kernel.saving import save_state
from ntkit.kernel.sensitivity import Recipe
from ntkit.kernel.state import State
from ntkit.kernel.tangents import named_jvp, named_vjp
from ntkit.migrations import plain_state
from ntkit.progress import ProgressOption
from ntkit.ranks import ranks_of

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


class Kernel:
    """Holds a model's kernel on x as a square operator, in memory linear in the samples.

    It keeps the factors, which are each layer's inputs and the gradients by its preactivations.
    It is a snapshot: later changes to the model or to x do not alter it. Results are tensors, or
    NumPy arrays if x holds no tensor. Every solver takes a `Kernel`, and `stack` joins several.

    Args:
        model: A module, or any function from a batch to a tensor with one row for each sample.
            Axes after the first are flattened into O outputs. The model is only read.
        x: N samples, as a tensor or a NumPy array, a dict of them, or `Inputs`.
        outputs: `matrix` has N·O rows, with each sample's outputs in turn. `trace` has N rows,
            and sums over the outputs.
        params: The tensors to differentiate by, or a dict of them by name. By default, every
            trainable `nn.Parameter` that the output depends on.
        dtype: The precision of sums and results. By default it is the model's, whatever x's is.
        factor_dtype: The precision at which the model is evaluated. By default, `dtype`.
        backend: `auto`, `cpu` or `cuda` (native), or `torch` (portable tiles on any device).
        group: A torch.distributed process group, in which every rank holds the same model and
            makes the same calls. x, vectors and results then hold this rank's rows.
        independent: False allows samples to interact, as under BatchNorm in training mode. It is
            then the exact kernel of this one batch.

    >>> import torch
    >>> from ntkit import Kernel
    >>> kernel = Kernel(torch.nn.Linear(1, 2), torch.tensor([[1.0], [2.0]]))
    >>> kernel.shape, float(kernel.trace())
    ((4, 4), 14.0)
    >>> (kernel @ torch.ones(4)).tolist()
    [5.0, 5.0, 8.0, 8.0]
    """

    __array_ufunc__ = None  # So that `array @ kernel` comes to __rmatmul__.

    def __init__(
        self,
        model: Callable[..., Any],
        x: Input,
        *,
        outputs: str = "matrix",
        params: Params = None,
        dtype: torch.dtype | None = None,
        factor_dtype: torch.dtype | None = None,
        backend: str = "auto",
        group: Any = None,
        independent: bool = True,
    ) -> None:
        ranks = ranks_of(group)
        with ranks.together():
            require_choice("Kernel", "outputs", outputs, ("matrix", "trace"))
            if ranks.size > 1 and not independent:
                raise NTKValueError("Kernel: samples that interact cannot be spread over a group.")
            how = outputs, params, dtype, factor_dtype, backend, independent
            request = Request(model, {"x": x}, *how)
            gram = request.gram(lasting=True)
            recipe = Recipe(request.extractor, request.batches[0])
        if ranks.size > 1:
            settings, tensors = (outputs, dtype_name(gram.dtype)), dict(recipe.extractor.tensors())
            gram = gram.between(Sharded.of(gram.left, ranks, settings, tensors))
        self._state = State.live(gram, recipe, holds_tensors(x))

    def __getstate__(self) -> dict[str, Any]:
        return self._state.to_pickle()

    def __setstate__(self, stored: dict[str, Any]) -> None:
        self._state = State.from_plain(stored if "version" in stored else plain_state(stored))

    def __copy__(self) -> Kernel:
        return self._with(self._state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Kernel:
        return self._with(self._state.copied(memo))

    def _with(self, state: State) -> Kernel:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _state=state)
        return twin

    @property
    def _gram(self) -> Gram:
        return self._state.gram

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns, counted over all ranks."""
        return self._gram.shape[1], self._gram.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        """The precision of sums and results."""
        return self._gram.dtype

    @property
    def device(self) -> torch.device:
        """The device that holds the factors, and any tensors that are returned."""
        return self._gram.device

    @property
    def coverage(self) -> dict[str, str]:
        """A dict that says, under each parameter's name, how it enters the kernel.

        - `fused`: Its share comes from its layer's factors, which is the fast way.
        - `explicit`: Its gradients are written out, as they have no factored form.
        - `unused`: The output does not depend on it.
        - `frozen`: It does not require grad, or `params` leaves it out.

        >>> import torch
        >>> from ntkit import Kernel
        >>> Kernel(torch.nn.Linear(1, 1), torch.ones(2, 1)).coverage
        {'weight': 'fused', 'bias': 'fused'}
        """
        return dict(self._gram.left.coverage)

    def dense(self, out: Array | str | os.PathLike[str] | None = None) -> Any:
        """Compute every entry. The result is exactly symmetric.

        Args:
            out: A tensor or array of the result's shape and dtype, to write to. For a kernel on a
                GPU it may be on the host. Or the path of a .npy file, which is written in tiles and
                resumed if it was cut short.

        Returns:
            The matrix; `out` if it is an array; or a read-only memory map of the file. Under
            `group=` it has this rank's rows, and all columns.

        >>> import torch
        >>> from ntkit import Kernel
        >>> kernel = Kernel(torch.nn.Linear(1, 1), torch.tensor([[1.0], [2.0]]))
        >>> kernel.dense().tolist()
        [[2.0, 3.0], [3.0, 5.0]]
        """
        if isinstance(out, str | os.PathLike):
            self._require_whole("writing a file")
            return write_kernel(checked_path(out), self._gram)
        result = self._gram.dense(out)
        return self._give(result) if out is None else out

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Compute every entry for `np.asarray`, on the host. The sums keep the kernel's dtype."""
        if copy is False:
            raise NTKValueError("Kernel: it holds no matrix to share, so copy=False cannot work.")
        self._require_whole("np.asarray")
        array = host_array(self.shape, self.dtype, dtype)
        self._gram.dense(array)
        return np.asarray(array, dtype)

    def save(self, path: str | os.PathLike[str], *, progress: ProgressOption = None) -> None:
        """Write the kernel's factors to a file that `ntkit.load` opens. It holds no model, code or
        pickle.

        Args:
            path: The file's exact name. An existing file stays until the new one is whole.
            progress: True or False for a bar, or a function that is told the share done.

        >>> import torch
        >>> from ntkit import Kernel, load
        >>> kernel = Kernel(torch.nn.Linear(1, 1), torch.tensor([[1.0], [2.0]]))
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     kernel.save(f"{folder}/K.ntk")
        ...     load(f"{folder}/K.ntk").shape
        (2, 2)
        """
        save_state(self._state, path, progress)

    def cross(self, other: Kernel) -> Any:
        """Compute the dense kernel between these rows and `other`'s.

        Parameters are paired by identity, or by name and shape if a kernel was stored. One that
        only one side uses adds zero, with a warning if the other side may have it too.

        Args:
            other: A `Kernel` on the same device, with the same `outputs`. Neither has a `group`.

        Returns:
            (rows, other's rows), in the wider of the two dtypes.

        >>> import torch
        >>> from ntkit import Kernel
        >>> layer = torch.nn.Linear(1, 1)
        >>> train = Kernel(layer, torch.tensor([[1.0], [2.0]]))
        >>> Kernel(layer, torch.tensor([[3.0]])).cross(train).tolist()
        [[4.0, 7.0]]
        """
        if not isinstance(other, Kernel):
            raise NTKTypeError(
                f"Kernel: cross takes another Kernel, not {type(other).__name__}. "
                "Use cross(ntkit.Kernel(model, x2))."
            )
        for kernel in (self, other):
            kernel._require_whole("cross")
        ours, theirs = self._gram, other._gram
        for what, one, two in (
            ("outputs", ours.reduction, theirs.reduction),
            ("device", str(ours.device), str(theirs.device)),
        ):
            if one != two:
                raise NTKValueError(f"Kernel: cross needs one {what}=, not '{one}' and '{two}'.")
        dtype = torch.promote_types(ours.dtype, theirs.dtype)
        gram = ours.between(ours.left, theirs.left).at(dtype)
        if doubt := doubt_about(gram.left, gram.right, gram.partners):
            warn(f"Kernel.cross: {doubt}")
        return self._give(gram.dense())

    def vjp(self, v: Array) -> dict[str, Any]:
        """Compute Jᵀv, the gradient of Σ v · outputs, from the factors. The model is not run again
        unless the kernel is in chunks.

        Args:
            v: (rows,), or shaped as the model's output, (N, O). It may also be (rows, k), for
                k > 1 vectors. With `outputs="trace"`, the model must have one output.

        Returns:
            For each trainable parameter's name, as in `coverage`, an array of its shape, of v's
            kind and in the kernel's precision. For k vectors each has a first axis of k. A
            parameter that no row depends on gets zeros. Under `group=` every rank gets the sum.

        >>> import torch
        >>> from ntkit import Kernel
        >>> kernel = Kernel(torch.nn.Linear(1, 1), torch.tensor([[1.0], [2.0]]))
        >>> kernel.vjp(torch.tensor([1.0, 10.0]))
        {'weight': tensor([[21.]]), 'bias': tensor([11.])}
        """
        return named_vjp(self._state, v)

    def jvp(self, tangents: Mapping[str, Array]) -> Any:
        """Compute J t, the outputs' change to first order when the parameters move by t.

        Args:
            tangents: For the name of each parameter that the rows depend on, an array of its
                shape; or for k vectors, all with a first axis of k. The result of any kernel's
                `vjp` is paired as `cross` pairs the two, so `test.jvp(train.vjp(v))` is
                `test.cross(train) @ v` even where they differ in their parameters or names.

        Returns:
            (rows,) or (rows, k), of the tangents' kind and in the kernel's dtype. Under `group=`
            these are this rank's rows.

        >>> import torch
        >>> from ntkit import Kernel
        >>> kernel = Kernel(torch.nn.Linear(1, 1), torch.tensor([[1.0], [2.0]]))
        >>> kernel.jvp({"weight": torch.tensor([[10.0]]), "bias": torch.tensor([1.0])})
        tensor([11., 21.])
        """
        return named_jvp(self._state, tangents)

    def diagonal(self) -> Any:
        """Compute the diagonal, in time linear in the number of samples.

        Returns:
            (rows,). Under `group=` these are this rank's.

        >>> import torch
        >>> from ntkit import Kernel
        >>> kernel = Kernel(torch.nn.Linear(1, 1), torch.tensor([[1.0], [2.0]]))
        >>> kernel.diagonal().tolist()
        [2.0, 5.0]
        """
        return self._give(self._gram.diagonal())

    def trace(self) -> Any:
        """Compute the sum of the diagonal, over all ranks.

        Returns:
            A tensor with no axes, or a NumPy scalar.

        >>> import torch
        >>> from ntkit import Kernel
        >>> kernel = Kernel(torch.nn.Linear(1, 1), torch.tensor([[1.0], [2.0]]))
        >>> float(kernel.trace())
        7.0
        """
        total = self._gram.left.ranks.sum(self._gram.diagonal().sum())
        self._require_no_overflow(total, "trace")
        return self._give(total)[()]

    def rows(self, indices: int | slice | Sequence[int] | Array) -> Any:
        """Compute `dense()[indices]`, at the cost of those rows alone. It refuses a `group`.

        Args:
            indices: A row's number, a slice, an array of numbers, or a mask. Negative numbers count
                from the end.

        Returns:
            The rows, along a last axis that follows those of the indices.

        >>> import torch
        >>> from ntkit import Kernel
        >>> kernel = Kernel(torch.nn.Linear(1, 1), torch.tensor([[1.0], [2.0]]))
        >>> kernel.rows([-1]).tolist()
        [[3.0, 5.0]]
        """
        self._require_whole("rows")
        chosen = _row_numbers(indices, self.shape[0]).to(self.device)
        return self._give(self._gram.rows(chosen.flatten()).view(*chosen.shape, self.shape[0]))

    def by_layer(self) -> dict[str, Kernel]:
        """Split the kernel into each layer's own. They share its factors, and sum to it.

        Returns:
            A `Kernel` for each layer's name, in the order of the forward pass.

        >>> import torch
        >>> from ntkit import Kernel
        >>> net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
        >>> list(Kernel(net, torch.ones(3, 1)).by_layer())
        ['0', '2']
        """
        jacobian, layers = self._gram.left, defaultdict(set)
        for theirs in jacobian.ranks.gather([(p.layer, p.name) for p in jacobian.parameters]):
            for layer, name in theirs:
                layers[layer].add(name)
        return {layer: self._with(self._state.only(names)) for layer, names in layers.items()}

    def to_scipy(self) -> LinearOperator:
        """Wrap the kernel for SciPy's iterative solvers. It refuses a `group`.

        Returns:
            A `scipy.sparse.linalg.LinearOperator` whose products are those of `@`.

        >>> import torch
        >>> import numpy as np
        >>> from ntkit import Kernel
        >>> kernel = Kernel(torch.nn.Linear(1, 1), torch.tensor([[1.0], [2.0]]))
        >>> kernel.to_scipy().matvec(np.ones(2)).tolist()
        [5.0, 8.0]
        """
        from scipy.sparse.linalg import LinearOperator

        self._require_whole("to_scipy")
        times = self.__matmul__
        dtype = np.dtype(dtype_name(self.dtype))
        return LinearOperator(self.shape, times, times, times, dtype, times)

    def __matmul__(self, v: Array) -> Any:
        """Compute K v with no entry of K formed, in 4 N P operations a column for P parameters.

        Args:
            v: (rows,) or (rows, k). Under `group=` these are this rank's rows.

        Returns:
            An array of v's shape, in the kernel's dtype. It is a tensor if v is one.

        >>> import torch
        >>> from ntkit import Kernel
        >>> kernel = Kernel(torch.nn.Linear(1, 1), torch.tensor([[1.0], [2.0]]))
        >>> (kernel @ torch.ones(2)).tolist()
        [5.0, 8.0]
        """
        ranks, device, rows = self._gram.left.ranks, self.device, self._gram.shape[0]
        with ranks.together():
            given = as_tensor(v, "Kernel", "v").detach()
            if given.ndim not in (1, 2) or len(given) != rows:
                raise NTKValueError(
                    f"Kernel: v has shape {tuple(given.shape)}, and must be ({rows},) or "
                    f"({rows}, k)."
                )
            if isinstance(v, Tensor) and v.device != device:
                raise NTKValueError(f"Kernel: v is on {v.device}, and the kernel is on {device}.")
            require_finite(given, "Kernel", "v")
        ranks.require_same(
            given.shape[1:], "Kernel: v needs the same number of columns on every rank."
        )
        columns = given.to(device, self.dtype)
        result = self._gram.matmul(columns if given.ndim == 2 else columns[:, None]).view(
            given.shape
        )
        with ranks.together():
            self._require_no_overflow(result, "product")
        return like(result, v)

    def __rmatmul__(self, v: Array) -> Any:
        """Compute v K, for v of shape (rows,) or (k, rows). It costs the same as `kernel @ v`."""
        ranks = self._gram.left.ranks
        with ranks.together():
            given = as_tensor(v, "Kernel", "v")
        if given.ndim == 2 and given.shape[1] != self.shape[0] and ranks.size == 1:
            raise NTKValueError(
                f"Kernel: v has shape {tuple(given.shape)}, and must be (k, {self.shape[0]})."
            )
        flipped = given.mT if given.ndim == 2 else given
        product = self @ (flipped if isinstance(v, Tensor) else flipped.numpy())
        return product.T if given.ndim == 2 else product

    def _no_arithmetic(self, other: object) -> Any:
        if not isinstance(other, Kernel | Tensor | np.ndarray | Number):
            return NotImplemented
        raise NTKTypeError(
            "Kernel: it holds no entries to add or scale, and its only operator is @. Use "
            "kernel.dense() for the matrix, or ntkit.solve(kernel, y, ridge=r) for K + r I."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = _no_arithmetic
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _no_arithmetic

    def __repr__(self) -> str:
        return (
            f"Kernel(shape={self.shape}, outputs={self._gram.reduction!r}, "
            f"dtype={dtype_name(self.dtype)}, backend={self._gram.backend.label!r})"
        )

    def _require_whole(self, what: str) -> None:
        self._gram.left.ranks.require_alone(f"Kernel: {what}")

    def _give(self, result: Tensor) -> Any:
        return self._state.give(result)

    def _require_no_overflow(self, result: Tensor, what: str) -> None:
        if nonfinite_rows(result):
            raise NTKValueError(f"Kernel: the {what} overflows {dtype_name(self.dtype)}.")


def load(path: str | os.PathLike[str], *, device: torch.device | str | None = None) -> Kernel:
    """Open a kernel that `Kernel.save` wrote. No code in the file is run.

    Args:
        path: The file. One that is cut short, damaged or of another kind is refused.
        device: Where the factors go. By default that is the host, wherever they were made.

    Returns:
        A `Kernel` with no model. In `cross`, its parameters pair by name and shape.

    >>> import tempfile
    >>> import torch
    >>> from ntkit import Kernel, load
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     Kernel(torch.nn.Linear(1, 1), torch.tensor([[1.0], [2.0]])).save(f"{folder}/K.ntk")
    ...     load(f"{folder}/K.ntk").dense().tolist()
    [[2.0, 3.0], [3.0, 5.0]]
    """
    return kernel_of(load_state(path, device))


def kernel_of(state: State) -> Kernel:
    """Give a state its public face."""
    kernel = object.__new__(Kernel)
    kernel._state = state
    return kernel


def state_of(kernel: Kernel) -> State:
    """Open a kernel to the rest of ntkit."""
    return kernel._state


def _row_numbers(indices: object, size: int) -> Tensor:
    try:
        if isinstance(indices, slice):
            return torch.tensor(range(size)[indices], dtype=torch.int64)
    except (TypeError, ValueError) as error:
        raise NTKTypeError(f"Kernel: rows cannot take {indices}: {error}.") from error
    given = as_tensor(indices, "Kernel", "indices")
    if given.dtype == torch.bool:
        if given.shape != (size,):
            raise NTKValueError(f"Kernel: a mask needs shape ({size},), not {tuple(given.shape)}.")
        return given.nonzero().flatten()
    if given.is_floating_point() and given.numel() > 0:
        raise NTKTypeError(f"Kernel: indices must be integers, not {dtype_name(given.dtype)}.")
    numbers = given.long()
    least = -size if given.dtype.is_signed else 0  # The largest unsigned numbers wrap round.
    if len(outside := ((numbers < least) | (numbers >= size)).flatten().nonzero()):
        row = given.flatten()[int(outside[0])].item()
        raise NTKValueError(f"Kernel: row {row} is out of range for {size:,} rows.")
    return numbers % max(size, 1)
