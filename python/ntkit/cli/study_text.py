"""Formats a study's summary as the table that `ntkit study` prints."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ntkit.io.results import aligned
from ntkit.studies import Study

Lines = Iterator[Sequence[str]]


def table(study: Study, files: Sequence[Path]) -> str:
    lines = {
        "paper": _paper,
        "scaling": _scaling,
        "assumptions": _assumptions,
        "memorization": _memorization,
        "frequency": _frequency,
        "drift": _drift,
    }[study.name](study.summary)
    notes = [f"note: {note}" for note in study.notes]
    return "\n".join([aligned(list(lines)), *notes, f"wrote {', '.join(map(str, files))}"])


def _number(value: float | None) -> str:
    return "-" if value is None or math.isnan(value) else f"{value:.4g}"


def _exponent(fit: dict[str, Any] | None) -> str:
    if fit is None or math.isnan(fit["value"]):
        return "-"
    bounds = (
        "no interval" if math.isnan(fit["lower"]) else f"{fit['lower']:.2f}, {fit['upper']:.2f}"
    )
    return f"{fit['value']:.2f} [{bounds}]"


def _known(template: str, values: dict[str, float]) -> str:
    """Fill the template, or give a dash if a value that it shows is NaN."""
    missing = any(math.isnan(value) and f"{{{key}:" in template for key, value in values.items())
    return "-" if missing else template.format(**values)


def _scaling(summary: dict[str, Any]) -> Lines:
    more = "a + b n", "misfit: line, power law", "predicted / measured"
    yield "activation", "exponent of λ_min [95%]", "runs used", *more
    for name, fit in summary["exponents"].items():
        line, ratios = summary["lines"][name], summary["predictions"][name]
        yield (
            name,
            _exponent(fit),
            f"{fit['used']} of {fit['used'] + fit['left_out']}",
            _known("{offset:.4g} {slope:+.4g} n", line),
            _known("{misfit:.1%}, {power_law_misfit:.1%}", line),
            _known("{least:.2f} to {most:.2f}", ratios),
        )


def _paper(summary: dict[str, Any]) -> Lines:
    yield "part", "series", "N", "width", "published", "our mean", "over the seeds", "ratio"
    for point in summary["points"]:
        yield (
            point["part"],
            point["series"],
            *(_grouped_digits(point[key]) for key in ("n", "width", "published", "mean")),
            f"{_grouped_digits(point['least'])} to {_grouped_digits(point['most'])}",
            f"{point['ratio']:.3g}",
        )


def _grouped_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else _number(value)


def _assumptions(summary: dict[str, Any]) -> Lines:
    yield "exponents [95%]", "k", "σ_min(F_k)", "mean ‖(G_k+1)_i‖²", "Lipschitz constant"
    for name, fits in summary["exponents"].items():
        shown = [fits[quantity] for quantity in ("sigma_min", "row_norm_mean", "lipschitz")]
        for k in sorted({k for layers in shown for k in layers}, key=int):
            yield name, k, *(_exponent(layers.get(k)) for layers in shown)


def _memorization(summary: dict[str, Any]) -> Lines:
    yield (
        f"largest N fitted to 1%, with {summary['parameters']:,} parameters",
        "constructed",
        "Adam",
        "Gauss-Newton",
    )
    for name, reach in summary["memorised"].items():
        yield name, *(_number(reach[way]) for way in ("constructed", "trained", "newton"))


def _by_activation(results: dict[str, dict[str, float]], corner: str) -> Lines:
    yield corner, *results
    for key in next(iter(results.values())):
        yield key.replace("_", " "), *(_number(result[key]) for result in results.values())


def _frequency(summary: dict[str, Any]) -> Lines:
    return _by_activation(summary["recommended"], "recommended")


def _drift(summary: dict[str, Any]) -> Lines:
    return _by_activation(summary["final"], "at the end")
