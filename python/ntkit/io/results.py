"""Writes results so that a file is either the old one or the whole new one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ntkit.errors import NTKValueError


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
    """A file that takes the place of `path` once it has been written."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise NTKValueError(f"cannot write '{path}': {error.strerror or error}.") from error
    finally:
        partial.unlink(missing_ok=True)
