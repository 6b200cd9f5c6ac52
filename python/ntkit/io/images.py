"""Reads, crops and resizes a picture, as (height, width, channels)."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from ntkit.errors import NTKValueError
from ntkit.memory import require_memory

if TYPE_CHECKING:
    from PIL.Image import Image

SAMPLE = Path(__file__).parent / "data" / "camera.png"
SAMPLE_CREDIT = "Cameraman, by Lav Varshney (CC0)"

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601


def read_image(path: Path, colour: bool = False) -> NDArray[np.float32]:
    """Return a picture's pixels, (height, width, 1), or with `colour` (height, width, 3).

    It is turned upright and laid over white. White is 1 for 8- and 16-bit files; other depths keep
    their own scale.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            # Given a path, Pillow maps a plain TIFF into memory, and scrambles a rotated one.
            with path.open("rb") as file, Image.open(file) as opened:
                ImageOps.exif_transpose(opened, in_place=True)
                pixels = _levels(opened, colour)
    except UnidentifiedImageError as error:
        raise NTKValueError(f"'{path}' is not a picture in a format that Pillow reads.") from error
    except (
        SyntaxError,  # Pillow's word for a broken file.
        ValueError,
        Image.DecompressionBombError,
        Image.DecompressionBombWarning,
    ) as error:
        raise NTKValueError(f"cannot read '{path}': {error}") from error
    if not np.isfinite(pixels).all():
        raise NTKValueError(f"'{path}' has pixels that are NaN or infinite.")
    return pixels


def central_square(pixels: NDArray[np.float32]) -> NDArray[np.float32]:
    height, width = pixels.shape[:2]
    side = min(height, width)
    top, left = (height - side) // 2, (width - side) // 2
    return pixels[top : top + side, left : left + side]


def resized(pixels: NDArray[np.float32], shape: tuple[int, ...]) -> NDArray[np.float64]:
    from PIL import Image

    height, width = shape
    what = f"a {height:,} × {width:,} grid"
    require_memory(1000 * height * width, torch.device("cpu"), what, "Lower --size.")
    planes = (Image.fromarray(np.ascontiguousarray(plane)) for plane in np.moveaxis(pixels, 2, 0))
    scaled = [
        np.asarray(plane.resize((width, height), Image.Resampling.LANCZOS)) for plane in planes
    ]
    return np.stack(scaled, 2).astype(np.float64)


def _levels(image: "Image", colour: bool) -> NDArray[np.float32]:
    if image.mode.startswith(("I", "F")):  # Pillow's conversions would clip these at 255.
        deep = ";16" in image.mode or (image.mode == "I" and image.format == "PPM")
        grey = np.asarray(image, np.float32)[..., None] / np.float32(65535 if deep else 1)
        return grey.repeat(3, 2) if colour else grey
    pixels = np.asarray(image.convert("RGBA"), np.float32) / np.float32(255)
    opacity = pixels[..., 3:]
    levels = pixels[..., :3] if colour else (pixels[..., :3] @ _LUMA)[..., None]
    return levels * opacity + (1 - opacity)
