"""Fits a power law, with a confidence interval for its exponent."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ntkit.studies.runs import Row

CONFIDENCE = 0.95


def fit_exponent(rows: Sequence[Row], column: str) -> dict[str, Any]:
    """Fit the slope of log `column` on log width, leaving out values that are zero or NaN.

    The interval is the wider of two: that of all runs, and that of each width's mean. The second
    grows where the points bend away from a line, however many seeds there are.
    """
    kept = [row for row in rows if 0 < row[column] < math.inf]
    x, y = np.log([[row["width"], row[column]] for row in kept]).reshape(-1, 2).T
    widths, which = np.unique(x, return_inverse=True)
    value = half = math.nan
    if len(widths) > 1:
        value, half = _line(x, y)
    if len(widths) > 2:
        half = max(half, _line(widths, np.bincount(which, y) / np.bincount(which))[1])
    return {
        "value": value,
        "lower": value - half,
        "upper": value + half,
        "used": len(kept),
        "left_out": len(rows) - len(kept),
    }


def _line(x: NDArray[np.float64], y: NDArray[np.float64]) -> tuple[float, float]:
    """Return the least-squares slope, and half the width of its t interval."""
    from scipy.stats import linregress, t

    line = linregress(x, y)
    error = line.stderr if np.ptp(y) else 0.0
    return float(line.slope), float(t.ppf((1 + CONFIDENCE) / 2, len(x) - 2) * error)


def left_out_note(subject: str, fit: dict[str, Any], cause: str) -> list[str]:
    if not fit["left_out"]:
        return []
    total = fit["used"] + fit["left_out"]
    effect = (
        "which leaves no exponent"
        if math.isnan(fit["value"])
        else "so the exponent describes only the rest"
    )
    return [f"{subject}: {fit['left_out']} of {total} runs are left out, {effect}: {cause}."]
