"""Reads, crops and resizes a picture, as (height, width, channels)."""

import re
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


class UnknownKind(Exception):
    """A file has neither a picture's suffix nor a picture's first bytes."""


def read_image(path: Path, colour: bool = False) -> tuple[NDArray[np.float32], bool]:
    """Return a picture's first frame, (height, width, 3 if `colour` else 1), and if it has more.

    It is turned upright and laid over white. White is 1 for unsigned levels of up to 16 bits;
    others keep their own scale.
    """
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            # Given a path, Pillow maps a plain TIFF into memory, and scrambles a rotated one.
            with path.open("rb") as file, Image.open(file) as opened:
                pixels = _levels(opened, colour)
                has_more = getattr(opened, "is_animated", False)
    except UnidentifiedImageError as error:
        if path.suffix.lower() not in Image.registered_extensions():
            raise UnknownKind from error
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
    return pixels, has_more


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
    from PIL import ImageOps

    tags = getattr(image, "tag_v2", {})  # A TIFF's bits, sample format and photometric meaning.
    bits, signed, inverted = max(tags.get(258, [0])), 2 in tags.get(339, ()), tags.get(262) == 0
    deep = ";16" in image.mode or (image.mode == "I" and image.format == "PPM")
    # Only the decoder's arguments show the depth of a PNG, an SGI or a PPM file.
    decoders = str([(tile[0], tile[3]) for tile in getattr(image, "tile", ())])
    wide = bits > 8 or re.search(r"[AB];16B|SGI16|'ppm\w*', \('RGB', (\d{4}|[3-9]\d\d)", decoders)
    if re.search(r"'libtiff', \('[IF];\d+B[SF]", decoders):
        raise ValueError("Pillow would swap its bytes. Save it little-endian, or uncompressed.")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's conversions would clip these at 255.
        if inverted and not deep:
            raise ValueError("its white is zero, and it has no level for black. Save it as .npy.")
        levels = np.asarray(image)
        if bits == 32 and image.mode == "I" and not signed:
            levels = levels.view(np.uint32)
        grey = levels.astype(np.float32) / np.float32(2 ** (bits or 16) - 1 if deep else 1)
        return (1 - grey if inverted else grey)[..., None].repeat(3 if colour else 1, 2)
    if wide or signed:
        cause = "its levels are signed bytes" if signed else "its channels would be cut to 8 bits"
        raise ValueError(f"{cause}. Save it as 16-bit grey, or with 8 unsigned bits a channel.")
    pixels = np.asarray(image.convert("RGBA"), np.float32) / np.float32(255)
    opacity = pixels[..., 3:]
    levels = pixels[..., :3] if colour else (pixels[..., :3] @ _LUMA)[..., None]
    return levels * opacity + (1 - opacity)
