"""Fits a + b · width, the law that an offset hides from a power law."""

import math
from collections.abc import Sequence

import numpy as np

from ntkit.studies.runs import Row, grouped

_FIELDS = ("offset", "slope", "exponent_at_widest", "misfit", "power_law_misfit")


def fit_line(rows: Sequence[Row], column: str) -> dict[str, float]:
    """Fit `column` as offset + slope · width, leaving out values that are zero or NaN.

    The fit is to each width's geometric mean, by least squares of the relative errors, as the
    spread over seeds grows with the value. `misfit` is the root mean square of those errors, and
    `power_law_misfit` is the same for the best power law, which also has two parameters. Both are
    NaN with two widths, through which either law passes. `exponent_at_widest` is the line's own
    slope of log on log at the largest width.
    """
    by_width = grouped((row for row in rows if 0 < row[column] < math.inf), "width")
    if len(by_width) < 2:
        return dict.fromkeys(_FIELDS, math.nan)
    widths = np.array(list(by_width), dtype=float)
    logs = np.array([np.log([row[column] for row in own]).mean() for own in by_width.values()])
    values, widest = np.exp(logs - logs.max()), widths.max()  # Scaled, so that nothing overflows.
    design = np.stack([np.ones_like(widths), widths / widest], 1) / values[:, None]
    (offset, rise), *_ = np.linalg.lstsq(design, np.ones_like(values), rcond=None)
    power_law = np.polyval(np.polyfit(np.log(widths), logs, 1), np.log(widths))
    misfits = [
        np.sqrt(np.mean(errors**2)) if len(widths) > 2 else math.nan
        for errors in (design @ [offset, rise] - 1, np.expm1(power_law - logs))
    ]
    scale = math.exp(logs.max())
    exponent = rise / (offset + rise) if offset + rise > 0 else math.nan
    found = (scale * offset, scale * rise / widest, exponent, *misfits)
    return dict(zip(_FIELDS, map(float, found), strict=True))
