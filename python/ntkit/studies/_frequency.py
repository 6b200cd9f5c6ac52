"""Finds the activation frequency s that suits a signal."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.arrays import Array
from ntkit.errors import NTKValueError, require_count, require_number
from ntkit.kernel.operator import Kernel
from ntkit.networks.factories import Factory
from ntkit.progress import ProgressOption
from ntkit.solvers.eigh import require_solver_memory
from ntkit.solvers.modes import Modes
from ntkit.solvers.smallest import min_eigenvalue
from ntkit.studies.descent import loss_of, train_with_adam
from ntkit.studies.families import Families
from ntkit.studies.fourier import Waves, points_per_axis
from ntkit.studies.points import as_signal
from ntkit.studies.runs import (
    Cache,
    Case,
    Device,
    Row,
    Study,
    axis,
    chosen_device,
    counts,
    grouped,
    seed_list,
    smallest_columns,
    sweep,
)

_LEAST_POINTS, _CANDIDATES = 8, 10
_RIDGES = tuple(10 ** (-k / 2) for k in range(4, 21))  # Over λ_max.


def response_column(cycles: int) -> str:
    return f"response_at_{cycles}"


def frequency(
    x: Array,
    y: Array,
    *,
    s: float | Sequence[float] | None = None,
    held_out: float = 0.25,
    widths: Sequence[int] = (128, 128, 128),
    activations: str | Sequence[str] = "cos",
    init: str = "siren",
    bias: bool = True,
    model: Factory | None = None,
    train: bool = False,
    steps: int = 500,
    learning_rate: float = 1e-3,
    seeds: int = 3,
    seed: int = 0,
    device: Device = None,
    progress: ProgressOption = None,
    cache: Cache = None,
) -> Study:
    """Sweeps s, and recommends the one at which the kernel predicts the least held-out error.

    The prediction is the linearised network's, with the ridge that leave-one-out error on the
    training points prefers. y is first given mean zero and unit variance, so errors are shares of
    its variance.

    Args:
        x, y: The points, best within [−1, 1], and the signal's values there.
        s: The values to try. By default ten, from 1 to the most that the points can show.
        held_out: The share of the points, drawn anew for each seed, that judge the fit.
        train: Whether also to train each network, by `steps` steps of Adam.

    Returns:
        A run for each activation, s and seed. `summary["recommended"]` has, by activation, `s` and
        its `predicted_error`; with `train`, also its `trained_error`, and `best_trained_s` with
        `best_trained_error`.
    """
    where = chosen_device("frequency", device)
    points, values = (tensor.to(where) for tensor in as_signal(x, y, "frequency"))
    families = Families.of("frequency", activations, None, init, bias, model)
    families.require("s")
    hidden, each = counts("frequency", "widths", widths), seed_list("frequency", seeds, seed)
    require_count("frequency", "steps", steps)
    require_number("frequency", "learning_rate", learning_rate)
    tested = _held_out(len(points), held_out)
    require_solver_memory("frequency", values[tested:].numel(), 5, torch.float64, where)
    values, waves = _standardised(values), Waves.on(points)
    candidates = axis("frequency", "s", _candidates(points) if s is None else s)

    def prepare(seed: int, s: float, activation: str) -> Case:
        return Case(families.build(activation, seed, points, hidden, values, s=s), points, values)

    def measure(run: Case, seed: int, s: float, activation: str) -> list[Row]:
        order = torch.from_numpy(np.random.default_rng(seed).permutation(len(points))).to(where)
        test, rest = order[:tested], order[tested:]
        response = waves.response(Kernel(run.network, points, outputs="trace"))
        row = {"activation": activation, "s": s, "seed": seed, **_predict(run, rest, test)}
        if train:
            train_with_adam(run.network, points[rest], values[rest], steps, learning_rate)
            row["trained_error"] = loss_of(run.network, points[test], values[test])
            row["trained_loss"] = loss_of(run.network, points[rest], values[rest])
        return [row | dict(zip(map(response_column, waves.cycles), response, strict=True))]

    training = {"train": bool(train)} | (
        {"steps": steps, "learning_rate": learning_rate} if train else {}
    )
    axes: dict[str, Any] = {"seed": each, "s": candidates, "activation": families.names}
    runs = sweep("frequency", axes, prepare, measure, (tested, training), cache, progress)

    recommended = {name: _choice(rows) for name, rows in grouped(runs, "activation").items()}
    summary = {"recommended": recommended, "cycles": waves.cycles, "power": waves.power(values)}
    settings = {
        "n": len(points),
        "input_dim": points.shape[1],
        "held_out": held_out,
        **families.settings(widths=hidden),
        "s": candidates,
        **training,
        "seeds": each,
        "device": str(where),
    }
    return Study("frequency", settings, runs, summary, _notes(recommended, candidates, runs))


def _held_out(points: int, share: float) -> int:
    require_number("frequency", "held_out", share)
    if share >= 1:
        raise NTKValueError(f"frequency: held_out is a share, and must be below 1, not {share}.")
    tested = max(round(share * points), 1)
    if points < _LEAST_POINTS or points - tested < 2:
        raise NTKValueError(
            f"frequency: {points} points are too few to hold out {share:g} of. It needs "
            f"{_LEAST_POINTS}, and two to train on."
        )
    return tested


def _standardised(y: Tensor) -> Tensor:
    # Pictures are resized in float32, which leaves ripples of that size on a flat one.
    eps = torch.finfo(torch.float32 if torch.equal(y.float().double(), y) else y.dtype).eps
    if (spread := (y - y.mean(0)).abs().max()) <= 4 * eps * y.abs().max():
        raise NTKValueError("frequency: the signal is constant, so there is no s to choose.")
    y = (y - y.mean(0)) / spread
    return y / y.square().mean().sqrt()


def _candidates(x: Tensor) -> list[float]:
    """Return the default values of s, up to the highest frequency that the points can show.

    With `siren` weights and d coordinates, the first layer's frequencies reach s / d.
    """
    extent = float((x.amax(0) - x.amin(0)).max())
    if extent == 0:
        raise NTKValueError("frequency: all the points are the same.")
    highest = max(x.shape[1] * math.pi * points_per_axis(x), 64)
    return [float(f"{s:.2g}") for s in np.geomspace(2, highest, _CANDIDATES) / extent]


def _predict(run: Case, rest: Tensor, test: Tensor) -> Row:
    network, x, y = run
    assert y is not None
    kernel, wanted = Kernel(network, x[rest]), y - network(x).detach()
    modes, targets = Modes.of(kernel.dense(), 0.0), wanted[rest].reshape(-1, 1)
    largest, smallest = float(modes.values[-1]), min_eigenvalue(kernel)
    if largest == 0:
        raise NTKValueError("frequency: the kernel is zero, so the network cannot learn.")
    weights = 1 / (modes.values + largest * x.new_tensor(_RIDGES)[:, None])
    alphas = modes.scale(weights, targets)[:, :, 0]
    # Leaving row i out changes its fit by α_i / ((K + ridge I)⁻¹)_ii.
    best = int((alphas / (weights @ modes.vectors.square().T)).square().sum(1).argmin())
    moves = Kernel(network, x[test]).cross(kernel) @ alphas[best]
    return {
        "predicted_error": float((wanted[test].flatten() - moves).square().mean()),
        "ridge": largest * _RIDGES[best],
        "lambda_max": largest,
        "condition_number": largest / smallest.value if smallest.value else math.inf,
        **smallest_columns(smallest),
    }


def _choice(rows: list[Row]) -> dict[str, float]:
    def means(column: str) -> dict[float, float]:
        found = {s: np.mean([row[column] for row in own]) for s, own in grouped(rows, "s").items()}
        return {s: math.inf if math.isnan(mean) else float(mean) for s, mean in found.items()}

    predicted = means("predicted_error")
    s = min(predicted, key=predicted.__getitem__)
    choice = {"s": s, "predicted_error": predicted[s]}
    if "trained_error" in rows[0]:
        trained = means("trained_error")
        best = min(trained, key=trained.__getitem__)
        choice["trained_error"] = trained[s]
        choice |= {"best_trained_s": best, "best_trained_error": trained[best]}
    return choice


def _notes(recommended: dict[str, Any], candidates: list[float], runs: list[Row]) -> list[str]:
    notes = []
    for name, choice in recommended.items():
        errors = {row["predicted_error"] for row in runs if row["activation"] == name}
        if len(candidates) > 1 and len(errors) <= len(grouped(runs, "seed")):
            raise NTKValueError(
                "frequency: s makes no difference to this model. Do its stored weights replace "
                "what s sets?"
            )
        if choice["predicted_error"] > 0.9:
            notes.append(f"{name}: no s predicts much better than the mean, so the choice is weak.")
        elif choice["s"] in (candidates[0], candidates[-1]):
            notes.append(f"{name}: the best s is at an end of the sweep. Try values beyond it.")
    if diverged := sum(math.isnan(row.get("trained_error", 0)) for row in runs):
        notes.append(f"Training diverged in {diverged} of {len(runs)} runs. Lower learning_rate.")
    return notes
