"""Predicts the outcome of training, and of Bayesian inference, from kernels in closed form."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import as_tensor, like, require_finite
from ntkit.compat.neural_tangents._arguments import answer, requested
from ntkit.compat.neural_tangents._axes import Axes, axis_set
from ntkit.errors import NTKValueError, require_count, require_number
from ntkit.solvers.dense import eigenvalues
from ntkit.solvers.modes import Modes
from ntkit.solvers.operators import checked_matrix

__all__ = ["Gaussian", "gp_inference", "gradient_descent_mse", "max_learning_rate"]


class Gaussian(NamedTuple):
    """Holds the posterior that `gp_inference` gives.

    Attributes:
        mean: The mean at the test points, shaped like the outputs.
        covariance: The covariance between them, shaped like `k_test_test`.

    >>> import torch
    >>> from ntkit.compat.neural_tangents.predict import gp_inference
    >>> predict_fn = gp_inference(torch.eye(1), torch.tensor([[2.0]]))
    >>> mean, covariance = predict_fn("nngp", torch.tensor([[0.5]]), torch.ones(1, 1))
    >>> float(mean), float(covariance)
    (1.0, 0.75)
    """

    mean: Any
    covariance: Any


def _as_matrix(kernel: Tensor) -> Tensor:
    """Flatten a kernel, whose axes come in pairs (N, M, A, B, ...), to (N·A·..., M·B·...)."""
    order = [*range(0, kernel.ndim, 2), *range(1, kernel.ndim, 2)]
    return kernel.permute(order).reshape(kernel.shape[::2].numel(), kernel.shape[1::2].numel())


def _as_kernel(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo `_as_matrix` for a square kernel, each of whose sides has this shape."""
    order = [axis + side * len(shape) for axis in range(len(shape)) for side in (0, 1)]
    return matrix.reshape((*shape, *shape)).permute(order).contiguous()


class _Training:
    """Holds the targets, and converts outputs and kernels to and from float64 matrices.

    Such a matrix has a row for each entry of the axes that the kernel keeps. Outputs have a column
    for each entry of the traced axes.
    """

    def __init__(self, caller: str, y_train: Any, trace_axes: Axes, device: torch.device) -> None:
        self._caller, self._device, self._trace_axes = caller, device, trace_axes
        self.y = y = self.numbers(y_train, "y_train")
        self._traced = sorted(axis_set(trace_axes, y.ndim, "trace_axes"))
        self._last = list(range(y.ndim - len(self._traced), y.ndim))
        self._tail = [y.shape[axis] for axis in self._traced]
        self.kept = y.movedim(self._traced, self._last).shape[: y.ndim - len(self._traced)]

    def numbers(self, value: Any, name: str) -> Tensor:
        tensor = as_tensor(value, self._caller, name).detach().to(self._device, torch.float64)
        require_finite(tensor, self._caller, name)
        return tensor

    def columns(self, outputs: Tensor) -> Tensor:
        shape = self.kept.numel(), math.prod(self._tail)
        return outputs.movedim(self._traced, self._last).reshape(shape)

    def outputs(self, columns: Tensor, kept: Sequence[int], times: Sequence[int] = ()) -> Tensor:
        """Undo `columns`, for outputs whose kept axes have these lengths, after any of time."""
        last, traced = ([len(times) + a for a in axes] for axes in (self._last, self._traced))
        return columns.reshape((*times, *kept, *self._tail)).movedim(last, traced)

    def matrix(self, kernel: Tensor, name: str) -> Tensor:
        if kernel.ndim != 2 * len(self.kept) or kernel.shape[1::2] != self.kept:
            raise NTKValueError(
                f"{self._caller}: {name} has shape {tuple(kernel.shape)}, which does not fit "
                f"y_train of shape {tuple(self.y.shape)} with trace_axes={self._trace_axes!r}."
            )
        return _as_matrix(kernel)

    def modes(self, kernel: Tensor, diag_reg: float, absolute: bool) -> Modes:
        """Diagonalise the training kernel, with its ridge."""
        matrix = checked_matrix(self.matrix(kernel, "k_train_train"), self._caller, copies=4)
        return Modes.of(matrix, diag_reg * (1 if absolute else float(matrix.diagonal().mean())))


def _result_dtype(kernel: Tensor) -> torch.dtype:
    return torch.float32 if kernel.dtype == torch.float32 else torch.float64


def gradient_descent_mse(
    k_train_train: Any,
    y_train: Any,
    learning_rate: float = 1.0,
    diag_reg: float = 0.0,
    diag_reg_absolute_scale: bool = False,
    trace_axes: Axes = (-1,),
) -> Callable[..., Any]:
    """Make a function that predicts outputs under gradient flow on half the mean squared error.

    Args:
        k_train_train: The kernel of the training set: (N, N), or (N, N, O, O) with `trace_axes=()`.
        y_train: The targets, (N, O).
        learning_rate: The factor on time.
        diag_reg: A ridge, as a share of the mean of the kernel's diagonal.
        diag_reg_absolute_scale: If True, `diag_reg` is the ridge itself.
        trace_axes: The axes of the targets that the kernel lacks.

    Returns:
        `predict_fn(t=None, fx_train_0=0., fx_test_0=None, k_test_train=None)`. `t` is a time, an
        array of times whose axes then come first, or None for infinity. It gives the train outputs
        (N, O), the test outputs (M, O), or both as a pair: those whose initial values are not None.

    >>> import torch
    >>> from ntkit.compat.neural_tangents.predict import gradient_descent_mse
    >>> predict_fn = gradient_descent_mse(torch.eye(2), torch.tensor([[2.0], [4.0]]))
    >>> predict_fn(None, None, 0.0, torch.tensor([[0.5, 0.5]])).tolist()
    [[3.0]]
    """
    caller = "gradient_descent_mse"
    require_number(caller, "learning_rate", learning_rate)
    require_number(caller, "diag_reg", diag_reg, zero=True)
    given = as_tensor(k_train_train, caller, "k_train_train").detach()
    train = _Training(caller, y_train, trace_axes, given.device)
    y, dtype = train.y, _result_dtype(given)
    modes = train.modes(given, diag_reg, diag_reg_absolute_scale)

    def initial(value: Any, shape: torch.Size, name: str) -> Tensor:
        tensor = train.numbers(value, name)
        try:
            return tensor.expand(shape)
        except RuntimeError:
            raise NTKValueError(
                f"{caller}: {name} has shape {tuple(tensor.shape)}, and must fit {tuple(shape)}."
            ) from None

    def predict_fn(
        t: Any = None, fx_train_0: Any = 0.0, fx_test_0: Any = None, k_test_train: Any = None
    ) -> Any:
        if fx_train_0 is None and fx_test_0 is None:
            raise NTKValueError(f"{caller}: give fx_train_0, fx_test_0 or both.")
        if fx_test_0 is not None and k_test_train is None:
            raise NTKValueError(f"{caller}: fx_test_0 needs k_test_train.")
        times = as_tensor(math.inf if t is None else t, caller, "t").to(y)
        if not (times >= 0).all():
            raise NTKValueError(f"{caller}: t must not be negative or NaN.")
        start = initial(0.0 if fx_train_0 is None else fx_train_0, y.shape, "fx_train_0")
        residual = train.columns(y - start)

        rates = times.reshape(-1, 1) * (learning_rate / y.numel())
        shares = -torch.expm1(-rates * modes.values)
        shares = torch.where(rates.isinf(), 1.0, shares)
        weights = torch.where(modes.values > 0, shares / modes.values, rates)
        weights = torch.where(rates.isinf(), 1 / modes.values, weights)
        if fx_test_0 is not None or rates.isinf().any():
            weights = modes.trusted(weights, caller, "diag_reg")

        results = []
        if fx_train_0 is not None:
            results.append(
                start + train.outputs(modes.scale(shares, residual), train.kept, times.shape)
            )
        if fx_test_0 is not None:
            cross = train.numbers(k_test_train, "k_test_train")
            moves = train.outputs(
                train.matrix(cross, "k_test_train") @ modes.scale(weights, residual),
                cross.shape[::2],
                times.shape,
            )
            results.append(initial(fx_test_0, moves.shape[times.ndim :], "fx_test_0") + moves)
        given_back = [like(result.to(dtype), k_train_train) for result in results]
        return given_back[0] if len(given_back) == 1 else tuple(given_back)

    return predict_fn


def gp_inference(
    k_train_train: Any,
    y_train: Any,
    diag_reg: float = 0.0,
    diag_reg_absolute_scale: bool = False,
    trace_axes: Axes = (-1,),
) -> Callable[..., Any]:
    """Make a function that gives the posterior of a Gaussian process on test points.

    Each kernel is an array, or has the fields `nngp` and `ntk` as `empirical_kernel_fn` gives them.

    Args:
        k_train_train: The kernel of the training set: (N, N), or (N, N, O, O) with `trace_axes=()`.
        y_train: The targets, (N, O).
        diag_reg: A ridge, as a share of the mean of the kernel's diagonal.
        diag_reg_absolute_scale: If True, `diag_reg` is the ridge itself.
        trace_axes: The axes of the targets that the kernels lack.

    Returns:
        `predict_fn(get=None, k_test_train=None, k_test_test=None)`. It gives the mean, (M, O), or
        with `k_test_test` a `Gaussian` whose covariance is shaped like that kernel. `get` is "nngp"
        or "ntkgp", for a process with the NNGP kernel or the NTK as its prior, or "ntk", for an
        ensemble of fully trained networks. A tuple of these, or None for "nngp" and "ntk", gives a
        named tuple. Without `k_test_train`, the mean is `y_train` and the covariance is zero.

    >>> import torch
    >>> from ntkit.compat.neural_tangents.predict import gp_inference
    >>> predict_fn = gp_inference(torch.eye(2), torch.tensor([[2.0], [4.0]]))
    >>> predict_fn("nngp", torch.tensor([[0.5, 0.5]]), torch.ones(1, 1))
    Gaussian(mean=tensor([[3.]]), covariance=tensor([[0.5000]]))
    """
    caller = "gp_inference"
    require_number(caller, "diag_reg", diag_reg, zero=True)

    def field(kernels: Any, kind: str, name: str) -> Any:
        if not hasattr(kernels, "nngp") and not hasattr(kernels, "ntk"):
            return kernels
        if getattr(kernels, kind, None) is None:
            raise NTKValueError(f"{caller}: this needs {name}.{kind}. Compute it with get=None.")
        return getattr(kernels, kind)

    def training_kernel(kind: str) -> Tensor:
        kernel = field(k_train_train, kind, "k_train_train")
        return as_tensor(kernel, caller, "k_train_train").detach()

    first = "ntk" if getattr(k_train_train, "nngp", None) is None else "nngp"
    train = _Training(caller, y_train, trace_axes, training_kernel(first).device)
    train.matrix(training_kernel(first), "k_train_train")

    @functools.cache
    def solver(kind: str) -> Callable[[Tensor], Tensor]:
        modes = train.modes(training_kernel(kind), diag_reg, diag_reg_absolute_scale)
        weights = modes.inverse(caller, "diag_reg").unsqueeze(0)
        return lambda columns: modes.scale(weights, columns)[0]

    def numbers(kernels: Any, kind: str, name: str) -> Tensor:
        return train.numbers(field(kernels, kind, name), name)

    def posterior(name: str, kind: str, k_test_train: Any, k_test_test: Any) -> list[Tensor]:
        if k_test_train is None:
            mean = train.y.clone()
            return (
                [mean] if k_test_test is None else [mean, torch.zeros_like(training_kernel(kind))]
            )
        given = numbers(k_test_train, kind, "k_test_train")
        cross, shape = train.matrix(given, "k_test_train"), given.shape[::2]
        mean = train.outputs(cross @ solver(kind)(train.columns(train.y)), shape)
        if k_test_test is None:
            return [mean]
        prior = numbers(k_test_test, "ntk" if name == "ntkgp" else "nngp", "k_test_test")
        if not prior.shape[::2] == prior.shape[1::2] == shape:
            raise NTKValueError(
                f"{caller}: k_test_test has shape {tuple(prior.shape)}, which does not fit "
                f"k_test_train of shape {tuple(given.shape)}."
            )
        gain = solver(kind)(cross.T)
        if name != "ntk":
            return [mean, prior - _as_kernel(cross @ gain, shape)]
        # A trained network gives f(test) + gainᵀ (y - f(train)), where f has the NNGP covariance.
        both = {"k_train_train": k_train_train, "k_test_train": k_test_train}
        if not all(hasattr(kernels, "nngp") for kernels in both.values()):
            raise NTKValueError(
                f"{caller}: the covariance for get='ntk' needs both nngp and ntk in k_train_train "
                "and k_test_train. Compute them with get=None, or use get='ntkgp'."
            )
        own, mixed = (train.matrix(numbers(k, "nngp", key), key) for key, k in both.items())
        shared = mixed @ gain
        return [mean, prior + _as_kernel(gain.T @ own @ gain - shared - shared.T, shape)]

    def predict_fn(get: Any = None, k_test_train: Any = None, k_test_test: Any = None) -> Any:
        results = {}
        for name in requested(get, ("nngp", "ntk", "ntkgp"), caller):
            kind = "ntk" if name == "ntkgp" else name
            given, dtype = (
                field(k_train_train, kind, "k_train_train"),
                _result_dtype(training_kernel(kind)),
            )
            parts = [
                like(t.to(dtype), given) for t in posterior(name, kind, k_test_train, k_test_test)
            ]
            results[name] = parts[0] if k_test_test is None else Gaussian(*parts)
        return answer(get, "Gaussians", results)

    return predict_fn


def max_learning_rate(
    ntk_train_train: Any, y_train_size: int | None = None, momentum: float = 0.0, eps: float = 1e-12
) -> float:
    """Compute the learning rate above which descent on half the mean squared error diverges.

    Args:
        ntk_train_train: The NTK of the training set, (N, N) or (N, N, O, O).
        y_train_size: The number of targets that the loss is a mean over, N·O. By default it is the
            kernel's number of rows, which for a traced kernel is only N.
        momentum: The optimiser's momentum.
        eps: A number that is added to the largest eigenvalue, in case that is zero.

    Returns:
        2 (1 + momentum) · y_train_size / (λ_max + eps).

    >>> import torch
    >>> from ntkit.compat.neural_tangents.predict import max_learning_rate
    >>> max_learning_rate(torch.tensor([[4.0, 0.0], [0.0, 1.0]]), eps=0.0)
    1.0
    """
    caller = "max_learning_rate"
    require_number(caller, "momentum", momentum, zero=True)
    require_number(caller, "eps", eps, zero=True)
    if y_train_size is not None:
        require_count(caller, "y_train_size", y_train_size)
    kernel = as_tensor(ntk_train_train, caller, "ntk_train_train").detach()
    if kernel.shape[::2] != kernel.shape[1::2] or kernel.numel() == 0:
        raise NTKValueError(
            f"{caller}: ntk_train_train must have its axes in equal pairs, such as (N, N) or "
            f"(N, N, O, O), and not be empty. It has shape {tuple(kernel.shape)}."
        )
    matrix = checked_matrix(_as_matrix(kernel), caller, copies=3)
    largest = float(eigenvalues(matrix)[-1]) + eps
    size = len(matrix) if y_train_size is None else y_train_size
    return 2 * (1 + momentum) * size / largest if largest > 0 else math.inf
