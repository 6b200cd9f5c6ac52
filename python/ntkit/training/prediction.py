"""Predicts what gradient descent does to a network that is linearised in its parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import Array, as_tensor, dtype_name, like, require_finite, working_dtype
from ntkit.errors import NTKMemoryError, NTKTypeError, NTKValueError, require_number, warn
from ntkit.extract.selection import Params
from ntkit.jacobian.protocol import Jacobian
from ntkit.kernel.gram import Gram
from ntkit.kernel.request import Request
from ntkit.kernel.sensitivity import Recipe
from ntkit.kernel.state import State
from ntkit.memory import chosen_budget, format_bytes, memory_budget, working_budget
from ntkit.progress import ProgressOption, reporting
from ntkit.solvers.eigh import require_solver_memory
from ntkit.solvers.operators import kernel_operator
from ntkit.solvers.parameter_side import side_fits
from ntkit.solvers.printing import described
from ntkit.solvers.protocol import Operator
from ntkit.solvers.stages import Stages
from ntkit.solvers.tridiagonal import VECTORS_COST
from ntkit.training.in_parameters import InParameters
from ntkit.training.linearised import Linearised
from ntkit.training.regression import regress

_MATRICES = 4  # K, its eigenvectors and LAPACK's workspace.
_QUICK_ROWS = 8192  # Beyond this they take minutes, and a factorisation is tried first.
_FACTORS_SHARE = 1 / 6  # Of the budget, for each side's factors, if K's eigenvectors do not fit.
_NEGLIGIBLE = 1e-9
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-6}  # By the factors' dtype.


class Prediction(NamedTuple):
    """Holds the outputs that the linearised network is predicted to give. `predict` returns it.

    Attributes:
        train: The outputs at `x_train`, shaped like `y_train`. A list of steps adds a leading axis.
        test: The outputs at `x_test`, likewise, or None if no `x_test` was given.
    """

    train: Any
    test: Any

    def __repr__(self) -> str:
        return described(self, *self._fields)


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
    progress: ProgressOption = None,
) -> Prediction:
    """Predict the linearised network's outputs after full-batch gradient descent on `MSELoss`.

    It diagonalises K, or the parameters' JᵀJ if that is smaller. At convergence it needs neither
    to fit in memory, and then works as `solve` does, for which a ridge matters.

    Args:
        model: A module or a function, as for `ntk`. The prediction starts from its present
            parameters, and does not change them.
        x_train: The N training samples, in any form that `ntk` takes.
        y_train: Their targets, (N, ...), with as many numbers for each as the model has outputs.
        x_test: Further samples at which to predict.
        steps: How many steps of `torch.optim.SGD`. A list adds a leading axis to the results. None
            means convergence, which is kernel regression.
        learning_rate: The learning rate of `torch.optim.SGD`. It is needed with `steps`.
        ridge: A number to add to K's diagonal. It is allowed only at convergence.
        params: The tensors that are trained. By default, every trainable parameter is.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.

    Returns:
        A named tuple of the outputs `train` and `test`, each sample's shaped as in `y_train`. They
        are computed in float64 and returned in the model's dtype, as NumPy arrays if `x_train` is
        one. A warning says if rounding spoils them.

    >>> import torch
    >>> from ntkit import predict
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
    with reporting(progress, "predict") as report:
        stages = Stages(report)
        stages.take(0.02)
        try:
            problem = _evaluate(Request(model, inputs, "matrix", params, torch.float64), targets)
        except NTKTypeError:  # The model may run only in float32. Any other fault comes again.
            request = Request(model, inputs, "matrix", params, torch.float64, torch.float32)
            problem = _evaluate(request, targets)
        outputs = _outputs(problem, counts, learning_rate, float(ridge), stages)
    train = problem.gram.right

    def shaped(side: Jacobian, result: Tensor) -> Any:
        times = () if counts is None else counts.shape
        return like(result.reshape((*times, side.samples, *_trailing(targets, train))), x_train)

    fitted = shaped(train, outputs[:, : targets.numel()])
    if x_test is None:
        return Prediction(fitted, None)
    return Prediction(fitted, shaped(problem.gram.left, outputs[:, targets.numel() :]))


class _Problem(NamedTuple):
    gram: Gram  # Of the test points, if there are any, against the training points.
    operator: Operator  # The training points' kernel.
    start: Tensor  # The outputs to begin with, as a column: the training rows, then the test rows.
    residual: Tensor  # The targets less the training rows of that.
    size: float  # Errors are measured against this.
    dtype: torch.dtype  # Of the results.
    fits: bool  # Whether K can be diagonalised.
    room: float  # The part of the user's budget that the factors leave.

    def doubt(self, moves: Tensor, errors: Tensor) -> float:
        """Return the largest error as a share of the outputs' size."""
        cancelled = torch.finfo(self.gram.right.dtype).eps * float(self.start.abs().max())
        sizes = (self.start + moves).abs().amax(0).clamp(min=self.size)
        return float(((errors.amax(0) + cancelled) / sizes).nan_to_num(math.inf).max())


def _evaluate(request: Request, targets: Tensor) -> _Problem:
    rows, sides, fits = targets.numel(), len(request.batches), True
    try:
        require_solver_memory("predict", rows, _MATRICES, torch.float64, request.device, spare=1)
        # What the matrices leave is shared by each side's factors and the products' temporaries.
        each = (chosen_budget() - _MATRICES * 8 * rows**2) / (sides + 1)
    except NTKMemoryError:
        each, fits = _FACTORS_SHARE * working_budget(request.device), False
    with memory_budget(each):
        gram = request.gram(lasting=True)
    train = gram.right
    _trailing(targets, train)

    recipe = None if fits else Recipe(request.extractor, request.batches[-1])
    operator = kernel_operator(State(gram.between(train), recipe, True))
    start = torch.cat([side.output.reshape(-1, 1) for side in (train, gram.left)[:sides]]).double()
    wanted = targets.to(gram.device, torch.float64).reshape(-1, 1)
    size = float(wanted.abs().max()) or float(start.abs().max()) or 1.0
    dtype = working_dtype(p.tensor for p in train.parameters if p.tensor is not None) or train.dtype
    room = chosen_budget() - (sides * each if chosen_budget() < math.inf else 0)
    return _Problem(gram, operator, start, wanted - start[:rows], size, dtype, fits, room)


def _outputs(
    problem: _Problem, counts: Tensor | None, rate: float | None, ridge: float, stages: Stages
) -> Tensor:
    """Return the outputs, (times, rows), by the quickest way that fits."""
    operator, way, order = problem.operator, None, problem.operator.size
    with memory_budget(problem.room):
        if operator.parameters and side_fits(operator, _MATRICES):
            saved = VECTORS_COST * (order**3 - operator.parameters**3)
            if not problem.fits or operator.parameter_gram_cost() < saved:
                way, order = InParameters.of, operator.parameters
        diagonalise = way or (Linearised.of if problem.fits else None)
        if counts is None and (diagonalise is None or (ridge > 0 and order > _QUICK_ROWS)):
            outputs = _by_solving(problem, ridge, Stages(stages.take(0.9)), diagonalise is None)
            if outputs is not None:
                return outputs
    if diagonalise is None:
        order = min(order, operator.parameters or order)
        raise NTKMemoryError(
            f"predict: steps needs the eigenvectors of a {order:,} × {order:,} matrix, which take "
            f"{format_bytes(_MATRICES * 8 * order**2)} beside the factors, and the memory budget "
            f"is {format_bytes(working_budget(operator.device))}. Raise it, or pass steps=None and "
            "a ridge, which works at any size."
        )
    linearised = diagonalise(problem.gram, ridge, stages)
    return _by_modes(problem, linearised, counts, rate, stages)


def _by_solving(
    problem: _Problem, ridge: float, stages: Stages, is_only_way: bool
) -> Tensor | None:
    """Return the outputs at convergence; or None if they are in doubt, and there is another way."""
    narrow = torch.float32 in (problem.dtype, problem.gram.right.dtype)
    tolerance = _TOLERANCES[torch.float32 if narrow else torch.float64]
    what = problem.operator, problem.gram, problem.residual, ridge, tolerance * problem.size / 2
    try:
        moves, errors = regress(*what, stages)
    except NTKValueError:  # The ridge is too small for a factorisation.
        if is_only_way:
            raise
        return None
    if (doubt := problem.doubt(moves, errors)) > tolerance:
        if not is_only_way:
            return None
        warn(
            f"predict: not converged: the outputs may be off by about {doubt:.0e} of their size. "
            "Raise the ridge."
        )
    return _finite((problem.start + moves).T.to(problem.dtype), "Scale the targets down.")


def _by_modes(
    problem: _Problem,
    linearised: Linearised,
    counts: Tensor | None,
    learning_rate: float | None,
    stages: Stages,
) -> Tensor:
    start, residual, values, stable = problem.start, problem.residual, linearised.modes.values, True
    if counts is None or learning_rate is None:
        groups: Iterable[Tensor] = [1 / values[None]]
    else:
        rate = 2 * learning_rate / len(residual)
        if not (stable := rate * float(values[-1]) <= 2):
            warn(
                "predict: gradient descent diverges at this learning_rate. It is stable below "
                f"{len(residual) / float(values[-1]):.3g}."
            )
        # Each time takes some twenty temporary columns.
        width = max(int(min(chosen_budget() / 4, 2**28) // (160 * len(start))), 1)
        groups = (_after_steps(values, own, rate) for own in counts.to(values).ravel().split(width))

    times = 1 if counts is None else counts.numel()
    outputs = start.new_empty(times, len(start), dtype=problem.dtype)
    negligible = _NEGLIGIBLE * problem.size if stable else math.inf
    doubt, done, report = 0.0, 0, stages.take(1)
    for weights in groups if times else ():
        moves, errors = linearised.moves(weights, residual, counts is None, negligible)
        own = outputs[done : (done := done + len(weights))].copy_((start + moves).T)
        _finite(own, "Lower learning_rate.")
        doubt = max(doubt, problem.doubt(moves, errors))
        if report is not None:
            report(done / times)
    if doubt > _TOLERANCES[problem.gram.right.dtype]:
        remedy = "Raise the ridge" if counts is None else "Take fewer steps"
        warn(
            f"predict: rounding moves the outputs by about {doubt:.0e} of their size. {remedy}, or "
            "centre and scale the inputs and targets."
        )
    return outputs


def _finite(outputs: Tensor, remedy: str) -> Tensor:
    if not outputs.isfinite().all():
        raise NTKValueError(f"predict: the outputs overflow {dtype_name(outputs.dtype)}. {remedy}")
    return outputs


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
