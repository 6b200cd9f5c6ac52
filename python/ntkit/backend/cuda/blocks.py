"""A kernel in several launches: for an `out` on the host, or to keep the packed factors small."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from ntkit.backend.cuda.gpu import Gpu
from ntkit.backend.tiles import mirror_image, mirroring, tiles_of
from ntkit.jacobian.terms import Term, select_block
from ntkit.progress import Progress

# Queues the sum of some terms into a tensor on the GPU; the last argument is `symmetric`.
Launch: TypeAlias = Callable[[Sequence[Term], Tensor, bool], None]


def assemble_on_device(
    launch: Launch, terms: Sequence[Term], out: Tensor, symmetric: bool, side: int
) -> None:
    for tile, block in mirroring(tiles_of(out.shape, side, symmetric), out):
        launch(select_block(terms, tile.rows, tile.columns), block, tile.symmetric)


def stream_to_host(
    gpu: Gpu,
    launch: Launch,
    terms: Sequence[Term],
    out: Tensor,
    symmetric: bool,
    side: int,
    progress: Progress,
) -> None:
    """Returns once `out` is whole. Two slots take turns, so that one block is computed while the
    one before it crosses the bus and is put in its place."""
    tiles = tiles_of(out.shape, side, symmetric)
    largest = tiles[0].places(out)[0].numel() * (2 if symmetric and len(tiles) > 1 else 1)
    slots = [
        _Slot(out.new_empty(largest, device=gpu.device), gpu.pinned(largest, out.dtype))
        for _ in tiles[:2]
    ]
    computing, copying = gpu.runtime.current_stream(gpu.index), gpu.runtime.Stream(gpu.index)
    try:
        for turn in range(len(tiles) + 1):
            if turn < len(tiles):
                tile, slot = tiles[turn], slots[turn % 2]
                slot.places = tile.places(out)
                block, *mirror = slot.parts(slot.on_device)
                launch(select_block(terms, tile.rows, tile.columns), block, tile.symmetric)
                if mirror:  # The bus is quicker than a transposition on the host.
                    mirror[0].copy_(mirror_image(block))
                copying.wait_stream(computing)
                with gpu.runtime.stream(copying):
                    slot.send()
                slot.arrived = copying.record_event()
            if turn > 0:
                slots[(turn - 1) % 2].deliver()
                if progress is not None:
                    progress(turn / len(tiles))
    finally:
        copying.synchronize()  # The slots must outlive their copies, even after Ctrl-C.


@dataclass
class _Slot:
    on_device: Tensor
    on_host: Tensor  # Pinned, or the copy to it could not overlap anything.
    places: Sequence[Tensor] = ()  # Where in `out` its parts belong.
    arrived: Any = None

    def parts(self, buffer: Tensor) -> list[Tensor]:
        size = self.places[0].numel()
        return [buffer[i * size :][:size].view(at.shape) for i, at in enumerate(self.places)]

    def send(self) -> None:
        used = sum(place.numel() for place in self.places)
        self.on_host[:used].copy_(self.on_device[:used], non_blocking=True)

    def deliver(self) -> None:
        self.arrived.synchronize()
        for place, part in zip(self.places, self.parts(self.on_host), strict=True):
            place.copy_(part)
