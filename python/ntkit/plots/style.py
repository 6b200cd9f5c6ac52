"""Holds the colours, layout and curves that the figures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from ntkit.studies.runs import Row, grouped

# Distinct under the common kinds of colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
GUIDE: dict[str, Any] = {"color": "0.45", "linewidth": 0.9}
# For text from a user, which is not TeX.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def network_label(activation: str, s: object) -> str:
    name = "ReLU" if activation == "relu" else activation
    return f"{name}, s = {s:g}" if isinstance(s, float | int) and s != 1 else name


def shortened(text: str, most: int = 36) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def tidy(axes: Axes) -> None:
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def panels(rows: int, columns: int, title: str) -> tuple[Figure, Any]:
    """Make a titled figure, and return it with its axes as a (rows, columns) array."""
    size = max(4.2 * columns, 6.0), 0.4 + 3.7 * rows
    figure = Figure(figsize=size, dpi=200, layout="constrained")
    figure.suptitle(title, fontsize=10, wrap=False, **VERBATIM)
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        tidy(axes)
    return figure, grid


def curve(axes: Axes, rows: Sequence[Row], x: str, y: str, band: bool = True, **style: Any) -> None:
    """Plot column y against column x: the median over seeds, in a band from the least to the most.

    There is a gap where every value is missing, or zero, which a logarithmic axis cannot show.
    """
    places, spans = [], []
    for place, own in sorted(grouped(rows, x).items()):
        values = [row[y] for row in own if row[y] is not None and 0 < row[y] < np.inf]
        places.append(place)
        spans.append(np.quantile(values, (0, 0.5, 1)) if values else np.full(3, np.nan))
    low, middle, high = np.reshape(spans, (-1, 3)).T
    axes.plot(places, middle, **{"marker": "o", "markersize": 3.5, "linewidth": 1.4, **style})
    if band:
        axes.fill_between(places, low, high, color=style["color"], alpha=0.18, linewidth=0)


def finish(axes: Axes, legend: bool = True, **labels: str) -> None:
    """Label a panel and add its legend. Both axes are logarithmic unless `labels` sets a scale."""
    if not any(np.isfinite(np.asarray(line.get_ydata(), float)).any() for line in axes.lines):
        axes.text(
            0.5, 0.5, "Nothing above zero was resolved.", ha="center", transform=axes.transAxes
        )
        labels |= {"xscale": "linear", "yscale": "linear"}
        axes.set(**labels)
        axes.set(xticks=[], yticks=[])
        return
    axes.set(**{"xscale": "log", "yscale": "log", **labels})
    low, high = axes.get_xlim()
    if axes.get_xscale() == "log" and high < 300 * low:  # The usual labels would overlap.
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    if legend:
        for text in axes.legend(fontsize=8, edgecolor="none").get_texts():
            text.set(usetex=False)
