"""Limits the size of the files that are read. docs/files.md states the limits."""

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
    with path.open("rb") as file:
        data = file.read(limit + 1)  # A pipe has no size.
    require_at_most(path, limit, kind, len(data))
    return data
