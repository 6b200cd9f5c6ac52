"""Draws the figure of `ntkit study paper`: our runs, with the published points beside them."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntkit.plots.style import GUIDE, colour, curve, finish, panels
from ntkit.studies import Study
from ntkit.studies.published import STATED_S
from ntkit.studies.runs import Row, grouped

_PUBLISHED: dict[str, Any] = {"marker": "D", "markersize": 6, "fillstyle": "none", "linestyle": ""}
_LAMBDA_MIN = r"$\lambda_{\min}$"


def paper_figure(study: Study, caption: str | None) -> Figure:
    by_part = grouped(study.runs, "part")
    lipschitz = by_part.get("lipschitz", [])
    wanted = [
        (_smallest, "Figure 1: n₁ = 8N", by_part.get("8N")),
        (_smallest, "Figure 2: n₁ = 15N", by_part.get("15N")),
        (_readings, "Figure 1 on other data", by_part.get("data")),
        (_lipschitz, "Figure 3: cosine", [r for r in lipschitz if r["activation"] == "cos"]),
        (_lipschitz, "Figure 4, inset: ReLU", [r for r in lipschitz if r["activation"] == "relu"]),
        (_relu, "Nguyen et al., Figure 1: n₁ = 8N", by_part.get("relu")),
    ]
    shown = [(draw, title, rows) for draw, title, rows in wanted if rows]
    columns = 2 if len(shown) == 4 else min(len(shown), 3)
    source = "2012.11654" if set(by_part) == {"relu"} else "2402.04783"
    title = f"Our runs (lines) and the published points (◇) of arXiv {source}"
    figure, grid = panels(-(-len(shown) // columns), columns, title)
    for axes, (draw, title, rows) in zip(grid.flat, shown, strict=False):
        draw(axes, rows, title)
    for axes in grid.flat[len(shown) :]:
        axes.set_axis_off()
    return figure


def _published(axes: Axes, rows: list[Row], x: str, **style: Any) -> None:
    axes.plot(
        *zip(*{(row[x], row["published"]) for row in rows}, strict=True), **_PUBLISHED, **style
    )


def _ticks(axes: Axes, rows: list[Row], x: str) -> None:
    places = list(grouped(rows, x))
    axes.set_xticks(places, [str(place) for place in places])
    axes.set_xticks([], minor=True)


def _guide(axes: Axes, rows: list[Row], x: str, power: float, label: str) -> None:
    """Draw a power law through the first published point, to compare slopes with."""
    ends = np.array([rows[0][x], max(row[x] for row in rows)])
    axes.plot(ends, rows[0]["published"] * (ends / ends[0]) ** power, "-.", label=label, **GUIDE)


def _smallest(axes: Axes, rows: list[Row], title: str) -> None:
    for name, own in grouped(rows, "series").items():
        is_relu, is_stated = own[0]["activation"] == "relu", own[0]["s"] == STATED_S
        shade = colour(1 if is_relu else 0 if is_stated else 5)
        curve(axes, own, "n", "value", color=shade, label=name + " (as stated)" * is_stated)
    for name, own in grouped(rows, "activation").items():
        label = f"published {'ReLU' if name == 'relu' else name}"
        _published(axes, own, "n", color=colour(1) if name == "relu" else "k", label=label)
    _guide(axes, rows, "n", 1.5, "slope 3/2")
    finish(axes, False, title=title, xlabel="N", ylabel=_LAMBDA_MIN)
    axes.legend(fontsize=7, edgecolor="none", ncols=2, loc="center", bbox_to_anchor=(0.5, 0.36))
    _ticks(axes, rows, "n")


def _each_series(axes: Axes, rows: list[Row], x: str) -> None:
    for index, (name, own) in enumerate(grouped(rows, "series").items()):
        curve(axes, own, x, "value", color=colour(index), label=name)
        _published(axes, own, x, color=colour(index))


def _lipschitz(axes: Axes, rows: list[Row], title: str) -> None:
    _each_series(axes, rows, "width")
    _guide(axes, rows, "width", 0.5, "slope 1/2")
    finish(axes, title=title, xlabel="n₃", ylabel="Lipschitz constant of f₃")
    _ticks(axes, rows, "width")


def _relu(axes: Axes, rows: list[Row], title: str) -> None:
    _each_series(axes, rows, "n")
    finish(axes, title=title, xlabel="N", ylabel=_LAMBDA_MIN, xscale="linear", yscale="linear")
    axes.set_ylim(bottom=0)
    _ticks(axes, rows, "n")


def _readings(axes: Axes, rows: list[Row], title: str) -> None:
    """Show each run over its published value. Data that fitted would put both colours on 1."""
    kinds = list(grouped(rows, "data"))
    for index, (name, own) in enumerate(grouped(rows, "activation").items()):
        ratios = [row["value"] / row["published"] for row in own]
        places = [kinds.index(row["data"]) + 0.2 * index - 0.1 for row in own]
        label = "ReLU" if name == "relu" else f"cos, s = {STATED_S:g}"
        axes.plot(ratios, places, "o", markersize=3.5, color=colour(index), label=label)
    axes.axvline(1, **GUIDE)
    finish(axes, title=title, xlabel=f"our {_LAMBDA_MIN} / the published one", yscale="linear")
    axes.set_yticks(range(len(kinds)), kinds, fontsize=8)
    axes.invert_yaxis()
