"""Gradient flow on half the mean squared error, in closed form."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ntkit.arrays import as_tensor, like, require_finite, working_dtype
from ntkit.compat.neural_tangents._axes import Axes, axis_set
from ntkit.errors import NTKValueError, require_number
from ntkit.solvers.modes import Modes
from ntkit.solvers.operators import checked_matrix

__all__ = ["gradient_descent_mse"]

_CALLER = "gradient_descent_mse"


def gradient_descent_mse(
    k_train_train: Any,
    y_train: Any,
    learning_rate: float = 1.0,
    diag_reg: float = 0.0,
    diag_reg_absolute_scale: bool = False,
    trace_axes: Axes = (-1,),
) -> Callable[..., Any]:
    """Gives `predict_fn(t=None, fx_train_0=0., fx_test_0=None, k_test_train=None)`.

    `t` is a time, an array of times, or None for infinity. The result is the train outputs, the
    test outputs, or both as a pair: those whose initial values are not None. `diag_reg` is relative
    to the mean of the diagonal, unless `diag_reg_absolute_scale`.
    """
    require_number(_CALLER, "learning_rate", learning_rate)
    require_number(_CALLER, "diag_reg", diag_reg, zero=True)
    given = as_tensor(k_train_train, _CALLER, "k_train_train").detach()

    def numbers(value: Any, name: str) -> Tensor:
        tensor = as_tensor(value, _CALLER, name).detach().to(given.device, torch.float64)
        require_finite(tensor, _CALLER, name)
        return tensor

    y = numbers(y_train, "y_train")
    traced = sorted(axis_set(trace_axes, y.ndim, "trace_axes"))
    last = list(range(y.ndim - len(traced), y.ndim))
    kept = y.movedim(traced, last).shape[: y.ndim - len(traced)]
    rows, tail = kept.numel(), [y.shape[axis] for axis in traced]

    def as_matrix(kernel: Tensor, name: str) -> Tensor:
        if kernel.ndim != 2 * len(kept) or kernel.shape[1::2] != kept:
            raise NTKValueError(
                f"{_CALLER}: {name} has shape {tuple(kernel.shape)}, which does not fit y_train of "
                f"shape {tuple(y.shape)} with trace_axes={trace_axes!r}."
            )
        order = [*range(0, kernel.ndim, 2), *range(1, kernel.ndim, 2)]
        return kernel.permute(order).reshape(math.prod(kernel.shape[::2]), rows)

    matrix = checked_matrix(as_matrix(given, "k_train_train"), _CALLER, copies=4)
    ridge = diag_reg * (1 if diag_reg_absolute_scale else float(matrix.diagonal().mean()))
    modes = Modes.of(matrix, ridge)
    dtype = working_dtype([matrix])

    def initial(value: Any, shape: torch.Size, name: str) -> Tensor:
        tensor = numbers(value, name)
        try:
            return tensor.expand(shape)
        except RuntimeError:
            raise NTKValueError(
                f"{_CALLER}: {name} has shape {tuple(tensor.shape)}, and must fit {tuple(shape)}."
            ) from None

    def predict_fn(
        t: Any = None, fx_train_0: Any = 0.0, fx_test_0: Any = None, k_test_train: Any = None
    ) -> Any:
        if fx_train_0 is None and fx_test_0 is None:
            raise NTKValueError(f"{_CALLER}: give fx_train_0, fx_test_0 or both.")
        if fx_test_0 is not None and k_test_train is None:
            raise NTKValueError(f"{_CALLER}: fx_test_0 needs k_test_train.")
        times = as_tensor(math.inf if t is None else t, _CALLER, "t").to(y)
        if not (times >= 0).all():
            raise NTKValueError(f"{_CALLER}: t must not be negative or NaN.")
        start = initial(0.0 if fx_train_0 is None else fx_train_0, y.shape, "fx_train_0")
        residual = (y - start).movedim(traced, last).reshape(rows, math.prod(tail))

        rates = times.reshape(-1, 1) * (learning_rate / y.numel())
        shares = -torch.expm1(-rates * modes.values)
        shares = torch.where(rates.isinf(), 1.0, shares)
        weights = torch.where(modes.values > 0, shares / modes.values, rates)
        if rates.isinf().any():
            weights = torch.where(rates.isinf(), modes.inverse(_CALLER, "diag_reg"), weights)

        def arranged(moves: Tensor, shape: torch.Size) -> Tensor:
            full = moves.reshape((*times.shape, *shape, *tail))
            return full.movedim([times.ndim + a for a in last], [times.ndim + a for a in traced])

        results = []
        if fx_train_0 is not None:
            results.append(start + arranged(modes.scale(shares, residual), kept))
        if fx_test_0 is not None:
            cross = numbers(k_test_train, "k_test_train")
            moves = arranged(
                as_matrix(cross, "k_test_train") @ modes.scale(weights, residual), cross.shape[::2]
            )
            results.append(initial(fx_test_0, moves.shape[times.ndim :], "fx_test_0") + moves)
        given_back = [like(result.to(dtype), k_train_train) for result in results]
        return given_back[0] if len(given_back) == 1 else tuple(given_back)

    return predict_fn
