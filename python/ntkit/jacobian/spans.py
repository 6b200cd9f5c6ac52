"""Restates a sum of outer products in a basis of each sample's own, which needs fewer of them.

A Laplacian's gradient by a weight is a sum over the layer's input, its derivative along each axis,
and its Laplacian. Autograd gives many more uses, in which those vectors come scaled and mixed, and
differently for each output. On one side of the matrix, all of them still lie in a small span.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ntkit.jacobian.parts import Outer

# In units of ε: the most that a row of J may lose, relative to its own norm; and the singular
# values that are taken for rounding when the size of a span is guessed.
_ALLOWED, _NOISE = 32, 4


class Span(NamedTuple):
    side: int  # Of `Outer.sides`.
    rank: int
    used: tuple[tuple[int, int], ...] = ()  # Each output and use whose product is not zero.


def stacked_sides(outers: Sequence[Outer], samples: slice, most: int | None = None) -> list[Tensor]:
    """Copy each side's factors into one tensor, (samples, outputs, uses, width). `most` limits the
    outputs."""
    outputs = outers[0].backprops[:, :most].shape[1]
    sides = zip(*(outer.sides for outer in outers), strict=True)
    return [
        torch.stack([t[samples, :most].expand(-1, outputs, -1) for t in own], 2) for own in sides
    ]


def guess_spans(sides: Sequence[Tensor], transposed: Sequence[bool]) -> list[Span]:
    """Return the span of each side, as a few samples' `stacked_sides` on the host show it."""
    sizes = [torch.linalg.vector_norm(side, dim=3, keepdim=True) for side in sides]
    total = (sizes[0] * sizes[1]).sum(2, keepdim=True)
    seen = [size.sum((0, 3)).tolist() for size in sizes]
    used = tuple(
        (a, use)
        for a in range(total.shape[1])
        for use, side in enumerate(map(int, transposed))
        if seen[side][a][use]
    )
    noise, spans = _NOISE * torch.finfo(total.dtype).eps, []
    places = [a * len(transposed) + use for a, use in used]
    for i, side in enumerate(sides if used else ()):
        weighted = (side * (sizes[1 - i] / total)).nan_to_num_(0, 0, 0).flatten(1, 2)
        weighted = weighted if len(places) == weighted.shape[1] else weighted[:, places]
        rank = int((torch.linalg.svdvals(weighted) > noise).sum(1).max())
        spans.append(Span(i, max(rank, 1), used))
    return spans


def in_span(outers: Sequence[Outer], span: Span, step: int) -> tuple[tuple[Outer, ...], Tensor]:
    """Return an outer product for each vector of the basis, which becomes its features, and whether
    their sum is that of the `outers` in every row. Samples are taken `step` at a time."""
    g, matrix = outers[0].backprops, outers[0].matrix
    (samples, outputs), used = g.shape[:2], set(span.used)
    features = g.new_empty(span.rank, samples, 1, matrix[span.side])
    backprops = g.new_empty(span.rank, samples, outputs, matrix[1 - span.side])
    rows = [[t.expand(-1, outputs, -1).unbind(1) for t in outer.sides] for outer in outers]
    unused = [
        own[outer.transposed][a].abs().sum()
        for use, (outer, own) in enumerate(zip(outers, rows, strict=True))
        for a in range(outputs)
        if (a, use) not in used
    ]
    verdicts = [~torch.stack(unused).any()] if unused else []
    identity = torch.eye(outputs, dtype=g.dtype, device=g.device)
    owners = torch.stack([identity[a] for a, _ in span.used], 1)
    pieces = [
        [rows[use][side][a].split(step) for a, use in span.used]
        for side in (span.side, 1 - span.side)
    ]
    for i, some in enumerate(slice(start, start + step) for start in range(0, samples, step)):
        if g.is_cpu and not all(verdicts[-1:]):
            break
        vectors, partners = (torch.stack([t[i] for t in own], 1) for own in pieces)
        verdicts.append(
            _restate(vectors, partners, owners, features[:, some, 0], backprops[:, some])
        )
    pairs = zip(features, backprops, strict=True)
    return tuple(Outer.of(f, g, span.side == 0) for f, g in pairs), torch.stack(verdicts).all()


def _restate(
    vectors: Tensor, partners: Tensor, owners: Tensor, basis: Tensor, backprops: Tensor
) -> Tensor:
    """Fill `basis`, (rank, samples, width), by Gram-Schmidt with pivoting, and `backprops` to
    match. What is left of the vectors bounds the error: return whether that is only rounding.

    `vectors` and `partners` are (samples, products, width). `owners`, (outputs, products), has a
    one where a product belongs to an output.
    """
    norm, limits = torch.linalg.vector_norm, torch.finfo(vectors.dtype)
    lengths, theirs = norm(vectors, dim=2), norm(partners, dim=2)
    # The pivot is the vector with the largest share in its own row of J.
    weights = theirs / ((lengths * theirs) @ owners.T @ owners).clamp_(min=limits.tiny)
    floor = math.sqrt(limits.tiny * max(vectors.shape[2], partners.shape[2]))  # Squares underflow.
    left, amounts, samples = vectors, [], torch.arange(len(vectors), device=vectors.device)
    for direction in basis:
        pivots = samples, (lengths * weights).argmax(1)
        torch.div(left[pivots], lengths[pivots].clamp_(min=floor).unsqueeze(1), out=direction)
        amounts.append(torch.bmm(direction.unsqueeze(1), left.mT))
        subtract = torch.addcmul if left is vectors else Tensor.addcmul_
        left = subtract(left, amounts[-1].mT, direction.unsqueeze(1), value=-1)
        lengths = norm(left, dim=2)
    mixes = torch.cat(amounts, 1).unsqueeze(1) * owners.unsqueeze(1)
    mixed = torch.bmm(mixes.flatten(1, 2), partners).unflatten(1, mixes.shape[1:3])
    backprops.copy_(mixed.permute(2, 0, 1, 3))
    lost, kept = ((lengths + floor) * (theirs + floor)) @ owners.T, norm(mixed, dim=(2, 3))
    close = lost <= _ALLOWED * limits.eps * kept
    if not (close.is_cpu and close.all()):  # A row that is exactly zero has lost nothing.
        close |= (vectors.any(2) & partners.any(2)).to(owners.dtype) @ owners.T == 0
    return (close & kept.isfinite()).all()
