"""Reads chosen columns of numbers from a text table or a .npy file."""

import math
from collections.abc import Callable, Sequence
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntkit.errors import NTKValueError, plural
from ntkit.io import numerals
from ntkit.io.cells import Cells, cut
from ntkit.io.limits import ARRAY_BYTES, TABLE_BYTES, read_at_most, require_at_most
from ntkit.io.numerals import Unclear

_FOLDS: tuple[Callable[[str], str], ...] = (str, str.casefold)  # An exact name comes first.


class Table(NamedTuple):
    coordinates: NDArray[np.float64]  # (points, at least one)
    targets: NDArray[np.float64] | None
    taken: str  # Which columns became what, for the user.


def read_table(
    path: Path, columns: Sequence[str], target: Sequence[str], decimal: str | None
) -> Table:
    """Read coordinates and targets from a text table. Columns go by name, or by number from 1."""
    try:
        cells = cut(read_at_most(path, TABLE_BYTES, "a text table"), decimal)
        if not cells.rows:
            raise NTKValueError(f"'{path}' holds no points.")
        names = cells.names or [""] * cells.width
        for line, row in cells.rows:
            if len(row) > cells.width and (
                cells.names or any(map(numerals.is_attempt, row[cells.width :]))
            ):
                raise Unclear(line, f"{len(row)} cells, where the table has {cells.width}.")
        numeric = [] if columns else _numeric_columns(cells, names)
        ours, theirs, taken = _choose(path, names, numeric, columns, target, cells.other_names)
        taken += _doubt(cells, ours + theirs)
        values = _values(cells, names, ours + theirs, decimal)
    except Unclear as fault:
        raise NTKValueError(f"'{path}', line {fault.line}: {fault}") from None
    return Table(values[:, : len(ours)], values[:, len(ours) :] if theirs else None, taken)


def read_array(path: Path, columns: Sequence[str], target: Sequence[str]) -> Table:
    require_at_most(path, ARRAY_BYTES, "a .npy file")
    try:
        array = np.lib.format.open_memmap(path, "r")  # A header's word on its size is not trusted.
    except (ValueError, EOFError, OverflowError) as error:
        raise NTKValueError(f"'{path}' is not a whole .npy file of numbers ({error}).") from error
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2):
        raise NTKValueError(
            f"'{path}' must hold real numbers, one point a row, not {array.dtype} of shape "
            f"{array.shape}."
        )
    if array.size == 0:
        raise NTKValueError(f"'{path}' holds no points.")
    rows = array.reshape(len(array), -1)
    width = rows.shape[1]
    ours, theirs, taken = _choose(path, [""] * width, list(range(width)), columns, target)
    values = np.array(rows[:, ours + theirs], np.float64, order="C")
    if not np.isfinite(values).all():
        row, at = np.argwhere(~np.isfinite(values))[0]
        kind = "NaN" if np.isnan(values[row, at]) else "infinity"
        raise NTKValueError(f"'{path}' has {kind} in row {row}, column {(ours + theirs)[at] + 1}.")
    return Table(values[:, : len(ours)], values[:, len(ours) :] if theirs else None, taken)


def _column(cells: Cells, index: int) -> list[str]:
    return [row[index] if index < len(row) else "" for _, row in cells.rows]


def _numeric_columns(cells: Cells, names: Sequence[str]) -> list[int]:
    """List the columns with any number in them, so that one with gaps is refused, not dropped."""

    def is_numeric(column: list[str]) -> bool:
        filled = [cell for cell in column if cell]
        return bool(filled) and (
            any(map(numerals.is_number, filled))
            or all(numerals.is_attempt(cell) or numerals.is_missing(cell) for cell in filled)
        )

    numeric = [i for i in range(cells.width) if is_numeric(_column(cells, i))]
    if numeric[:1] == [0] and any(names) and not names[0]:  # As pandas and R write an index.
        first = _column(cells, 0)
        if first not in ([str(i + base) for i in range(len(first))] for base in (0, 1)):
            raise Unclear(
                cells.rows[0].line,
                "the first column has no name. If it is an index, leave it out with --columns.",
            )
        return numeric[1:]
    return numeric


def _doubt(cells: Cells, indices: Sequence[int]) -> str:
    """Return a note if the first point could be a header, such as 0,1,2 or 2020,2021."""
    first, *rest = ([row[i] for i in sorted(indices) if i < len(row)] for _, row in cells.rows[:20])
    if cells.names or len(first) < 2 or not rest or any(map(str.isdecimal, chain(*rest))):
        return ""
    if not first[0].isdecimal() or first != [str(int(first[0]) + i) for i in range(len(first))]:
        return ""
    return f"; line {cells.rows[0].line} is read as a point: if it is a header, start it with #"


def _label(names: Sequence[str], index: int) -> str:
    return repr(names[index][:40]) if names[index] else str(index + 1)


def _listed(names: Sequence[str], indices: Sequence[int]) -> str:
    more = f" and {len(indices) - 12:,} more" if len(indices) > 12 else ""
    return ", ".join(_label(names, index) for index in indices[:12]) + more


def _choose(
    path: Path,
    names: Sequence[str],
    numeric: Sequence[int],
    columns: Sequence[str],
    target: Sequence[str],
    other_names: Sequence[str] = (),
) -> tuple[list[int], list[int], str]:
    def find(wanted: str) -> int:
        for header, fold in product((names, other_names[: len(names)]), _FOLDS):
            found = [i for i, name in enumerate(header) if name and fold(name) == fold(wanted)]
            if len(found) > 1:
                raise NTKValueError(
                    f"'{path}' has {len(found)} columns named {wanted!r}. Choose one by its number."
                )
            if found:
                return found[0]
        if wanted.isdecimal() and 1 <= int(wanted) <= len(names):
            return int(wanted) - 1
        known = _listed(names, range(len(names)))
        raise NTKValueError(f"'{path}' has no column {wanted!r}. Its columns are {known}.")

    theirs = [find(name) for name in target]
    ours = [find(name) for name in columns] or [i for i in numeric if i not in theirs]
    chosen = {*ours, *theirs}
    if len(chosen) < len(ours + theirs):
        raise NTKValueError("--columns and --target name one column twice.")
    if not ours:
        raise NTKValueError(f"'{path}' has no numeric column left to be a coordinate.")
    left = [i for i in range(len(names)) if i not in chosen]
    parts = {"coordinates": ours, "target": theirs, "left out": left}
    said = (
        f"{role}: column{'s' * (len(part) > 1)} {_listed(names, part)}"
        for role, part in parts.items()
        if part
    )
    return ours, theirs, "; ".join(said)


def _values(
    cells: Cells, names: Sequence[str], indices: Sequence[int], decimal: str | None
) -> NDArray[np.float64]:
    lines = [line for line, _ in cells.rows]
    if cells.separator == " ":  # A gap would shift the cells after it to the left.
        for line, row in cells.rows:
            if len(row) != cells.width:
                cause = f"{plural(len(row), 'cell')}, where the table has {cells.width}."
                raise Unclear(line, f"{cause} Is a value missing?")
    columns = [_column(cells, index) for index in indices]
    mark = decimal or numerals.decimal_mark(
        (pair for column in columns for pair in zip(lines, column, strict=True)),
        cells.separator == ";",
    )
    values = np.array([[numerals.value(cell, mark) for cell in column] for column in columns]).T
    if np.isfinite(values).all():
        return np.ascontiguousarray(values)
    row, at = np.argwhere(~np.isfinite(values))[0]
    cell, column = columns[at][row], _label(names, indices[at])
    if not any(map(numerals.is_attempt, cells.rows[row].cells)) and not numerals.is_missing(cell):
        cause = f"{cell[:40]!r} is not a number. If the line is a remark, start it with #."
    elif numerals.is_missing(cell):
        cause = f"{cell!r} stands for" if cell else "there is"
        cause = f"{cause} a missing value in column {column}. Fill it, or drop the line."
    elif math.isinf(values[row, at]):
        cause = f"{cell[:40]!r}, in column {column}, is beyond float64."
    else:
        cause = (
            f"{cell[:40]!r}, in column {column}, is not a number. Mend it, start the line with #, "
            "or leave the column out with --columns."
        )
    raise Unclear(lines[row], cause)
