"""The figure of `ntkit bench`."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ntkit.plots.style import GUIDE, colour, panels
from ntkit.studies.runs import Row, grouped


def roofline(rows: Sequence[Row], bandwidth: float, title: str) -> Figure:
    """Useful operations a second, against those for each byte that must be written."""
    by_dtype = grouped(rows, "dtype")
    figure, grid = panels(1, len(by_dtype), title)
    figure.set_size_inches(2.4 + 4.4 * len(by_dtype), 4.6)
    timed = [row for row in rows if row["seconds"]]
    markers = dict(zip(grouped(rows, "shape"), cycle("os^vDP*X<>")))
    colours = {method: colour(i) for i, method in enumerate(grouped(timed, "method"))}
    for axes, (dtype, own) in zip(grid.flat, by_dtype.items(), strict=True):
        peak = float(np.median([row["gemm_rate"] for row in own]))
        intensities = [row["operations"] / row["bytes"] for row in own] + [peak / bandwidth]
        line = np.geomspace(min(intensities) / 2, max(intensities) * 2, 200)
        axes.plot(line, np.minimum(peak, bandwidth * line) / 1e9, **GUIDE)
        for row in (row for row in own if row["seconds"]):
            place = row["operations"] / row["bytes"], row["operations"] / row["seconds"] / 1e9
            axes.plot(*place, markers[row["shape"]], color=colours[row["method"]])
        axes.set(xscale="log", yscale="log", xlabel="operations per byte", ylabel="useful GFLOP/s")
        axes.set_title(f"{dtype}: GEMM at {peak / 1e9:,.0f} GFLOP/s")
    keys = [Line2D([], [], color=own, linewidth=4, label=method) for method, own in colours.items()]
    keys += [
        Line2D([], [], color="0.3", marker=marker, linestyle="", label=shape)
        for shape, marker in markers.items()
    ]
    figure.legend(handles=keys, loc="outside right center", fontsize=8, edgecolor="none")
    return figure
