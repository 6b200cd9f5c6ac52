"""Draws the figures of `ntkit study`, with a function for each. `caption` names the user's file."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntkit.plots.style import GUIDE, colour, curve, finish, network_label, panels, shortened
from ntkit.studies import Study
from ntkit.studies._frequency import response_column
from ntkit.studies._memorization import EPSILONS, residual_column
from ntkit.studies.runs import Row, grouped

_LAMBDA_MIN, _WIDTH = r"$\lambda_{\min}$", "width of the wide layer"
_THIN: dict[str, Any] = {"band": False, "marker": "", "linewidth": 1.1}


def _families(study: Study) -> Iterator[tuple[str, str, str, list[Row]]]:
    """Yield the name, legend label, colour and runs of each network that the study compares."""
    frequencies = study.settings["s"]
    for index, (name, rows) in enumerate(grouped(study.runs, "activation").items()):
        s = frequencies[name] if isinstance(frequencies, dict) else None
        yield name, network_label(name, s), colour(index), rows


def _title(study: Study, caption: str | None) -> str:
    settings = study.settings
    parts = [shortened(caption) if caption else f"{settings['data']} data"]
    parts.append(f"d = {settings['input_dim']}")
    if "n" in settings or len(settings["samples"]) == 1:
        parts.append(f"N = {settings.get('n') or settings['samples'][0]}")
    elif "ratio" in settings:
        parts.append(f"width = {settings['ratio'][0]:g} N")
    if "widths" in settings:
        hidden = [str(width) for width in settings["widths"]]
        if "wide_layer" in settings:
            hidden.insert(settings["wide_layer"] - 1, "wide")
        parts += [f"layers {shortened('-'.join(hidden), 24)}", f"{settings['init']} weights"]
    return ", ".join(parts)


def _slope(fit: dict[str, Any]) -> str:
    if math.isnan(fit["value"]):
        return "no slope"
    interval = "" if math.isnan(fit["lower"]) else f" [{fit['lower']:.2f}, {fit['upper']:.2f}]"
    return f"slope {fit['value']:.2f}{interval}"


def scaling(study: Study, caption: str | None) -> Figure:
    families = list(_families(study))
    figure, grid = panels(1, len(families), _title(study, caption))
    for axes, (name, label, own, rows) in zip(grid.flat, families, strict=True):
        fit = study.summary["exponents"][name]
        curve(axes, rows, "width", "lambda_min", color=own, label=f"{_LAMBDA_MIN}, {_slope(fit)}")
        if any(row["predicted_lambda_min"] > 0 for row in rows):
            style: dict[str, Any] = {"marker": "x", "markersize": 6, "linestyle": "", "color": "k"}
            meaning = "predicted by the mean kernel"
            curve(axes, rows, "width", "predicted_lambda_min", False, label=meaning, **style)
        _fitted_line(axes, rows, study.summary["lines"][name])
        bounds = {
            "upper_bound": ("--", "above: least diagonal entry"),
            "lower_bound": (":", "below: sum over layers"),
        }
        for column, (dashes, meaning) in bounds.items():
            curve(axes, rows, "width", column, color=own, linestyle=dashes, label=meaning, **_THIN)
        if hidden := [row for row in rows if not row["resolved"]]:
            marks = [[row[key] for row in hidden] for key in ("width", "lambda_min_upper")]
            axes.plot(*marks, "v", color=own, fillstyle="none", label="unresolved: at most")
        _reference_slopes(axes, [row for row in rows if row["lambda_min"] > 0])
        left_out = f" ({fit['left_out']} of {len(rows)} runs left out)" * (fit["left_out"] > 0)
        finish(axes, title=label + left_out, xlabel=_WIDTH, ylabel=_LAMBDA_MIN)
    return figure


def _fitted_line(axes: Axes, rows: list[Row], line: dict[str, float]) -> None:
    if not math.isnan(line["slope"]):
        measured = [row["width"] for row in rows if row["lambda_min"] > 0]
        widths = np.geomspace(min(measured), max(measured), 50)
        values = line["offset"] + line["slope"] * widths
        sign = "−" if line["slope"] < 0 else "+"
        label = f"fit: {line['offset']:.3g} {sign} {abs(line['slope']):.3g} n"
        axes.plot(widths, np.where(values > 0, values, np.nan), "k", linewidth=0.8, label=label)


def _reference_slopes(axes: Axes, rows: list[Row]) -> None:
    by_width = grouped(rows, "width")
    if len(by_width) > 1:
        ends = np.array([min(by_width), max(by_width)])
        start = np.median([row["lambda_min"] for row in by_width[ends[0]]])
        for power, label, dashes in ((1, "slope 1", "-"), (1.5, "slope 3/2", "-.")):
            axes.plot(ends, start * (ends / ends[0]) ** power, dashes, label=label, **GUIDE)


def assumptions(study: Study, caption: str | None) -> Figure:
    families = list(_families(study))
    figure, grid = panels(len(families), 3, _title(study, caption))
    shown = {
        "sigma_min": r"$\sigma_{\min}(F_k)$",
        "row_norm_mean": r"mean $\|(G_{k+1})_i\|^2$",
        "lipschitz": r"$\max_i \|\partial F_k / \partial x_i\|$",
    }
    for line, (name, label, _, rows) in zip(grid, families, strict=True):
        for axes, (quantity, meaning) in zip(line, shown.items(), strict=True):
            fits = study.summary["exponents"][name][quantity]
            for k, own in grouped(rows, "layer").items():
                if str(k) in fits:
                    legend = f"k = {k}, {_slope(fits[str(k)])}"
                    curve(axes, own, "width", quantity, color=colour(k), label=legend)
            finish(axes, title=label, xlabel=_WIDTH, ylabel=meaning)
    return figure


def memorization(study: Study, caption: str | None) -> Figure:
    figure, ((bottom, fitted, steps),) = panels(1, 3, _title(study, caption))
    n = study.summary["fit"]["n"]
    for _, label, own, rows in _families(study):
        curve(bottom, rows, "n", "lambda_min", color=own, label=label)
        curve(fitted, rows, "n", "residual", color=own, label=f"{label}: constructed")
        for column, way, dashes, marker in (
            ("trained_residual", "Adam", "--", "s"),
            ("newton_residual", "Gauss-Newton", ":", "^"),
        ):
            style: dict[str, Any] = {"linestyle": dashes, "marker": marker, "color": own}
            curve(fitted, rows, "n", column, band=False, label=f"{label}: {way}", **style)
        by_epsilon = [
            {"epsilon": epsilon, "residual": row[residual_column(epsilon)]}
            for row in grouped(rows, "n")[n]
            for epsilon in EPSILONS
        ]
        curve(steps, by_epsilon, "epsilon", "residual", color=own, label=label)
    for axes, title, measure in (
        (bottom, "The kernel", _LAMBDA_MIN),
        (fitted, "Fitting random labels", "relative residual"),
    ):
        if any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
            for key, dashes, mark in (
                ("width", ":", "width"),
                ("capacity", "-.", "parameters / outputs"),
            ):
                axes.axvline(study.summary[key], linestyle=dashes, label=f"N = {mark}", **GUIDE)
        finish(axes, title=title, xlabel="N", ylabel=measure)
    finish(
        steps, title=f"The double-width network, N = {n}", xlabel="ε", ylabel="relative residual"
    )
    return figure


def frequency(study: Study, caption: str | None) -> Figure:
    families = list(_families(study))
    figure, grid = panels(len(families), 3, _title(study, caption))
    for (error, condition, waves), (name, label, own, rows) in zip(grid, families, strict=True):
        curve(error, rows, "s", "predicted_error", color=own, label="predicted by the kernel")
        if study.settings["train"]:
            curve(error, rows, "s", "trained_error", color="0.15", marker="s", label="trained")
        if study.settings["trials"]:
            marks: dict[str, Any] = {"marker": "*", "markersize": 9, "linestyle": "", "zorder": 3}
            curve(error, rows, "s", "trial_error", False, color=colour(4), label="trials", **marks)
        s = study.summary["recommended"][name]["s"]
        error.axvline(s, linestyle=":", label=f"recommended: s = {s:g}", **GUIDE)
        finish(error, title=f"{label}: held-out error", xlabel="s", ylabel="share of the variance")

        curve(condition, rows, "s", "condition_number", color=own, label="resolved")
        least = [
            {"s": row["s"], "least": row["lambda_max"] / row["lambda_min_upper"]}
            for row in rows
            if not row["resolved"]
        ]
        if least:
            style: dict[str, Any] = {"marker": "^", "fillstyle": "none", "linestyle": ""}
            curve(condition, least, "s", "least", False, color=own, label="at least", **style)
        finish(condition, title="Conditioning", xlabel="s", ylabel="condition number")
        _responses(waves, study, rows)
    return figure


def _responses(axes: Axes, study: Study, rows: list[Row]) -> None:
    cycles, by_s = study.summary["cycles"][1:], grouped(rows, "s")
    shades = colormaps["viridis"](np.linspace(0, 0.9, len(by_s)))
    for shade, (s, own) in zip(shades, by_s.items(), strict=True):
        shares = [
            {"cycles": k, "share": row[response_column(k)] / row["lambda_max"]}
            for row in own
            for k in cycles
        ]
        curve(axes, shares, "cycles", "share", color=shade, label=f"s = {s:g}", **_THIN)
    power = np.array(study.summary["power"][1:])
    axes.plot(cycles, power / (power.max() or 1), "k--", linewidth=1, label="the signal's power")
    measure = r"response / $\lambda_{\max}$"
    finish(axes, False, title="Spectral bias", xlabel="cycles across the signal", ylabel=measure)
    axes.legend(fontsize=6.5, edgecolor="none", ncols=2)


def drift(study: Study, caption: str | None) -> Figure:
    figure, ((change, ends, loss),) = panels(1, 3, _title(study, caption))
    for _, label, own, rows in _families(study):
        curve(change, rows, "step", "kernel_change", color=own, label=label)
        for axes, column, meaning, dashes in (
            (ends, "lambda_max", r"$\lambda_{\max}$", "-"),
            (ends, "lambda_min", _LAMBDA_MIN, "--"),
            (loss, "loss", "real", "-"),
            (loss, "predicted_loss", "predicted", "--"),
        ):
            style: dict[str, Any] = {"linestyle": dashes, "marker": "o" if dashes == "-" else "x"}
            curve(axes, rows, "step", column, color=own, label=f"{label}: {meaning}", **style)
    for axes, title, measure in (
        (change, "The kernel's change", r"$\|K_t - K_0\|_F \,/\, \|K_0\|_F$"),
        (ends, "The ends of its spectrum", "eigenvalue"),
        (loss, "The loss", "mean squared error"),
    ):
        finish(axes, title=title, xlabel="step", ylabel=measure, xscale="linear")
        axes.set_xscale("symlog", linthresh=1, linscale=0.4)
        axes.set_xlim(-0.2, 1.3 * study.settings["steps"])
    return figure
