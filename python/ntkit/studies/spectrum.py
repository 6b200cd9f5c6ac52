"""Finds the spectrum of a network's kernel on a signal's points, beside a ReLU network's."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from torch import Tensor, nn

from ntkit.errors import NTKValueError
from ntkit.kernel.operator import Kernel, state_of
from ntkit.memory import require_memory, working_budget
from ntkit.networks.mlp import MLP
from ntkit.progress import Progress
from ntkit.solvers.eigh import solver_device
from ntkit.solvers.enclosure import EPS, Floats
from ntkit.solvers.floor import Estimate, Rounding, condition_number
from ntkit.solvers.landmarks import most_landmarks
from ntkit.solvers.operators import as_operator
from ntkit.solvers.protocol import Operator
from ntkit.solvers.smallest import smallest, why_hidden, zero
from ntkit.solvers.spectrum import Spectrum, spectrum
from ntkit.solvers.top import top_pairs

MOST_MODES = 8  # Eigenvectors that are kept, to be drawn.

_QUICK_ROWS = 64 * 64  # Up to here, every eigenvalue takes seconds.
_MATRICES = 3  # Of free memory. A kernel that takes more of it would also take hours.
_VALUES = 1000  # Of a kernel that is too large for all.
_LANDMARKS, _FOR_EACH = 4096, 4  # The most landmarks: in all, or for each value if that is more.
_TOLERANCE = 0.01
_RESIDUALS = {torch.float32: 1e-3, torch.float64: 1e-8}  # Of the top pairs, as `top_eigenpairs`.
_QUIET_SECONDS = 10
_CPU = torch.device("cpu")

Say = Callable[[str], object]  # It gets a description of each step as it starts.


@dataclass(frozen=True)
class Curve:
    """Holds what is drawn of one network: its kernel's largest eigenvalues, or all of them."""

    activation: str
    s: float | None
    rows: int
    values: Floats  # Descending, as are the bounds.
    lower: Floats
    upper: Floats
    floor: float  # Values below it are noise.
    modes: Floats  # The top eigenvectors, one a row, the largest first.
    # The share of the signal's variance along each eigenvector; None if it is flat or absent.
    energy: Floats | None


@dataclass(frozen=True)
class Summary:
    """Holds the numbers that are reported of the first network."""

    top: Floats  # Descending.
    smallest: Estimate
    condition: Estimate
    trace: float
    route: str
    backend: str


def takes_all(
    rows: int, dtype: torch.dtype, device: torch.device, top: int | None, values: int | None
) -> bool:
    """Decide whether to find every eigenvalue, and not just the largest."""
    for flag, count in (("--top", top), ("--values", values)):
        if count is not None and count > rows:
            raise NTKValueError(f"spectrum: {flag} {count} is more than the {rows:,} points.")
    require_memory(1000 * rows, _CPU, f"spectrum: a study of {rows:,} points", "Lower --size.")
    if values is not None:
        return values == rows
    on_gpu = solver_device(rows, dtype, device, held=1) != _CPU
    fits = on_gpu or _MATRICES * rows * rows * dtype.itemsize <= working_budget(_CPU, share=1.0)
    return fits and (top is None or rows <= max(_QUICK_ROWS, 10 * top))


def with_relu(
    net: nn.Module, widths: Sequence[int], init: str, seed: int, x: Tensor
) -> list[nn.Module]:
    """List the network and then, unless it is one, a ReLU network that is otherwise alike."""
    if described(net)[0] == "relu":
        return [net]
    relu = MLP([x.shape[1], *widths, 1], "relu", None, init, seed=seed, dtype=x.dtype)
    return [net, relu.to(x.device)]


def described(net: nn.Module) -> tuple[str, float | None]:
    return (net.activation, net.s) if isinstance(net, MLP) else ("model", None)


def study(
    net: nn.Module, x: Tensor, signal: Floats | None, say: Say, top: int, values: int | None
) -> tuple[Curve, Callable[[], Summary]]:
    """Find the spectrum of the sum of the outputs' kernels. Return its curve, and a function that
    works out the rest, which holds the kernel's factors for as long as it is kept.

    `values` is how many to find, at least `top`. None means as many as are quick and fit.
    """
    (name, s), rows = described(net), len(x)
    say(f"{name}: computing the factors of {rows:,} points")
    kernel = Kernel(net, x, outputs="trace")
    operator, trace = as_operator(kernel, "spectrum"), float(kernel.trace())
    count = min(max(values or min(_VALUES, most_landmarks(operator) // _FOR_EACH), top), rows)

    say(f"{name}: finding {'its' if count == rows else f'the {count:,} largest'} eigenvalues")
    with warnings.catch_warnings():  # Its remedy is for Python, and the band shows the shortfall.
        warnings.filterwarnings("ignore", "spectrum: with .* landmarks")
        found = spectrum(
            kernel,
            count,
            targets=variation(signal),
            vectors=min(top, MOST_MODES) if count == rows else top,
            progress=_in_lines(name, say),
            tolerance=_TOLERANCE,
            max_landmarks=max(_LANDMARKS, _FOR_EACH * count),
        )
    own, lower, upper = (t.cpu().numpy() for t in (found.values, found.lower, found.upper))
    settled = int(np.cumprod(upper - lower <= _TOLERANCE * lower).sum())
    if found.route == "landmarks" and settled < count:
        say(f"{name}: within 1% up to rank {settled:,}; the band shows the bounds beyond")
    # A float64 sum over many rows is taken in blocks, so its rounding does not grow with them.
    size = rows if found.route == "dense" else count
    rounding = Rounding.of(size, float(own[0]), trace, EPS, operator.factor_rounding(trace))

    modes = found.vectors[:, :MOST_MODES].T.cpu().double().numpy()
    modes = np.array([mode * np.sign(mode[np.abs(mode).argmax()]) for mode in modes])
    energy = None if found.energy is None else found.energy.cpu().numpy()
    curve = Curve(name, s, rows, own, lower, upper, rounding.floor, modes, energy)

    def summary() -> Summary:
        least = _least(operator, curve, rounding, say)
        condition = condition_number(float(own[0]), (float(lower[0]), float(upper[0])), least)
        largest = _top(operator, found, top, name, say)
        backend = state_of(kernel).gram.backend.label
        return Summary(largest, least, condition, trace, found.route, backend)

    return curve, summary


def _in_lines(name: str, say: Say) -> Progress:
    """Return a callback that says how far the work is, now and then."""
    last = perf_counter()

    def heard(done: float) -> None:
        nonlocal last
        if done < 1 and perf_counter() - last >= _QUIET_SECONDS:
            last = perf_counter()
            say(f"{name}: {math.floor(100 * done)}% done")

    return heard


def _least(operator: Operator, curve: Curve, rounding: Rounding, say: Say) -> Estimate:
    if len(curve.values) < curve.rows:
        say(f"{curve.activation}: looking for λ_min")
        return smallest(operator, "spectrum", report=_in_lines(curve.activation, say))[0]
    if cause := operator.singular():
        return zero(cause)
    value, lower, upper = (float(each[-1]) for each in (curve.values, curve.lower, curve.upper))
    if value > curve.floor:
        return Estimate(value, lower, upper, True, "")
    return Estimate(math.nan, lower, upper, False, why_hidden(operator, rounding))


def _top(operator: Operator, found: Spectrum, top: int, name: str, say: Say) -> Floats:
    """Return the `top` values. Those from landmarks must have small residuals, or are improved."""
    values = found.values[:top]
    if found.route == "landmarks" and len(found.values) < operator.size:
        vectors = found.vectors
        residuals = (operator.times(vectors) - vectors * values).norm(dim=0)
        if (residuals > _RESIDUALS[operator.dtype] * values).any():
            say(f"{name}: improving the top {top}")
            pairs = top_pairs(operator, top)
            if not pairs.converged:
                say(f"{name}: the top eigenpairs have not converged, and are rough")
            values = pairs.values
    return values.cpu().numpy()


def variation(signal: Floats | None) -> Floats | None:
    """Return the signal less its mean, as a unit vector, or None if it is flat."""
    # Pictures are resized in float32, which leaves ripples of that size on a flat one.
    if signal is None or np.ptp(signal) <= 4 * np.finfo(np.float32).eps * np.abs(signal).max():
        return None
    signal = (signal - signal.mean()) / np.ptp(signal)
    return signal / np.linalg.norm(signal)
