import numpy as np
import pytest
from PIL import Image

import ntkit
from ntkit.io.images import read_image
from ntkit.io.results import replacing

GREY = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn a quarter clockwise to show.
    Image.fromarray(np.rot90(GREY)).save(
        path, "JPEG" if path.suffix == ".jpg" else "PNG", exif=exif
    )


SAVERS = {
    **{
        f"{mode}.{suffix}": lambda path, mode=mode: Image.fromarray(GREY).convert(mode).save(path)
        for mode, suffix in [
            *((mode, "png") for mode in ("L", "LA", "RGB", "RGBA", "P")),
            *(("RGB", "bmp"), ("CMYK", "tif"), ("L", "gif"), ("L", "pgm")),
        ]
    },
    "16.png": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
    "float.tif": lambda path: Image.fromarray(GREY / np.float32(255)).save(path),
    "wide.png": lambda path: Image.fromarray(np.pad(GREY, ((0, 0), (3, 3)))).save(path),
    "tall.png": lambda path: Image.fromarray(np.pad(GREY, ((2, 2), (0, 0)))).save(path),
    "rotated.png": rotated,
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_way_to_save_a_picture_reads_the_same(name, tmp_path):
    SAVERS[name](tmp_path / name)
    np.testing.assert_allclose(read_image(tmp_path / name, 8)[0], GREY / 255, atol=1e-6)


def test_colour_and_transparency(tmp_path):
    pixels = [[(255, 0, 0, 255), (0, 255, 0, 255)], [(0, 0, 0, 0), (0, 0, 0, 51)]]
    Image.fromarray(np.array(pixels, np.uint8)).save(tmp_path / "a.png")
    np.testing.assert_allclose(
        read_image(tmp_path / "a.png", 2)[0], [[0.299, 0.587], [1, 0.8]], 1e-6
    )


def test_unreadable_pictures(tmp_path):
    Image.fromarray(np.tile(GREY, (9, 9))).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:90])
    (tmp_path / "text.png").write_text("x,y\n")
    Image.fromarray(np.full((2, 2), np.nan, np.float32)).save(tmp_path / "nan.tif")
    for name, message in {
        "cut.png": "truncated",
        "text.png": "not a picture",
        "nan.tif": "NaN",
        "missing.png": "No such file",
        ".": "directory",
    }.items():
        with pytest.raises(ntkit.NTKError, match=message):
            read_image(tmp_path / name, 4)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "result"
    path.write_bytes(b"old")
    with pytest.raises(ntkit.NTKError, match="No space"), replacing(path) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("result", b"old")]
