"""Keeps a study's finished runs on disk, so that it can resume.

Each line is one JSON object: `format` (1), the run's `key`, and its `rows`. Lines are only ever
added. One that was cut short, or is of another format, is passed over, and its run is made again.
"""

import json
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ntkit.errors import NTKValueError
from ntkit.io.results import prepare_folder

FORMAT = 1
Rows = list[dict[str, Any]]


class Journal(MutableMapping[str, Rows]):
    """Maps each run's key to its rows, and appends new runs to a file. The folder is made only when
    the first run is asked for, so that bad arguments leave nothing behind."""

    def __init__(self, path: Path) -> None:
        self.path, self._runs = path, dict[str, Rows]()
        with suppress(OSError):  # If it cannot be read, it cannot be written, which is reported.
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):
                    if (record := json.loads(line))["format"] == FORMAT:
                        self._runs[record["key"]] = [{**row} for row in record["rows"]]
        self._stored, self._asked = set(self._runs), set[object]()

    @property
    def reused(self) -> int:
        return len(self._asked & self._stored)

    def __contains__(self, key: object) -> bool:
        if not self._asked:
            prepare_folder(self.path.parent)
        self._asked.add(key)
        return key in self._runs

    def __getitem__(self, key: str) -> Rows:
        return self._runs[key]

    def __setitem__(self, key: str, rows: Rows) -> None:
        line = json.dumps({"format": FORMAT, "key": key, "rows": rows})
        try:
            with self.path.open("ab") as file:
                file.write(f"\n{line}".encode())  # On a line of its own, whatever came before.
        except OSError as error:
            raise NTKValueError(f"cannot write '{self.path}': {error.strerror}.") from error
        self._runs[key] = rows

    def __delitem__(self, key: str) -> None:
        del self._runs[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)
