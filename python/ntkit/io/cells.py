"""Cuts a text table into cells, and tells its data from the titles and the header above."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ntkit.io.numerals import SPREADSHEET_ERROR, Unclear, is_attempt, is_missing, is_number

_SEPARATORS = "\t;|, "  # A tie goes to the first. The space stands for any run of blanks.
_COMMENT = re.compile(rf'\s*(?:(?!{SPREADSHEET_ERROR})#|"# |%\s|%$|//)')
_TRAILING_COMMENT = re.compile(rf'(?:\s#\s|(?<=[0-9]) *(?!{SPREADSHEET_ERROR})#(?![0-9]))[^"]*$')
_WORD = re.compile(r'"([^"]*)"|([^ \t]+)')
_TOTAL = re.compile(r"(?:grand )?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)
_SAMPLED_LINES = 400


class Record(NamedTuple):
    line: int
    cells: list[str]  # With no empty ones at the end.


class Cells(NamedTuple):
    names: list[str] | None  # One for each column; some may be empty.
    other_names: list[str]  # From a second line of the header, which may be the units or the names.
    rows: list[Record]
    width: int
    separator: str


def cut(data: bytes, decimal: str | None) -> Cells:
    """Split a file's bytes into a header and rows, or raise `Unclear` if that is ambiguous."""
    text = data.decode(json.detect_encoding(data), "replace").rstrip("\x1a")
    if (at := text.find("\0")) >= 0:
        raise Unclear(text.count("\n", 0, at) + 1, "this is not text. Save the table as CSV.")
    lines, comments = [], []
    for number, line in enumerate(io.StringIO(text, None), 1):
        if mark := _COMMENT.match(line):
            comments.append((number, line[mark.end() :].rstrip()))
        elif line.strip(' \t\n\u00a0,;|"'):
            line = line.rstrip("\n")
            lines.append((number, _TRAILING_COMMENT.sub("", line) if "#" in line else line))

    separator = _separator(lines, decimal)
    records = _split(lines, separator)
    sample = _sample(records)
    numeric = [record for record in sample if any(map(is_number, record.cells))]
    if not numeric:
        return Cells(None, [], [], 0, separator)
    width = Counter(len(record.cells) for record in numeric).most_common(1)[0][0]
    start = _first_row(records, numeric, width)
    rows, above = records[start:], records[:start]
    headers = _headers(above, rows, width, separator)
    if not above:
        nearest = [(n, text.strip()) for n, text in comments if n < rows[0].line][-1:]
        headers = [c for _, c in (_line(*line, separator) for line in nearest) if len(c) == width]
    last = above[-1].cells if above else []
    if not headers and len(last) == width - 1 and lines[start][1].startswith('"1"'):
        headers = [["", *last]]  # R gives its row numbers no name at all.
    if separator == "," and not headers and decimal is None:
        _refuse_lone_decimals(rows, len(" ".join(last).split()) == 1)
    if any(_TOTAL.fullmatch(cell) for cell in rows[-1].cells):
        raise Unclear(rows[-1].line, "this looks like a summary, not a point. Start it with #.")
    _refuse_hidden_rows(comments, rows[0], separator)
    names, other = [*headers, None, None][:2]
    return Cells(names, other or [], rows, len(names) if names else width, separator)


def _sample(items: Sequence[Record]) -> Sequence[Record]:
    return items[:: -(1 + len(items) // _SAMPLED_LINES)]


def _separator(lines: Sequence[tuple[int, str]], decimal: str | None) -> str:
    """Return the separator that makes the most cells numbers, and then is in the most lines."""
    sample = [line for line in lines[-_SAMPLED_LINES:] if re.search("[0-9]", line[1])]

    def worth(cell: str) -> float:
        return 1.0 if is_number(cell) and " " not in cell else 0.25 * is_attempt(cell)

    def merit(separator: str) -> tuple[float, int]:
        rows = [_line(*line, separator).cells for line in sample]
        cut = sum(
            len(row) > 1 or text.endswith(separator)
            for row, (_, text) in zip(rows, sample, strict=True)
        )
        filled = [cell for row in rows for cell in row if cell]
        share = sum(map(worth, filled)) / len(filled) if filled and 2 * cut >= len(rows) else 0.0
        return share * (cut > 0), sum(separator in text for _, text in lines[:_SAMPLED_LINES])

    quoted = any('"' in text for _, text in sample)
    merits = {mark: merit(mark) for mark in _SEPARATORS if mark != decimal or quoted}
    best = max(merits, key=merits.__getitem__)
    return best if merits[best][0] else "\t"  # Or there is one column.


def _line(number: int, text: str, separator: str) -> Record:
    try:
        return _split([(number, text)], separator)[0]
    except (Unclear, IndexError):
        return Record(number, [])


def _split(lines: Sequence[tuple[int, str]], separator: str) -> list[Record]:
    if separator == " ":
        return [Record(n, ["".join(word) for word in _WORD.findall(text)]) for n, text in lines]
    # The empty line at the end is swallowed if a quote is left open.
    texts = [*(f"{text}\n" for _, text in lines), "\n"]
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
    records: list[Record] = []
    done = 0
    try:
        for row in reader:
            if done == len(lines):
                return records
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            records.append(Record(lines[done][0], cells))
            done = reader.line_num
    except csv.Error as error:
        raise Unclear(lines[done][0], f"{error}. Is a quote left open?") from error
    raise Unclear(records[-1].line, "a quote is opened and never closed.")


def _first_row(records: Sequence[Record], sample: Sequence[Record], width: int) -> int:
    """Return where the data starts. A damaged row counts, so it is refused and not skipped."""
    counts = Counter(i for row in sample for i, cell in enumerate(row.cells) if is_number(cell))
    columns = [i for i, count in counts.items() if 2 * count > len(sample)] or list(counts)[:1]

    def is_whole(cells: list[str]) -> bool:
        return len(cells) > max(columns) and all(is_number(cells[i]) for i in columns)

    def may_be_data(cells: list[str]) -> bool:
        own = [cells[i] for i in columns if i < len(cells)]
        if not any(is_attempt(cell) or (cell and is_missing(cell)) for cell in own):
            return False
        return len(cells) == width or all(is_attempt(cell) or is_missing(cell) for cell in own)

    start = next((i for i, row in enumerate(records) if is_whole(row.cells)), len(records) - 1)
    first = records[0].cells
    if first == ["", *map(str, range(len(first) - 1))] and len(records) > 1 and records[1].cells[0]:
        return 1  # As pandas heads columns that have no names.
    while start and may_be_data(records[start - 1].cells):
        start -= 1
    # Rows with a label and no values, under a header.
    gap = start
    while gap and len(cells := records[gap - 1].cells) <= min(columns) and cells:
        gap -= 1
    return gap if gap and len(records[gap - 1].cells) >= width else start


def _headers(
    above: Sequence[Record], rows: Sequence[Record], width: int, separator: str
) -> list[list[str]]:
    """Return the lines that can name the columns, the likelier first. One may hold units."""

    def has_units(cells: list[str]) -> bool:
        named = [cell for cell in cells if cell]
        return len(set(named)) < len(named) or any(cell[0] in "[(" for cell in named)

    widest = max(len(row.cells) for row in rows)
    nearest = [cells for _, cells in above[-2:]]
    # Between spaces, a title can have as many words as there are columns. Elsewhere it is one cell.
    order = nearest[::-1] if separator == " " or width == 1 else nearest
    if fitting := [cells for cells in order if width <= len(cells) <= widest]:
        return sorted(fitting, key=has_units)
    if separator != " " and nearest and len(nearest[-1]) > widest > 1:
        return nearest[-1:]  # The last columns are empty.
    return []


def _refuse_hidden_rows(comments: Sequence[tuple[int, str]], row: Record, separator: str) -> None:
    """Raise if a comment could be a row whose label starts with #, such as #ff0000."""
    kinds = list(map(is_number, row.cells))
    for line, text in comments if not kinds[0] else ():
        if (
            text[:1].isalnum()
            and list(map(is_number, _line(line, f"#{text}", separator).cells)) == kinds
        ):
            raise Unclear(
                line, "this may be a row or a comment. Quote its label, or put a space after the #."
            )


def _refuse_lone_decimals(rows: Sequence[Record], one_name: bool) -> None:
    """Raise if two cells could be one decimal, as 0,05 could, or 1,5 under a single name."""
    if all(len(cells) <= 2 and re.fullmatch("-?[0-9]+", "".join(cells)) for _, cells in rows):
        for line, cells in rows:
            if len(cells) == 2 and (one_name or cells[0] == "-0" or re.match("0[0-9]", cells[1])):
                raise Unclear(
                    line,
                    f"{','.join(cells)!r} may be one decimal or two whole numbers. Name the "
                    "decimal mark, with --decimal , or --decimal .",
                )
