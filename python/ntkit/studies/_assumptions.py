"""Measures, layer by layer, the quantities that the theory bounds or assumes."""

from collections.abc import Sequence
from typing import Any

from ntkit.arrays import Array
from ntkit.errors import NTKValueError
from ntkit.kernel.operator import Kernel
from ntkit.networks.factories import Factory
from ntkit.networks.mlp import MLP
from ntkit.progress import ProgressOption
from ntkit.studies.exponents import fit_exponent, left_out_note
from ntkit.studies.families import Families
from ntkit.studies.lipschitz import of_layers, of_output
from ntkit.studies.points import Population
from ntkit.studies.runs import Cache, Case, Device, Row, Study, chosen_device, grouped, seed_list
from ntkit.studies.widening import Widening, layers_of, least_singular_value

QUANTITIES = ("sigma_min", "row_norm_min", "row_norm_mean", "row_norm_max", "lipschitz")


def assumptions(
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
    seeds: int = 3,
    seed: int = 0,
    device: Device = None,
    progress: ProgressOption = None,
    cache: Cache = None,
) -> Study:
    """Measure how each layer's factors and Lipschitz constant grow with one layer's width.

    For each layer k, with features F_k and backprops G_{k+1}, it measures σ_min(F_k), the squared
    row norms of G_{k+1}, and the largest norm of ∂F_k/∂x over the samples. F_0 is the input, and
    the last k is the output itself.

    Args:
        data: `gaussian`, `sphere` (of radius √input_dim), `grid`, or an array of points to draw on.
        samples: The values of N. By default they are 25 to 400, or 100 if `ratio` is a list.
        ratio: The wide layer's width divided by N. A list sweeps the width at one N.
        wide_layer: Which layer is the wide one, where 1 is the first hidden layer.
        input_dim: The points' dimension. By default it is 50, or 2 for a grid.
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
        A `Study` with a row for each run and layer. `summary["exponents"][activation][quantity]`
        has, under each k as a string, an exponent's `value` and its 95% interval, `lower` and
        `upper`. The quantities are `sigma_min`, `row_norm_min`, `row_norm_mean`, `row_norm_max`
        and `lipschitz`.

    >>> from ntkit.studies import assumptions
    >>> study = assumptions(samples=[8, 16, 32], widths=[50], activations="cos", seeds=1)
    >>> round(study.summary["exponents"]["cos"]["sigma_min"]["1"]["value"], 1)
    0.5
    """
    population = Population.of("assumptions", data, input_dim, 50)
    bias = population.needs_bias if bias is None else bias
    families = Families.of("assumptions", activations, s, init, bias, model)
    design = Widening.of(families, population, samples, ratio, wide_layer, widths)
    each, where = seed_list("assumptions", seeds, seed), chosen_device("assumptions", device)
    runs = design.run(_measure, each, where, cache, progress)

    exponents: dict[str, Any] = {}
    notes, square = design.notes(), set()
    for name, rows in grouped(runs, "activation").items():
        exponents[name] = {quantity: {} for quantity in QUANTITIES}
        for k, own in grouped(rows, "layer").items():
            if len({row["n"] > (row["units"] or 0) for row in own}) > 1 or any(
                row["n"] == row["units"] for row in own
            ):
                square.add(k)
            for quantity in QUANTITIES:
                if own[0][quantity] is not None:
                    exponents[name][quantity][str(k)] = fit = fit_exponent(own, quantity)
                    cause = "it is zero, or below rounding"
                    notes += left_out_note(f"{name}, {quantity} of layer {k}", fit, cause)
    notes += [
        f"N meets the width of F_{k}, and σ_min dips where a matrix is square: it is no power law."
        for k in sorted(square)
    ]
    settings = design.settings() | {"seeds": each, "device": str(where)}
    return Study("assumptions", settings, runs, {"exponents": exponents}, notes)


def _measure(run: Case) -> list[Row]:
    layers = layers_of(Kernel(run.network, run.x, outputs="trace"))
    if not layers:
        raise NTKValueError("assumptions: the model has no plain linear layer that is trainable.")
    rows: list[Row] = [
        {
            "name": layer.name.removeprefix("model."),
            "units": layer.features.shape[1],
            "sigma_min": least_singular_value(layer.features)[0],
            "row_norm_min": float(layer.row_norms.min()),
            "row_norm_mean": float(layer.row_norms.mean()),
            "row_norm_max": float(layer.row_norms.max()),
        }
        for layer in layers
    ]
    rows.append(dict.fromkeys(rows[0]) | {"name": "output"})
    if isinstance(run.network, MLP):
        every = range(len(run.network.layers))
        constants: list[float | None] = [1.0, *of_layers(run.network, run.x, every)]
    else:
        constants = [*(None for _ in layers), of_output(run.network, run.x)]
    return [
        {"layer": k, **row, "lipschitz": constant}
        for k, (row, constant) in enumerate(zip(rows, constants, strict=True))
    ]
