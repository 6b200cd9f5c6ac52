"""Reads chosen columns of numbers from a text table."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice, repeat, zip_longest
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ntkit.errors import NTKValueError, plural
from ntkit.io import numerals
from ntkit.io.cells import NAME_THE_MARK, Layout, Record, Unclear, decoded, layout_of
from ntkit.io.columns import Table, choose, listed
from ntkit.io.limits import TABLE_BYTES, read_at_most
from ntkit.io.numerals import is_attempt, is_measure, is_missing, is_number

_SUMMARY = re.compile(r"(?:(?:grand )?totals?|sum|mean|average):?", re.IGNORECASE)


def read_table(
    path: Path, columns: Sequence[str], target: Sequence[str], decimal: str | None
) -> Table:
    """Read coordinates and targets from a text table. Columns go by name, or by number from 1."""
    try:
        layout = layout_of(decoded(read_at_most(path, TABLE_BYTES, "a text table")), decimal)
        headers = [header.cells for header in layout.headers] or [[""] * layout.width]
        if (plain := _plain(layout, decimal)) is not None:
            ours, theirs, taken = choose(path, headers, range(layout.width), columns, target)
            whole = ours + theirs == list(range(layout.width))
            values = plain if whole else plain[:, ours + theirs]
        else:
            runs = _runs(layout)
            numeric = [] if columns else _numeric_columns(layout, runs, headers[0])
            ours, theirs, taken = choose(path, headers, numeric, columns, target)
            values = _values(layout, {i: runs[i] for i in ours + theirs}, headers[0], decimal)
            layout.notes.extend(_summaries(layout, runs, values))
        taken = "; ".join([*layout.notes, taken])
    except Unclear as fault:
        raise NTKValueError("'{}', line {}: {}".format(path, *fault.args)) from None
    return Table(values[:, : len(ours)], values[:, len(ours) :] if theirs else None, taken)


def _plain(layout: Layout, decimal: str | None) -> NDArray[np.float64] | None:
    """Return every column, if NumPy can read the table as it is and nothing in it is in doubt."""
    text, first = layout.text, "\0".join(["", *chain(*(row.cells for row in layout.rows)), ""])
    mark, proof, _ = numerals.decimal_mark([first], text.separator)
    sure = decimal or proof or text.separator == "," or not any(mark in b for b in text.blocks)
    if not sure or any(not any(header.cells[:1]) for header in layout.headers):  # Or an index.
        return None
    lines: Iterator[str] = islice(text.lines(), layout.rows[0].line - 1, None)
    if (decimal or mark) == ",":
        lines = (line.replace(".", "?").replace(",", ".") for line in lines)
    try:
        values = np.loadtxt(
            lines, comments=None, delimiter=text.separator.strip(" ") or None, ndmin=2
        )
    except ValueError:
        return None
    return values if values.shape[1] == layout.width and np.isfinite(values).all() else None


def _records(layout: Layout, start: int = 0) -> Iterator[Record]:
    """Go through the rows again, to find the line of a fault."""
    return islice(layout.text.records(), len(layout.above) + start, None)


def _cells(runs: Sequence[str]) -> Iterator[str]:
    return chain.from_iterable(run[1:-1].split("\0") for run in runs)


def _runs(layout: Layout) -> list[list[str]]:
    """Return each column's cells as runs, which `numerals` describes."""
    width, spaced = layout.width, layout.text.separator == " "
    runs: list[list[str]] = [[] for _ in range(width)]
    reader, regular = layout.text.reader(), True
    list(islice(filter(None, reader), len(layout.above)))
    try:
        while read := list(islice(reader, 64 + 512 // width)):
            quote_open = bool(read[-1])
            if rows := list(filter(None, read)):
                columns = chain(zip_longest(*rows, fillvalue=""), repeat([""] * len(rows)))
                for column, cells in zip(runs, columns, strict=False):
                    column.append("\0".join(["", *map(str.strip, cells), ""]))
                    regular &= not (spaced and "" in cells)
                if max(map(len, rows)) > width:
                    regular &= not any(chain(*map(itemgetter(slice(width, None)), rows)))
    except csv.Error:
        regular = False
    for line, row in () if regular and not quote_open else _records(layout):
        extra = row[width:] and (layout.headers or any(map(is_attempt, row[width:])))
        if extra or (spaced and len(row) != width):  # Between spaces, a gap shifts the cells.
            hint = " Is a value missing?" * (len(row) < width)
            raise Unclear(line, f"{plural(len(row), 'cell')}, where the table has {width}.{hint}")
    return runs


def _numeric_columns(layout: Layout, runs: list[list[str]], names: Sequence[str]) -> list[int]:
    """List the columns with any number in them, so that one with gaps is refused, not dropped."""

    def is_numeric(column: list[str]) -> bool:
        meant = (is_attempt(c) or is_missing(c) or is_measure(c) for c in _cells(column))
        return any(map(numerals.has_number, column)) or (any(_cells(column)) and all(meant))

    numeric = [i for i, column in enumerate(runs) if is_numeric(column)]
    if numeric[:1] != [0] or names[0] or not any(names):
        return numeric
    # As pandas and R write an index.
    if not any(all(map(str.__eq__, _cells(runs[0]), map(str, count(base)))) for base in (0, 1)):
        cause = "the first column has no name. If it is an index, leave it out with --columns."
        raise Unclear(layout.rows[0].line, cause)
    return numeric[1:]


def _values(
    layout: Layout, runs: dict[int, list[str]], names: Sequence[str], decimal: str | None
) -> NDArray[np.float64]:
    def line_of(cell: str) -> int:
        return next(line for line, row in _records(layout) if cell in row)

    bands = list(zip(*runs.values(), strict=True))
    mark, proof, doubt = decimal, None, None
    if mark is None:
        mark, proof, doubt = numerals.decimal_mark(list(chain(*bands)), layout.text.separator)
    if doubt:
        raise Unclear(line_of(doubt), f"{doubt!r} may be a decimal or thousands. {NAME_THE_MARK}")
    unproved = not (decimal or proof or layout.text.separator == ",")
    if cell := unproved and numerals.first_cell(f"[^\0{mark}]*[{mark}][^\0]*", chain(*bands)):
        flag = f"--decimal {'.,'.replace(mark, '')}"
        layout.notes.append(f"{cell!r} is read as a decimal: if it is thousands, pass {flag}")
    values, done = np.empty((sum(band[0].count("\0") - 1 for band in bands), len(runs))), 0
    for band in bands:
        part = numerals.values("\0" + "".join(run[1:] for run in band), mark).reshape(len(band), -1)
        if not np.isfinite(part).all():
            break
        values[done : done + part.shape[1]] = part.T
        done += part.shape[1]
    else:
        return values
    row, at = np.argwhere(~np.isfinite(part.T))[0]
    line, cells = next(_records(layout, done + row))
    cell, column = band[at].split("\0")[1 + row], listed(names, [list(runs)[at]])
    if is_missing(cell):
        cause = f"{cell!r} stands for" if cell else "there is"
        cause += f" a missing value in column {column}. Fill it, or drop the line."
    elif np.isinf(part[at, row]):
        cause = f"{cell[:40]!r}, in column {column}, is beyond float64."
    elif proof and is_number(cell):
        cause = f"{cell!r} and {proof!r}, on line {line_of(proof)}, have different decimal marks."
    elif not any(map(is_attempt, cells)) and not is_measure(cell):
        cause = f"{cell[:40]!r} is not a number. If the line is a remark, start it with #."
    else:
        cause = (
            f"{cell[:40]!r}, in column {column}, is not a number. Mend it, start the line with #, "
            "or leave the column out with --columns."
        )
    raise Unclear(line, cause)


def _summaries(layout: Layout, runs: list[list[str]], values: NDArray[np.float64]) -> Iterator[str]:
    """Raise if one of the last rows has a label such as Total and sums up the others. Name it if it
    only has the label."""
    for column in runs:
        for back, label in enumerate(list(_cells(column[-2:]))[:-6:-1], 1):
            if _SUMMARY.fullmatch(label) and sum(run.count(f"\0{label}\0") for run in column) == 1:
                row, above = values[-back], values[:-back]
                summaries = above.sum(0), above.sum(0) / max(len(above), 1)
                if len(above) > 1 and np.isclose(row, summaries, 0.01, 0).any(0).mean() >= 0.5:
                    line = next(_records(layout, len(above))).line
                    raise Unclear(line, "this looks like a summary, not a point. Start it with #.")
                yield f"the row {label!r} is read as a point: if it is a summary, start it with #"
