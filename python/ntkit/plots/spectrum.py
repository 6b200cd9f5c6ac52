"""Draws the figure of `ntkit spectrum`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from ntkit.io.signals import Signal
from ntkit.plots.style import COLOURS, VERBATIM, network_label, shortened, tidy
from ntkit.studies.spectrum import Spectrum

_MOST_MODES = 8


def spectrum_figure(
    spectra: Sequence[Spectrum], signal: Signal, title: str, caption: str
) -> Figure:
    layout = ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.06)
    figure = Figure(figsize=(11.5, 5.2 + 1.25 * len(spectra)), dpi=120, layout=layout)
    figure.suptitle(title, fontsize=13, **VERBATIM)
    heights = (4.2, 0.5 + 1.25 * len(spectra))
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=heights)[:, 0]
    left, right = top.subplots(1, 2)
    for axes in (left, right):
        tidy(axes)
    _draw_eigenvalues(left, spectra)
    _draw_energy(right, spectra, signal)
    _draw_modes(bottom, spectra, signal, caption)
    return figure


def _label(spectrum: Spectrum) -> str:
    return network_label(spectrum.activation, spectrum.s)


def _noun(signal: Signal) -> str:
    return "picture" if len(signal.shape or ()) == 2 else "signal"


def _resolved(spectrum: Spectrum) -> NDArray[np.float64]:
    """Return the eigenvalues above the rounding floor, descending. The rest are noise."""
    return spectrum.eigenvalues[spectrum.eigenvalues > spectrum.floor][::-1]


def _draw_eigenvalues(axes: Axes, spectra: Sequence[Spectrum]) -> None:
    axes.set(title="Eigenvalues", xlabel="rank", ylabel="eigenvalue", xscale="log", yscale="log")
    for spectrum, colour in zip(spectra, COLOURS, strict=False):
        values = _resolved(spectrum)
        ranks = np.arange(1, len(values) + 1)
        marker = "." if len(values) <= 64 else ""
        axes.plot(ranks, values, color=colour, marker=marker, label=_label(spectrum))
        if (rest := spectrum.rest) is not None:
            axes.fill_betweenx(
                rest.thresholds,
                *rest.counts.T,
                color=colour,
                alpha=0.25,
                linewidth=1,
                label="bounds, by quadrature",
            )
        elif hidden := len(spectrum.eigenvalues) - len(values):
            label = f"its rounding floor, with {hidden:,} below"
            ends = (1, len(spectrum.eigenvalues))
            axes.plot(ends, [spectrum.floor] * 2, color=colour, linestyle=":", label=label)
    axes.set_xlim(0.8, 1.25 * spectra[0].rows)
    if spectra[0].rest is None:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 0.08), edgecolor="none")
    else:
        axes.legend(loc="upper right", edgecolor="none")


def _draw_energy(axes: Axes, spectra: Sequence[Spectrum], signal: Signal) -> None:
    axes.set_title(f"The {_noun(signal)}'s energy, by eigenvalue")
    if spectra[0].energy is None:
        cause = "There is no --target." if signal.y is None else f"The {_noun(signal)} is flat."
        axes.text(0.5, 0.5, cause, ha="center", transform=axes.transAxes)
        axes.set_axis_off()
        return
    for spectrum, colour in zip(spectra, COLOURS, strict=False):
        assert spectrum.energy is not None
        values = _resolved(spectrum)
        shares = np.cumsum(spectrum.energy[::-1])[: len(values)]
        relative = values / spectrum.eigenvalues[-1]
        axes.step(relative, shares, where="post", color=colour, label=_label(spectrum))
        if (rest := spectrum.rest) is not None and rest.energy is not None:
            relative = rest.thresholds / spectrum.eigenvalues[-1]
            axes.fill_between(relative, *rest.energy.T, color=colour, alpha=0.25, linewidth=1)
    axes.set(xscale="log", xlabel="eigenvalue / largest eigenvalue", ylim=(0, 1.02))
    axes.set_ylabel("share of variance at this eigenvalue or above")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.invert_xaxis()
    axes.legend(loc="lower right", edgecolor="none")


def _draw_modes(
    panel: SubFigure, spectra: Sequence[Spectrum], signal: Signal, caption: str
) -> None:
    left, right = panel.subfigures(1, 2, squeeze=False, width_ratios=(1, 3.8))[0]
    left.suptitle("The points" if signal.y is None else f"The {_noun(signal)}")
    axes = left.subplots()
    values = np.zeros(len(signal.x)) if signal.y is None else signal.y[:, 0]
    _draw_values(axes, signal, values, cmap="gray" if signal.shape else "viridis")
    axes.set_xlabel(shortened(caption), fontsize=8, **VERBATIM)

    right.suptitle("Top eigenvectors")
    rows = right.subplots(len(spectra), min(len(spectra[0].modes), _MOST_MODES), squeeze=False)
    for row, spectrum, colour in zip(rows, spectra, COLOURS, strict=False):
        row[0].set_ylabel(_label(spectrum), color=colour)
        for axes, mode, value in zip(row, spectrum.modes, spectrum.eigenvalues[::-1], strict=False):
            reach = np.abs(mode).max()
            _draw_values(axes, signal, mode, cmap="RdBu_r", vmin=-reach, vmax=reach)
            axes.set_xlabel(f"λ = {value:.3g}" if value > spectrum.floor else "noise", fontsize=8)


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
