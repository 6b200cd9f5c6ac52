"""Prints a result in a line or two, however large its arrays are."""

import decimal
import math

import numpy as np
from torch import Tensor

from ntkit.arrays import dtype_name

_DIGITS = 6
_LISTED = 3  # A longer vector shows only its ends.


def described(result: object, *names: str, **shown: str) -> str:
    """Return `Class(name=value, ...)` for these attributes. `shown` replaces the text of some."""
    fields = (f"{name}={shown.get(name) or brief(getattr(result, name))}" for name in names)
    return f"{type(result).__name__}({', '.join(fields)})"


def brief(value: object) -> str:
    """Shorten a number, and describe an array by its shape, with a vector's first and last."""
    if isinstance(value, float):
        return f"{value:.{_DIGITS}g}"
    if not isinstance(value, Tensor | np.ndarray):
        return repr(value)
    kind = f"{dtype_name(value.dtype)} {tuple(value.shape)}"
    if value.ndim != 1 or not len(value):
        return f"<{kind}>"
    entries = [f"{entry:.4g}" for entry in value[:_LISTED].tolist()]
    if len(value) > _LISTED:
        entries[-1:] = "...", f"{value[-1].item():.4g}"
    return f"<{kind}: {', '.join(entries)}>"


def bound(value: float, upper: bool) -> str:
    """Shorten a bound by rounding it outwards, so that what is printed is still a bound."""
    if not math.isfinite(value):
        return brief(value)
    way = decimal.ROUND_CEILING if upper else decimal.ROUND_FLOOR
    return brief(float(decimal.Context(_DIGITS, way).create_decimal(repr(float(value)))))
