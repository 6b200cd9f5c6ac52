"""What gradient descent makes of the network linearised about its parameters."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import Array, as_tensor, dtype_name, like, require_finite, working_dtype
from ntkit.errors import NTKTypeError, NTKValueError, require_number, warn
from ntkit.extract.selection import Params
from ntkit.jacobian.protocol import Jacobian
from ntkit.kernel.gram import Gram
from ntkit.kernel.request import Request
from ntkit.solvers.eigh import require_solver_memory
from ntkit.solvers.modes import Modes


class Prediction(NamedTuple):
    train: Any
    test: Any  # None without x_test.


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
    inputs = {"x_train": x_train} if x_test is None else {"x_test": x_test, "x_train": x_train}
    try:
        gram = _evaluate(Request(model, inputs, "matrix", params, torch.float64), targets)
    except NTKTypeError:  # The model may run only in float32. Any other fault comes again.
        request = Request(model, inputs, "matrix", params, torch.float64, torch.float32)
        gram = _evaluate(request, targets)

    train = gram.right
    matrix = gram.between(train).dense()
    residual = targets.to(matrix).reshape(-1, 1) - train.output.reshape(-1, 1)
    modes = Modes.of(matrix, ridge)
    del matrix
    if counts is None:
        weights = modes.inverse("predict", "ridge").unsqueeze(0)
    else:
        assert learning_rate is not None
        weights = _after_steps(modes.values, counts.to(residual), 2 * learning_rate / len(residual))
    coefficients = modes.scale(weights, residual)[:, :, 0].T
    dtype = working_dtype(p.tensor for p in train.parameters if p.tensor is not None)

    def finish(jacobian: Jacobian, moves: Tensor) -> Any:
        """`moves` is (times, samples × outputs)."""
        shape = (jacobian.samples,) if targets.ndim == 1 else jacobian.output.shape
        result = (jacobian.output.flatten() + moves).to(dtype)
        if not result.isfinite().all():
            raise NTKValueError(
                f"predict: the outputs overflow {dtype_name(dtype)}. Lower learning_rate."
            )
        return like(result.reshape((*(() if counts is None else counts.shape), *shape)), x_train)

    fitted = finish(train, modes.scale(weights * (modes.values - ridge), residual)[:, :, 0])
    if x_test is None:
        return Prediction(fitted, None)
    return Prediction(fitted, finish(gram.left, gram.matmul(coefficients).T))


def _evaluate(request: Request, targets: Tensor) -> Gram:
    """Return the Gram of the test points, if there are any, against the training points."""
    require_solver_memory("predict", targets.numel(), 4, torch.float64, request.device)
    gram = request.gram(lasting=True)
    train = gram.right
    shape = tuple(train.output.shape)
    if (
        targets.shape not in (shape, (1, *shape), shape[:1] if shape[1] == 1 else shape)
        or 0 in shape
    ):
        raise NTKValueError(
            f"predict: y_train has shape {tuple(targets.shape)}, and the model's output has "
            f"{shape}." + " There is nothing to train on." * (0 in shape)
        )
    return gram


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
