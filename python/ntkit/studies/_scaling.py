"""Measures how λ_min grows with the width of one hidden layer."""

from collections.abc import Sequence

from ntkit.arrays import Array
from ntkit.kernel.operator import Kernel
from ntkit.networks.factories import Factory
from ntkit.progress import ProgressOption
from ntkit.solvers.smallest import min_eigenvalue
from ntkit.studies.exponents import fit_exponent, left_out_note
from ntkit.studies.families import Families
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

    Args:
        data: `gaussian`, `sphere` (of radius √input_dim), `grid`, or points to draw from.
        samples: The values of N. By default 25 to 400; or 100, if `ratio` is a list.
        ratio: The wide layer's width over N. A list sweeps the width at one N.
        wide_layer: Its place; 1 is the first hidden layer.
        input_dim: By default 400, or 2 for a grid.
        widths: Of the other hidden layers.
        bias: By default, only on a grid or on given points, where x and −x may both occur.

    Returns:
        A run for each activation, size and seed. `summary["exponents"]` has, by activation, the
        `value` with its 95% interval `lower` and `upper`, and the runs `used` and `left_out`.
    """
    population = Population.of("scaling", data, input_dim, 400)
    bias = population.needs_bias if bias is None else bias
    families = Families.of("scaling", activations, s, init, bias, model)
    design = Widening.of(families, population, samples, ratio, wide_layer, widths)
    each, where = seed_list("scaling", seeds, seed), chosen_device("scaling", device)
    runs = design.run(_measure, each, where, cache, progress)

    exponents, notes = {}, design.notes()
    for name, rows in grouped(runs, "activation").items():
        exponents[name] = fit_exponent(rows, "lambda_min")
        causes = (
            f"λ_min is zero, as {row['reason']}" if row["resolved"] else f"λ_min is {row['reason']}"
            for row in rows
            if row["reason"]
        )
        notes += left_out_note(name, exponents[name], next(causes, ""))
    settings = design.settings() | {"seeds": each, "device": str(where)}
    return Study("scaling", settings, runs, {"exponents": exponents}, notes)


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
