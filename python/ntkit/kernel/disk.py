"""A dense kernel as a .npy file, written tile by tile so that a run can be resumed."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ntkit.arrays import dtype_name
from ntkit.backend.tiles import Tile
from ntkit.kernel.gram import Gram, dense_shape
from ntkit.kernel.partial_file import PartialFile, Record
from ntkit.kernel.resuming import (
    MIRRORS,
    checksum,
    file_tiles,
    fingerprint,
    place_of,
    starting_point,
)
from ntkit.memory import working_budget
from ntkit.progress import Progress, ProgressOption, reporting
from ntkit.ranks import ALONE, Ranks

_LARGEST_TILE = 2**24  # Entries. Larger ones are no faster, and lose more to a kill.


def write_kernel(
    path: Path, gram: Gram, progress: ProgressOption = None, ranks: Ranks = ALONE
) -> "np.memmap[Any, Any]":
    """Write the file, and return it as a memory map. Ranks pass one Gram, and share its tiles."""
    with ranks.together():
        shape = gram.shape

    with (
        PartialFile(path, shape, np.dtype(dtype_name(gram.dtype))) as file,
        reporting(progress) as report,
    ):
        with ranks.together():
            earlier = file.claim() if ranks.rank == 0 else None
            side = earlier.side if earlier else _tile_side(gram)
        side, token = ranks.gather((side, file.token))[0]
        with ranks.together():
            mark = fingerprint(gram, side)
        ranks.require_same(mark, "ntk: the ranks differ in their model, points or processor.")
        with ranks.together():
            start = None
            if ranks.rank == 0:
                start = starting_point(file, gram, side, mark, earlier)
                file.begin(start[0])
        start = ranks.gather(start)[0]
        assert start is not None
        with ranks.together():
            file.join(token)

        _write_remaining(file, gram, *start, report, ranks)
        with ranks.together():
            if ranks.rank != 0:
                file.close()  # Windows renames no file that a process has open.
        with ranks.together():
            if ranks.rank == 0:
                file.finish()
    return np.load(path, mmap_mode="r")


def _write_remaining(
    file: PartialFile, gram: Gram, record: Record, damaged: set[int], report: Progress, ranks: Ranks
) -> None:
    """Write the tiles of the `damaged` bands and those that are not done, one for each rank at a
    time. The record follows after each turn."""
    tiles, sums = file_tiles(gram, record.side), list(record.checksums or ())
    bands = [tile.rows.start // record.side for tile in tiles]
    remaining = [i for i, band in enumerate(bands) if i >= record.done or band in damaged]
    for at in range(0, len(remaining), ranks.size):
        turn, own = remaining[at : at + ranks.size], 0
        with ranks.together():
            if report is not None:
                report((len(tiles) - len(remaining) + at) / len(tiles))
            if ranks.rank < len(turn):
                own = _write_tile(file, gram, tiles[turn[ranks.rank]])
                file.flush()
        for i, theirs in zip(turn, ranks.gather(own), strict=False):
            sums[bands[i]] += theirs
        with ranks.together():
            if ranks.rank == 0:
                file.note(record._replace(done=max(record.done, turn[-1] + 1), checksums=sums))


def _write_tile(file: PartialFile, gram: Gram, tile: Tile) -> int:
    """Compute a tile, write it and any mirror image, and return its checksum."""
    entries = gram.block(tile.rows, tile.columns).dense(progress=False)
    own, (rows, columns) = entries.cpu().numpy(), place_of(gram, tile)
    file.write(own, rows.start, columns.start)
    if tile.mirrored:
        image = entries.permute(MIRRORS[gram.reduction]).contiguous()
        file.write(image.cpu().numpy(), columns.start, rows.start)
    return checksum(own, tile)


def _tile_side(gram: Gram) -> int:
    """Choose a number of samples. It is a power of two, so that it seldom depends on the memory
    that is free."""
    for_each_pair = math.prod(
        dense_shape(gram.reduction, (1, gram.left.outputs), (1, gram.right.outputs))
    )
    entries = min(_LARGEST_TILE, working_budget(gram.device) / 8 / gram.dtype.itemsize)
    chunked = [side.longest_section for side in (gram.left, gram.right)]
    return 2 ** int(math.log2(max(min([math.sqrt(entries / for_each_pair), *chunked]), 2)))
