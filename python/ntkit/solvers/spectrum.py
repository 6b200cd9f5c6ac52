"""Computes a kernel's spectrum with bounds, at any size, by the cheapest of three routes."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.arrays import Array
from ntkit.errors import NTKMemoryError, NTKValueError, require_count, require_number, warn
from ntkit.full_precision import ordinary_torch
from ntkit.memory import format_bytes, require_memory
from ntkit.progress import ProgressOption, reporting
from ntkit.solvers import curves
from ntkit.solvers.enclosure import EPS, Enclosure, Floats, Interval, entropy, log_sum
from ntkit.solvers.exact import exact, exact_plan
from ntkit.solvers.floor import Estimate
from ntkit.solvers.landmarks import most_landmarks
from ntkit.solvers.operators import Symmetric, as_columns, as_operator
from ntkit.solvers.printing import described
from ntkit.solvers.protocol import Operator
from ntkit.solvers.routes import Answer, Question
from ntkit.solvers.stages import Stages
from ntkit.solvers.streamed import affordable, fewest_landmarks, streamed

_QUICK = 2e10  # Operations for which an exact route is taken without a second thought.
_PRODUCTS = 15  # Beside its pass, the landmark route takes as long as so many float64 products.
_USUAL_MOST, _MOST_FOR_EACH = 4096, 8  # The default limit on landmarks: in all, or for each value.


@dataclass(frozen=True, eq=False)
class Spectrum:
    """Holds a kernel's largest eigenvalues, each with bounds. `ntkit.spectrum` makes it.

    Its arrays are tensors on the kernel's device, or NumPy arrays if the kernel was made from one.

    Attributes:
        values: The k largest eigenvalues, descending, in float64.
        lower, upper: Bounds on each true eigenvalue, rounding included, of shape (k,).
        vectors: The orthonormal eigenvectors of the largest values, as columns. There are as many
            as `ntkit.spectrum` was asked for, which by default is none.
        remainder: The part of the trace that `values` leave out.
        energy: The share of the targets' squared norm along each eigenvector, of shape (k,). It is
            None if no targets were given.
        route: How the values were found: "dense", "parameters" or "landmarks".
        risk: The probability that `upper` is wrong: 0, or 1e-6 where random vectors bound it.

    >>> import torch
    >>> from ntkit import spectrum
    >>> spectrum(torch.diag(torch.tensor([1.0, 4.0, 2.0])), 2)
    Spectrum(values=<float64 (2,): 4, 2>, remainder=1, route='dense')
    """

    values: Any
    lower: Any
    upper: Any
    vectors: Any
    remainder: float
    energy: Any
    route: str
    risk: float
    _enclosure: Enclosure = field(repr=False)
    _rows: int = field(repr=False)
    # yᵀ K y over the Frobenius norm of y yᵀ, with its lower and upper bound.
    _quotient: tuple[float, float, float] | None = field(repr=False)

    def __repr__(self) -> str:
        asked = ["vectors"] * bool(self.vectors.shape[1]) + ["energy"] * (self.energy is not None)
        return described(self, "values", *asked, "remainder", "route")

    def effective_rank(self) -> Estimate:
        """Return the exponential of the entropy of all eigenvalues' shares of the trace.

        Returns:
            An `Estimate`, which is resolved if its bounds are within a factor of two. A zero
            kernel has an effective rank of 0.

        >>> import torch
        >>> from ntkit import spectrum
        >>> round(spectrum(torch.eye(3, dtype=torch.float64)).effective_rank().value, 9)
        3.0
        """
        known = self._enclosure
        if not known.values.any():
            return Estimate(0.0, 0.0, float(known.rank * (known.trace[1] > 0)), True, "K is zero")
        low, high = known.entropy()
        own = entropy(known.values / known.values.sum()) if self._is_whole else (low + high) / 2
        bounds = math.exp(low), math.exp(high)
        return self._estimate(math.exp(own), bounds, bounds[1], bounds[1] <= 2 * bounds[0])

    def logdet(self, ridge: float) -> Estimate:
        """Return log det(K + ridge I), over all eigenvalues and with the natural logarithm.

        Args:
            ridge: The number that is added to K's diagonal. It may be zero.

        Returns:
            An `Estimate`. It is resolved if its bounds on log det(I + K / ridge) are within a
            factor of two or, with no ridge, if every eigenvalue's are. With no ridge, a kernel that
            is singular by rank gives -inf.

        >>> import math, torch
        >>> from ntkit import spectrum
        >>> round(spectrum(torch.eye(2, dtype=torch.float64)).logdet(ridge=math.e - 1).value, 9)
        2.0
        """
        require_number("Spectrum.logdet", "ridge", ridge, zero=True)
        known, ridge = self._enclosure, float(ridge)
        if not ridge and (known.rank < self._rows or not known.trace[1]):
            return Estimate(-math.inf, -math.inf, -math.inf, True, "the kernel is singular")
        values, lower, upper = known.padded(known.rank)
        low, high = known.log_gain(ridge)
        own = log_sum(values, ridge) if self._is_whole else (low + high) / 2
        each = math.log(ridge) if ridge else 0.0
        size = known.rank * (abs(each) + 1) + abs(high)
        gain = max(low - known.rank * each, 1e-9 * size)
        resolved = high - low <= gain if ridge else bool((upper <= 2 * lower).all())
        zeros = (self._rows - known.rank) * each
        bounds = low + zeros, high + zeros
        return self._estimate(own + zeros, bounds, size + abs(zeros), resolved, "raise the ridge")

    def alignment(self) -> Estimate:
        """Return the kernel-target alignment, ⟨K, y yᵀ⟩ / (‖K‖ ‖y yᵀ‖) in Frobenius norms.

        It needs the `targets` of `ntkit.spectrum`. Neither they nor the kernel are centred.

        Returns:
            An `Estimate`, which is resolved if its bounds are within a factor of two, or 1e-6.

        >>> import torch
        >>> from ntkit import spectrum
        >>> found = spectrum(torch.eye(4, dtype=torch.float64), targets=torch.ones(4))
        >>> round(found.alignment().value, 9)
        0.5
        """
        if self._quotient is None:
            raise NTKValueError("Spectrum.alignment: it needs the targets= of ntkit.spectrum.")
        (quotient, least, most), (low, high) = self._quotient, self._enclosure.norm()
        if not self._enclosure.values.any():
            return Estimate(math.nan, 0.0, 1.0, False, "K is zero")
        norm = float(np.linalg.norm(self._enclosure.values)) if self._is_whole else (low + high) / 2
        bounds = least / high, min(most / low, 1.0) if low else 1.0
        return self._estimate(quotient / norm, bounds, 0, bounds[1] <= 2 * bounds[0] + 1e-6)

    def plot(self, ax: Any = None, **style: Any) -> Any:
        """Draw the decay of the values, with their bounds as a band, and the targets' energy.

        Args:
            ax: Matplotlib axes for the decay, or two, of which the second gets the energy. By
                default there is a new pyplot figure, with both curves if there are targets.
            style: Matplotlib's keywords for the lines, such as `label` and `color`.

        Returns:
            The axes of the decay.

        >>> from matplotlib.figure import Figure
        >>> import torch
        >>> from ntkit import spectrum
        >>> spectrum(torch.eye(3)).plot(Figure().subplots(), label="identity").get_yscale()
        'log'
        """
        axes = curves.axes_for(ax, self.energy is not None)
        values, lower, upper = self._enclosure.padded(len(self.values))
        colour = curves.draw_decay(axes[0], values, lower, upper, **style)
        if len(axes) == 2:
            energy = torch.as_tensor(self.energy).cpu().numpy()
            own = style if "c" in style else {"color": colour, **style}
            curves.draw_energy(axes[1], values[lower > 0], energy[lower > 0], **own)
        return axes[0]

    @property
    def _is_whole(self) -> bool:
        return self.route != "landmarks"

    def _estimate(
        self, value: float, bounds: Interval, size: float, resolved: bool, remedy: str = ""
    ) -> Estimate:
        """Widen the bounds for the rounding of a sum whose terms add up to `size` in magnitude."""
        low, high = bounds[0] - 256 * EPS * size, bounds[1] + 256 * EPS * size
        if resolved:
            return Estimate(min(max(value, low), high), low, high, True, "")
        cause, cure = "rounding hides the small eigenvalues", "make the Kernel in float64"
        if not self._is_whole:
            cause, cure = "the landmarks leave too much of the trace", "ask for a larger k"
        cures = " or ".join(filter(None, (remedy, cure)))
        return Estimate(math.nan, low, high, False, f"{cause}; {cures}")


def spectrum(
    kernel: Symmetric,
    k: int | None = None,
    *,
    targets: Array | None = None,
    vectors: int = 0,
    seed: int = 0,
    progress: ProgressOption = None,
    tolerance: float = 0.01,
    max_landmarks: int | None = None,
) -> Spectrum:
    """Compute the k largest eigenvalues of a kernel, each with a lower and an upper bound.

    It takes the cheapest route that fits in the memory budget: the dense matrix, the P × P matrix
    JᵀJ if there are more rows than parameters, or a few thousand landmark columns, which need no
    array of N × N or N × k. The first two are exact to rounding.

    Args:
        kernel: A `Kernel`, or a positive semidefinite matrix, which takes the dense route.
        k: How many values. None means all that are not zero by rank, and needs an exact route.
        targets: A signal to compare with the eigenvectors, for `energy` and `alignment`. It is
            (rows,), or (rows, c) for c signals whose energies add up. For a `Kernel` of N samples
            with O outputs it may also be (N, O). It is not centred.
        vectors: How many eigenvectors to return, at most k.
        seed: The seed of the landmarks, and of the random vectors that bound their error.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.
        tolerance: Landmarks are added until each interval is at most this share of its value wide,
            or rounding is what keeps it wider. If they run out first, there is a warning.
        max_landmarks: The most landmarks to use. By default that is the larger of 8 k and 4096, as
            far as memory allows.

    Returns:
        A `Spectrum`, with the `values`, their `lower` and `upper` bounds, and a `plot` method.
        Under `group=`, `targets` and its `vectors` have this rank's rows.

    Raises:
        NTKError: If no route fits, naming the memory that is needed.

    >>> import torch
    >>> from ntkit import spectrum
    >>> found = spectrum(torch.diag(torch.tensor([1.0, 4.0, 2.0])), 2, targets=[1.0, 1.0, 0.0])
    >>> found.values.tolist(), found.remainder, found.energy.round(decimals=9).tolist()
    ([4.0, 2.0], 1.0, [0.5, 0.0])
    """
    operator = as_operator(kernel, "spectrum")
    with operator.ranks.together():
        count = min(operator.size, operator.parameters or operator.size) if k is None else k
        require_count("spectrum", "k", count, most=operator.size)
        require_count("spectrum", "vectors", vectors, least=0, most=count)
        require_count("spectrum", "seed", seed, least=0)
        require_number("spectrum", "tolerance", tolerance)
        if max_landmarks is not None:
            require_count("spectrum", "max_landmarks", max_landmarks, least=count)
        size = 20 * (operator.rows.stop - operator.rows.start) * int(vectors)
        what = f"spectrum: finding {vectors:,} eigenvectors"
        require_memory(size, operator.device, what, "Ask for fewer.")
    settings = k, targets is None, vectors, seed, tolerance, max_landmarks
    operator.ranks.require_same(settings, "spectrum: every rank must pass the same arguments.")
    with reporting(progress, "spectrum") as report, ordinary_torch(operator.device):
        columns = None if targets is None else _unit_columns(targets, operator)
        question = Question.of(operator, int(seed), int(vectors), columns)
        asked = None if k is None else int(k), float(tolerance), max_landmarks
        return _presented(question, _answered(question, *asked, Stages(report)), int(count))


def _unit_columns(targets: Array, operator: Operator) -> Tensor:
    """Check the targets, and return them as float64 columns whose squares sum to 1."""
    ranks, (_, columns) = operator.ranks, as_columns(targets, operator, "spectrum", "targets")
    columns = columns.to(operator.device, torch.float64)
    ranks.require_same(columns.shape[1], "spectrum: targets needs the same columns on every rank.")
    if not (largest := max(ranks.gather(float(columns.abs().max()) if columns.numel() else 0.0))):
        raise NTKValueError("spectrum: targets is all zero, so it has no energy to share out.")
    columns = columns / largest
    return columns / ranks.sum(columns.square().sum()).sqrt()


def _answered(
    question: Question, k: int | None, tolerance: float, limit: int | None, stages: Stages
) -> Answer:
    """Choose a route and take it."""
    operator = question.operator
    (cost, size, side), budget = exact_plan(question), operator.shared_budget()
    fits, most, room = size <= budget, 0, most_landmarks(operator)
    if k is not None and operator.parameters and not (fits and cost <= _QUICK):
        most = min(room, int(limit or max(_USUAL_MOST, _MOST_FOR_EACH * k)))
        if fits:  # Landmarks are then worth a try only for a part of the exact route's cost.
            most = min(
                most, affordable(operator, cost / 2 - _PRODUCTS * operator.shared_product_cost())
            )
        most *= most >= (2 * fewest_landmarks(k) if fits else min(k, question.rank))
    if not (fits or most):
        raise _no_route(question, k, size, budget, room)
    stages.take(0.01)
    question = dataclasses.replace(question, in_factors=operator.factor_rounding(question.trace))
    stages.take(0.02)
    found = streamed(question, k, tolerance, most, not fits, stages) if k and most else None
    if k is None or found is None:
        return exact(question, side, stages)
    answer, too_few = found
    _, lower, upper = answer.enclosure.padded(k)
    if too_few and (wide := int((upper - lower > tolerance * lower).sum())):
        warn(
            f"spectrum: with {too_few:,} landmarks, {wide:,} of the {k:,} intervals stayed wider "
            f"than the tolerance, {tolerance:g}. The bounds hold for all. To narrow them, "
            f"raise {'the memory budget' if too_few == room else 'max_landmarks'}."
        )
    return answer


def _no_route(
    question: Question, k: int | None, size: float, budget: float, room: int
) -> NTKMemoryError:
    operator = question.operator
    remedy = "Raise it, or pass a Kernel in place of its matrix, with k."
    if operator.parameters and k is None:
        remedy = "Pass k for the largest ones, which need far less, or raise the budget."
    elif operator.parameters:
        remedy = (
            f"It has room for {room:,} landmarks, and k={k:,} needs more. Raise it, or lower k."
        )
    return NTKMemoryError(
        f"spectrum: all {question.rank:,} eigenvalues of this kernel need {format_bytes(size)}, "
        f"and the memory budget is {format_bytes(budget)}. {remedy}"
    )


def _presented(question: Question, answer: Answer, count: int) -> Spectrum:
    operator, vectors, targets = question.operator, answer.vectors, question.targets

    def given(array: Floats) -> Any:
        return operator.give(torch.from_numpy(array.copy()).to(operator.device))

    if question.vectors:  # A sign is arbitrary, so it is fixed by a vector that has no symmetry.
        signs = operator.ranks.inner(operator.random(1, seed=1), vectors)
        vectors = vectors.mul_(1 - 2.0 * (signs < 0))
    energy, quotient = None, None
    if targets.shape[1]:
        own = answer.energy[:count].cpu().numpy()
        energy = given(np.pad(own, (0, count - len(own))))
        norm = float(torch.linalg.matrix_norm(operator.ranks.inner(targets, targets)))
        least, most = answer.rounding.bounds(answer.quotient)
        quotient = answer.quotient / norm, least / norm, most / norm
    values, lower, upper = answer.enclosure.padded(count)
    whole = answer.route != "landmarks"
    left = answer.enclosure.values[count:].sum() if whole else question.trace - values.sum()
    return Spectrum(
        *(given(values), given(lower), given(upper)),
        operator.give(vectors.to(operator.dtype).contiguous()),
        max(float(left), 0.0),
        energy,
        answer.route,
        answer.risk,
        answer.enclosure,
        operator.size,
        quotient,
    )
