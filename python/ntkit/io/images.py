"""Reads a picture as a square of grey levels."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ntkit.errors import NTKValueError

if TYPE_CHECKING:
    from PIL.Image import Image

SAMPLE = Path(__file__).parent / "data" / "camera.png"
SAMPLE_CREDIT = "Cameraman, by Lav Varshney (CC0)"

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601


def read_image(path: Path, size: int) -> tuple[NDArray[np.float64], tuple[int, int]]:
    """The central square, upright, at size × size; and the whole picture's width and height.

    White is 1 for 8- and 16-bit files; other depths keep their own scale.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path) as opened:
                grey = _grey(ImageOps.exif_transpose(opened) or opened)
    except UnidentifiedImageError as error:
        raise NTKValueError(f"'{path}' is not a picture in a format that Pillow reads.") from error
    except OSError as error:
        raise NTKValueError(f"cannot read '{path}': {error.strerror or error}.") from error
    except (
        SyntaxError,  # Pillow's word for a broken file.
        ValueError,
        Image.DecompressionBombError,
        Image.DecompressionBombWarning,
    ) as error:
        raise NTKValueError(f"cannot read '{path}': {error}") from error
    if not np.isfinite(grey).all():
        raise NTKValueError(f"'{path}' has pixels that are NaN or infinite.")

    height, width = grey.shape
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    square = Image.fromarray(np.ascontiguousarray(grey[top : top + side, left : left + side]))
    resized = square.resize((size, size), Image.Resampling.LANCZOS)
    return np.asarray(resized, np.float64), (width, height)


def _grey(image: "Image") -> NDArray[np.float32]:
    if image.mode.startswith(("I", "F")):  # Pillow's conversions would clip these at 255.
        return np.asarray(image, np.float32) / np.float32(65535 if ";16" in image.mode else 1)
    pixels = np.asarray(image.convert("RGBA"), np.float32) / np.float32(255)
    opacity = pixels[..., 3]
    return (pixels[..., :3] @ _LUMA) * opacity + (1 - opacity)  # Over white.
