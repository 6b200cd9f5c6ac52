import csv
import struct
import wave
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

import ntkit
from ntkit.io import arrays
from ntkit.io.results import replacing, write_csv
from ntkit.io.signals import Choices, read_signal

GREY = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)


def read_image(path, size):
    return read_signal(path, Choices(side=size, square=True)).y.reshape(size, size)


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
    "16.pgm": lambda path: Image.fromarray(GREY.astype(np.int32) * 257).save(path),
    "float.tif": lambda path: Image.fromarray(GREY / np.float32(255)).save(path),
    "wide.png": lambda path: Image.fromarray(np.pad(GREY, ((0, 0), (3, 3)))).save(path),
    "tall.png": lambda path: Image.fromarray(np.pad(GREY, ((2, 2), (0, 0)))).save(path),
    "rotated.png": rotated,
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_way_to_save_a_picture_reads_the_same(name, tmp_path):
    SAVERS[name](tmp_path / name)
    np.testing.assert_allclose(read_image(tmp_path / name, 8), GREY / 255, atol=1e-6)


def test_a_rotated_tiff_that_is_not_square(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY[:3])).save(tmp_path / "a.tif", exif=exif)
    signal = read_signal(tmp_path / "a.tif", Choices())
    np.testing.assert_allclose(signal.y.reshape(signal.shape), GREY[:3] / 255, atol=1e-6)


def test_colour_and_transparency(tmp_path):
    pixels = [[(255, 0, 0, 255), (0, 255, 0, 255)], [(0, 0, 0, 0), (0, 0, 0, 51)]]
    Image.fromarray(np.array(pixels, np.uint8)).save(tmp_path / "a.png")
    np.testing.assert_allclose(read_image(tmp_path / "a.png", 2), [[0.299, 0.587], [1, 0.8]], 1e-6)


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


def tiff(path, levels, photometric):
    """Write a TIFF file of one strip, as Pillow cannot for most of these. A big-endian one is
    compressed."""
    height, width, channels = np.atleast_3d(levels).shape
    order, magic, method = (">", b"MM", 8) if levels.dtype.byteorder == ">" else ("<", b"II", 1)
    data = zlib.compress(levels.tobytes()) if method == 8 else levels.tobytes()
    tags = {256: width, 257: height, 258: 8 * levels.itemsize, 259: method, 262: photometric}
    tags |= {273: 8, 277: channels, 278: height, 279: len(data)}
    tags[339] = " uif".index(levels.dtype.kind)
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, n) for tag, n in tags.items())
    start = struct.pack(f"{order}2sHI", magic, 42, 8 + len(data))
    path.write_bytes(start + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))
    return path


@pytest.mark.parametrize(
    ("levels", "dtype", "photometric", "expected"),
    [
        ([1, 2**32 - 256], "<u4", 1, [1, 2**32 - 256]),
        ([1, -5], "<i4", 1, [1, -5]),
        ([1, -5], "<i2", 1, [1, -5]),
        ([0, 51], "u1", 0, [1, 0.8]),
        ([0, 13107], "<u2", 0, [1, 0.8]),
        ([1, 13107], "<u2", 1, [1 / 65535, 0.2]),
        ([0, 0.5], "<f4", 0, "white is zero"),
        ([1, 13107], ">u2", 1, [1 / 65535, 0.2]),
        ([1, -5], ">i2", 1, "swap its bytes"),
        ([1, -5], ">f4", 1, "swap its bytes"),
        ([1, -5], "i1", 1, "signed bytes"),
        ([[1, 2, 3], [4, 5, 6]], "<u2", 2, "cut to 8 bits"),
    ],
)
def test_a_tiff_is_right_or_refused(levels, dtype, photometric, expected, tmp_path):
    path = tiff(tmp_path / "a.tif", np.array([levels], dtype), photometric)
    if isinstance(expected, str):
        with pytest.raises(ntkit.NTKError, match=expected):
            read_signal(path, Choices())
    else:
        np.testing.assert_allclose(read_signal(path, Choices()).y[:, 0], expected, 1e-6)


def png(colour_type, channels):
    """Return a PNG file of one pixel, with 16 bits a channel."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, colour_type, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(b"\0" + b"\1\2" * channels), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("data", [png(2, 3), png(4, 2), png(6, 4), b"P6 1 1 65535 " + bytes(6)])
def test_other_deep_colour_is_not_cut_either(data, tmp_path):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ntkit.NTKError, match="cut to 8 bits"):
        read_signal(tmp_path / "a", Choices())


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png"])
def test_a_first_frame_is_named(name, tmp_path):
    first, second = Image.fromarray(GREY), Image.fromarray(255 - GREY)
    first.save(tmp_path / name)
    assert "frame" not in read_signal(tmp_path / name, Choices()).taken
    first.save(tmp_path / name, save_all=True, append_images=[second])
    signal = read_signal(tmp_path / name, Choices())
    assert "only its first frame" in signal.taken
    np.testing.assert_allclose(signal.y.reshape(8, 8), GREY / 255, atol=1e-6)


@pytest.mark.parametrize("name", ["iris.data", "points", "a.npy.gz"])
def test_an_unknown_suffix(name, tmp_path):
    (tmp_path / name).write_text("x,y\n1,2\n")
    for choices in (Choices(), Choices(columns=["x"])):
        with pytest.raises(ntkit.NTKError, match=r"from its suffix.*\.csv"):
            read_signal(tmp_path / name, choices)
    Image.fromarray(GREY).save(tmp_path / name, "PNG")
    np.testing.assert_allclose(read_image(tmp_path / name, 8), GREY / 255, atol=1e-6)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "result"
    path.write_bytes(b"old")
    with pytest.raises(ntkit.NTKError, match="No space"), replacing(path) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("result", b"old")]


def test_a_picture_can_keep_its_shape_and_colours(tmp_path):
    Image.new("RGB", (40, 10), (255, 0, 51)).save(tmp_path / "a.png")
    signal = read_signal(tmp_path / "a.png", Choices(side=8, channels=True))
    assert signal.shape == (2, 8) and "40 × 10 picture, at 8 × 2" in signal.taken
    np.testing.assert_allclose(signal.x, ntkit.grid(2, 8), atol=1e-7)
    np.testing.assert_allclose(signal.y, [[1, 0, 0.2]] * 16, atol=1e-6)
    assert read_signal(tmp_path / "a.png", Choices(side=100)).shape == (10, 40)  # Never enlarged.


SOUND, APART = np.array([[0, 0.5, -1, 0.25, -0.125], [0.25, 0, 0, 0, 0]])


@pytest.mark.parametrize("kind", ["u1", "i2", "i3", "i4", "f4", "f8"])
@pytest.mark.parametrize("stereo", [False, True])
def test_every_way_to_save_a_sound_reads_the_same(kind, stereo, tmp_path):
    sides = np.stack([SOUND + APART, SOUND - APART], 1) if stereo else SOUND
    path, scale = tmp_path / "a.WAV", 1 if kind[0] == "f" else 2 ** (8 * int(kind[1]) - 1)
    if kind == "i3":
        with wave.open(str(path), "wb") as file:
            file.setparams((1 + stereo, 3, 8000, 0, "NONE", ""))
            file.writeframes(
                b"".join(int(v * scale).to_bytes(3, "little", signed=True) for v in sides.flat)
            )
    else:
        wavfile.write(path, 8000, ((sides + (kind == "u1")) * scale).astype(kind))
    signal = read_signal(path, Choices())
    assert signal.y[:, 0].tolist() == SOUND.tolist() and signal.x[:, 0].tolist() == [
        -1,
        -0.5,
        0,
        0.5,
        1,
    ]
    assert read_signal(path, Choices(channels=True)).y.ravel().tolist() == sides.ravel().tolist()
    assert read_signal(path, Choices(samples=2)).y[:, 0].tolist() == [0.5, -1]


def test_a_sound_cut_anywhere_is_refused(tmp_path):
    wavfile.write(tmp_path / "a.wav", 8000, (100 * SOUND).astype("i2"))
    whole = (tmp_path / "a.wav").read_bytes()
    for length in range(len(whole)):
        (tmp_path / "a.wav").write_bytes(whole[:length])
        with pytest.raises(ntkit.NTKError, match="not a whole WAV"):
            read_signal(tmp_path / "a.wav", Choices())


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.wav", "a.npy", "a.npz"])
def test_a_file_past_its_limit_is_refused_unread(name, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(10**10)  # Sparse.
    with pytest.raises(ntkit.NTKError, match=r"over the limit .* MB"):
        read_signal(tmp_path / name, Choices())


def test_arrays(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, np.asfortranarray([[1, 2, 30], [3, np.nan, 10]]))
    signal = read_signal(path, Choices(columns=["1"], target=["3"], rescale=True))
    assert (signal.x.tolist(), signal.y.tolist()) == ([[-1], [1]], [[30], [10]])
    with pytest.raises(ntkit.NTKError, match="NaN in row 1, column 2"):
        read_signal(path, Choices())
    with path.open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12, 2)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ntkit.NTKError, match="not a whole"):
        read_signal(path, Choices())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(save, tmp_path):
    path, x, y = tmp_path / "a.npz", [[1, 2], [3, 4], [5, 6]], [7.5, 8, 9]

    def read(**choices):
        signal = read_signal(path, Choices(**choices))
        return signal.x.tolist(), None if signal.y is None else signal.y[:, 0].tolist()

    save(path, points=x)
    assert read() == read(columns=["points"]) == (x, None)
    assert read(target=["2"]) == ([[1], [3], [5]], [2, 4, 6])
    save(path, x=x, y=y)
    assert read(target=["y"]) == (x, y)
    save(path, x=x, y=y, short=[1], note=np.array([{}]), gap=[1, np.nan, 2])
    assert read(columns=["x"], target=["y"]) == (x, y)
    assert read(columns=["y", "x"])[0][0] == [7.5, 1, 2]
    for choices, message in (
        ({}, "several arrays.*'x', 'y'.*--columns"),
        ({"columns": ["z"]}, "no array 'z'"),
        ({"columns": ["x", "short"]}, "'short' .* has 1 row, for 3 points"),
        ({"columns": ["note"]}, "file of numbers"),
        ({"columns": ["gap"]}, "'gap' .* has NaN in row 1"),
    ):
        with pytest.raises(ntkit.NTKError, match=message):
            read(**choices)


def test_a_bad_npz(tmp_path, monkeypatch):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, np.zeros(1000))
    whole = path.read_bytes()
    for data in (whole[:length] for length in range(0, len(whole), 7)):
        (tmp_path / "cut.npz").write_bytes(data)
        with pytest.raises(ntkit.NTKError, match="not a whole"):
            read_signal(tmp_path / "cut.npz", Choices())
    with (
        zipfile.ZipFile(tmp_path / "false.npz", "w") as archive,
        archive.open("x.npy", "w") as file,
    ):
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12, 2)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ntkit.NTKError, match="not a whole"):
        read_signal(tmp_path / "false.npz", Choices())
    monkeypatch.setattr(arrays, "ARRAY_BYTES", 4000)
    with pytest.raises(ntkit.NTKError, match=r"over the limit .* once unpacked"):
        read_signal(path, Choices())


def test_text_stays_text_in_a_csv(tmp_path):
    write_csv(tmp_path / "a.csv", [{"a": "=1+1", "b": -1.5}, {"a": 'x,"y"\n', "b": np.nan}])
    with (tmp_path / "a.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["a", "b"], ["'=1+1", "-1.5"], ['x,"y"\n', ""]]
