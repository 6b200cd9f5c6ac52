"""Decides what a run may keep of the tiles that an earlier run has left in a kernel's file."""

import hashlib
import os
import platform
import zlib
from collections import defaultdict
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ntkit import __version__
from ntkit.arrays import dtype_name
from ntkit.backend.tiles import Tile, tiles_between
from ntkit.errors import plural, warn
from ntkit.jacobian.protocol import even_ranges
from ntkit.kernel.gram import Gram
from ntkit.kernel.partial_file import PartialFile, Record
from ntkit.kernel.tile_check import TileCheck

MIRRORS = {"matrix": (1, 0), "trace": (1, 0), "diagonal": (1, 0, 2), "full": (1, 0, 3, 2)}
_OTHER = "is of another model, input or option"
_GO_BACK = "Go back to that to resume it"
_LIBRARIES = ("MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "ATEN_", "CUBLAS_")  # They steer rounding.
# Raise this whenever some model's factors come to be rounded differently, as on another route.
_ARITHMETIC = 2


def file_tiles(gram: Gram, side: int) -> list[Tile]:
    down, across = (even_ranges(own.samples, side) for own in (gram.left, gram.right))
    return tiles_between(down, across, gram.left is gram.right)


def place_of(gram: Gram, tile: Tile) -> tuple[range, range]:
    """Return the rows and columns that a tile has in the file."""
    down, across = (gram.left.outputs, gram.right.outputs) if gram.reduction == "matrix" else (1, 1)
    rows, columns = tile.rows, tile.columns
    return (
        range(rows.start * down, rows.stop * down),
        range(columns.start * across, columns.stop * across),
    )


def checksum(entries: NDArray[Any], tile: Tile) -> int:
    """Return a tile's CRC-32. It starts from the tile's column, so that a moved one differs."""
    return zlib.crc32(entries.reshape(-1).data, tile.columns.start)


def starting_point(
    file: PartialFile, gram: Gram, side: int, mark: str, earlier: Record | None
) -> tuple[Record, set[int]]:
    """Return the record to go on from, and the numbers of the bands that must be written again.

    A band is a row of tiles, and `mark` is this run's `fingerprint`. The file is only read, and an
    error is raised if it belongs to another kernel.
    """
    check, tiles = TileCheck(gram, side), file_tiles(gram, side)
    layout = f"{gram.reduction} {dtype_name(gram.dtype)} {gram.shape} {gram.left is gram.right}"
    sums = [0] * len(even_ranges(gram.left.samples, side))
    record = Record(mark, side, 0, layout, _origin(gram, mark), check.sketch(), sums)
    if earlier is None:
        return record, set()

    same_bits, has_sums = earlier.fingerprint == mark, earlier.checksums is not None
    if has_sums and not same_bits:
        # Where nothing else could have changed a bit of the factors, the model or the input has.
        same_place = earlier.origin == _origin(gram, earlier.fingerprint)
        if same_place or earlier.layout != layout or not check.fits_sketch(earlier.sketch or ()):
            raise file.unusable(f"the unfinished '{file.name}' {_OTHER}. {_GO_BACK}")
    known = same_bits or has_sums  # If so, whatever is wrong with the file is damage.
    if not file.has_full_size():
        cause = "has been cut short or changed" if known else f"{_OTHER}, or has been cut short"
        raise file.unusable(f"the unfinished '{file.name}' {cause}")

    done, damaged, products = min(earlier.done, len(tiles)), set(), {}
    for rows, own in groupby(tiles[:done], lambda tile: tile.rows):
        band, in_band = rows.start // side, list(own)
        sums[band], mirrored, product = _read_band(file, gram, in_band, check)
        recorded = sums if earlier.checksums is None else earlier.checksums
        if not mirrored or recorded[band : band + 1] != [sums[band]]:
            damaged.add(band)
        elif not (same_bits and has_sums):
            products[band] = rows, in_band[-1].columns.stop, product
    agreement = check.agreement(list(products.values()))
    wrong = {band for band, agrees in zip(products, agreement, strict=True) if not agrees}
    if (wrong and not same_bits) or (damaged and not known):
        raise file.unusable(
            f"the unfinished '{file.name}' {_OTHER}{'' if known else ', or is damaged'}: its tiles "
            f"differ from this kernel's by more than rounding. {_GO_BACK}"
        )
    if damaged := damaged | wrong:
        warn(
            f"ntk: '{file.name}' is damaged or does not hold all that its record claims, so "
            f"{plural(len(damaged), 'row')} of tiles will be computed again."
        )
    kept = [0 if band in damaged else total for band, total in enumerate(sums)]
    return record._replace(done=done, checksums=kept), damaged


def _read_band(
    file: PartialFile, gram: Gram, tiles: list[Tile], check: TileCheck
) -> tuple[int, bool, Tensor]:
    """Return the sum of the tiles' checksums, whether each equals its mirror image exactly, and the
    sum of their products with the check's vectors."""
    total, mirrored, product = 0, True, torch.zeros((), dtype=torch.float64, device="cpu")
    for tile in tiles:
        rows, columns = place_of(gram, tile)
        entries = file.read(rows, columns)
        total += checksum(entries, tile)
        product = product + check.product(torch.from_numpy(entries), tile.rows, tile.columns)
        if tile.mirrored or tile.symmetric:
            image = entries.transpose(MIRRORS[gram.reduction])
            mirrored &= np.array_equal(image, file.read(columns, rows))
    return total, mirrored, product


def _origin(gram: Gram, mark: str) -> str:
    """Hash a fingerprint with all that decides its bits, apart from the model and the input."""
    software = __version__, _ARITHMETIC, torch.__version__, np.__version__, gram.backend.label
    machine = platform.node(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    options = sorted(item for item in os.environ.items() if item[0].startswith(_LIBRARIES))
    factors = [(own.device, own.ranges[0], own.cost()) for own in (gram.left, gram.right)]
    return hashlib.sha256(repr((mark, software, machine, options, factors)).encode()).hexdigest()


def fingerprint(gram: Gram, side: int) -> str:
    """Hash the very factors that tiles of this side are made from, which decide every bit."""
    streams: dict[tuple[int, ...], Any] = defaultdict(hashlib.sha256)

    def feed(key: tuple[int, ...], tensor: Tensor) -> None:
        for rows in tensor.split(1024):
            streams[key].update(rows.contiguous().cpu().numpy().tobytes())

    for which, jacobian in enumerate(dict.fromkeys([gram.left, gram.right])):
        places = {name: place for place, name in enumerate(jacobian.sizes)}
        sections = map(jacobian.section, even_ranges(jacobian.samples, side))
        for block in (block for section in sections for _, block in section.blocks()):
            for name in block.sizes:
                first, place = block.parts[name][0], places[name]
                summands = [one for part in block.parts[name] for one in part.summands()]
                for i, summand in enumerate(summands):
                    for slot, tensor in zip((1, 0), summand.tensors()[::-1], strict=False):
                        feed((which, place, i, slot), tensor)
                if first is not summands[0]:
                    feed((which, place, -1, 0), first.backprops)
    settings = __version__, gram.backend.label, gram.reduction, dtype_name(gram.dtype), gram.shape
    digests = [(key, stream.hexdigest()) for key, stream in sorted(streams.items())]
    return hashlib.sha256(repr((settings, digests)).encode()).hexdigest()
