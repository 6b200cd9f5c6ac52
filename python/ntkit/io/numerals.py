"""Parses numbers as people write them: with decimal points or commas, grouped, or missing.

A *run* is some consecutive cells of one column, with a NUL before, between and after them. One
string for many cells takes little memory, and one search covers them all.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_SPACERS = " '’\u00a0\u2009\u202f"


def _spelling(mark: str, group: str) -> str:
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:[{group}][0-9]{{3}})+|(?:[{_SPACERS}][0-9]{{3}})+))"
    fraction = "[0-9]*" if mark != "," else "[0-9]+"  # "1," is a number and a separator.
    return f"[+−-]?(?:{whole}(?:[{mark}]{fraction})?|[{mark}][0-9]+)(?:[eEdD][+−-]?[0-9]+)?"


_OTHER = {".": ",", ",": "."}
_SPELLINGS = {mark: _spelling(mark, group) for mark, group in _OTHER.items()}
_ALIKE = str.maketrans("23456789", "1" * 8)  # No spelling tells these digits apart.
_NUMBER = "(?:{}|{})".format(*_SPELLINGS.values())
SPREADSHEET_ERROR = r"#(?:N/A|[A-Z/0]+[!?])"
_MISSING = rf"(?i:|[+-]?(?:nan|inf|infinity)|n/?a|null|none|missing|tb[acd]|{SPREADSHEET_ERROR})"
_DATE = r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]{1,4}\b|[0-9]+:[0-9]{2}|[0-9]{4}-[0-9]{2}$"
# With a currency, a unit, brackets or a stray separator.
_DECORATED = r"[^\w]*[0-9][0-9\W]*(?:[eE][+-]?[0-9]+)?(?:\s+[^\s0-9]{1,5}[23]?|\W*)"
_UNIT = r"(?:[nuµμmckMG]?(?:m|g|s|l|L|Hz|V|W|N|Pa)|px|in|ft|min|h|deg|rad|dB|K|°.)[23²³]?(?:/\w+)?"

is_number = re.compile(_NUMBER).fullmatch
has_number = re.compile(f"\0{_NUMBER}\0").search  # In a run.
is_missing = re.compile(f"{_MISSING}|[-–—?.]").fullmatch
# A cell that was meant as a number, and so must not pass for a label.
is_attempt = re.compile(f"{_NUMBER}|(?!{_DATE}|.{{64}}){_DECORATED}", re.DOTALL).fullmatch
# 1.5mm and 10kg are measures, where 1a and 3rd are labels.
is_measure = re.compile(rf"{_NUMBER}{_UNIT}|[+−-]?[0-9]*[.,][0-9]+[^\s0-9]{{1,5}}[23]?").fullmatch


def values(run: str, mark: str) -> NDArray[np.float64]:
    """Return a run's numbers, given the decimal mark. A cell that is not one gives NaN."""
    if not re.search(f"[^\0{mark}0-9eE+-]", run):
        with suppress(ValueError):
            return np.array(run[1:-1].replace(mark, ".").split("\0"), np.float64)
    misspelt = re.compile(f"\0(?!{_SPELLINGS[mark]}\0)[^\0]*(?=\0)")
    patterns = "\0".join(set(run[1:-1].translate(_ALIKE).split("\0")))  # Usually far fewer.
    if misspelt.search(f"\0{patterns}\0"):
        run = misspelt.sub("\0NaN", run)
    for group in _OTHER[mark] + _SPACERS:
        run = run.replace(group, "")
    for ours, pythons in zip(f"{mark}−dD", ".-ee", strict=True):
        run = run.replace(ours, pythons)
    return np.array(run[1:-1].split("\0"), np.float64)


def first_cell(pattern: str, runs: Iterable[str]) -> str | None:
    found = map(re.compile(f"\0({pattern})\0").search, runs)
    return next((match[1] for match in found if match), None)


def decimal_mark(runs: Sequence[str], separator: str) -> tuple[str, str | None, str | None]:
    """Return the decimal mark, a cell that proves it, and one that is in doubt, such as 1,234."""
    only = {mark: f"(?!{_SPELLINGS[_OTHER[mark]]}\0){_SPELLINGS[mark]}" for mark in _OTHER}
    holding = {mark: [run for run in runs if mark in run] for mark in _OTHER}
    proof = first_cell("|".join(only.values()), (run for run in runs if "." in run or "," in run))
    comma = re.fullmatch(_SPELLINGS[","], proof) if proof else separator == ";" and holding[","]
    mark = "," if comma else "."
    other = _OTHER[mark]
    grouped = f"(?=[^\0]*[{other}])"
    if first_cell(grouped + only[mark], holding[other]):
        return mark, proof, None
    doubt = first_cell(grouped + _SPELLINGS[mark], holding[other])
    if not (proof or doubt) and separator != ",":  # No format of decimals writes 980 and 1.250.
        mixed = (run for run in holding[mark] if re.search("\0-?[1-9][0-9]*\0", run))
        doubt = first_cell(f"[^\0]*[{mark}][0-9][0-9]0", mixed)
    return mark, proof, doubt
