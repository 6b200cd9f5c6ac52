"""Reduces each parameter's uses to the cheapest few of one form.

The derivatives of a model repeat many of its factors, and two outer products that share a factor
are one. Finding which do takes many comparisons. They are decided on the first few rows, fetched
to the host once, and then confirmed on all rows together, so a GPU is waited for twice.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ntkit.arrays import on_host
from ntkit.factors.capture.uses import SPARSE_COST, worth_factoring
from ntkit.factors.jacobian import Gradient, Use
from ntkit.factors.meter import Meter

_HEAD = 4  # Rows. Most pairs of factors differ within them.


def consolidate(gradients: dict[int, Gradient], meter: Meter) -> dict[int, Gradient]:
    """Return the same gradients, each with uses of one form, and no more of them than pay."""
    mergeable = {
        key: [_upright(use) for use in gradient.uses]
        for key, gradient in gradients.items()
        if len(gradient.uses) > 1 and _are_alike(gradient.uses)
    }
    merged = _merge_all(mergeable)
    return {
        key: _cheapest(gradient._replace(uses=merged.get(key, gradient.uses)), meter)
        for key, gradient in gradients.items()
    }


def _are_alike(uses: Sequence[Use]) -> bool:
    return all(use.is_outer and use.matrix == uses[0].matrix for use in uses)


def _cheapest(gradient: Gradient, meter: Meter) -> Gradient:
    uses, size = gradient.uses, gradient.size
    if all(use.is_lookup for use in uses):
        positions = torch.cat([use.features for use in uses], 2)  # type: ignore[misc]
        if positions.shape[2] * SPARSE_COST <= size:
            values = torch.cat([use.backprops for use in uses], 2)
            return Gradient(size, (Use(positions, values),), explicit=True)
        gradient = gradient._replace(explicit=True)
    elif len(uses) == 1 or (_are_alike(uses) and worth_factoring(len(uses), *uses[0].matrix)):  # type: ignore[misc]
        return gradient
    meter.reserve(uses[0].backprops.shape[1] * size)
    return Gradient(size, (Use(None, gradient.expand()),), explicit=gradient.explicit)


def _upright(use: Use) -> Use:
    """With one output either factor can be called the features, so all uses can face one way."""
    if use.transposed and use.backprops.shape[1] == 1 and 1 not in use.matrix:  # type: ignore[operator]
        return Use(*use.sides[::-1])
    return use


def _merge_all(uses: dict[int, list[Use]]) -> dict[int, tuple[Use, ...]]:
    fetched = iter(on_host([t[:_HEAD] for own in uses.values() for u in own for t in u.sides]))
    heads = {
        key: [use.with_sides(next(fetched), next(fetched)) for use in own]
        for key, own in uses.items()
    }
    assumed: list[Tensor] = []

    def assume(claim: Tensor) -> bool:
        if claim.is_cpu:
            return bool(claim)
        assumed.append(claim)
        return True

    merged = {key: _merge(uses[key], heads[key], assume) for key in uses}
    if all(on_host(assumed)):
        return merged
    return {key: _merge(uses[key], heads[key], bool) for key in uses}


def _merge(uses: list[Use], heads: list[Use], holds: Callable[[Tensor], bool]) -> tuple[Use, ...]:
    """`heads` are the uses' first rows. `holds` judges a claim about all rows."""
    kept: list[tuple[Use, Use]] = []
    for use, head in zip(uses, heads, strict=True):
        sides = zip(head.sides, use.sides, strict=True)
        if kept and any(not first.any() and holds(~whole.any()) for first, whole in sides):
            continue
        for i, (other, other_head) in enumerate(kept):
            shared = (
                side
                for side in ((0, 1) if other.transposed == use.transposed else ())
                if _same(other_head.sides[side], head.sides[side])
                and holds(_same(other.sides[side], use.sides[side]))
            )
            if (side := next(shared, None)) is not None:
                kept[i] = _joined(other, use, side), _joined(other_head, head, side)
                break
        else:
            kept.append((use, head))
    return tuple(use for use, _ in kept)


def _joined(one: Use, other: Use, shared: int) -> Use:
    (down, along), (other_down, other_along) = one.sides, other.sides
    return one.with_sides(*((down + other_down, along) if shared else (down, along + other_along)))


def _same(one: Tensor, other: Tensor) -> Tensor:
    """Whether they agree in every row, to the rounding that a factor has anyway."""
    allowed = 16 * torch.finfo(one.dtype).eps
    return ((one - other).norm(dim=2) <= allowed * one.norm(dim=2)).all()
