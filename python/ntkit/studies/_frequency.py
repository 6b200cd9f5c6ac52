"""Finds the activation frequency s that suits a signal."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.arrays import Array
from ntkit.errors import NTKValueError, require_count, require_number
from ntkit.kernel.operator import Kernel
from ntkit.networks.factories import Factory
from ntkit.progress import Progress, ProgressOption, reporting, share_of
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
from ntkit.studies.trials import USELESS, Outcome, run_trial, search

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
    trials: bool = True,
    train: bool = False,
    steps: int = 500,
    learning_rate: float = 1e-3,
    seeds: int = 3,
    seed: int = 0,
    device: Device = None,
    progress: ProgressOption = None,
    cache: Cache = None,
) -> Study:
    """Recommend the s with which a network trains to the least held-out error on a signal.

    For every s the initial kernel predicts that error, by regression with the ridge that
    leave-one-out error on the training points prefers. Its choice is usually too high, so a few
    trials of real training go on from there. y is first given mean zero and unit variance, so
    errors are shares of its variance.

    Args:
        x: The points, one in each row, best within [−1, 1].
        y: The signal's values at those points.
        s: The values to try. By default there are ten, from 1 to the most that the points can show.
        held_out: The share of the points, drawn anew for each seed, that judge the fit.
        widths: The widths of the hidden layers.
        activations: The built-in activations to find an s for, by name.
        init: How the weights are drawn: `siren`, `he`, `lecun` or `unit`, as for `MLP`.
        bias: Whether layers have biases.
        model: A function that builds your own module, in place of the built-in networks. It must
            take `s`, and also gets `input_dim` if it has an argument for that.
        trials: Whether to run those trials. Without them, the kernel's choice is recommended.
        train: Whether to check the recommendation, by training every candidate in full.
        steps, learning_rate: The full-batch Adam training that the recommendation is for.
        seeds: How many times to repeat each run.
        seed: The first seed. The others count up from it.
        device: Where to work. By default that is a GPU, if there is one.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.
        cache: A mapping, such as a `shelve`, that keeps finished runs so that a study can resume.

    Returns:
        A `Study` with a run for each activation, s and seed. `summary["recommended"]` has, by
        activation, `s`, its `predicted_error`, and the kernel's own choice `kernel_s`. With trials
        it also has the `trial_error` of `s`. With `train` it has the `trained_error` of `s`, and
        `best_trained_s` with `best_trained_error`. `summary["power"]` is the signal's power at each
        frequency of `summary["cycles"]`, which counts whole waves across the points' extent.

    >>> import torch
    >>> from ntkit.studies import frequency
    >>> x = torch.linspace(-1, 1, 64)
    >>> study = frequency(x, (20 * x).sin(), s=[1, 20, 400], widths=[32], trials=False, seeds=1)
    >>> study.summary["recommended"]["cos"]["s"]
    20.0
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

    def split(seed: int) -> tuple[Tensor, Tensor]:
        order = torch.from_numpy(np.random.default_rng(seed).permutation(len(points))).to(where)
        return order[tested:], order[:tested]

    def measure(run: Case, seed: int, s: float, activation: str) -> list[Row]:
        rest, test = split(seed)
        kernel = Kernel(run.network, points, outputs="trace")
        # The matrix is quicker than products with so many waves, and here it fits in the memory
        # that the regression needs anyway.
        response = waves.response(kernel.dense() if 2 * tested <= len(points) else kernel)
        row = {"activation": activation, "s": s, "seed": seed, **_predict(run, rest, test)}
        if train:
            train_with_adam(run.network, points[rest], values[rest], steps, learning_rate)
            row["trained_error"] = loss_of(run.network, points[test], values[test])
            row["trained_loss"] = loss_of(run.network, points[rest], values[rest])
        return [row | dict(zip(map(response_column, waves.cycles), response, strict=True))]

    def try_out(activation: str, s: float, length: int) -> list[Row]:
        def trial(run: Case, seed: int, **_: object) -> list[Row]:
            return [run_trial(run.network, points, values, *split(seed), length, learning_rate)]

        own: dict[str, Any] = {"seed": each, "s": [s], "activation": [activation]}
        method = ("trial", tested, length, learning_rate)
        return sweep("frequency", own, prepare, trial, method, cache, False)

    trials = bool(trials) and len(candidates) > 1
    schedule = {"steps": steps, "learning_rate": learning_rate}
    training = {"train": bool(train)} | (schedule if train else {})
    axes: dict[str, Any] = {"seed": each, "s": candidates, "activation": families.names}
    recommended, stages = {}, 1 + trials * len(families.names)
    with reporting(progress, "frequency") as report:
        first = share_of(report, 0, stages) or False
        runs = sweep("frequency", axes, prepare, measure, (tested, training), cache, first)
        for stage, (name, rows) in enumerate(grouped(runs, "activation").items(), 1):
            choice = _kernels_choice(rows)
            if trials:
                own_report = share_of(report, stage, stages)
                choice |= _trials_choice(rows, choice["s"], steps, try_out, own_report)
            recommended[name] = _with_errors(choice, rows)

    summary = {"recommended": recommended, "cycles": waves.cycles, "power": waves.power(values)}
    settings = {
        "n": len(points),
        "input_dim": points.shape[1],
        "held_out": held_out,
        **families.settings(widths=hidden),
        "s": candidates,
        "trials": trials,
        **training,
        **(schedule if trials else {}),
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
    modes, targets = Modes.of(kernel.dense(), 0.0), wanted[rest].flatten()
    largest, smallest = float(modes.values[-1]), min_eigenvalue(kernel)
    if largest == 0:
        raise NTKValueError("frequency: the kernel is zero, so the network cannot learn.")
    weights = 1 / (modes.values + largest * x.new_tensor(_RIDGES)[:, None])
    alphas = (weights * (targets @ modes.vectors)) @ modes.vectors.T  # A row for each ridge.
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


def _mean(rows: list[Row], column: str) -> float:
    """Average a column over the seeds. A run that diverged makes the mean infinite."""
    mean = float(np.mean([row[column] for row in rows]))
    return math.inf if math.isnan(mean) else mean


def _best_s(rows: list[Row], column: str) -> float:
    by_s = grouped(rows, "s")
    return min(by_s, key=lambda s: _mean(by_s[s], column))


def _kernels_choice(rows: list[Row]) -> dict[str, float]:
    errors = {row["predicted_error"] for row in rows}
    if len(grouped(rows, "s")) > 1 and len(errors) <= len(grouped(rows, "seed")):
        raise NTKValueError(
            "frequency: s makes no difference to this model. Do its stored weights replace "
            "what s sets?"
        )
    return dict.fromkeys(("s", "kernel_s"), _best_s(rows, "predicted_error"))


def _trials_choice(
    rows: list[Row],
    start: float,
    steps: int,
    try_out: Callable[[str, float, int], list[Row]],
    report: Progress,
) -> dict[str, float]:
    """Search by trials from `start`, and add their results to one activation's rows."""
    by_s = grouped(rows, "s")
    for row in rows:
        row |= {"trial_error": math.nan, "trial_steps": 0}

    def trial(s: float, length: int) -> Outcome:
        results = try_out(rows[0]["activation"], s, length)
        for row, result in zip(by_s[s], results, strict=True):
            row["trial_error"] = result["error"]
            row["trial_steps"] += result["steps"]
        if report:  # The total is not known ahead, and is usually under two full trainings.
            report(-math.expm1(-len(by_s) * _mean(rows, "trial_steps") / steps))
        return Outcome(_mean(results, "error"), _mean(results, "loss"))

    s, error = search(list(by_s), start, steps, trial)
    return {"s": s, "trial_error": error}


def _with_errors(choice: dict[str, float], rows: list[Row]) -> dict[str, float]:
    by_s = grouped(rows, "s")
    choice = choice | {"predicted_error": _mean(by_s[choice["s"]], "predicted_error")}
    if "trained_error" in rows[0]:
        best = _best_s(rows, "trained_error")
        choice["trained_error"] = _mean(by_s[choice["s"]], "trained_error")
        choice |= {"best_trained_s": best, "best_trained_error": _mean(by_s[best], "trained_error")}
    return choice


def _least_predicted(runs: list[Row], activation: str) -> float:
    by_s = grouped(grouped(runs, "activation")[activation], "s")
    return min(_mean(rows, "predicted_error") for rows in by_s.values())


def _notes(recommended: dict[str, Any], candidates: list[float], runs: list[Row]) -> list[str]:
    notes = []
    for name, choice in recommended.items():
        if choice.get("trial_error") == math.inf:
            notes.append(
                f"{name}: every trial diverged, so s is the kernel's. Lower learning_rate."
            )
        elif choice.get("trial_error", 0) > USELESS >= _least_predicted(runs, name):
            notes.append(
                f"{name}: the kernel can fit this signal, but no trial did much better than the "
                "mean, so the choice is weak. Lower learning_rate, or raise steps."
            )
        elif choice.get("trial_error", choice["predicted_error"]) > USELESS:
            notes.append(f"{name}: no s predicts much better than the mean, so the choice is weak.")
        elif choice["s"] in (candidates[0], candidates[-1]):
            notes.append(f"{name}: the best s is at an end of the sweep. Try values beyond it.")
    if diverged := sum(math.isnan(row.get("trained_error", 0)) for row in runs):
        notes.append(f"Training diverged in {diverged} of {len(runs)} runs. Lower learning_rate.")
    return notes
