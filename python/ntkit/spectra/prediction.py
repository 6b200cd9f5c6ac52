"""What gradient descent makes of the network linearised about its parameters."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import Array, as_tensor, dtype_name, like, require_finite, working_dtype
from ntkit.backend.choice import choose_backend
from ntkit.errors import NTKValueError, require_number, warn
from ntkit.factors.capture.forward import WrongPrecision
from ntkit.factors.jacobian import Factors
from ntkit.factors.parameters import Params
from ntkit.factors.source import Source
from ntkit.kernel.dense import assemble
from ntkit.kernel.matrix_free import product
from ntkit.spectra.eigh import eigh, require_solver_memory


class Prediction(NamedTuple):
    train: Any
    test: Any  # None without x_test.


@dataclass(frozen=True)
class Modes:
    """The eigenpairs of K + ridge I, in float64."""

    values: Tensor  # Ascending, and not negative.
    vectors: Tensor
    floor: float  # Eigenvalues up to this are rounding noise.

    @staticmethod
    def of(matrix: Tensor, ridge: float) -> "Modes":
        values, vectors = eigh(matrix.double())
        largest = float(values[-1]) if len(values) else 0.0
        floor = torch.finfo(matrix.dtype).eps * (math.sqrt(len(values)) + 8) * largest
        return Modes(values.clamp(min=0) + ridge, vectors, floor if ridge == 0 else 0.0)

    def scale(self, weights: Tensor, columns: Tensor) -> Tensor:
        """(times, rows, columns): each mode of `columns` times its weight, (times, modes)."""
        return self.vectors @ (weights.unsqueeze(2) * (self.vectors.T @ columns))

    def inverse(self, caller: str, remedy: str) -> Tensor:
        """The weights of the pseudo-inverse, which is where gradient descent ends."""
        kept = self.values > self.floor
        # A kernel of low rank has a gap above the floor. A smooth one just runs into it.
        if not kept.all() and (self.values[kept][:1] < 1000 * self.floor).any():
            warn(
                f"{caller}: {int((~kept).sum()):,} of the kernel's {len(kept):,} eigenvalues are "
                f"below the rounding floor, so the limit leaves their modes out. Set {remedy} to "
                "decide."
            )
        return torch.where(kept, 1 / self.values, 0.0)


def predict(
    model: Callable[..., Any],
    x_train: Array,
    y_train: Array,
    x_test: Array | None = None,
    *,
    steps: int | Sequence[int] | Array | None = None,
    learning_rate: float | None = None,
    ridge: float = 0.0,
    params: Params = None,
) -> Prediction:
    """The linearised network's outputs after full-batch gradient descent on torch's `MSELoss`.

    Args:
        model, params: As for `ntk`. Training starts from the model as it is, and leaves it so.
        y_train: (N, O), or (N,) for one output.
        steps: How many steps of `torch.optim.SGD`. A list adds a leading axis to the results. None
            means convergence, which is kernel regression.
        learning_rate: That of `torch.optim.SGD`. It is needed with `steps`.
        ridge: At convergence only: K + ridge I takes the place of K.

    Returns:
        `.train` and `.test`, shaped like `y_train`, in the model's dtype. They are computed in
        float64, and are arrays if `x_train` is one.

    >>> line = torch.nn.Linear(1, 1)
    >>> x, y = torch.tensor([[0.0], [1.0]]), torch.tensor([1.0, 3.0])
    >>> round(float(predict(line, x, y, torch.tensor([[2.0]])).test), 4)
    5.0
    """
    require_number("predict", "ridge", ridge, zero=True)
    counts = _checked_steps(steps, learning_rate, ridge)
    targets = as_tensor(y_train, "predict", "y_train").detach()
    require_finite(targets, "predict", "y_train")
    params = list(params) if isinstance(params, Iterator) else params  # It may be read twice.
    try:
        train, test, matrix = _evaluate(
            Source(model, params, torch.float64, None), x_train, x_test, targets
        )
    except WrongPrecision:  # A function that runs only in float32.
        source = Source(model, params, torch.float64, torch.float32)
        train, test, matrix = _evaluate(source, x_train, x_test, targets)

    residual = targets.to(matrix).reshape(-1, 1) - train.output.reshape(-1, 1)
    modes = Modes.of(matrix, ridge)
    del matrix
    if counts is None:
        weights = modes.inverse("predict", "ridge").unsqueeze(0)
    else:
        assert learning_rate is not None
        weights = _after_steps(modes.values, counts.to(residual), 2 * learning_rate / len(residual))
    coefficients = modes.scale(weights, residual)[:, :, 0].T.unflatten(0, train.output.shape)
    dtype = working_dtype(entry.parameter for entry in train.parameters)

    def finish(factors: Factors, moves: Tensor) -> Any:
        """`moves` is (times, samples × outputs)."""
        shape = (factors.samples,) if targets.ndim == 1 else factors.output.shape
        result = (factors.output.flatten() + moves).to(dtype)
        if not result.isfinite().all():
            raise NTKValueError(
                f"predict: the outputs overflow {dtype_name(dtype)}. Lower learning_rate."
            )
        return like(result.reshape((*(() if counts is None else counts.shape), *shape)), x_train)

    fitted = finish(train, modes.scale(weights * (modes.values - ridge), residual)[:, :, 0])
    if test is None:
        return Prediction(fitted, None)
    return Prediction(fitted, finish(test, product(test, train, coefficients).flatten(0, 1).T))


def _evaluate(
    source: Source, x_train: Array, x_test: Array | None, targets: Tensor
) -> tuple[Factors, Factors | None, Tensor]:
    x = source.place(x_train, "x_train")
    backend = choose_backend("auto", x.device)
    require_solver_memory("predict", targets.numel(), 4, torch.float64, x.device)
    train = source.factors(x, "x_train", backend, lasting=True)
    shape = tuple(train.output.shape)
    if (
        targets.shape not in (shape, (1, *shape), shape[:1] if shape[1] == 1 else shape)
        or 0 in shape
    ):
        raise NTKValueError(
            f"predict: y_train has shape {tuple(targets.shape)}, and the model's output has "
            f"{shape}." + " There is nothing to train on." * (0 in shape)
        )
    test = (
        None
        if x_test is None
        else source.factors(source.place(x_test, "x_test"), "x_test", backend)
    )
    return train, test, assemble(train, train, "matrix", torch.float64, backend)


def _after_steps(values: Tensor, counts: Tensor, rate: float) -> Tensor:
    """(1 − (1 − rate λ)^steps) / λ, without cancellation at small λ."""
    counts, moves = counts.reshape(-1, 1), rate * values
    if moves[-1] > 2:
        warn(
            "predict: gradient descent diverges at this learning_rate. It is stable below "
            f"{len(values) / float(values[-1]):.3g}."
        )
    gentle = -torch.expm1(counts * torch.log1p(-moves.clamp(max=0.5)))
    shares = torch.where(moves < 0.5, gentle, 1 - (1 - moves) ** counts)
    return torch.where(values > 0, shares / values, counts * rate)


def _checked_steps(steps: object, learning_rate: object, ridge: float) -> Tensor | None:
    if learning_rate is not None:
        require_number("predict", "learning_rate", learning_rate)
    if steps is None:
        return None
    if learning_rate is None:
        raise NTKValueError("predict: steps needs a learning_rate.")
    if ridge:
        raise NTKValueError("predict: ridge applies only at convergence. Pass steps=None.")
    counts = as_tensor(steps, "predict", "steps").double()
    if counts.ndim > 1 or not ((counts >= 0) & (counts % 1 == 0)).all():
        raise NTKValueError(
            f"predict: steps must be a whole number or a list of them, not {steps}."
        )
    return counts
