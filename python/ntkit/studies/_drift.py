"""Measures how far the kernel moves in real training, and what that does to its prediction."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from ntkit.arrays import Array
from ntkit.errors import NTKValueError, require_count, require_number
from ntkit.kernel.operator import Kernel
from ntkit.networks.factories import Factory
from ntkit.progress import ProgressOption
from ntkit.solvers.eigh import require_solver_memory
from ntkit.solvers.modes import Modes
from ntkit.solvers.smallest import min_eigenvalue
from ntkit.solvers.top import top_eigenpairs
from ntkit.studies.descent import descend, loss_of, trainable
from ntkit.studies.families import Families
from ntkit.studies.points import as_signal
from ntkit.studies.runs import (
    Cache,
    Case,
    Device,
    Row,
    Study,
    chosen_device,
    counts,
    grouped,
    seed_list,
    smallest_columns,
    sweep,
)

_DIVERGED = 1e12  # Times the first loss.


def drift(
    x: Array,
    y: Array,
    *,
    widths: Sequence[int] = (128, 128, 128),
    activations: str | Sequence[str] = ("cos", "relu"),
    s: float | None = None,
    init: str = "siren",
    bias: bool = True,
    model: Factory | None = None,
    steps: int = 1000,
    learning_rate: float | None = None,
    checkpoints: int = 12,
    seeds: int = 3,
    seed: int = 0,
    device: Device = None,
    progress: ProgressOption = None,
    cache: Cache = None,
) -> Study:
    """Train on y by full-batch gradient descent, and follow how the kernel changes.

    At each checkpoint t it measures ‖K_t − K_0‖ / ‖K_0‖ (Frobenius), λ_min, λ_max, and the loss
    beside the one that the initial kernel K_0 predicts.

    Args:
        x: The points, one in each row, best within [−1, 1].
        y: The signal's values at those points.
        widths: The widths of the hidden layers.
        activations: The built-in activations to compare, by name.
        s: Their frequency, by default as for `MLP`. Beside other activations, ReLU keeps s = 1.
        init: How the weights are drawn: `siren`, `he`, `lecun` or `unit`, as for `MLP`.
        bias: Whether layers have biases.
        model: Your own module, or a function that builds one, in place of the built-in networks. A
            function gets `input_dim` and `s` if it has arguments for them.
        steps: The number of training steps.
        learning_rate: The rate of `torch.optim.SGD` on `MSELoss`. By default, each network gets
            half of the largest rate at which its linearisation is stable.
        checkpoints: About how many steps to measure at, evenly spaced in log time, besides 0.
        seeds: How many times to repeat each run.
        seed: The first seed. The others count up from it.
        device: Where to work. By default that is a GPU, if there is one.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.
        cache: A mapping, such as a `shelve`, that keeps finished runs so that a study can resume.

    Returns:
        A `Study` with a row for each run and checkpoint. `summary["final"]` has, by activation, the
        `step`, `kernel_change`, `lambda_min`, `lambda_max`, `loss` and `predicted_loss`. They are
        medians over the seeds, at the last checkpoint that each reached.

    >>> import torch
    >>> from ntkit.studies import drift
    >>> x = torch.linspace(-1, 1, 16)
    >>> study = drift(x, x.square(), widths=[32], steps=10, checkpoints=2, seeds=1)
    >>> [row["step"] for row in study.runs if row["activation"] == "cos"]
    [0, 1, 10]
    """
    where = chosen_device("drift", device)
    points, values = (tensor.to(where) for tensor in as_signal(x, y, "drift"))
    families = Families.of("drift", activations, s, init, bias, model)
    hidden, each = counts("drift", "widths", widths), seed_list("drift", seeds, seed)
    each = each[:1] if isinstance(model, nn.Module) else each  # Nothing would differ between them.
    require_count("drift", "steps", steps)
    require_count("drift", "checkpoints", checkpoints, most=10**6)
    require_number("drift", "learning_rate", 1 if learning_rate is None else learning_rate)
    require_solver_memory("drift", values.numel(), 5, torch.float64, where)
    marks = [0, *sorted({round(mark) for mark in np.geomspace(steps, 1, checkpoints)})]

    def prepare(seed: int, activation: str) -> Case:
        return Case(families.build(activation, seed, points, hidden, values), points, values)

    def measure(run: Case, seed: int, activation: str) -> list[Row]:
        return [
            {"activation": activation, "seed": seed, **row}
            for row in _follow(run, marks, learning_rate)
        ]

    axes: dict[str, Any] = {"seed": each, "activation": families.names}
    runs = sweep("drift", axes, prepare, measure, (marks, learning_rate), cache, progress)

    final, notes = {}, []
    for name, rows in grouped(runs, "activation").items():
        last = [own[-1] for own in grouped(rows, "seed").values()]
        columns = ("step", "kernel_change", "lambda_min", "lambda_max", "loss", "predicted_loss")
        final[name] = {c: float(np.median([row[c] for row in last])) for c in columns}
        if stopped := sum(row["step"] < steps for row in last):
            notes.append(
                f"{name}: training diverged for {stopped} of {len(last)} seeds, whose rows end "
                "there. Lower learning_rate."
            )
    if hidden_rows := sum(not row["resolved"] for row in runs):
        notes.append(f"At {hidden_rows} of {len(runs)} checkpoints, rounding hides λ_min.")
    settings = {
        "n": len(points),
        "input_dim": points.shape[1],
        **families.settings(widths=hidden),
        "steps": steps,
        "learning_rate": learning_rate,
        "checkpoints": marks,
        "seeds": each,
        "device": str(where),
    }
    return Study("drift", settings, runs, {"final": final}, notes)


def _follow(run: Case, marks: list[int], rate: float | None) -> Iterator[Row]:
    network, x, y = run
    assert y is not None
    first = Kernel(network, x).dense()
    modes, rows = Modes.of(first, 0.0), len(first)
    if modes.values[-1] == 0:
        raise NTKValueError("drift: the kernel is zero, so the network cannot learn.")
    rate = rows / float(2 * modes.values[-1]) if rate is None else rate
    # A step leaves this share of the residual along each mode.
    kept = 1 - 2 * rate / rows * modes.values
    residual = modes.vectors.T @ (y - network(x).detach()).flatten()
    del modes

    def look(step: int, loss: float) -> Row:
        kernel = Kernel(network, x)
        predicted = float((kept**step * residual).square().mean())
        return {
            "step": step,
            "learning_rate": rate,
            "loss": loss,
            "predicted_loss": predicted if math.isfinite(predicted) else math.nan,
            "kernel_change": float(kernel.dense().sub_(first).norm() / first.norm()),
            "lambda_max": float(top_eigenpairs(kernel, 1).values[0]),
            **smallest_columns(min_eigenvalue(kernel)),
        }

    start = loss_of(network, x, y)
    yield look(0, start)
    for step in descend(network, x, y, torch.optim.SGD(trainable(network), rate), marks[-1]):
        if step in marks:
            if not (loss := loss_of(network, x, y)) <= _DIVERGED * start:
                return
            yield look(step, loss)
