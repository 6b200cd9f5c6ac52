"""Chooses a file's columns by name or by number, and says which became what."""

import unicodedata
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntkit.errors import NTKValueError


class Table(NamedTuple):
    coordinates: NDArray[np.float64]  # (points, at least one)
    targets: NDArray[np.float64] | None
    taken: str  # Which columns became what, for the user.


def listed(names: Sequence[str], indices: Sequence[int]) -> str:
    more = f" and {len(indices) - 12:,} more" if len(indices) > 12 else ""
    return ", ".join(repr(names[i][:40]) if names[i] else str(i + 1) for i in indices[:12]) + more


def choose(
    path: Path,
    headers: Sequence[Sequence[str]],
    numeric: Sequence[int],
    columns: Sequence[str],
    target: Sequence[str],
    noun: str = "column",
) -> tuple[list[int], list[int], str]:
    """Return the coordinates' and the targets' indices. Unless named, the former are `numeric`."""
    names = headers[0]

    def find(wanted: str) -> int:
        for header, loose in product(headers, (False, True)):  # An exact name comes first.
            keys = [
                unicodedata.normalize("NFKC", name).casefold() if loose else name
                for name in (wanted, *header[: len(names)])
            ]
            if (count := keys[1:].count(keys[0])) > 1:
                raise NTKValueError(
                    f"'{path}' has {count} {noun}s named {wanted!r}. Choose one by its number."
                )
            if count:
                return keys[1:].index(keys[0])
        if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
            return int(wanted) - 1
        known = listed(names, range(len(names)))
        raise NTKValueError(f"'{path}' has no {noun} {wanted!r}. Its {noun}s are {known}.")

    theirs = [find(name) for name in target]
    ours = [find(name) for name in columns] or [i for i in numeric if i not in theirs]
    if len(chosen := {*ours, *theirs}) < len(ours + theirs):
        raise NTKValueError(f"--columns and --target name one {noun} twice.")
    if not ours:
        raise NTKValueError(f"'{path}' has no numeric {noun} left to be a coordinate.")
    left = [i for i in range(len(names)) if i not in chosen]
    parts = {"coordinates": ours, "target": theirs, "left out": left}
    said = (
        f"{role}: {noun}{'s' * (len(x) > 1)} {listed(names, x)}" for role, x in parts.items() if x
    )
    return ours, theirs, "; ".join(said)
