"""Reads a WAV file."""

import struct
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ntkit.errors import NTKValueError
from ntkit.io.limits import SOUND_BYTES, require_at_most


def read_sound(path: Path) -> tuple[NDArray[np.float64], int]:
    """Return the sound, (samples, channels) with full scale at 1, and its rate in Hz."""
    from scipy.io import wavfile

    require_at_most(path, SOUND_BYTES, "a WAV file")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", wavfile.WavFileWarning)  # Chunks of tags are skipped.
            warnings.filterwarnings("error", "Reached EOF prematurely")
            rate, raw = wavfile.read(path)
    except (
        ValueError,
        EOFError,
        TypeError,
        struct.error,
        ZeroDivisionError,
        UnboundLocalError,  # SciPy's word for a file with no samples chunk.
        wavfile.WavFileWarning,
    ) as error:
        raise NTKValueError(
            f"'{path}' is not a whole WAV file of integer or float samples: {error}"
        ) from error
    if raw.size == 0 or rate == 0:
        raise NTKValueError(f"'{path}' holds no samples.")
    samples = raw.reshape(len(raw), -1).astype(np.float64)
    if raw.dtype.kind in "iu":
        half = 2.0 ** (8 * raw.itemsize - 1)
        samples -= half * (raw.dtype.kind == "u")
        samples /= half
    elif len(bad := np.flatnonzero(~np.isfinite(samples).all(1))):
        raise NTKValueError(f"'{path}': sample {bad[0]} is NaN or infinite.")
    return samples, rate


def loudest_stretch(samples: NDArray[np.float64], length: int) -> int:
    """Return the start of the `length` consecutive samples that have the most energy."""
    energy = np.concatenate([[0], np.einsum("ij,ij->i", samples, samples).cumsum()])
    return int((energy[length:] - energy[:-length]).argmax())
