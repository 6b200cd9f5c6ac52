"""Cuts a result, (samples, outputs, samples', outputs'), into tiles, and mirrors them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor


class Tile(NamedTuple):
    """Locates one rectangular block of a result."""

    rows: slice  # Of samples, as are the columns.
    columns: slice
    symmetric: bool  # It lies on the diagonal of a symmetric result.
    mirrored: bool  # It lies below that diagonal, and so stands for its mirror image too.

    def places(self, out: Tensor) -> list[Tensor]:
        """Return the tile's view of `out`, and then that of its mirror image, if it has one."""
        own = out[self.rows, :, self.columns]
        return [own, out[self.columns, :, self.rows]] if self.mirrored else [own]


def tiles_between(down: Sequence[slice], across: Sequence[slice], symmetric: bool) -> list[Tile]:
    """List the tiles row by row; of a symmetric result, those of its lower triangle."""
    return [
        Tile(rows, columns, symmetric and i == j, symmetric and j < i)
        for i, rows in enumerate(down)
        for j, columns in enumerate(across[: i + 1] if symmetric else across)
    ]


def tiles_of(shape: Sequence[int], side: int, symmetric: bool) -> list[Tile]:
    """List tiles of about `side` rows and columns. The first is the largest."""

    def cut(samples: int, outputs: int) -> list[slice]:
        size = max(side // outputs, 1)
        return [slice(start, start + size) for start in range(0, samples, size)]

    return tiles_between(cut(*shape[:2]), cut(*shape[2:]), symmetric)


def mirror_image(block: Tensor) -> Tensor:
    return block.transpose(0, 2).transpose(1, 3)


def mirroring(tiles: Sequence[Tile], out: Tensor) -> Iterator[tuple[Tile, Tensor]]:
    """Yield each tile with its place in `out`, and mirror it once the caller has filled that."""
    for tile in tiles:
        block, *mirror = tile.places(out)
        yield tile, block
        for place in mirror:
            # A CPU transposes a few rows at a time several times faster, as they stay in cache.
            step = max(32 // block.shape[1] if out.is_cpu else len(block), 1)
            for band, own in zip(place.split(step, 2), block.split(step), strict=True):
                band.copy_(mirror_image(own))
