"""Reads points from a .npy or .npz file."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from numpy.typing import NDArray

from ntkit.errors import NTKError, NTKValueError, plural
from ntkit.io.columns import Table, choose
from ntkit.io.limits import ARRAY_BYTES, require_at_most
from ntkit.memory import require_memory

# A header's word on its size may be false, hence the last two.
_FAULTS = (ValueError, EOFError, BadZipFile, zlib.error, RuntimeError, OverflowError, MemoryError)


def named_arrays(path: Path, wanted: Sequence[int] | None = None) -> dict[str, Any]:
    """Return a .npz file's arrays by name, with None for those not `wanted`, or a .npy file's."""
    require_at_most(path, ARRAY_BYTES, kind := f"a {path.suffix} file")
    try:
        if path.suffix.lower() == ".npy":
            return {"": np.lib.format.open_memmap(path, "r")}
        with ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            require_at_most(path, ARRAY_BYTES, f"{kind} once unpacked", size)
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                if wanted is None or i in wanted
                else None
                for i, name in enumerate(archive.namelist())
            }
    except NTKError:
        raise
    except _FAULTS as error:
        cause = f"is not a whole {path.suffix} file of numbers ({error})"
        raise NTKValueError(f"'{path}' {cause}.") from error


def read_array(path: Path, columns: Sequence[str], target: Sequence[str]) -> Table:
    """Choose columns of a file's only array, or choose among its several arrays."""
    names = list(named_arrays(path, ()))
    if len(names) == 1 and list(columns) != names:
        rows = _rows(f"'{path}'", *named_arrays(path).values())
        width = rows.shape[1]
        ours, theirs, taken = choose(path, [[""] * width], range(width), columns, target)
        x, y = (_finite(f"'{path}'", rows, part) for part in (ours, theirs))
        return Table(x, y if theirs else None, taken)
    ours, theirs, taken = choose(path, [names], range(len(names)), columns, target, "array")
    if len(ours) > 1 and not columns:
        raise NTKValueError(f"'{path}' has several arrays: {names[:12]}. Choose with --columns.")
    arrays, parts = named_arrays(path, ours + theirs), []
    for name in (names[i] for i in ours + theirs):
        rows = _rows(what := f"{name!r} in '{path}'", arrays.pop(name))
        parts.append(_finite(what, rows, range(rows.shape[1])))
        if len(rows) != len(parts[0]):
            raise NTKValueError(
                f"{what} has {plural(len(rows), 'row')}, for {len(parts[0]):,} points."
            )
    targets = np.hstack(parts[len(ours) :]) if theirs else None
    return Table(np.hstack(parts[: len(ours)]), targets, taken)


def _rows(what: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind not in "biuf" or array.ndim not in (1, 2):
        found = f"{array.dtype} of shape {array.shape}"
        raise NTKValueError(f"{what} must hold real numbers, one point a row, not {found}.")
    if array.size == 0:
        raise NTKValueError(f"{what} holds no points.")
    return array.reshape(len(array), -1)


def _finite(what: str, rows: NDArray[Any], columns: Sequence[int]) -> NDArray[np.float64]:
    require_memory(8 * len(rows) * len(columns), torch.device("cpu"), what, "Use a part of it.")
    values = np.ascontiguousarray(rows[:, list(columns)], np.float64)
    if not np.isfinite(values).all():
        row, at = np.argwhere(~np.isfinite(values))[0]
        kind = "NaN" if np.isnan(values[row, at]) else "infinity"
        raise NTKValueError(f"{what} has {kind} in row {row}, column {columns[at] + 1}.")
    return values
