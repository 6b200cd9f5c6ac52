"""Measures how λ_min grows with the width of one hidden layer."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ntkit.arrays import Array
from ntkit.kernel.operator import Kernel
from ntkit.networks.expected import CLOSED_FORMS, expected_ntk
from ntkit.networks.factories import Factory
from ntkit.progress import ProgressOption
from ntkit.solvers.smallest import min_eigenvalue
from ntkit.studies.exponents import fit_exponent, left_out_note
from ntkit.studies.families import Families
from ntkit.studies.lines import fit_line
from ntkit.studies.points import Population
from ntkit.studies.runs import (
    Cache,
    Case,
    Device,
    Row,
    Study,
    chosen_device,
    grouped,
    seed_list,
    smallest_columns,
)
from ntkit.studies.widening import Widening, layers_of, least_singular_value


def scaling(
    data: str | Array = "gaussian",
    *,
    samples: int | Sequence[int] | None = None,
    ratio: float | Sequence[float] = 8,
    wide_layer: int = 1,
    input_dim: int | None = None,
    widths: Sequence[int] = (400,),
    activations: str | Sequence[str] = ("cos", "relu"),
    s: float | None = None,
    init: str = "he",
    bias: bool | None = None,
    model: Factory | None = None,
    seeds: int = 5,
    seed: int = 0,
    device: Device = None,
    progress: ProgressOption = None,
    cache: Cache = None,
) -> Study:
    """Measure λ_min as one hidden layer widens, between two bounds that hold for any network.

    For built-in `cos`, `sin` and `relu` networks it also predicts λ_min, as that of `expected_ntk`
    on the same points. λ_min is concave, so the mean kernel's is at least the mean of real ones.

    Args:
        data: `gaussian`, `sphere` (of radius √input_dim), `grid`, or an array of points to draw on.
        samples: The values of N. By default they are 25 to 400, or 100 if `ratio` is a list.
        ratio: The wide layer's width divided by N. A list sweeps the width at one N.
        wide_layer: Which layer is the wide one, where 1 is the first hidden layer.
        input_dim: The points' dimension. By default it is 400, or 2 for a grid.
        widths: The widths of the other hidden layers.
        activations: The built-in activations to compare, by name.
        s: Their frequency, by default as for `MLP`. Beside other activations, ReLU keeps s = 1.
        init: How the weights are drawn: `siren`, `he`, `lecun` or `unit`, as for `MLP`.
        bias: Whether layers have biases. By default they do only on a grid or on given points,
            where x and −x may both occur.
        model: A function that builds your own module, in place of the built-in networks. It must
            take `width`, and also gets `input_dim` and `s` if it has arguments for them.
        seeds: How many times to repeat each run.
        seed: The first seed. The others count up from it.
        device: Where to work. By default that is a GPU, if there is one.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.
        cache: A mapping, such as a `shelve`, that keeps finished runs so that a study can resume.

    Returns:
        A `Study` with a run for each activation, size and seed. `summary["exponents"]` has, by
        activation, the `value` with its 95% interval `lower` and `upper`, and the runs `used` and
        `left_out`. `summary["lines"]` has the fit of a + b · width: its `offset` a and `slope` b,
        the `exponent_at_widest` that it implies, and its `misfit` beside the `power_law_misfit`.
        `summary["predictions"]` has the `least`, `median` and `most` of each run's
        `predicted_lambda_min` over its `lambda_min`. NaN stands for no prediction.

    >>> from ntkit.studies import scaling
    >>> study = scaling(samples=[8, 32], input_dim=20, widths=[20], init="unit", seeds=2)
    >>> study.summary["exponents"]["cos"]["value"] > 0  # λ_min grows with the width.
    True
    """
    population = Population.of("scaling", data, input_dim, 400)
    bias = population.needs_bias if bias is None else bias
    families = Families.of("scaling", activations, s, init, bias, model)
    design = Widening.of(families, population, samples, ratio, wide_layer, widths)
    each, where = seed_list("scaling", seeds, seed), chosen_device("scaling", device)
    runs = design.run(_measure, each, where, cache, progress, partial(_with_prediction, design))

    exponents, lines, predictions, notes = {}, {}, {}, design.notes()
    for name, rows in grouped(runs, "activation").items():
        exponents[name] = fit_exponent(rows, "lambda_min")
        lines[name], predictions[name] = fit_line(rows, "lambda_min"), _prediction_ratios(rows)
        causes = (
            f"λ_min is zero, as {row['reason']}" if row["resolved"] else f"λ_min is {row['reason']}"
            for row in rows
            if row["reason"]
        )
        notes += left_out_note(name, exponents[name], next(causes, ""))
    settings = design.settings() | {"seeds": each, "device": str(where)}
    summary = {"exponents": exponents, "lines": lines, "predictions": predictions}
    return Study("scaling", settings, runs, summary, notes)


def _measure(run: Case) -> list[Row]:
    kernel = Kernel(run.network, run.x, outputs="trace")
    # Schur: λ_min(A ∘ B) ≥ λ_min(A) min diag B. A layer with fewer inputs than N adds nothing.
    lower = sum(
        least_singular_value(layer.features)[1] ** 2 * float(layer.row_norms.min())
        for layer in layers_of(kernel)
        if layer.features.shape[1] >= len(run.x)
    )
    bounds = {"lower_bound": float(lower), "upper_bound": float(kernel.diagonal().min())}
    return [bounds | smallest_columns(min_eigenvalue(kernel))]


def _with_prediction(design: Widening, run: Case, rows: list[Row], **_: object) -> list[Row]:
    """Add the mean kernel's λ_min to a run's row, unless it is there already."""
    (row,), families = rows, design.families
    if "predicted_lambda_min" in row:
        return rows
    name, predicted = row["activation"], math.nan
    if name in CLOSED_FORMS:
        mean = expected_ntk(
            run.x,
            widths=[run.x.shape[1], *design.hidden(row["width"]), 1],
            activation=name,
            s=families.frequencies[name],
            init=families.init,
            bias=families.bias,
        )
        predicted = min_eigenvalue(mean).value
    return [row | {"predicted_lambda_min": predicted}]


def _prediction_ratios(rows: list[Row]) -> dict[str, float]:
    pairs = ((row["predicted_lambda_min"], row["lambda_min"]) for row in rows)
    ratios = [predicted / real for predicted, real in pairs if predicted > 0 and real > 0]
    spread = np.quantile(ratios or [math.nan], (0, 0.5, 1)).tolist()
    return dict(zip(("least", "median", "most"), spread, strict=True))
