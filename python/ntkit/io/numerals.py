"""Parses numbers as people write them: with decimal points or commas, grouped, or missing."""

import math
import re
from collections.abc import Iterable

_EXPONENT = r"(?:[eEdD][+-]?[0-9]+)?"
_SPACERS = " '’\u00a0\u2009\u202f"


def _spelling(mark: str, group: str) -> re.Pattern[str]:
    mark = re.escape(mark)
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}([{group}{_SPACERS}])[0-9]{{3}}(?:\1[0-9]{{3}})*)"
    fraction = "[0-9]*" if mark != "," else "[0-9]+"  # "1," is a number and a separator.
    return re.compile(rf"[+−-]?(?:{whole}(?:{mark}{fraction})?|{mark}[0-9]+){_EXPONENT}")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}
_TO_PYTHON = {
    mark: str.maketrans(f"{mark}−dD", ".-ee", group + _SPACERS) for mark, group in (".,", ",.")
}
SPREADSHEET_ERROR = r"#(?:N/A|[A-Z/0]+[!?])"
_MISSING = re.compile(
    rf"|[+-]?(?:nan|inf|infinity)|n/?a|null|none|[-–—?.]|{SPREADSHEET_ERROR}", re.IGNORECASE
)
_DATE = re.compile(
    r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]{1,4}\b.*|[0-9]+:[0-9]{2}.*|[0-9]{4}-[0-9]{2}"
)
# With a currency, a unit, brackets or a stray separator.
_DECORATED = re.compile(r"[^\w]*[0-9][0-9\W]*(?:[eE][+-]?[0-9]+)?(?:\s+[^\s0-9]{1,5}[23]?|\W*)")


def is_number(cell: str) -> bool:
    return bool(_SPELLINGS["."].fullmatch(cell) or _SPELLINGS[","].fullmatch(cell))


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_attempt(cell: str) -> bool:
    """Return whether the cell was meant as a number, and so must not pass for a label."""
    return is_number(cell) or (
        len(cell) < 64 and bool(_DECORATED.fullmatch(cell)) and not _DATE.fullmatch(cell)
    )


def value(cell: str, mark: str) -> float:
    """Return the cell's number, given the decimal mark, or NaN if it is not one."""
    return float(cell.translate(_TO_PYTHON[mark])) if _SPELLINGS[mark].fullmatch(cell) else math.nan


class Unclear(Exception):
    """A table is malformed or ambiguous at `line`."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def decimal_mark(cells: Iterable[tuple[int, str]], semicolons: bool) -> str:
    """Return the decimal mark that all the (line, cell) pairs agree on, or raise `Unclear`."""
    proofs: dict[str, tuple[int, str]] = {}  # Cells that can be read with one mark only.
    doubts: dict[str, tuple[int, str]] = {}  # Such as 1,234, by the mark that they hold.
    grouped = False
    for line, cell in cells:
        if "," not in cell and "." not in cell:
            continue
        fitting = [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(cell)]
        if len(fitting) == 1:
            proofs.setdefault(fitting[0], (line, cell))
            grouped = grouped or ("," if fitting[0] == "." else ".") in cell
        elif fitting:
            doubts.setdefault("," if "," in cell else ".", (line, cell))

    if len(proofs) == 2:
        (first, one), (line, other) = sorted(proofs.values())
        raise Unclear(
            line, f"{other!r} and {one!r}, on line {first}, have different decimal marks. Use one."
        )
    mark = next(iter(proofs), "," if semicolons and "," in doubts else ".")
    if (doubt := doubts.get("," if mark == "." else ".")) and not grouped:
        raise Unclear(
            doubt[0],
            f"{doubt[1]!r} may be a decimal or thousands. Name the decimal mark, with --decimal . "
            "or --decimal ,",
        )
    return mark
