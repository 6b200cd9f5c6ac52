"""Draws the figure of `ntkit spectrum`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from numpy.typing import NDArray

from ntkit.io.signals import Signal
from ntkit.plots.style import COLOURS, VERBATIM, network_label, shortened, tidy
from ntkit.solvers.curves import draw_decay, draw_energy
from ntkit.studies.spectrum import Curve


def spectrum_figure(curves: Sequence[Curve], signal: Signal, title: str, caption: str) -> Figure:
    layout = ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.06)
    figure = Figure(figsize=(11.5, 5.2 + 1.25 * len(curves)), dpi=120, layout=layout)
    figure.suptitle(title, fontsize=13, **VERBATIM)
    heights = (4.2, 0.5 + 1.25 * len(curves))
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=heights)[:, 0]
    left, right = top.subplots(1, 2)
    for axes in (left, right):
        tidy(axes)
    _draw_eigenvalues(left, curves)
    _draw_energy(right, curves, signal)
    _draw_modes(bottom, curves, signal, caption)
    return figure


def _label(curve: Curve) -> str:
    return network_label(curve.activation, curve.s)


def _noun(signal: Signal) -> str:
    return "picture" if len(signal.shape or ()) == 2 else "signal"


def _draw_eigenvalues(axes: Axes, curves: Sequence[Curve]) -> None:
    count, rows = max(len(curve.values) for curve in curves), curves[0].rows
    for curve, colour in zip(curves, COLOURS, strict=False):
        known = curve.values, curve.lower, curve.upper
        shown = int((curve.values > curve.floor).sum())  # The rest are noise.
        draw_decay(axes, *(each[:shown] for each in known), color=colour, label=_label(curve))
        if hidden := len(curve.values) - shown:
            label = f"its rounding floor, with {hidden:,} below"
            ends = (1, len(curve.values))
            axes.plot(ends, [curve.floor] * 2, color=colour, linestyle=":", label=label)
    title = "Eigenvalues" if count == rows else f"The {count:,} largest of {rows:,} eigenvalues"
    axes.set(title=f"{title}, with bounds", xscale="log", yscale="log")
    axes.set_xlim(0.8, 1.25 * count)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 0.08), edgecolor="none")


def _draw_energy(axes: Axes, curves: Sequence[Curve], signal: Signal) -> None:
    axes.set_title(f"The {_noun(signal)}'s energy, by eigenvalue")
    if curves[0].energy is None:
        cause = "There is no --target." if signal.y is None else f"The {_noun(signal)} is flat."
        axes.text(0.5, 0.5, cause, ha="center", transform=axes.transAxes)
        axes.set_axis_off()
        return
    for curve, colour in zip(curves, COLOURS, strict=False):
        assert curve.energy is not None
        shown, largest = curve.values > curve.floor, curve.values[0]
        energy = curve.energy[shown]
        draw_energy(axes, curve.values[shown], energy, color=colour, label=_label(curve))
        bounds = curve.lower[shown] / largest, curve.upper[shown] / largest
        axes.fill_betweenx(energy.cumsum(), *bounds, step="pre", color=colour, alpha=0.25, lw=0)
    axes.set_ylabel("share of variance at this eigenvalue or above")
    axes.legend(loc="lower right", edgecolor="none")


def _draw_modes(panel: SubFigure, curves: Sequence[Curve], signal: Signal, caption: str) -> None:
    left, right = panel.subfigures(1, 2, squeeze=False, width_ratios=(1, 3.8))[0]
    left.suptitle("The points" if signal.y is None else f"The {_noun(signal)}")
    axes = left.subplots()
    values = np.zeros(len(signal.x)) if signal.y is None else signal.y[:, 0]
    _draw_values(axes, signal, values, cmap="gray" if signal.shape else "viridis")
    axes.set_xlabel(shortened(caption), fontsize=8, **VERBATIM)

    right.suptitle("Top eigenvectors")
    rows = right.subplots(len(curves), len(curves[0].modes), squeeze=False)
    for row, curve, colour in zip(rows, curves, COLOURS, strict=False):
        row[0].set_ylabel(_label(curve), color=colour)
        for axes, mode, value in zip(row, curve.modes, curve.values, strict=False):
            reach = np.abs(mode).max()
            _draw_values(axes, signal, mode, cmap="RdBu_r", vmin=-reach, vmax=reach)
            axes.set_xlabel(f"λ = {value:.3g}" if value > curve.floor else "noise", fontsize=8)


def _draw_values(axes: Axes, signal: Signal, values: NDArray[np.float64], **colours: Any) -> None:
    """Draw one value for each point: as a picture, a curve, or dots on the first two axes."""
    if signal.shape and len(signal.shape) == 2:
        axes.imshow(values.reshape(signal.shape), interpolation="nearest", **colours)
    elif signal.x.shape[1] == 1:
        order = signal.x[:, 0].argsort()
        axes.plot(signal.x[order, 0], values[order], color="0.2", linewidth=0.7)
    else:
        size = float(np.clip(3000 / len(values), 1, 16))
        axes.scatter(signal.x[:, 0], signal.x[:, 1], c=values, s=size, linewidths=0, **colours)
    axes.set(xticks=[], yticks=[])
