"""Writes results so that a file is either the old one or the whole new one."""

import csv
import io
import json
import math
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from ntkit.errors import NTKValueError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def prepare_folder(folder: Path) -> None:
    """Make the folder and prove it writable, before any time is spent on what goes in it."""
    if folder.exists() and not folder.is_dir():
        raise NTKValueError(f"cannot write to '{folder}': it is a file, not a folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise NTKValueError(f"cannot write to '{folder}': {error.strerror}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it has been written whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise NTKValueError(f"cannot write '{path}': {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_json(report: object, indent: int | None = None) -> str:
    """Return the report as JSON, in which NaN and infinity are null."""
    plain = json.loads(json.dumps(report), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent)


def write_json(path: Path, report: object) -> None:
    with replacing(path) as file:
        file.write(f"{as_json(report, indent=1)}\n".encode())


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write the rows as CSV. A value that is missing or NaN becomes an empty cell."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    with replacing(path) as file:
        file.write(text.getvalue().encode(errors="replace"))


def _cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # A spreadsheet would take it for a formula.
    return "" if isinstance(value, float) and math.isnan(value) else value


def write_figure(figure: "Figure", *paths: Path) -> None:
    from matplotlib import rc_context

    # Journals refuse the default Type 3 fonts.
    with warnings.catch_warnings(), rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A file's name may be in any script.
        for path in paths:
            with replacing(path) as file:
                figure.savefig(file, format=path.suffix[1:])
