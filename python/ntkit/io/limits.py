"""Limits the size of the files that are read, once unpacked. docs/files.md states the limits."""

import gzip
import zlib
from pathlib import Path

from ntkit.errors import NTKValueError

TABLE_BYTES = 200 * 10**6
SOUND_BYTES = 500 * 10**6
ARRAY_BYTES = 2000 * 10**6


def require_at_most(path: Path, limit: int, kind: str, size: int | None = None) -> None:
    if (path.stat().st_size if size is None else size) > limit:
        raise NTKValueError(
            f"'{path}' is over the limit for {kind}, {limit // 10**6:,} MB. Use a part of it."
        )


def read_at_most(path: Path, limit: int, kind: str) -> bytes:
    require_at_most(path, limit, kind)
    packed = path.suffix.lower() == ".gz"
    try:
        with gzip.open(path) if packed else path.open("rb") as file:
            data = file.read(limit + 1)  # Neither a pipe nor gzip tells its true size.
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise NTKValueError(f"'{path}' is not a whole gzip file: {error}.") from error
    require_at_most(path, limit, kind + " once unpacked" * packed, len(data))
    return data
