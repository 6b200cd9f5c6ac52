"""The `torch` backend: plain tiles on any device. It is also the interface that others refine."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ntkit.factors.chain import Layer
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

    def propagate(self, layers: Sequence[Layer], x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's values, (samples, units), and each hidden layer's backprops,
        (samples, outputs, units). Weights are (units, in), detached, and of x's dtype."""
        values, slopes = [], []
        for layer in layers:
            x = self.multiply(x, layer.weight)
            if layer.bias is not None:
                x += layer.bias
            if layer.activation is not None:
                activation, argument = ACTIVATIONS[layer.activation], x.mul_(layer.frequency)
                x = activation.value(argument)
                slopes.append(activation.slope(argument, x).mul_(layer.frequency).unsqueeze(1))
            values.append(x)

        backprops: list[Tensor] = []
        for layer in reversed(layers[1:]):
            if backprops:
                pulled = self.multiply(backprops[-1].flatten(0, 1), layer.weight.T)
                backprops.append(pulled.unflatten(0, backprops[-1].shape[:2]).mul_(slopes.pop()))
            else:  # The last layer's own backprops are the identity.
                backprops.append((slopes.pop() * layer.weight).contiguous())
        return values, backprops[::-1]

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right.T`, in new, contiguous memory."""
        return left @ right.T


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
