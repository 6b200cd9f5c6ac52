"""The `torch` backend: plain tiles on any device. It is also the interface that others refine."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ntkit.factors.isolation import ordinary_torch
from ntkit.factors.terms import Term
from ntkit.networks.activations import ACTIVATIONS

Progress: TypeAlias = Callable[[float], object] | None

# Rows of a tile: enough for a fast matrix product, and on a CPU few enough to stay in cache.
_CPU_TILE = 512
_ACCELERATOR_TILE = 4096


class Backend:
    label = "torch"

    def assemble(
        self, terms: Sequence[Term], out: Tensor, symmetric: bool, progress: Progress = None
    ) -> None:
        """Write the terms' sum to `out`, (samples, outputs, samples', outputs'), in its dtype.

        If `symmetric`, one triangle is computed and mirrored. `progress` hears the share done.
        """
        side = _CPU_TILE if out.device.type == "cpu" else _ACCELERATOR_TILE
        down, across = (_blocks(out.shape[i], max(side // out.shape[i + 1], 1)) for i in (0, 2))
        tiles = [
            (rows, columns)
            for i, rows in enumerate(down)
            for columns in (across[: i + 1] if symmetric else across)
        ]
        for done, (rows, columns) in enumerate(tiles, start=1):
            with ordinary_torch(out.device):
                tile = _tile(terms, rows, columns, out[rows, :, columns].shape, out)
            if symmetric and rows == columns:
                square = tile.flatten(2).flatten(0, 1)
                tile = (square.tril() + square.tril(-1).T).view_as(tile)
            elif symmetric:
                out[columns, :, rows] = tile.permute(2, 3, 0, 1)
            out[rows, :, columns] = tile
            if progress is not None:
                progress(done / len(tiles))

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right.T`, in new, contiguous memory."""
        return left @ right.T

    def activate(
        self, z: Tensor, bias: Tensor | None, activation: str, s: float
    ) -> tuple[Tensor, Tensor]:
        """`activation(s (z + bias))` and its derivative in z. May overwrite z."""
        argument = (z if bias is None else z.add_(bias)).mul_(s)
        values = ACTIVATIONS[activation].value(argument)
        return values, ACTIVATIONS[activation].slope(argument, values).mul_(s)


def _blocks(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _tile(
    terms: Sequence[Term], rows: slice, columns: slice, shape: torch.Size, like: Tensor
) -> Tensor:
    def gram(left: Tensor, right: Tensor) -> Tensor:
        left, right = left[rows].to(like.dtype), right[columns].to(like.dtype)
        flat = left.flatten(0, 1) @ right.flatten(0, 1).T
        return flat.view(*left.shape[:2], *right.shape[:2])

    total = torch.zeros(shape, dtype=like.dtype, device=like.device)
    for left, right, offset in terms:
        weights = gram(left.features, right.features).add_(offset)
        total.addcmul_(weights, gram(left.backprops, right.backprops))
    return total
