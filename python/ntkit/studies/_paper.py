"""Repeats the experiments of the paper that ntkit tests, and compares each published point."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit import __version__
from ntkit.errors import NTKValueError, require_choice, require_count
from ntkit.kernel.function import ntk
from ntkit.networks.mlp import MLP
from ntkit.progress import ProgressOption, reporting
from ntkit.solvers.smallest import min_eigenvalue
from ntkit.studies.exponents import fit_exponent
from ntkit.studies.lines import fit_line
from ntkit.studies.lipschitz import of_layers
from ntkit.studies.points import Population
from ntkit.studies.published import OTHER_S, PARTS, STATED_S, Point, points_of
from ntkit.studies.runs import Cache, Device, Row, Study, chosen_device, grouped, seed_list


def paper(
    *,
    parts: str | Sequence[str] = PARTS,
    max_width: int | None = None,
    seeds: int = 3,
    seed: int = 0,
    device: Device = None,
    progress: ProgressOption = None,
    cache: Cache = None,
) -> Study:
    """Measure the points that Saratchandran, Chng and Lucey plot in arXiv 2402.04783.

    The networks and sizes are the paper's, so this study takes no network and no data.

    Args:
        parts: Which experiments to run. `8N` and `15N` are Figures 1 and 2, of λ_min, with cosine
            at the stated s = 5 and also at s = 3. `lipschitz` is Figures 3 and 4. `relu` is
            Figure 1, right, of Nguyen, Mondelli and Montúfar, arXiv 2012.11654. `data` repeats two
            points of Figure 1 on other distributions, as the paper names none.
        max_width: Points whose widened layer is wider than this are left out, to save time.
        seeds: How many times to repeat each run.
        seed: The first seed. The others count up from it.
        device: Where to work. By default that is a GPU, if there is one.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.
        cache: A mapping, such as a `shelve`, that keeps finished runs so that a study can resume.

    Returns:
        A `Study` with a run for each point and seed, with its `value` beside the `published` one.
        `summary["points"]` has each point's `mean`, `least` and `most` over the seeds, and the
        `ratio` of that mean to the published value. `summary["series"]` has each curve's range of
        ratios, and the `exponent` and `line` fitted to our values and to the published ones.

    >>> from ntkit.studies import paper
    >>> study = paper(parts="lipschitz", max_width=64, seeds=1)
    >>> [point["published"] for point in study.summary["points"]]
    [107800, 106700, 3.998, 3.643]
    """
    names, points = _chosen(parts, max_width)
    each, where = seed_list("paper", seeds, seed), chosen_device("paper", device)
    known: Any = {} if cache is None else cache
    runs, done, total = [], 0.0, len(each) * sum(map(_cost, points))
    with reporting(progress, "paper") as report, torch.inference_mode(False), torch.enable_grad():
        for own_seed in each:
            for point in points:
                if report:
                    report(done / total)
                # The settings fix the network and the data, so a finished run is not even built.
                setting = (point.quantity, point.activation, point.s, point.data, point.n)
                key = repr(("paper", __version__, *setting, point.layers, own_seed))
                if key not in known:
                    known[key] = [{"value": _measure(point, own_seed, where)}]
                runs.append(_described(point) | {"seed": own_seed} | known[key][0])
                done += _cost(point)

    settings = {
        "parts": names,
        "max_width": max_width,
        "init": "he",
        "bias": False,
        "seeds": each,
        "device": str(where),
    }
    return Study("paper", settings, runs, _summary(runs), _notes(names, runs))


def _chosen(parts: object, max_width: int | None) -> tuple[list[str], list[Point]]:
    """Check the arguments, and return the parts' names and their points."""
    given = list(parts) if isinstance(parts, Iterable) and not isinstance(parts, str) else [parts]
    for name in given or [""]:
        require_choice("paper", "each of parts", name, PARTS)
    if max_width is not None:
        require_count("paper", "max_width", max_width)
    names = [name for name in PARTS if name in given]
    points = [point for name in names for point in points_of(name)]
    if not (kept := [point for point in points if point.width <= (max_width or math.inf)]):
        raise NTKValueError(
            f"paper: max_width is {max_width:,}, and the narrowest point of these parts has "
            f"{min(point.width for point in points):,} units."
        )
    return names, kept


def _cost(point: Point) -> float:
    """Estimate a run's multiplications, so that the progress bar moves evenly."""
    each = 2 * 64 * 64 if point.quantity == "lipschitz" else point.n + 3 * point.layers[0]
    return point.n * point.width * each


def draw(point: Point, seed: int) -> Tensor:
    """Draw a run's data. Gaussian and sphere points are those that `scaling` draws."""
    dimension = point.layers[0]
    if point.data.endswith("cube"):
        generator = np.random.default_rng([point.n, seed, point.width])
        reach = math.sqrt(3) if point.data == "unit-variance cube" else 1.0
        low = 0.0 if point.data == "positive cube" else -reach
        return torch.from_numpy(generator.uniform(low, reach, (point.n, dimension)))
    x = Population(point.data.removeprefix("unit "), dimension).draw(point.n, seed, point.width)
    return x / math.sqrt(dimension) if point.data == "unit sphere" else x


def _measure(point: Point, seed: int, device: torch.device) -> float:
    x = draw(point, seed).to(device)
    net = MLP([*point.layers, 1], point.activation, point.s, "he", False, seed, torch.float64)
    if point.quantity == "lipschitz":  # Of the last hidden layer, which the paper calls f₃.
        return of_layers(net.to(device), x, range(2, 3))[0]
    # These kernels are far from singular, so the costly bound on the factors' rounding is skipped.
    return min_eigenvalue(ntk(net.to(device), x)).value


def _described(point: Point) -> Row:
    return {
        "part": point.part,
        "series": point.series,
        "quantity": point.quantity,
        "activation": point.activation,
        "s": point.s,
        "data": point.data,
        "input_dim": point.layers[0],
        "n": point.n,
        "width": point.width,
        "published": point.published,
    }


def _summary(runs: list[Row]) -> dict[str, list[Row]]:
    points, series = [], []
    for part, in_part in grouped(runs, "part").items():
        for name, rows in grouped(in_part, "series").items():
            own = [_over_seeds(at_width) for at_width in grouped(rows, "width").values()]
            ratios = [point["ratio"] for point in own]
            points += own
            series.append(
                {
                    "part": part,
                    "series": name,
                    "least_ratio": float(np.min(ratios)),
                    "most_ratio": float(np.max(ratios)),
                    "exponent": fit_exponent(rows, "value"),
                    "published_exponent": fit_exponent(own, "published"),
                    "line": fit_line(rows, "value"),
                    "published_line": fit_line(own, "published"),
                }
            )
    return {"points": points, "series": series}


def _over_seeds(rows: list[Row]) -> Row:
    values = np.array([row["value"] for row in rows])
    point = {key: value for key, value in rows[0].items() if key not in ("seed", "value")}
    spread = {"mean": values.mean(), "least": values.min(), "most": values.max()}
    spread["ratio"] = spread["mean"] / point["published"]
    return point | {key: float(value) for key, value in spread.items()}


def _notes(names: list[str], runs: list[Row]) -> list[str]:
    present, notes = set(grouped(runs, "part")), []
    if present & {"8N", "15N"}:
        notes.append(
            f"For Figures 1 and 2 the paper states s = {STATED_S:g} and names no data. The data "
            f"here is standard normal, and s = {OTHER_S:g} is our addition."
        )
    if "lipschitz" in present:
        notes.append("For Figures 3 and 4 the paper names no weights. They are He's here.")
    return notes + [
        f"max_width leaves no point of {name}." for name in names if name not in present
    ]
