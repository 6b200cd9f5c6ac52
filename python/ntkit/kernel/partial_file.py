"""An unfinished .npy file and its resume record. docs/large.md describes both.

The data goes to NAME.partial, which has no header until every tile is on the disk, and which
only then takes the name NAME. NAME.resume counts tiles, and is never ahead of the data.
"""

import io
import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ntkit.errors import NTKFileError
from ntkit.memory import format_bytes

RECORD_VERSION = 2
_READ_WRITE = os.O_RDWR | getattr(os, "O_BINARY", 0)  # Windows would translate line ends.


class Record(NamedTuple):
    """Says which kernel a file belongs to, and how far it is. Version 1 has only three fields."""

    fingerprint: str
    side: int  # Of a tile, in samples.
    done: int  # Tiles, in their fixed order.
    layout: str | None = None
    origin: str | None = None
    sketch: list[float] | None = None
    checksums: list[int] | None = None

    def is_valid(self, version: int) -> bool:
        def holds(values: object, kind: type) -> bool:
            return isinstance(values, list) and all(type(value) is kind for value in values)

        if not (holds([self.side, self.done], int) and 1 < self.side < 2**62 and self.done >= 0):
            return False
        return version == 1 or (holds(self.sketch, float) and holds(self.checksums, int))


def checked_path(given: "str | os.PathLike[str]") -> Path:
    """Check the name of a kernel's file, before any time is spent on what goes in it."""
    path = Path(given)
    if path.suffix != ".npy":
        raise NTKFileError(f"ntk: the name of the file must end in .npy, and '{path}' does not.")
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else f"there is no folder '{path.parent}'"
        raise NTKFileError(f"ntk: cannot write '{path}': {cause}.")
    return path.resolve()  # A link is followed, and not replaced.


class PartialFile:
    """A kernel's file while it is written. One process calls `claim`, `begin`, `note` and `finish`,
    and any may `join` and `write`."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._path, self._shape, self._dtype = path, shape, dtype
        self._data, self._record = (
            path.with_name(f"{path.name}.{end}") for end in ("partial", "resume")
        )
        header = io.BytesIO()
        description = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, description)
        self._header = header.getvalue()
        self._size = len(self._header) + math.prod(shape) * dtype.itemsize
        self._file: int | None = None
        self.token = f"unfinished {uuid.uuid4().hex}".encode()  # In the header's place, meanwhile.

    @property
    def name(self) -> Path:
        """This is where the data lies until it is finished."""
        return self._data

    def __enter__(self) -> "PartialFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    def claim(self) -> Record | None:
        """Lock the file, and return an earlier run's record if it has anything worth keeping."""
        from filelock import lock_descriptor

        with self._errors():
            self._file = os.open(self._data, _READ_WRITE | os.O_CREAT, 0o666)
            try:
                taken = not lock_descriptor(self._file, blocking=False)
            except OSError:
                taken = False  # Some shared file systems have no locks.
            if taken:
                raise NTKFileError(f"ntk: another process is writing '{self._path}'.")
            self._require_own()
            return self._earlier() if os.fstat(self._file).st_size else None

    def has_full_size(self) -> bool:
        assert self._file is not None
        return os.fstat(self._file).st_size == self._size

    def begin(self, record: Record) -> None:
        """Make the file ready to go on from this record. With no tile done, it starts empty."""
        assert self._file is not None
        with self._errors():
            status = os.fstat(self._file)
            # Where a file has no count of blocks, it has no holes either.
            held = 512 * status.st_blocks if hasattr(status, "st_blocks") else status.st_size
            missing = self._size - held
            if missing > (free := shutil.disk_usage(self._data).free):
                if status.st_size == 0:
                    self._give_up_name(self._data.unlink)
                raise NTKFileError(
                    f"ntk: '{self._path}' needs {format_bytes(missing)} more, and its disk has "
                    f"{format_bytes(free)} free. Make room, and run the same again."
                )
            self.note(record)
            if record.done == 0:
                os.ftruncate(self._file, 0)
                os.ftruncate(self._file, self._size)
            self._write_at(np.frombuffer(self.token, np.uint8), 0)
            self.flush()

    def join(self, token: bytes) -> None:
        """Open the file. The `token` of the process that began shows that it is the same one."""
        with self._errors():
            self._file = os.open(self._data, _READ_WRITE) if self._file is None else self._file
            # On Windows, the lock keeps other processes from the first byte.
            if self._read_at(len(token) - 1, 1) != token[1:]:
                raise NTKFileError(f"ntk: '{self._path}' must be on a disk that all ranks share.")

    def write(self, tile: NDArray[Any], row: int, column: int) -> None:
        with self._errors():
            for i, line in enumerate(tile if tile.size else (), start=row):
                self._write_at(line, self._offset(i, column))

    def read(self, rows: range, columns: range) -> NDArray[Any]:
        tile = np.zeros((len(rows), len(columns), *self._shape[2:]), self._dtype)
        with self._errors():
            for i, line in enumerate(tile if tile.size else (), start=rows.start):
                found = self._read_at(line.nbytes, self._offset(i, columns.start))
                line.data.cast("B")[: len(found)] = found
        return tile

    def _offset(self, row: int, column: int) -> int:
        entry = math.prod(self._shape[2:]) * self._dtype.itemsize
        return len(self._header) + (row * self._shape[1] + column) * entry

    def flush(self) -> None:
        assert self._file is not None
        with self._errors():
            os.fsync(self._file)

    def note(self, record: Record) -> None:
        draft = self._record.with_name(f"{self._record.name}.new")
        with self._errors():
            self._require_own()
            with draft.open("w") as file:
                json.dump({"version": RECORD_VERSION, **record._asdict()}, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._record)

    def finish(self) -> None:
        with self._errors():
            self._write_at(np.frombuffer(self._header, np.uint8), 0)
            self.flush()
            self._require_own()
            if self._path.exists():
                shutil.copymode(self._path, self._data)
            self._give_up_name(lambda: self._data.replace(self._path))
            self._record.unlink()

    def _give_up_name(self, change: Callable[[], object]) -> None:
        """Rename or delete the file, under the lock where the system allows that.

        Windows does neither to an open file. For the same reason it needs no lock meanwhile: if a
        second writer has opened the file, the change fails.
        """
        try:
            change()
        except PermissionError:
            self.close()
            change()

    def _read_at(self, size: int, offset: int) -> bytes:
        assert self._file is not None
        os.lseek(self._file, offset, os.SEEK_SET)
        return os.read(self._file, size)

    def _write_at(self, values: NDArray[Any], offset: int) -> None:
        assert self._file is not None
        rest = values.data.cast("B")
        os.lseek(self._file, offset, os.SEEK_SET)
        while rest:
            rest = rest[os.write(self._file, rest) :]

    def _earlier(self) -> Record | None:
        try:
            stored = json.loads(self._record.read_text())
            version = stored.pop("version")
            if version == 1:
                stored = {field: stored[field] for field in Record._fields[:3]}
            record = None if version > RECORD_VERSION else Record(**stored)
        except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
            raise self.unusable(f"'{self._record}' is missing or damaged") from None
        if record is None:
            raise self.unusable(f"'{self._record}' has format {version}, which needs a later ntkit")
        if not record.is_valid(version):
            raise self.unusable(f"'{self._record}' is damaged")
        return record if record.done else None

    def unusable(self, cause: str) -> NTKFileError:
        return NTKFileError(f"ntk: {cause}. To start again instead, delete '{self._data}'.")

    def _require_own(self) -> None:
        """Raise if the name has passed to another file. The lock holds only the open one."""
        assert self._file is not None
        if not (self._data.exists() and os.path.samestat(os.fstat(self._file), self._data.stat())):
            raise NTKFileError(f"ntk: '{self._data}' was deleted or replaced while it was written.")

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except NTKFileError:
            raise
        except OSError as error:
            raise NTKFileError(
                f"ntk: cannot write '{self._path}': {error.strerror or error}. What is done is "
                "kept: mend that, and run the same again."
            ) from error
