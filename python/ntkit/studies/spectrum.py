"""Finds the spectrum of a network's kernel on a signal's points, beside a ReLU network's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ntkit.errors import NTKValueError
from ntkit.kernel.operator import Kernel, state_of
from ntkit.memory import require_memory, working_budget
from ntkit.networks.mlp import MLP
from ntkit.solvers.eigh import eigh, solver_device
from ntkit.solvers.floor import Estimate, Rounding, condition_number
from ntkit.solvers.operators import as_operator
from ntkit.solvers.smallest import estimate_of, zero

_QUICK_ROWS = 64 * 64  # Up to here, every eigenvalue takes seconds.
_MATRICES = 3  # The kernel, which becomes the eigenvectors, and LAPACK's workspace.
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Rest:
    """Bounds the part of a spectrum that was not computed.

    For each threshold it has a lower and an upper bound on what lies at or above that threshold.
    """

    thresholds: NDArray[np.float64]
    counts: NDArray[np.float64]  # (thresholds, 2), of eigenvalues.
    energy: NDArray[np.float64] | None  # (thresholds, 2), as a share of the signal's variance.


@dataclass(frozen=True)
class Spectrum:
    activation: str
    s: float | None
    rows: int
    eigenvalues: NDArray[np.float64]  # Ascending, as computed: those below `floor` are noise.
    floor: float
    smallest: Estimate
    condition: Estimate
    trace: float
    modes: NDArray[np.float64]  # The top eigenvectors, one a row, the largest first.
    # The share of the signal's variance along each eigenvector; None if it is flat or absent.
    energy: NDArray[np.float64] | None
    backend: str
    kernel_seconds: float
    rest: Rest | None = None  # If `eigenvalues` and `energy` hold the top alone.


def takes_all(rows: int, dtype: torch.dtype, device: torch.device, top: int | None) -> bool:
    """Decide whether to find every eigenvalue, and not just the `top`."""
    if top is not None and top > rows:
        raise NTKValueError(f"spectrum: --top {top} is more than the {rows:,} points.")
    require_memory(1000 * rows, _CPU, f"spectrum: a study of {rows:,} points", "Lower --size.")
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


def whole_spectrum(
    net: nn.Module,
    x: Tensor,
    signal: NDArray[np.float64] | None,
    report: Callable[[str], object],
    top: int,
) -> Spectrum:
    """Find every eigenpair of the sum of the outputs' kernels.

    `report` is a callback that gets a description of each step as it starts.
    """
    name, s = described(net)
    report(f"{name}: assembling the {len(x):,} × {len(x):,} kernel")
    start = perf_counter()
    kernel = Kernel(net, x, outputs="trace")
    operator = as_operator(kernel, "spectrum")
    matrix = operator.to_diagonalise("spectrum", _MATRICES)
    trace = float(matrix.diagonal().sum(dtype=torch.float64))  # This waits for a GPU.
    kernel_seconds = perf_counter() - start
    cause, in_factors = operator.singular(), operator.factor_error()

    report(f"{name}: finding its eigenvalues")
    computed, vectors = eigh(matrix, overwrite=True)
    values = computed.cpu().double().numpy()
    least, largest = float(values[0]), float(values[-1])
    rounding = Rounding.of(len(x), largest, trace, torch.finfo(x.dtype).eps, in_factors)
    smallest = zero(cause) if cause else estimate_of(least, least, rounding, operator)

    modes = vectors[:, -top:].flip(1).T.cpu().double().numpy()
    for mode in modes:  # LAPACK's signs are arbitrary.
        mode *= np.sign(mode[np.abs(mode).argmax()])
    return Spectrum(
        activation=name,
        s=s,
        rows=len(x),
        eigenvalues=values,
        floor=rounding.floor,
        smallest=smallest,
        condition=condition_number(largest, rounding, smallest),
        trace=trace,
        modes=modes,
        energy=energy_along(variation(signal), vectors),
        backend=state_of(kernel).gram.backend.label,
        kernel_seconds=kernel_seconds,
    )


def variation(signal: NDArray[np.float64] | None) -> NDArray[np.float64] | None:
    """Return the signal less its mean, as a unit vector, or None if it is flat."""
    # Pictures are resized in float32, which leaves ripples of that size on a flat one.
    if signal is None or np.ptp(signal) <= 4 * np.finfo(np.float32).eps * np.abs(signal).max():
        return None
    signal = (signal - signal.mean()) / np.ptp(signal)
    return signal / np.linalg.norm(signal)


def energy_along(signal: NDArray[np.float64] | None, vectors: Tensor) -> NDArray[np.float64] | None:
    if signal is None:
        return None
    return (torch.from_numpy(signal).to(vectors) @ vectors).cpu().double().square().numpy()
