"""Adds up a weight's own block of JᵀJ with a quarter of a matrix product's operations.

The gradient is an outer product d aᵀ, so the block is Σ (d dᵀ) ⊗ (a aᵀ) over the rows. Both of
these are symmetric, and one matrix product of their lower triangles gives every distinct entry.
"""

import torch
from torch import Tensor

_NARROWEST = 16


def triangles(matrix: tuple[int, int]) -> tuple[int, int]:
    """Count the entries in the two triangles, for a weight of this shape."""
    down, along = matrix
    return down * (down + 1) // 2, along * (along + 1) // 2


def pays(matrix: tuple[int, int]) -> bool:
    """Return whether a weight is so large and so nearly square that the triangles save time."""
    return min(matrix) >= _NARROWEST and sum(triangles(matrix)) <= 2 * matrix[0] * matrix[1]


class OwnBlock:
    """Holds the distinct entries of the block, in float64."""

    def __init__(self, matrix: tuple[int, int], device: torch.device) -> None:
        self._matrix = matrix
        self._pairs = [torch.tril_indices(n, n, device="cpu").to(device) for n in matrix]
        self._sums = torch.zeros(triangles(matrix), dtype=torch.float64, device=device)

    def add(self, sides: tuple[Tensor, Tensor], panel: int) -> None:
        """Add some samples' factors, each (samples, outputs or 1, width), and at least one of them
        shared by the outputs. No temporary has more than `panel` rows of the sums."""
        down, along = map(_products, sides, self._pairs)
        for sums, own in zip(self._sums.split(panel), down.split(panel), strict=True):
            sums += own @ along.T

    def add_to(self, block: Tensor) -> None:
        """Add the whole block to `block`, (size, size)."""
        places = []
        for n, (i, j) in zip(self._matrix, self._pairs, strict=True):
            places.append(place := i.new_empty(n, n))
            place[i, j] = place[j, i] = torch.arange(len(i), device=i.device)
        by_sides = block.unflatten(1, self._matrix).unflatten(0, self._matrix)
        for rows, place in zip(by_sides, places[0], strict=True):
            rows += self._sums[place][:, places[1]].transpose(0, 1)


def _products(side: Tensor, pairs: Tensor) -> Tensor:
    """Multiply these pairs of a factor's columns, and sum over the outputs: (pairs, samples)."""
    total = None
    for own in side.permute(1, 2, 0).double().contiguous():
        products = own.index_select(0, pairs[0]).mul_(own.index_select(0, pairs[1]))
        total = products if total is None else total.add_(products)
    assert total is not None
    return total
