"""Turns the `progress` argument into a callback, which gets the fraction of the work done."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from ntkit.errors import NTKTypeError

Progress: TypeAlias = Callable[[float], object] | None  # It is told the share that is done.
ProgressOption: TypeAlias = bool | Callable[[float], object] | None

_QUIET_SECONDS = 2.0


@contextmanager
def reporting(option: ProgressOption, caller: str = "ntk") -> Iterator[Progress]:
    """Yield the user's callback, one that draws a bar, or None if nothing is to be shown."""
    if callable(option):
        yield option
        option(1.0)
    elif option is not None and not isinstance(option, bool):
        raise NTKTypeError(
            f"{caller}: progress must be True, False, None or a function, not {option!r}."
        )
    elif option or (option is None and sys.stderr is not None and sys.stderr.isatty()):
        bar = _Bar(caller, delay=0 if option else _QUIET_SECONDS)
        try:
            yield bar.update
            if option:
                bar.update(1.0)
        finally:
            bar.close()
    else:
        yield None


def share_of(report: Progress, index: int, parts: int) -> Progress:
    """Return a callback for part `index` of several equal parts of the work."""
    return None if report is None else lambda done: report((index + done) / parts)


class _Bar:
    """Draws a progress bar. It is made at the first report, so short calls never import tqdm."""

    def __init__(self, name: str, delay: float) -> None:
        self._name, self._delay = name, delay
        self._bar: Any = None

    def update(self, done: float) -> None:
        if self._bar is None:
            from tqdm import tqdm

            shown = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
            self._bar = tqdm(
                desc=self._name,
                total=1000,
                delay=self._delay,
                leave=not self._delay,
                bar_format=shown,
            )
        self._bar.update(int(1000 * done) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
