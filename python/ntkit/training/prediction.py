"""Predicts what gradient descent does to a network that is linearised in its parameters."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import Array, as_tensor, dtype_name, like, require_finite, working_dtype
from ntkit.errors import NTKTypeError, NTKValueError, require_number, warn
from ntkit.extract.selection import Params
from ntkit.jacobian.protocol import Jacobian
from ntkit.kernel.gram import Gram
from ntkit.kernel.request import Request
from ntkit.memory import chosen_budget, memory_budget
from ntkit.solvers.eigh import require_solver_memory
from ntkit.training.linearised import Linearised

_MATRICES = 4  # K, its eigenvectors and LAPACK's workspace.
_NEGLIGIBLE = 1e-9
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-6}  # By the factors' dtype.


class Prediction(NamedTuple):
    """Holds the predicted outputs at the training points and at the test points."""

    train: Any
    test: Any  # None without x_test.


def predict(
    model: Callable[..., Any],
    x_train: Any,
    y_train: Array,
    x_test: Any = None,
    *,
    steps: int | Sequence[int] | Array | None = None,
    learning_rate: float | None = None,
    ridge: float = 0.0,
    params: Params = None,
) -> Prediction:
    """Predict the linearised network's outputs after full-batch gradient descent on `MSELoss`.

    Args:
        model, params: As for `ntk`. Training starts from the model as it is, and leaves it so.
        x_train, x_test: Anything that `ntk` takes as x.
        y_train: (N, ...), with as many numbers for each sample as the model has outputs.
        steps: How many steps of `torch.optim.SGD`. A list adds a leading axis to the results. None
            means convergence, which is kernel regression.
        learning_rate: That of `torch.optim.SGD`. It is needed with `steps`.
        ridge: At convergence only: K + ridge I takes the place of K.

    Returns:
        `.train` and `.test`, shaped like `y_train`, in the model's dtype. They are computed in
        float64, and are arrays if `x_train` is one. A warning says if rounding spoils them.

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

    train, linearised = gram.right, Linearised.of(gram, ridge)
    values, wanted = linearised.modes.values, targets.to(gram.device, torch.float64).reshape(-1, 1)
    sides = [train] if x_test is None else [train, gram.left]
    start = torch.cat([side.output.reshape(-1, 1) for side in sides]).double()
    residual, stable = wanted - start[: len(wanted)], True
    if counts is None or learning_rate is None:
        groups: Iterable[Tensor] = [1 / values[None]]
    else:
        rate = 2 * learning_rate / len(residual)
        if not (stable := rate * float(values[-1]) <= 2):
            warn(
                "predict: gradient descent diverges at this learning_rate. It is stable below "
                f"{len(values) / float(values[-1]):.3g}."
            )
        # Each time takes some twenty temporary columns.
        width = max(int(min(chosen_budget() / 4, 2**28) // (160 * len(start))), 1)
        groups = (_after_steps(values, own, rate) for own in counts.to(values).ravel().split(width))

    dtype = working_dtype(p.tensor for p in train.parameters if p.tensor is not None)
    outputs = start.new_empty(1 if counts is None else counts.numel(), len(start), dtype=dtype)
    # Errors are measured against the targets, or the outputs to begin with if those are all zero.
    size = float(wanted.abs().max()) or float(start.abs().max()) or 1.0
    negligible = _NEGLIGIBLE * size if stable else math.inf
    cancelled = torch.finfo(train.dtype).eps * float(start.abs().max())  # In start + moves.
    doubt, done = 0.0, 0
    for weights in groups if len(outputs) else ():
        moves, errors = linearised.moves(weights, residual, counts is None, negligible)
        own = outputs[done : (done := done + len(weights))].copy_((start + moves).T)
        if not own.isfinite().all():
            raise NTKValueError(
                f"predict: the outputs overflow {dtype_name(dtype)}. Lower learning_rate."
            )
        shares = (errors.amax(0) + cancelled) / own.double().abs().amax(1).clamp(min=size)
        doubt = max([doubt, *shares.nan_to_num(math.inf).tolist()])
    if doubt > _TOLERANCES[train.dtype]:
        remedy = "Raise the ridge" if counts is None else "Take fewer steps"
        warn(
            f"predict: rounding moves the outputs by about {doubt:.0e} of their size. {remedy}, or "
            "centre and scale the inputs and targets."
        )

    def shaped(side: Jacobian, result: Tensor) -> Any:
        times = () if counts is None else counts.shape
        return like(result.reshape((*times, side.samples, *_trailing(targets, train))), x_train)

    fitted = shaped(train, outputs[:, : len(wanted)])
    if x_test is None:
        return Prediction(fitted, None)
    return Prediction(fitted, shaped(gram.left, outputs[:, len(wanted) :]))


def _evaluate(request: Request, targets: Tensor) -> Gram:
    """Return the Gram of the test points, if there are any, against the training points."""
    rows = targets.numel()
    require_solver_memory("predict", rows, _MATRICES, torch.float64, request.device, spare=1)
    # What the matrices leave is shared by each side's factors and the products' temporaries.
    with memory_budget((chosen_budget() - _MATRICES * 8 * rows**2) / (len(request.batches) + 1)):
        gram = request.gram(lasting=True)
    _trailing(targets, gram.right)
    return gram


def _trailing(targets: Tensor, train: Jacobian) -> tuple[int, ...]:
    """Return the shape of one sample's targets, or raise. (1, N, O) counts as N samples."""
    shape = tuple(train.output.shape)
    for own in (targets.shape, targets.squeeze(0).shape if targets.ndim > 2 else ()):
        if own and 0 not in shape and (own[0], math.prod(own[1:])) == shape:
            return tuple(own[1:])
    raise NTKValueError(
        f"predict: y_train has shape {tuple(targets.shape)}, and the model's output has "
        f"{shape}." + " There is nothing to train on." * (0 in shape)
    )


def _after_steps(values: Tensor, counts: Tensor, rate: float) -> Tensor:
    """Return each mode's weight after each count of steps, (1 − (1 − rate λ)^steps) / λ, without
    cancellation at small λ."""
    counts, moves = counts.reshape(-1, 1), rate * values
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
