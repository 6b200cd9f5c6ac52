"""Defines ntkit's errors and warnings, and the checks and phrases that their messages share."""

import functools
import math
import sys
import warnings
from collections.abc import Collection
from numbers import Integral, Real


class NTKError(Exception):
    """Every error that ntkit raises derives from this, and from a builtin such as ValueError."""


class NTKValueError(NTKError, ValueError):
    """An argument, a model or a file has a value that ntkit cannot use."""


class NTKTypeError(NTKError, TypeError):
    """An argument has the wrong type."""


class NTKMemoryError(NTKError, MemoryError):
    """The work does not fit in memory."""


class NTKFileError(NTKError, OSError, ValueError):
    """A kernel cannot be written to its file, or resumed from it."""


class NTKRuntimeError(NTKError, RuntimeError):
    """A device failed, or another rank did."""


def warn(message: str) -> None:
    """Issue a warning that points at the user's call, the nearest frame outside ntkit."""
    frame, level = sys._getframe(), 1
    ours = ("ntkit.", "torch.optim.")  # Torch wraps an optimiser's step.
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


warn_once = functools.cache(warn)


def require_choice(caller: str, name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise NTKValueError(f"{caller}: {name} must be one of {listed}, not {value!r}.")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def require_number(caller: str, name: str, value: object, zero: bool = False) -> None:
    """Raise unless `value` is a finite, positive number. With `zero`, it may also be 0."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise NTKTypeError(f"{caller}: {name} must be a number, not {type(value).__name__}.")
    if not (math.isfinite(value) and (float(value) > 0 or (zero and value == 0))):
        least = "at least zero" if zero else "positive"
        raise NTKValueError(f"{caller}: {name} must be finite and {least}, not {value}.")


def require_count(caller: str, name: str, value: object, least: int = 1, most: int = 2**62) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise NTKTypeError(f"{caller}: {name} must be a whole number, not {type(value).__name__}.")
    if not least <= int(value) <= most:
        open_ended = most == 2**62 and int(value) < least
        bounds = f"at least {least}" if open_ended else f"from {least} to {most:,}"
        raise NTKValueError(f"{caller}: {name} must be {bounds}, not {value}.")
