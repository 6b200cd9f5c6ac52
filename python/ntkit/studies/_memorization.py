"""Fits random labels, as N passes the width and then the number of parameters."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from ntkit.arrays import Array, Inputs, real_size
from ntkit.errors import require_count, require_number
from ntkit.kernel.operator import Kernel
from ntkit.networks.factories import Factory, copy_of
from ntkit.progress import ProgressOption
from ntkit.solvers.eigh import require_solver_memory
from ntkit.solvers.smallest import min_eigenvalue
from ntkit.studies.construction import direction, doubled
from ntkit.studies.descent import loss_of, train_with_adam, trainable
from ntkit.studies.families import Families
from ntkit.studies.points import Population
from ntkit.studies.runs import (
    Cache,
    Case,
    Device,
    Fit,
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
from ntkit.training.gauss_newton import GaussNewton

EPSILONS = tuple(10.0**-k for k in range(15))
MEMORISED = 1e-2  # A relative residual, so a relative loss of its square.
_MOST_BY_DEFAULT = 2048
_WAYS = {"constructed": "residual", "trained": "trained_residual", "newton": "newton_residual"}
_FITTED = 1e-10  # Gauss-Newton stops at this relative residual.


def residual_column(epsilon: float) -> str:
    return f"residual_at_{epsilon:.0e}"


def memorization(
    data: str | Array = "gaussian",
    *,
    samples: int | Sequence[int] | None = None,
    input_dim: int | None = None,
    widths: Sequence[int] = (16, 16),
    activations: str | Sequence[str] = ("cos", "relu"),
    s: float | None = None,
    init: str = "siren",
    bias: bool = True,
    model: Factory | None = None,
    steps: int = 1000,
    learning_rate: float = 3e-3,
    newton_steps: int = 30,
    seeds: int = 3,
    seed: int = 0,
    device: Device = None,
    progress: ProgressOption = None,
    cache: Cache = None,
) -> Study:
    """Measure how many standard normal labels a network can fit, by training and by construction.

    Each run has λ_min, the losses that Adam and `GaussNewton` reach from the same start, and for
    each ε the residual of a constructed network of twice the width. That network computes
    (f(θ + εδ) − f(θ)) / ε, where J δ = y.

    Args:
        data: `gaussian`, `sphere` (of radius √input_dim), `grid`, or an array of points to draw on.
        samples: The values of N. By default they run from half the width to twice the number of
            parameters, or to 2048.
        input_dim: The points' dimension. By default it is 8, or 2 for a grid.
        widths: The widths of the hidden layers.
        activations: The built-in activations to compare, by name.
        s: Their frequency, by default as for `MLP`. Beside other activations, ReLU keeps s = 1.
        init: How the weights are drawn: `siren`, `he`, `lecun` or `unit`, as for `MLP`.
        bias: Whether layers have biases.
        model: Your own module, or a function that builds one, in place of the built-in networks. A
            function gets `input_dim` and `s` if it has arguments for them.
        steps: The number of steps of Adam.
        learning_rate: The rate that Adam starts with.
        newton_steps: The most steps of `GaussNewton`, which stops once the labels are fitted.
        seeds: How many times to repeat each run.
        seed: The first seed. The others count up from it.
        device: Where to work. By default that is a GPU, if there is one.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.
        cache: A mapping, such as a `shelve`, that keeps finished runs so that a study can resume.

    Returns:
        A `Study` with a run for each activation, N and seed. `summary["memorised"]` has, by
        activation, the largest N that is fitted to 1% for every seed: `constructed`, `trained` by
        Adam, and by `newton`, or None if there is none. The summary also has the number of
        `parameters`, that number over the outputs as `capacity`, and the widest layer's `width`.
        `fit` holds the double-width module, for the first activation and seed at the largest N that
        it memorises, and `summary["fit"]` says which run that is.

    >>> from ntkit.studies import memorization
    >>> study = memorization(samples=[8, 200], widths=[8], steps=1, newton_steps=1, seeds=1)
    >>> study.summary["parameters"], study.summary["memorised"]["cos"]["constructed"]
    (81, 8)
    """
    population = Population.of("memorization", data, input_dim, 8)
    families = Families.of("memorization", activations, s, init, bias, model)
    hidden, each = counts("memorization", "widths", widths), seed_list("memorization", seeds, seed)
    require_count("memorization", "steps", steps, least=0)
    require_count("memorization", "newton_steps", newton_steps, least=0)
    require_number("memorization", "learning_rate", learning_rate)
    where = chosen_device("memorization", device)

    def prepare(seed: int, n: int, activation: str) -> Case:
        x = population.draw(n, seed).to(where)
        network = families.build(activation, seed, x, hidden)
        labels = np.random.default_rng([n, seed, 0, 1]).standard_normal(tuple(network(x).shape))
        return Case(network, x, torch.from_numpy(labels).to(where))

    def measure(run: Case, seed: int, n: int, activation: str) -> list[Row]:
        newton = _by_gauss_newton(run, newton_steps)  # First, since Adam changes the network.
        place = {"activation": activation, "n": n, "seed": seed}
        return [place | _measure(run, steps, learning_rate) | newton]

    def complete(run: Case, rows: list[Row], **_: object) -> list[Row]:
        is_current = rows[0].get("newton_steps") == newton_steps
        return rows if is_current else [rows[0] | _by_gauss_newton(run, newton_steps)]

    with torch.inference_mode(False), torch.enable_grad():
        example, _, labels = prepare(each[0], 1, families.names[0])
    assert labels is not None
    parameters, width = sum(map(real_size, trainable(example))), _widest(example)
    capacity = parameters // labels.shape[1]  # Each point has a label for each output.
    if samples is None:
        samples = population.usable(_around(width, capacity))
    sizes = population.sizes("memorization", axis("memorization", "samples", samples, whole=True))
    axes: dict[str, Any] = {"seed": each, "n": sizes, "activation": families.names}
    method = steps, learning_rate
    runs = sweep("memorization", axes, prepare, measure, method, cache, progress, complete)

    own = [r for r in runs if (r["activation"], r["seed"]) == (families.names[0], each[0])]
    best = max(own, key=lambda row: (row["residual"] <= MEMORISED, row["n"]))
    with torch.inference_mode(False), torch.enable_grad():
        fit = _fit(prepare(each[0], best["n"], best["activation"]), best["epsilon"])
    summary = {
        "parameters": parameters,
        "capacity": capacity,
        "width": width,
        "memorised": {name: _reach(rows) for name, rows in grouped(runs, "activation").items()},
        "fit": {key: best[key] for key in ("activation", "n", "seed", "epsilon", "residual")},
    }
    settings = {
        "data": population.kind,
        "input_dim": population.dimension,
        "samples": sizes,
        **families.settings(widths=hidden),
        "steps": steps,
        "learning_rate": learning_rate,
        "newton_steps": newton_steps,
        "seeds": each,
        "device": str(where),
    }
    notes = [f"No N here passes {capacity:,}, where the parameters run out."] * (
        sizes[-1] <= capacity
    )
    if hidden_runs := sum(not row["resolved"] for row in runs):
        notes.append(
            f"In {hidden_runs} of {len(runs)} runs rounding hides λ_min. The constructive fit "
            "leaves out the modes below the floor."
        )
    return Study("memorization", settings, runs, summary, notes, fit)


def _widest(network: nn.Module) -> int:
    return max((len(p) for p in trainable(network) if p.ndim == 2), default=1)


def _around(width: int, parameters: int) -> list[int]:
    marks = [
        width / 2,
        width,
        2 * width,
        *(parameters * r for r in (0.25, 0.5, 0.75, 0.95, 1.1, 2)),
    ]
    return sorted({min(max(round(mark), 1), _MOST_BY_DEFAULT) for mark in marks})


def _measure(run: Case, steps: int, rate: float) -> Row:
    network, x, y = run
    assert y is not None
    require_solver_memory("memorization", y.numel(), 4, torch.float64, x.device)
    kernel = Kernel(network, x)
    row = smallest_columns(min_eigenvalue(kernel))
    delta, row["linear_residual"] = direction(network, x, y, kernel)
    power = float(y.square().mean())
    residuals = {e: math.sqrt(loss_of(doubled(network, delta, e), x, y) / power) for e in EPSILONS}
    row["epsilon"] = min(residuals, key=lambda e: np.nan_to_num(residuals[e], nan=math.inf))
    row["residual"] = residuals[row["epsilon"]]
    train_with_adam(network, x, y, steps, rate)
    row["trained_loss"] = loss = loss_of(network, x, y)
    row["trained_residual"] = math.sqrt(loss / power)
    return row | {residual_column(epsilon): value for epsilon, value in residuals.items()}


def _by_gauss_newton(run: Case, most: int) -> Row:
    """Train a copy of the network, until it fits or no step helps."""
    network, x, y = copy_of(run.network), run.x, run.y
    assert y is not None
    blocks = [(lambda x, y: network(x).reshape(y.shape) - y, Inputs(x, y.reshape(len(x), -1)))]
    optimiser, power = GaussNewton(trainable(network)), float(y.square().mean())
    taken, before, loss = 0, math.inf, loss_of(network, x, y)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "GaussNewton: no step lowers")  # As at a ReLU's kink.
        while taken < most and _FITTED**2 * power < loss < before:
            optimiser.step(blocks, progress=False)
            taken, before, loss = taken + 1, loss, loss_of(network, x, y)
    return {
        "newton_steps": int(most),
        "newton_steps_taken": taken,
        "newton_loss": loss,
        "newton_residual": math.sqrt(loss / power),
    }


def _fit(run: Case, epsilon: float) -> Fit:
    network, x, y = run
    assert y is not None
    wide = doubled(network, direction(network, x, y, Kernel(network, x))[0], epsilon)
    return Fit(wide, x, y, epsilon, float((wide(x).detach() - y).norm() / y.norm()))


def _reach(rows: list[Row]) -> dict[str, int | None]:
    """Return the largest N at which every seed's labels are fitted, for each way of fitting."""
    return {
        way: max(
            (
                n
                for n, own in grouped(rows, "n").items()
                if all(r[column] <= MEMORISED for r in own)
            ),
            default=None,
        )
        for way, column in _WAYS.items()
    }
