"""Finds a text table's layout from its first lines: the separator, the header and the first row.
The csv module cuts it into cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from ntkit.io.numerals import SPREADSHEET_ERROR, is_attempt, is_missing, is_number

_SEPARATORS = "\t;|, "  # A tie goes to the first. The space stands for any run of blanks.
_MARKER = rf'[^\S\n]*(?:(?!{SPREADSHEET_ERROR})#|"# |%(?=\s)|//|```|~~~)'
_IDLE_LINE = re.compile(rf'\n(?:{_MARKER}.*|[ \t\u00a0,;|"]+(?=\n))')
_TRAILING = re.compile(rf'(?:\s#\s|(?<=[0-9]) *(?!{SPREADSHEET_ERROR})#(?![0-9]))[^"]*$')
# A table has too few words to tell one code page from another.
_UNICODE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_ENCODINGS = ("cp1252", "utf-8", "utf-8-sig", *_UNICODE)
_BLOCK = 2**16  # Characters.
_HEAD = 2000  # The most records that decide the layout.
NAME_THE_MARK = "Name the decimal mark, with --decimal . or --decimal ,"


class Unclear(Exception):
    """A table is malformed or ambiguous. The arguments are the line and the cause."""


class Record(NamedTuple):
    line: int
    cells: list[str]  # With no empty ones at the end.


class Text(NamedTuple):
    blocks: Sequence[str]  # Each of whole lines.
    separator: str
    width: int = 0  # Until it is known.

    def lines(self) -> Iterator[str]:
        """Yield every line, without its comment."""
        return chain.from_iterable(map(self._lines, self.blocks))

    def reader(self) -> Any:
        lines = chain(self.lines(), ["\n"])  # This last one is swallowed if a quote is left open.
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True)

    def records(self) -> Iterator[Record]:
        """Yield the rows with their lines. This is slower than `reader`."""
        reader, line, done, row = self.reader(), 0, 0, []
        try:
            for row in reader:
                line, done, cells = done + 1, reader.line_num, [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if row:
                    yield Record(line, cells)
        except csv.Error as error:
            raise Unclear(done + 1, f"{error}. Is a quote left open?") from error
        if row:
            raise Unclear(line, "a quote is opened and never closed.")

    def cut(self, line: str) -> list[str]:
        try:
            return next(self._replace(blocks=[f"{line}\n"]).records(), Record(0, [])).cells
        except Unclear:
            return []

    def _lines(self, block: str) -> Iterator[str]:
        block = _IDLE_LINE.sub("\n", f"\n{block}")[1:]
        lines = io.StringIO(block.replace("\t", " ") if self.separator == " " else block)
        return map(self._without_comment, lines) if "#" in block else lines

    def _without_comment(self, line: str) -> str:
        start, mark = 0, self.separator
        while "#" in line and (found := _TRAILING.search(line, start)):
            before, after = line[: found.start()].split(mark), found[0].split(mark)[1:]
            # In `Run # 1,5`, a label goes on past the #, and the row goes on past the label.
            label = mark != " " and before[-1].strip() and not is_number(before[-1].strip())
            short = not before[1:] or any(is_number(cell.strip()) for cell in after)
            if not (label and after and (len(before) < self.width if self.width else short)):
                return f"{line[: found.start()]}\n"
            start = line.index("#", found.start()) + 1
        return line


class Layout(NamedTuple):
    text: Text
    headers: list[Record]  # The likelier first. A second may hold the units, or the names.
    above: list[Record]  # All that is above the first row.
    rows: list[Record]  # The first ones.
    width: int
    notes: list[str]  # What the user should check.


def decoded(data: bytes) -> list[str]:
    """Return a file's text in blocks of whole lines."""
    import chardet

    data = data.rstrip(b"\x1a")
    name = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"]
    if name:
        text = io.TextIOWrapper(io.BytesIO(data), name, "replace")
        blocks = iter(lambda: text.read(_BLOCK) + text.readline(), "")
        whole = [block.removesuffix("\n") + "\n" for block in blocks]
    if not name or any("\0" in block for block in whole):
        line = data.partition(b"\0")[0].count(b"\n") + 1
        raise Unclear(line, "this is not text. Save the table as CSV.")
    return whole


def layout_of(blocks: Sequence[str], decimal: str | None) -> Layout:
    """Tell a table's rows from the titles and the header above, or raise `Unclear`."""
    text = Text(blocks, _separator(blocks, decimal))
    # Wide rows are sampled more thinly.
    head = list(islice(text.records(), min(_HEAD, 40 + sum(b.count("\n") for b in blocks[:2]))))
    numeric = [row for row in head[:: -1 - len(head) // 200] if any(map(is_number, row.cells))]
    if not numeric:
        line, cells = head[-1] if head else (1, [])
        cause = f": no cell is a plain number, as in {_shown(cells)}" if cells else ""
        raise Unclear(line, f"the table holds no points{cause}.")
    numeric.sort(key=lambda row: "#" in str(row.cells))  # A comment's cells lose a tie.
    width = Counter(len(record.cells) for record in numeric).most_common(1)[0][0]
    text = text._replace(width=width)
    head = list(islice(text.records(), len(head)))
    start = _first_row(head, numeric, width)
    rows, above = head[start:], head[:start]
    headers = _headers(above, rows, width, text.separator)
    top = ["", *islice(chain.from_iterable(map(io.StringIO, blocks)), rows[0].line)]
    if not above:
        comments = (re.match(f"{_MARKER}(.+)", line) for line in top[::-1] if line[:3] != "```")
        names = next((text.cut(found[1]) for found in comments if found), [])
        headers = [Record(0, names)] if len(names) == width else []
    last, notes = above[-1].cells if above else [], []
    index = [cell for row in rows for cell in row.cells[:1]]
    if not headers and len(last) == width - 1 > 0 and all(map(str.isdecimal, index)):
        # R gives its row numbers no name at all. A title could have that many words, but not cells.
        counts = text.separator != " " and index == [str(i + 1) for i in range(len(index))]
        if top[-1].startswith('"1"') or (counts and last[1:]):
            headers = [Record(0, ["", *last])]
        else:
            notes.append("column 1 has no name: if it is an index, leave it out with --columns")
    _refuse_hidden_rows(text, rows[0].cells)
    width = len(headers[0].cells) if headers else width
    notes += _doubts(above, rows, headers, width)
    if text.separator == "," and not headers and decimal is None:
        notes += _commas_in_doubt(text, rows, len(" ".join(last).split()) == 1)
    return Layout(text, headers, above, rows, width, notes)


def _doubts(
    above: list[Record], rows: list[Record], headers: list[Record], width: int
) -> Iterator[str]:
    """Name a line above the rows that could be a point, or a first point that could be a header."""
    for line, cells in (row for row in above[-2:] if row not in headers[:1]):
        if len(cells) >= width > 1 or (not headers and any(map(is_number, cells))):
            yield f"line {line}, {_shown(cells)}, is not read as a point"
    first, *rest = ([cell for cell in row.cells if is_number(cell)] for row in rows[:20])
    whole = all(map(str.isdecimal, first)) and not any(map(str.isdecimal, chain(*rest)))
    if not headers and len(first) > 1 and rest and (whole or len(first) < len(rows[0].cells)):
        yield f"line {rows[0].line} is read as a point: if it is a header, start it with #"


def _shown(cells: Sequence[str]) -> str:
    return repr(", ".join(cells)[:60])


def _separator(blocks: Sequence[str], decimal: str | None) -> str:
    """Return the separator that makes the most cells numbers, and then is in the most lines."""
    lines = _IDLE_LINE.sub("\n", "".join(["\n", *blocks[:1], *blocks[1:][-2:]])).split("\n")
    sample = [line for line in lines if re.search("[0-9]", line)]
    enough = min(200, 3 + _BLOCK // (1 + max(map(len, lines))))  # Fewer lines, if they are wide.
    sample = sample[len(sample) // 3 :][-enough:]  # The first ones may be titles.

    def worth(cell: str, mark: str) -> float:
        if mark == "," and " " in cell:  # The commas around it may be decimal marks.
            return 0.0
        if is_number(cell):
            return 1.0
        return -0.1 if re.search("[;\t][-0-9]|[0-9][;\t]", cell) else 0.25 * bool(is_attempt(cell))

    def merit(mark: str) -> tuple[float, bool, int]:
        rows = list(map(Text((), mark).cut, sample))
        cut = sum(len(r) > 1 or text.endswith(mark) for r, text in zip(rows, sample, strict=True))
        filled = [cell for row in rows for cell in row if cell]
        share = sum(worth(cell, mark) for cell in filled) / max(len(filled), 1)
        spread = sum(mark in line for line in lines[:400])
        return share * (2 * cut >= len(rows)), mark != decimal, spread

    quoted = any('"' in line for line in sample)
    merits = {mark: merit(mark) for mark in _SEPARATORS if mark != decimal or quoted}
    best = max(merits, key=merits.__getitem__)
    return best if merits[best][0] > 0 else "\t"  # Or there is one column.


def _first_row(records: Sequence[Record], sample: Sequence[Record], width: int) -> int:
    """Return where the data starts. A damaged row counts, so it is refused and not skipped."""
    counts = Counter(i for row in sample for i, cell in enumerate(row.cells) if is_number(cell))
    columns = [i for i, count in counts.items() if 2 * count > len(sample)] or list(counts)[:1]

    def is_whole(cells: list[str]) -> bool:
        return len(cells) > max(columns) and all(is_number(cells[i]) for i in columns)

    def may_be_data(cells: list[str]) -> bool:
        own = [cells[i] for i in columns if i < len(cells) and cells[i]]
        like = [cell for cell in own if is_attempt(cell) or is_missing(cell)]
        if set(like) <= set("-–—"):  # Among units, a dash stands for none. A point has a label.
            return like == own != [] and not set(cells) <= {"", *like}
        return like == own or len(cells) == width

    start = next((i for i, row in enumerate(records) if is_whole(row.cells)), len(records) - 1)
    first = records[0].cells
    if (
        first == ["", *map(str, range(len(first) - 1))]
        and records[1:]
        and any(records[1].cells[:1])
    ):
        return 1  # As pandas heads columns that have no names.
    while start and may_be_data(records[start - 1].cells):
        start -= 1
    gap = start  # Rows with a label and no values, under a header.
    while gap and len(cells := records[gap - 1].cells) <= min(columns) and cells:
        gap -= 1
    return gap if gap and len(records[gap - 1].cells) >= width else start


def _headers(above: list[Record], rows: list[Record], width: int, separator: str) -> list[Record]:
    def has_units(header: Record) -> bool:
        named = [cell for cell in header.cells if cell]
        return len(set(named)) < len(named) or any(c[0] in "[(" or c == "-" for c in named)

    widest = max(len(row.cells) for row in rows)
    # Between spaces, a title can have as many words as there are columns. Elsewhere it is one cell.
    order = above[:-3:-1] if separator == " " or width == 1 else above[-2:]
    if fitting := [header for header in order if width <= len(header.cells) <= widest]:
        return sorted(fitting, key=has_units)
    # The last columns may be empty.
    return above[-1:] if separator != " " and above and len(above[-1].cells) > widest > 1 else []


def _refuse_hidden_rows(text: Text, row: list[str]) -> None:
    """Raise if a comment could be a row whose label starts with #, such as #ff0000."""
    kinds = [bool(is_number(cell)) for cell in row]
    if not any(kinds[:1]) and any("#" in block for block in text.blocks):
        for number, line in enumerate(chain.from_iterable(map(io.StringIO, text.blocks)), 1):
            found = "#" in line and re.match(rf"\s*(?!{SPREADSHEET_ERROR})#([^\W_].*)", line)
            if found and [bool(is_number(cell)) for cell in text.cut(f"x{found[1]}")] == kinds:
                cause = "Quote its label, or put a space after the #."
                raise Unclear(number, f"this may be a row or a comment. {cause}")


def _commas_in_doubt(text: Text, rows: list[Record], one_name: bool) -> Iterator[str]:
    """Name a comma that separates cells, if every one could be a decimal mark instead. Raise if
    that is the likelier, as in 0,05, or in 1,5 under a single name."""
    lines = "".join(islice(text.lines(), rows[0].line - 1, rows[-1].line))
    words = [word for word in re.sub('"[^"]*"', "_", lines).split() if "," in word]
    if words and all(re.fullmatch("-?[0-9]+,[0-9]+([eE].*)?", word) for word in words):
        odd = next(filter(re.compile("-0,|.*,(0[0-9]|[0-9]{2,}[eE])").match, words), None)
        word = words[0] if one_name else odd or words[0]
        line = rows[0].line + lines.count("\n", 0, lines.find(word))
        if odd or (one_name and words == lines.split()):
            cause = f"{word!r} may be one decimal or two whole numbers"
            raise Unclear(line, f"{cause}. {NAME_THE_MARK}")
        yield f"{word!r} is read as two cells: if it is one decimal, pass --decimal ,"
