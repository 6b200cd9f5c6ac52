"""Reads a user's picture, sound, array or table as points and their values."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ntkit.errors import NTKValueError, plural
from ntkit.io.arrays import read_array
from ntkit.io.images import UnknownKind, central_square, read_image, resized
from ntkit.io.sounds import loudest_stretch, read_sound
from ntkit.io.tables import read_table
from ntkit.networks.coordinates import grid

_TEXT = (".csv", ".tsv", ".tab", ".txt", ".dat", ".xyz")
_ARRAYS = (".npy", ".npz")
_OTHERS = {
    "CSV": (".xls", ".xlsx", ".ods", ".parquet", ".json"),
    "WAV": (".mp3", ".flac", ".ogg", ".m4a", ".aac", ".aiff"),
    ".npy": (".pt", ".mat"),
}


@dataclass(frozen=True)
class Signal:
    x: NDArray[np.float64]  # (points, coordinates)
    y: NDArray[np.float64] | None  # (points, channels)
    shape: tuple[int, ...] | None  # Of the grid, if x is one.
    taken: str  # What was made of the file, for the user.


@dataclass(frozen=True)
class Choices:
    """Says what to take from a file. docs/files.md describes each choice."""

    side: int | None = None  # Of a picture.
    square: bool = False  # Whether to crop a picture, and enlarge it if need be.
    samples: int | None = None  # The most of a sound.
    rows: int | None = None  # The most of a table.
    channels: bool = False
    columns: Sequence[str] = ()
    target: Sequence[str] = ()
    decimal: str | None = None
    rescale: bool = False


def read_signal(path: Path, choices: Choices) -> Signal:
    """Read a file as its suffix says. One with an unknown suffix is tried as a picture."""
    suffix = path.suffix.lower()
    for remedy, suffixes in _OTHERS.items():
        if suffix in suffixes:
            raise NTKValueError(f"cannot read '{path}': save it as {remedy} first.")
    unpacked = Path(path.stem).suffix.lower() if suffix == ".gz" else suffix
    try:
        if suffix in _ARRAYS or unpacked in _TEXT:
            return _points(path, choices)
        signal = _sound(path, choices) if suffix in (".wav", ".wave") else _picture(path, choices)
    except UnknownKind:
        raise NTKValueError(
            f"cannot tell what '{path}' holds from its suffix. Rename or unpack it: a table ends "
            f"in {', '.join(_TEXT)} or one of those and .gz, an array in .npy or .npz, and a "
            "sound in .wav."
        ) from None
    except OSError as error:
        raise NTKValueError(f"cannot read '{path}': {error.strerror or error}.") from error
    if choices.columns or choices.target or choices.decimal:
        raise NTKValueError(
            f"--columns, --target and --decimal are for a table, and '{path}' is not one."
        )
    return signal


def _on_a_grid(values: NDArray[np.float64], taken: str) -> Signal:
    shape = values.shape[:-1]
    x = grid(*shape, dtype=torch.float64).cpu().numpy()
    return Signal(x, values.reshape(len(x), -1), shape, taken)


def _picture(path: Path, choices: Choices) -> Signal:
    pixels, has_more = read_image(path, choices.channels)
    height, width = shape = pixels.shape[:2]
    taken = f"the {width} × {height} picture"
    if choices.side and choices.square:
        pixels, shape = central_square(pixels), (choices.side, choices.side)
        taken = f"the central square of {taken}" if width != height else taken
    elif choices.side and (scale := choices.side / max(shape)) < 1:
        shape = max(round(height * scale), 1), max(round(width * scale), 1)
    if shape != (height, width):
        taken += f", at {shape[1]} × {shape[0]}"
    return _on_a_grid(resized(pixels, shape), taken + "; only its first frame" * has_more)


def _sound(path: Path, choices: Choices) -> Signal:
    samples, rate = read_sound(path)
    taken = f"{plural(len(samples), 'sample')} at {rate:,} Hz"
    if samples.shape[1] > 1 and not choices.channels:
        taken += f", the mean of {samples.shape[1]} channels"
        samples = samples.mean(1, keepdims=True)
    if choices.samples and choices.samples < len(samples):
        start = loudest_stretch(samples, choices.samples)
        samples = samples[start : start + choices.samples].copy()
        taken = f"the loudest {len(samples):,} in a row, from {start / rate:.3f} s, of {taken}"
    return _on_a_grid(samples, taken)


def _points(path: Path, choices: Choices) -> Signal:
    if path.suffix.lower() in _ARRAYS:
        x, y, columns = read_array(path, choices.columns, choices.target)
    else:
        x, y, columns = read_table(path, choices.columns, choices.target, choices.decimal)
    taken = plural(len(x), "point")
    if choices.rescale:
        low, high = x.min(0) / 2, x.max(0) / 2  # Halved, so that no difference overflows.
        x = (x - (low + high)) / np.where(high > low, high - low, 1)
        taken += ", rescaled to [-1, 1]"
    if choices.rows and choices.rows < len(x):
        kept = np.sort(np.random.default_rng(0).choice(len(x), choices.rows, replace=False))
        x, y, taken = x[kept], None if y is None else y[kept], f"a random {len(kept):,} of {taken}"
    return Signal(np.ascontiguousarray(x), y, None, f"{taken}; {columns}")
