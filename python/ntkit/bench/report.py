"""Reports the measurements of `ntkit bench` and of benchmarks/, as a table and as JSON."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ntkit.io.results import aligned, write_json
from ntkit.memory import format_bytes

OURS = "ntkit"  # The method that the others' times are divided by.


@dataclass
class Row:
    """Holds what was measured of one method on one problem. The rest is None."""

    shape: str  # The problem's name. With a target, it also says what the figure is.
    dtype: str
    method: str
    seconds: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    share_of_gemm: float | None = None
    status: str | None = None  # Why it has no time.
    figure: float | None = None
    target: float | None = None  # The least that the figure should be, unless `at_most`.
    at_most: bool = False
    details: dict[str, Any] = field(default_factory=dict)  # More keys for the JSON.

    @property
    def missed(self) -> bool:
        if self.figure is None or self.target is None:
            return False
        return not (self.figure <= self.target if self.at_most else self.figure >= self.target)

    def record(self) -> dict[str, Any]:
        """Return the row as flat JSON data. Only a row with a figure has the keys of a target."""
        own = asdict(self) | {"missed": self.missed} | self.details
        unused = ("figure", "target", "at_most", "missed") if self.figure is None else ()
        return {key: value for key, value in own.items() if key not in ("details", *unused)}


class Report:
    """Collects rows, and rewrites the JSON at `path` after each, so an interruption loses none."""

    def __init__(self, path: Path | None, machine: Mapping[str, Any], **more: object) -> None:
        self.header = f"{machine['device']}, {machine['threads']} threads, {machine['backend']}"
        self.rows: list[Row] = []
        self._path, self._about = path, {"machine": machine, **more}

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.rows.append(row)
            if self._path is not None:
                write_json(self._path, self.record())

    def record(self) -> dict[str, Any]:
        return {**self._about, "rows": [row.record() for row in self.rows]}


def table(rows: Sequence[Row]) -> str:
    """Lay the rows out under a heading, leaving out the columns that none of them fills."""
    ours = {(row.shape, row.dtype): row.seconds for row in rows if row.method == OURS}
    lines = [_cells(row, ours.get((row.shape, row.dtype))) for row in rows]
    heading = [name for name in lines[0] if any(line[name] for line in lines)] if lines else []
    return aligned([heading, *([line[name] or "-" for name in heading] for line in lines)])


def _cells(row: Row, our_seconds: float | None) -> dict[str, str]:
    def shown(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    return {
        "shape": row.shape,
        "dtype": row.dtype,
        "method": row.method,
        "seconds": shown(row.seconds, "{:.3g}"),
        "/ ntkit": f"{row.seconds / our_seconds:.2f}" if row.seconds and our_seconds else "",
        "peak": "" if row.peak_bytes is None else format_bytes(row.peak_bytes),
        "error": shown(row.error, "{:.0e}"),
        "of GEMM": row.status or shown(row.share_of_gemm, "{:.2f}"),
        "figure": shown(row.figure, "{:.2f} (missed)" if row.missed else "{:.2f}"),
        "target": shown(row.target, "≤ {}" if row.at_most else "≥ {}"),
    }
