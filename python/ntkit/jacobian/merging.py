"""Reduces each parameter's parts to the cheapest few of one form.

The derivatives of a model repeat many of its factors, and two outer products that share a factor
are one. Others have factors that are only combinations of one another, which `spans.py` reduces.
Both are planned on a few rows, fetched to the host once, and then confirmed on all rows together,
so a GPU is waited for twice. That confirmation also shows whether what is left cancels.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from ntkit.arrays import on_host
from ntkit.jacobian.cancellation import cancels, orthogonal, positions_cancel
from ntkit.jacobian.parts import Dense, Outer, Part, Positional, Projected, Reserve, Sparse, add_up
from ntkit.jacobian.rows import multiply_into, spaced_rows
from ntkit.jacobian.spans import Span, guess_spans, in_span, stacked_sides
from ntkit.memory import allocate, chosen_budget

T = TypeVar("T")
_Holds: TypeAlias = Callable[[Tensor], bool]  # It decides a claim about all rows.

SPARSE_COST = 16  # A sparse entry costs at least this many dense ones.
_FEW = 4  # Samples. Most pairs of factors differ within them.
_FEW_OUTPUTS = 8  # Only so many are looked at.
_MOST_PRODUCTS = 128  # Of a sample. More come from a long sequence, whose span is not small.
_EQUAL = 16  # Factors that are this many ε apart count as one.
_WRITING_COST = 32  # Writing a number to new memory and reading it again, in multiply-adds.
_RESTATING_COST = 128  # A span must save so many multiply-adds in each entry to be worth finding.
_THIN = 4  # A matrix with no more rows or columns than this is too thin for a matrix product.
_MOST_KEPT = 32  # Outer products of one use. Each takes a few calls of torch's to merge.
_STACKED = 2**19  # Numbers in the factors that one batched product takes.


class _Join(NamedTuple):
    """Says that a use shares one side's factor with an earlier use, or else that it is zero."""

    use: int
    to: int | None
    side: int


class _Plan(NamedTuple):
    joins: list[_Join]
    span: Span | None  # If that costs less. The joins are then needed only if it does not hold.


def worth_factoring(outers: int, rows: int, columns: int) -> bool:
    """Return whether so many outer products cost less than their sum. S of them make S² terms."""
    return outers == 1 or 0 < outers * outers * (rows + columns) <= rows * columns


def worth_keeping(outers: int, rows: int, columns: int) -> bool:
    """Return whether one of a weight's several uses should keep so many outer products, until they
    have been merged with the others'. Writing each use out by itself would cost more."""
    return 0 < outers <= _MOST_KEPT and outers * (rows + columns) <= 2 * rows * columns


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
    uses = {
        key: list(map(_upright, own))
        for key, own in alike.items()
        if own[0].backprops.numel() and own[0].size
    }
    plans = _plan_all(uses, reserve)
    paired = {
        key: own[0]
        for key, own in parts.items()
        if len(own) == 1 and isinstance(own[0], Positional)
    }

    def merge_all(holds: _Holds) -> dict[int, tuple[Outer, ...]]:
        merged = {key: _merge(own, plans[key], holds, reserve) for key, own in uses.items()}
        if paired and not holds(~positions_cancel(list(paired.values()))):
            merged |= dict.fromkeys(paired, ())
        return merged

    merged = _confirmed(merge_all)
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
    """`merged` is None if there was nothing to merge, and empty if the parts cancel."""
    first, lookups = parts[0], [part for part in parts if isinstance(part, Sparse)]
    if merged:
        parts = (
            [dataclasses.replace(first, outers=merged)] if isinstance(first, Projected) else merged
        )
        if len(merged) == 1 or _cost(merged) <= first.size:
            return tuple(parts)
    elif len(lookups) == len(parts):
        if sum(part.positions.shape[2] for part in lookups) * SPARSE_COST <= first.size:
            values = torch.cat([part.backprops for part in lookups], 2)
            return (Sparse(values, torch.cat([part.positions for part in lookups], 2), first.size),)
    elif len(parts) == 1 and (merged is None or isinstance(first, Positional)):
        return (first if merged is None else first.settled(),)  # That has been reserved.
    reserve(first.backprops.shape[1] * first.size)
    return (Dense(_written_out(parts)),)


def _cost(outers: Sequence[Outer], span: Span | None = None) -> float:
    """Count the multiply-adds for an entry of K, from the outer products or from their `span`.
    Features that are all on one side have a Gram that the outputs share."""
    first, matrix = outers[0], outers[0].matrix
    if span is None and any(outer.transposed != first.transposed for outer in outers):
        return len(outers) ** 2 * sum(matrix)
    side, count = span[:2] if span else (0 if first.transposed else 1, len(outers))
    terms = count**2 * (matrix[side] / first.backprops.shape[1] + matrix[1 - side])
    return terms + (_RESTATING_COST if span else 0)


def _samples_at_a_time(like: Outer, products: int) -> int:
    """Count the samples whose factors are stacked at once, if each has so many outer products."""
    room = min(_STACKED if like.backprops.is_cpu else 32 * _STACKED, chosen_budget() / 128)
    return max(int(room) // max(products * sum(like.matrix), 1), 1)


def _written_out(parts: Sequence[Part]) -> Tensor:
    outers = [part for part in parts if isinstance(part, Outer)]
    if len(outers) < 2 or any(outer.matrix != outers[0].matrix for outer in outers):
        return add_up(parts)
    total = (_thin_sum if min(outers[0].matrix) <= _THIN else _sum_of_products)(outers)
    for part in parts:
        if not isinstance(part, Outer):
            part.add_to(total)
    return total


def _thin_sum(outers: Sequence[Outer]) -> Tensor:
    """Write out a sum of outer products of one shape, with the long side innermost on the way."""
    g, (rows, columns) = outers[0].backprops, outers[0].matrix
    total = g.new_zeros(*g.shape[:2], *sorted((rows, columns)))
    for outer in outers:
        short, long = outer.sides[:: 1 if rows <= columns else -1]
        total.addcmul_(short.unsqueeze(3), long.unsqueeze(2))
    return (total if rows <= columns else total.mT).flatten(2)


def _sum_of_products(outers: Sequence[Outer]) -> Tensor:
    """Write out a sum of outer products of one shape, as one matrix product for each row of J."""
    g, (rows, columns) = outers[0].backprops, outers[0].matrix
    step = _samples_at_a_time(outers[0], g.shape[1] * len(outers))
    fresh = partial(allocate, dtype=g.dtype, device=g.device)
    empty = fresh if chosen_budget() == math.inf else g.new_empty
    # A product reads all of a sample's outputs as one row, so those cannot be spaced apart.
    shape, is_single = (len(g), g.shape[1] * rows * columns), g.shape[1] == 1
    with spaced_rows(*shape, g, empty) if is_single else nullcontext(empty(shape)) as total:
        for some in (slice(start, start + step) for start in range(0, len(g), step)):
            down, along = (side.flatten(0, 1) for side in stacked_sides(outers, some))
            multiply_into(total[some], down.mT, along)
    return total.unflatten(1, (g.shape[1], rows * columns))


def _upright(outer: Outer) -> Outer:
    """Undo `transposed` if there is one output, when either factor can be the features."""
    if outer.transposed and outer.backprops.shape[1] == 1 and 1 not in outer.matrix:
        return Outer(*outer.sides)
    return outer


def _plan_all(outers: dict[int, list[Outer]], reserve: Reserve) -> dict[int, _Plan]:
    fetched = iter(on_host([side for own in outers.values() for side in _scattered_rows(own)]))
    plans = {key: _plan(own, [next(fetched), next(fetched)]) for key, own in outers.items()}
    for key, (_, span) in plans.items():
        if span is not None:
            matrix, outputs = outers[key][0].matrix, outers[key][0].backprops.shape[1]
            reserve(span.rank * (matrix[span.side] + outputs * matrix[1 - span.side]))
    return plans


def _confirmed(work: Callable[[_Holds], T]) -> T:
    """Do the work as if its claims held on a GPU, and again with a wait for each if any fails."""
    assumed: list[Tensor] = []

    def assume(claim: Tensor) -> bool:
        if claim.is_cpu:
            return bool(claim)
        assumed.append(claim)
        return True

    result = work(assume)
    return result if all(on_host(assumed)) else work(bool)


def _scattered_rows(outers: Sequence[Outer]) -> list[Tensor]:
    """Stack a few samples' factors. The first samples alone may all lie on the edge of a grid."""
    step = max(len(outers[0].backprops) // _FEW, 1)
    return stacked_sides(outers, slice(step // 3, _FEW * step, step), _FEW_OUTPUTS)


def _plan(outers: Sequence[Outer], few: list[Tensor]) -> _Plan:
    """Decide how to merge, from a `few` samples' stacked factors."""
    joins = _find_joins(outers, few)
    gone = {join.use for join in joins}
    kept = [outer for i, outer in enumerate(outers) if i not in gone]
    least, outputs = min(_cost(kept), outers[0].size), outers[0].backprops.shape[1]
    if (
        len(kept) == 1
        or outputs > _FEW_OUTPUTS
        or outputs * len(outers) > _MOST_PRODUCTS
        or min(_cost(outers, Span(side, 1)) for side in (0, 1)) >= least
    ):
        return _Plan(joins, None)
    spans = guess_spans(few, [outer.transposed for outer in outers])
    better = [span for span in spans if span.rank < len(kept) and _cost(outers, span) < least]
    return _Plan(joins, min(better, key=partial(_cost, outers), default=None))


def _find_joins(outers: Sequence[Outer], few: list[Tensor]) -> list[_Join]:
    """List the uses that seem to share a factor or to be zero, unless too many others are left."""
    # Each factor is known by one weighted sum for each row. Adding factors adds those.
    sides = [side.numpy().reshape(-1, *side.shape[2:]) for side in few]
    kept: dict[int, list[list[float]]] = {}
    joins: list[_Join] = []
    with np.errstate(all="ignore"):
        marks = [(side @ np.cos(np.arange(side.shape[2]) ** 2)).T.tolist() for side in sides]
        sizes = [np.abs(side).sum(2).T.tolist() for side in sides]
    allowed, size = _EQUAL * torch.finfo(few[0].dtype).eps, outers[0].size
    for i, outer in enumerate(outers):
        own = [marks[0][i], marks[1][i]]
        zero = (_Join(i, None, side) for side in (0, 1) if kept and not any(sizes[side][i]))
        equal = (
            _Join(i, j, side)
            for j, theirs in kept.items()
            for side in ((0, 1) if outers[j].transposed == outer.transposed else ())
            if all(
                abs(a - b) <= allowed * length
                for a, b, length in zip(own[side], theirs[side], sizes[side][i], strict=True)
            )
        )
        if (join := next(chain(zero, equal), None)) is None:
            kept[i] = own
            if len(kept) > 1 and _cost([outers[j] for j in kept]) > size:
                return []
        else:
            joins.append(join)
            if join.to is not None:
                other = 1 - join.side
                kept[join.to][other] = list(map(operator.add, kept[join.to][other], own[other]))
    return joins


def _merge(outers: list[Outer], plan: _Plan, holds: _Holds, reserve: Reserve) -> tuple[Outer, ...]:
    """Carry out as much of a plan as is true of all rows. Return nothing if the outer products
    that are left cancel, and can only be written out."""
    if plan.span is not None:
        step = _samples_at_a_time(outers[0], len(plan.span.used))
        restated, is_equal = in_span(outers, plan.span, step)
        if holds(is_equal):
            return restated
    kept = dict(enumerate(outers))
    for i, to, side in plan.joins:
        factor = outers[i].sides[side]
        if holds(~factor.any() if to is None else _same(kept[to].sides[side], factor)):
            del kept[i]
            if to is not None:
                kept[to] = _joined(kept[to], outers[i], side)
    left, first = tuple(kept.values()), outers[0]
    step = _samples_at_a_time(first, first.backprops.shape[1] * len(left))
    if len(left) == 1 or _cost(left) > first.size or holds(~cancels(left, step)):
        return left
    if any(outer.transposed != first.transposed for outer in left):
        return ()
    reserve(len(left) * (first.features.shape[2] + math.prod(first.backprops.shape[1:])))
    return orthogonal(left)


def _joined(one: Outer, other: Outer, shared: int) -> Outer:
    (down, along), (other_down, other_along) = one.sides, other.sides
    return one.with_sides(*((down + other_down, along) if shared else (down, along + other_along)))


def _same(one: Tensor, other: Tensor) -> Tensor:
    """Return whether they agree in every row, to the rounding that a factor has anyway."""
    limits, norm = torch.finfo(one.dtype), torch.linalg.vector_norm
    floor, size = math.sqrt(limits.tiny * one.shape[2]), norm(one, dim=2)  # Squares underflow.
    close: Tensor = (
        norm(one - other, dim=2) + floor <= _EQUAL * limits.eps * size
    ) & size.isfinite()
    if not (close.is_cpu and close.all()):
        close |= (one == other).all(2)
    return close.all()
