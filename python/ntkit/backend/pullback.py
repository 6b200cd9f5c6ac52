"""Takes a kernel's cotangent K̄ back to the factors of its terms, in plain torch and in tiles.

The gradient of a term is a term again: F̄ = (K̄ ∘ G G'ᵀ) F' and Ḡ = (K̄ ∘ (F F'ᵀ + offset)) G'. Each
Gram is computed again for one tile at a time, and only if a factor that needs it requires grad.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ntkit.backend.tiles import Tile, mirror_image, tiles_between, tiles_of
from ntkit.jacobian.terms import Term, Terms
from ntkit.memory import chosen_budget

_CPU_TILE, _ACCELERATOR_TILE = 1024, 4096  # Rows.
_TILES_IN_BUDGET = 32


@torch.no_grad()
def add_pullback(
    terms: Terms, cotangent: Tensor, symmetric: bool, totals: dict[Tensor, Tensor]
) -> None:
    """Add to `totals` the gradient by each factor that requires grad, in the cotangent's dtype.

    `cotangent` is (samples, outputs, samples', outputs'). If the terms' sum is `symmetric`, a tile
    below the diagonal also takes its mirror image's share. A single term need not be symmetric.
    """
    for left, right, _ in (*terms.fused, *terms.sparse):
        for factor in (*left, *right):
            if factor.requires_grad and factor not in totals:
                # With the rows last in memory, the products below are a little faster.
                zeros = cotangent.new_zeros(factor.shape[2], *factor.shape[:2])
                totals[factor] = zeros.permute(1, 2, 0)
    room = chosen_budget() / _TILES_IN_BUDGET / cotangent.element_size()
    side = _CPU_TILE if cotangent.is_cpu else _ACCELERATOR_TILE
    side = max(int(min(side, math.sqrt(room))), 1)
    # Of a term whose two sides are the same, a tile on the diagonal needs only one side's share.
    twins = [
        all(a is b for a, b in zip(term.left, term.right, strict=True)) for term in terms.fused
    ]
    tiles = list(_tiles(cotangent.shape, side, symmetric))
    # New memory for each tile would cost more than a large tile gains.
    buffers = cotangent.new_empty(
        3, max((t.places(cotangent)[0].numel() for t in tiles), default=0)
    )
    for tile in tiles:
        place, *mirror = tile.places(cotangent)
        own, folded, scratch = (buffer[: place.numel()].view(place.shape) for buffer in buffers)
        if mirror:
            _fold(place, mirror[0], own, scratch)
        else:
            own.copy_(place)
        if tile.symmetric:
            _fold(own, own, folded, scratch)
        for term, is_twin in zip(terms.fused, twins, strict=True):
            once = is_twin and tile.symmetric
            _add_tile(term, tile, folded if once else own, once, totals, scratch)
    for left, right, _ in terms.sparse:
        for one, other, own in ((left, right, cotangent), (right, left, mirror_image(cotangent))):
            if one.backprops.requires_grad:
                _add_sparse(Term(one, other, 0.0), own, side * side, totals[one.backprops])


def _tiles(shape: Sequence[int], side: int, symmetric: bool) -> Iterator[Tile]:
    """Yield the tiles. Half of a Gram on the diagonal is wasted, so tiles there are cut again."""
    for tile in tiles_of(shape, side, symmetric):
        if tile.symmetric:
            start, stop = tile.rows.start, min(tile.rows.stop, shape[0])
            middle = (start + stop) // 2 if (stop - start) * shape[1] > side // 2 else start
            halves = [
                half
                for half in (slice(start, middle), slice(middle, stop))
                if half.stop > half.start
            ]
            yield from tiles_between(halves, halves, True)
        else:
            yield tile


def _fold(block: Tensor, other: Tensor, out: Tensor, scratch: Tensor) -> None:
    """Add `other`'s mirror image to a block. Torch transposes in cache only a whole matrix."""
    matrix = scratch.view(other.shape).copy_(other).flatten(2).flatten(0, 1)
    out.view(matrix.T.shape).copy_(matrix.T)
    out += block


def _add_tile(
    term: Term,
    tile: Tile,
    cotangent: Tensor,
    left_only: bool,
    totals: dict[Tensor, Tensor],
    scratch: Tensor,
) -> None:
    features, backprops = zip(term.left, term.right, strict=True)

    def rows(pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        left, right = pair[0][tile.rows], pair[1][tile.columns]
        return left.flatten(0, 1).to(cotangent.dtype), right.flatten(0, 1).to(cotangent.dtype)

    def shape(pair: tuple[Tensor, Tensor]) -> tuple[int, ...]:
        return len(cotangent), pair[0].shape[1], cotangent.shape[2], pair[1].shape[1]

    for own, other, offset in ((features, backprops, 0.0), (backprops, features, term.offset)):
        if not (own[0].shape[2] and (own[0].requires_grad or own[1].requires_grad)):
            continue
        left, right = rows(other)
        into = scratch.view(-1)[: len(left) * len(right)].view(len(left), len(right))
        gram = torch.mm(left, right.T, out=into).view(shape(other))
        out = gram if gram.shape == cotangent.shape else None
        if offset == 1:  # One pass, and not two.
            weights = torch.addcmul(cotangent, gram, cotangent, out=out)
        else:
            weights = torch.mul(gram.add_(offset) if offset else gram, cotangent, out=out)
        left, right = rows(own)
        weights = weights.sum_to_size(shape(own)).reshape(len(left), len(right))
        if own[0].requires_grad:
            totals[own[0]][tile.rows].flatten(0, 1).addmm_(weights, right)
        if own[1].requires_grad and not left_only:
            totals[own[1]][tile.columns].flatten(0, 1).addmm_(weights.T, left)


def _add_sparse(term: Term, cotangent: Tensor, room: int, total: Tensor) -> None:
    """Add the gradient by the left side's values: K̄ J', read at their positions. Only positions
    that the right side uses get a column, so the cost does not grow with the table."""
    ours, theirs = (side.features.expand_as(side.backprops) for side in term[:2])
    ascending = theirs.flatten().sort().values
    places, last = torch.searchsorted(ascending, theirs.flatten()), len(ascending) - 1
    wanted = torch.searchsorted(ascending, ours.contiguous()).clamp_(max=last)
    is_shared, values = ascending[wanted] == ours, term.right.backprops.flatten(0, 1)
    step = max(room // (len(places) * ours.shape[1]), 1)
    for rows in (slice(start, start + step) for start in range(0, len(ours), step)):
        spread = (cotangent[rows].flatten(2).unsqueeze(3) * values).flatten(2)
        summed = torch.zeros_like(spread).index_add_(2, places, spread)
        total[rows] += summed.gather(2, wanted[rows]) * is_shared[rows]
