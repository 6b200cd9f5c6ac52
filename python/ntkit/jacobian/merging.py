"""Reduces each parameter's parts to the cheapest few of one form.

The derivatives of a model repeat many of its factors, and two outer products that share a factor
are one. Finding which do takes many comparisons. They are decided on the first few rows, fetched
to the host once, and then confirmed on all rows together, so a GPU is waited for twice.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ntkit.arrays import on_host
from ntkit.jacobian.parts import Dense, Outer, Part, Projected, Reserve, Sparse, add_up
from ntkit.memory import allocate, chosen_budget

SPARSE_COST = 16  # A sparse entry costs at least this many dense ones.
_HEAD = 4  # Rows. Most pairs of factors differ within them.
_WRITING_COST = 32  # Writing a number to new memory and reading it again, in multiply-adds.
_STACKED = 2**18  # Numbers in the factors that one batched product takes.


def worth_factoring(outers: int, rows: int, columns: int) -> bool:
    """Return whether so many outer products cost less than their sum. S of them make S² terms."""
    return outers == 1 or 0 < outers * outers * (rows + columns) <= rows * columns


def worth_pairing(samples: int, outputs: int, positions: int, fan_in: int, fan_out: int) -> bool:
    """Return whether a Gram over positions takes less time, and less memory, than writing out."""
    size, partners = outputs * fan_in * fan_out, (samples + 1) / 2
    paired = partners * positions**2 * (fan_in + outputs**2 * (fan_out + _WRITING_COST))
    paired += partners * samples * outputs**3  # The backend multiplies the Gram by an identity.
    written = size * (positions + _WRITING_COST + partners * outputs)
    # The factors; then that Gram, its sum and the identity; and one sample's pairs of positions.
    held = positions * (fan_in + outputs * fan_out) + outputs**2 * (3 * samples + positions**2)
    return paired < written and held < size


def consolidate(
    parts: Mapping[int, Sequence[Part]], reserve: Reserve
) -> tuple[dict[int, tuple[Part, ...]], set[int]]:
    """Return each parameter's new parts, and the parameters that have no factored form."""
    alike = {key: outers for key, own in parts.items() if len(outers := _alike(own)) > 1}
    merged = _merge_all({key: list(map(_upright, outers)) for key, outers in alike.items()})
    unfactored = {
        key
        for key, own in parts.items()
        if all(isinstance(part, Sparse) for part in own)
        or (len(own) > 1 and any(isinstance(part, Projected) for part in own))
    }
    return {key: _cheapest(own, merged.get(key), reserve) for key, own in parts.items()}, unfactored


def _alike(parts: Sequence[Part]) -> list[Outer]:
    """Return the outer products behind the parts, if they are only that and have one shape."""
    outers = [part.factored() for part in (parts[0].summands() if len(parts) == 1 else parts)]
    alike = [one for one in outers if one and outers[0] and one.matrix == outers[0].matrix]
    return alike if len(alike) == len(outers) else []


def _cheapest(
    parts: Sequence[Part], merged: tuple[Outer, ...] | None, reserve: Reserve
) -> tuple[Part, ...]:
    first, lookups = parts[0], [part for part in parts if isinstance(part, Sparse)]
    if merged is not None:
        parts = (
            [dataclasses.replace(first, outers=merged)] if isinstance(first, Projected) else merged
        )
        if worth_factoring(len(merged), *merged[0].matrix):
            return tuple(parts)
    elif len(lookups) == len(parts):
        if sum(part.positions.shape[2] for part in lookups) * SPARSE_COST <= first.size:
            values = torch.cat([part.backprops for part in lookups], 2)
            return (Sparse(values, torch.cat([part.positions for part in lookups], 2), first.size),)
    elif len(parts) == 1:
        return (first,)
    reserve(first.backprops.shape[1] * first.size)
    if merged is None or isinstance(first, Projected):
        return (Dense(add_up(parts)),)
    return (Dense(_sum_of_products(merged)),)


def _sum_of_products(outers: Sequence[Outer]) -> Tensor:
    """Write out a sum of outer products of one shape, as one matrix product for each row of J."""
    g, (rows, columns) = outers[0].backprops, outers[0].matrix
    shape = *g.shape[:2], rows * columns
    fresh = chosen_budget() == math.inf
    total = allocate(shape, g.dtype, g.device) if fresh else g.new_empty(shape)
    room = min(_STACKED if g.is_cpu else 64 * _STACKED, chosen_budget() / 128)
    step = max(int(room) // max(g.shape[1] * len(outers) * (rows + columns), 1), 1)
    sides = [[outer.sides[i].expand(*g.shape[:2], -1) for outer in outers] for i in (0, 1)]
    for some in (slice(start, start + step) for start in range(0, len(g), step)):
        down, along = (torch.stack([t[some] for t in own], 2).flatten(0, 1) for own in sides)
        torch.bmm(down.mT, along, out=total[some].view(len(down), rows, columns))
    return total


def _upright(outer: Outer) -> Outer:
    """Undo `transposed` if there is one output, when either factor can be the features."""
    if outer.transposed and outer.backprops.shape[1] == 1 and 1 not in outer.matrix:
        return Outer(*outer.sides)
    return outer


def _merge_all(outers: dict[int, list[Outer]]) -> dict[int, tuple[Outer, ...]]:
    fetched = iter(on_host([t[:_HEAD] for own in outers.values() for u in own for t in u.sides]))
    heads = {
        key: [outer.with_sides(next(fetched), next(fetched)) for outer in own]
        for key, own in outers.items()
    }
    assumed: list[Tensor] = []

    def assume(claim: Tensor) -> bool:
        if claim.is_cpu:
            return bool(claim)
        assumed.append(claim)
        return True

    merged = {key: _merge(outers[key], heads[key], assume) for key in outers}
    if all(on_host(assumed)):
        return merged
    return {key: _merge(outers[key], heads[key], bool) for key in outers}


def _merge(
    outers: list[Outer], heads: list[Outer], holds: Callable[[Tensor], bool]
) -> tuple[Outer, ...]:
    """Add up the outer products that share a factor, and drop those that are zero. `heads` are
    their first rows, and `holds` decides a claim about all rows."""
    kept: list[tuple[Outer, Outer]] = []
    for outer, head in zip(outers, heads, strict=True):
        sides = zip(head.sides, outer.sides, strict=True)
        if kept and any(not first.any() and holds(~whole.any()) for first, whole in sides):
            continue
        for i, (other, other_head) in enumerate(kept):
            shared = (
                side
                for side in ((0, 1) if other.transposed == outer.transposed else ())
                if _same(other_head.sides[side], head.sides[side])
                and holds(_same(other.sides[side], outer.sides[side]))
            )
            if (side := next(shared, None)) is not None:
                kept[i] = _joined(other, outer, side), _joined(other_head, head, side)
                break
        else:
            kept.append((outer, head))
            if not worth_factoring(len(kept), *outer.matrix):  # They will be written out anyway.
                return tuple(outers)
    return tuple(outer for outer, _ in kept)


def _joined(one: Outer, other: Outer, shared: int) -> Outer:
    (down, along), (other_down, other_along) = one.sides, other.sides
    return one.with_sides(*((down + other_down, along) if shared else (down, along + other_along)))


def _same(one: Tensor, other: Tensor) -> Tensor:
    """Return whether they agree in every row, to the rounding that a factor has anyway."""
    allowed = 16 * torch.finfo(one.dtype).eps
    return ((one - other).norm(dim=2) <= allowed * one.norm(dim=2)).all()
