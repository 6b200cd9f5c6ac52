"""Draws a spectrum's two curves on Matplotlib's axes, for `Spectrum.plot` and for the figures."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ntkit.errors import NTKTypeError, NTKValueError
from ntkit.solvers.enclosure import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_for(given: object, has_energy: bool) -> list["Axes"]:
    """Return the user's one or two axes, or those of a new figure."""
    from matplotlib.axes import Axes

    if given is None:
        from matplotlib import pyplot

        count = 1 + has_energy
        figure = pyplot.figure(figsize=(5.5 * count, 4), layout="constrained")
        return list(figure.subplots(1, count, squeeze=False)[0])
    axes = list(np.ravel(np.array(given, dtype=object)))
    if len(axes) not in (1, 2) or not all(isinstance(one, Axes) for one in axes):
        raise NTKTypeError(
            f"Spectrum.plot: ax must be a Matplotlib Axes, or two of them, not {given!r}."
        )
    if len(axes) == 2 and not has_energy:
        raise NTKValueError("Spectrum.plot: the second axes are for the energy: pass targets=.")
    return axes


def draw_decay(axes: "Axes", values: Floats, lower: Floats, upper: Floats, **style: Any) -> Any:
    """Draw the values against their rank, in the band of their bounds, and return the colour.
    Where the lower bound is zero, there is only the band."""
    ranks, shown = np.arange(1, len(values) + 1), np.where(lower > 0, values, np.nan)
    (line,) = axes.plot(ranks, shown, **{"marker": "." if len(values) <= 64 else "", **style})
    axes.set(xlabel="rank", ylabel="eigenvalue")
    if upper.any():  # A logarithmic axis cannot show zero.
        least = min(upper[upper > 0].min() / 10, np.nanmin(shown, initial=np.inf))
        band = np.where(upper > 0, [lower.clip(least), upper], np.nan)
        axes.fill_between(ranks, *band, color=line.get_color(), alpha=0.25, linewidth=0)
        axes.set(xscale="log", yscale="log")
    return line.get_color()


def draw_energy(axes: "Axes", values: Floats, energy: Floats, **style: Any) -> None:
    """Draw the share of the targets that lies at each of these positive eigenvalues or above."""
    from matplotlib.ticker import PercentFormatter

    axes.step(values / values[:1], np.cumsum(energy), **{"where": "post", **style})
    axes.set(xscale="log", xlabel="eigenvalue / largest eigenvalue", ylim=(0, 1.02))
    axes.set_ylabel("share of the targets at this eigenvalue or above")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_inverted(True)
