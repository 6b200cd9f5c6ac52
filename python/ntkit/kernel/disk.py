"""A dense kernel as a .npy file, written tile by tile so that a run can be resumed."""

import hashlib
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ntkit import __version__
from ntkit.arrays import dtype_name
from ntkit.backend.tiles import Tile, tiles_between
from ntkit.jacobian.protocol import even_ranges
from ntkit.kernel.gram import Gram, dense_shape
from ntkit.kernel.partial_file import PartialFile, Record
from ntkit.memory import working_budget
from ntkit.progress import ProgressOption, reporting
from ntkit.ranks import ALONE, Ranks

_LARGEST_TILE = 2**24  # Entries. Larger ones are no faster, and lose more to a kill.
_MIRRORS = {"matrix": (1, 0), "trace": (1, 0), "diagonal": (1, 0, 2), "full": (1, 0, 3, 2)}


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
            planned = Record(_fingerprint(gram, side), side)
        ranks.require_same(planned, "ntk: the ranks differ in their model, points or processor.")
        with ranks.together():
            record = file.begin(planned, earlier) if ranks.rank == 0 else planned
        record = ranks.gather(record)[0]
        with ranks.together():
            file.join(token)

        down, across = (even_ranges(own.samples, side) for own in (gram.left, gram.right))
        tiles = tiles_between(down, across, gram.left is gram.right)
        for done in range(record.done, len(tiles), ranks.size):
            with ranks.together():
                if report is not None:
                    report(done / len(tiles))
                for tile in tiles[done + ranks.rank :][:1]:
                    _write_tile(file, gram, tile)
                    file.flush()
            with ranks.together():
                if ranks.rank == 0:
                    file.note(record._replace(done=min(done + ranks.size, len(tiles))))
        with ranks.together():
            if ranks.rank == 0:
                file.finish()
    return np.load(path, mmap_mode="r")


def _write_tile(file: PartialFile, gram: Gram, tile: Tile) -> None:
    entries = gram.block(tile.rows, tile.columns).dense(progress=False)
    down, across = (gram.left.outputs, gram.right.outputs) if gram.reduction == "matrix" else (1, 1)
    row, column = tile.rows.start * down, tile.columns.start * across
    file.write(entries.cpu().numpy(), row, column)
    if tile.mirrored:
        file.write(
            entries.permute(_MIRRORS[gram.reduction]).contiguous().cpu().numpy(), column, row
        )


def _tile_side(gram: Gram) -> int:
    """Choose a number of samples. It is a power of two, so that it seldom depends on the memory
    that is free."""
    for_each_pair = math.prod(
        dense_shape(gram.reduction, (1, gram.left.outputs), (1, gram.right.outputs))
    )
    entries = min(_LARGEST_TILE, working_budget(gram.device) / 8 / gram.dtype.itemsize)
    chunked = [side.ranges[0].stop for side in (gram.left, gram.right) if len(side.ranges) > 1]
    return 2 ** int(math.log2(max(min([math.sqrt(entries / for_each_pair), *chunked]), 2)))


def _fingerprint(gram: Gram, side: int) -> str:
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
