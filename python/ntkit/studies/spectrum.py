"""The spectrum of a network's kernel on a picture's pixel grid, beside a ReLU network's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray

from ntkit.backend.choice import choose_backend
from ntkit.factors.sensitivity import jacobian_error
from ntkit.kernel.function import ntk
from ntkit.networks.coordinates import grid
from ntkit.networks.mlp import MLP
from ntkit.spectra.dense import require_solver_memory
from ntkit.spectra.floor import Estimate, Rounding, condition_number, smallest_eigenvalue

_MODES = 8
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Spectrum:
    activation: str
    s: float
    eigenvalues: NDArray[np.float64]  # Ascending, as computed: those below `floor` are noise.
    floor: float
    smallest: Estimate
    condition: Estimate
    trace: float
    modes: NDArray[np.float64]  # The top eigenvectors as pictures, the largest first.
    # The share of the picture's variance along each eigenvector; None if the picture is flat.
    energy: NDArray[np.float64] | None
    backend: str
    kernel_seconds: float


def require_room(size: int, dtype: torch.dtype) -> None:
    # The kernel, which becomes the eigenvectors, and LAPACK's workspace of two more.
    require_solver_memory("spectrum", size * size, 3, dtype, _CPU)


def compared_networks(
    widths: Sequence[int],
    activation: str,
    s: float | None,
    init: str,
    seed: int,
    dtype: torch.dtype,
) -> list[MLP]:
    """The network and then, unless it is one, a ReLU network that is otherwise made alike."""
    networks = [MLP([2, *widths, 1], activation, s, init, seed=seed, dtype=dtype)]
    if activation != "relu":
        networks.append(MLP([2, *widths, 1], "relu", None, init, seed=seed, dtype=dtype))
    return networks


def image_spectrum(
    net: MLP, picture: NDArray[np.float64], report: Callable[[str], object]
) -> Spectrum:
    """`report` is told each step as it starts."""
    from scipy.linalg import eigh

    x = grid(*picture.shape, dtype=next(net.parameters()).dtype)
    rows, backend = len(x), choose_backend("auto", _CPU)
    report(f"{net.activation}: assembling the {rows:,} × {rows:,} kernel")
    start = perf_counter()
    kernel = ntk(net, x).numpy()
    kernel_seconds = perf_counter() - start
    trace = float(np.trace(kernel, dtype=np.float64))

    report(f"{net.activation}: finding its eigenvalues")
    # The transpose is the same matrix in the order that LAPACK can overwrite.
    values, vectors = eigh(kernel.T, overwrite_a=True, check_finite=False, driver="evd")
    values = values.astype(np.float64)
    largest, eps = float(values[-1]), torch.finfo(x.dtype).eps
    rounding = Rounding.of(rows, largest, trace, eps, jacobian_error(net, x, backend))
    parameters = sum(parameter.numel() for parameter in net.parameters())
    smallest = smallest_eigenvalue(float(values[0]), rounding, rows, parameters)

    modes = vectors[:, : -_MODES - 1 : -1].T.astype(np.float64)
    for mode in modes:  # LAPACK's signs are arbitrary.
        mode *= np.sign(mode[np.abs(mode).argmax()])
    return Spectrum(
        activation=net.activation,
        s=net.s,
        eigenvalues=values,
        floor=rounding.floor,
        smallest=smallest,
        condition=condition_number(largest, rounding, smallest),
        trace=trace,
        modes=modes.reshape(-1, *picture.shape),
        energy=_energy(picture, vectors),
        backend=backend.label,
        kernel_seconds=kernel_seconds,
    )


def _energy(
    picture: NDArray[np.float64], vectors: NDArray[np.floating]
) -> NDArray[np.float64] | None:
    # Pictures are resized in float32, which leaves ripples of that size on a flat one.
    if np.ptp(picture) <= 4 * np.finfo(np.float32).eps * np.abs(picture).max():
        return None
    signal = (picture - picture.mean()).ravel() / np.ptp(picture)
    squares = (signal.astype(vectors.dtype) @ vectors).astype(np.float64) ** 2
    return squares / squares.sum()
