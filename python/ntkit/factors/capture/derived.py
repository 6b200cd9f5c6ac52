"""Carries uses of a derived value, such as a normalised weight, back to the parameters behind it.

An outer product or a lookup keeps its form through the operations that have a rule. Through
any other it is written out, a few samples at a time, and autograd takes it the rest of the way.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ntkit.factors.capture import rules
from ntkit.factors.capture.graph import ROW_WISE
from ntkit.factors.capture.lookups import LOOKUPS, PARTS, positions_taken
from ntkit.factors.capture.merging import consolidate
from ntkit.factors.capture.sites import ELEMENTWISE
from ntkit.factors.capture.uses import real_uses, through_view
from ntkit.factors.capture.views import Shared, View, long_shape, signed
from ntkit.factors.jacobian import (
    Gradient,
    Projection,
    Use,
    add_up,
    along_rows,
    real_entries,
    real_size,
    unit_rows,
)
from ntkit.factors.meter import Meter

_SMALL = 8  # A value is small if the parameters behind it are this many times as large.
_MATRIX_PRODUCTS = ("Mm", "Addmm", "Mv", "Addmv")
_ONE_STEP = (ROW_WISE | ELEMENTWISE | {*PARTS, "Stack", "Sum", "Mean", "Expand"}) - {
    *_MATRIX_PRODUCTS
}
_OUTER_RULES = {
    "Add": rules.through_sum,
    "Sub": rules.through_sum,
    "Mm": rules.through_low_rank,
    "Mul": rules.through_scaling,
    "Div": rules.through_scaling,
}


class Carrier:
    """Collects uses of any shared values, and ends with each parameter's gradient."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._waiting: dict[Shared, list[Use]] = defaultdict(list)
        # By the parameter's id.
        self._uses: dict[int, list[Use]] = defaultdict(list)
        self._projected: dict[int, list[Gradient]] = defaultdict(list)
        self.explicit: set[int] = set()

    def add(self, view: View, use: Use) -> None:
        origin, use = view.origin, through_view(view, use, self._meter)
        if origin.node is None:
            self._uses[next(iter(origin.leaves))] += real_uses(use, origin.dtype.is_complex)
        else:
            self._waiting[origin] += [use] if origin.dtype.is_complex else real_uses(use, False)

    def finish(self, derived: Sequence[Shared], leaves: dict[int, Tensor]) -> dict[int, Gradient]:
        """Of those of `leaves` that any use has reached."""
        for value in reversed(derived):
            uses = self._waiting.pop(value, [])
            wanted = [leaf for key, leaf in value.leaves.items() if key in leaves]
            if uses and wanted and not (self._carry(value, uses) or self._step_back(value, uses)):
                self._write_out(value, uses, wanted)
        found = {key: self._gradient(key, real_size(leaf)) for key, leaf in leaves.items()}
        return consolidate({key: g for key, g in found.items() if g is not None}, self._meter)

    def _gradient(self, key: int, size: int) -> Gradient | None:
        uses, projected = self._uses.get(key, []), self._projected.get(key, [])
        if len(projected) == 1 and not uses:
            return projected[0]
        for gradient in projected:
            self._meter.reserve(gradient.uses[0].backprops.shape[1] * size)
            uses.append(Use(None, gradient.expand()))
        explicit = key in self.explicit or bool(projected)
        return Gradient(size, tuple(uses), None, explicit) if uses else None

    def _carry(self, value: Shared, uses: list[Use]) -> bool:
        """Whether a rule took them."""
        views = [view for view in value.operands if view]
        if any(view.repeated or view.origin.dtype.is_complex for view in views):
            return False
        if value.kind in (*PARTS, *LOOKUPS) and all(use.is_lookup for use in uses):
            taken = positions_taken(value.node, value.kind, views[0], value.output).flatten()
            for positions, values, _ in uses:
                moved = taken[positions]
                self.add(views[0], Use(moved.clamp(min=0), values * (moved >= 0)))
            return True
        matrix = long_shape(value.shape)
        if value.dtype.is_complex or any(not use.is_outer or use.matrix != matrix for use in uses):
            return False
        if value.kind == "WeightNormInterface":
            return self._carry_weight_norm(value, uses)
        rule = _OUTER_RULES.get(value.kind)
        if rule is None or value.shape != matrix:
            return False
        carried = [pair for use in uses for pair in rule(value, use)]
        for view, use in carried:
            if view is not None:
                self.add(view, use)
        return bool(carried)

    def _carry_weight_norm(self, value: Shared, uses: list[Use]) -> bool:
        """W = g v / |v| by rows."""
        node, (v_view, g_view) = value.node, value.operands
        if signed(node._saved_dim) != 0 or value.shape[0] == 1:
            return False
        if v_view and (v_view.origin.node is not None or v_view.flipped or v_view.is_scaled):
            return False
        v = node._saved_v.detach().flatten(1).to(self._meter.dtype)
        directions = unit_rows(v)
        amounts = along_rows(uses, directions)
        if g_view:
            self.add(g_view, Use(None, amounts))
        if v_view:
            scales = node._saved_g.detach().flatten().to(v.dtype) / v.norm(dim=1)
            scaled = tuple(use.with_sides(use.sides[0] * scales, use.sides[1]) for use in uses)
            gradient = Gradient(v.numel(), scaled, Projection(directions, amounts, scales))
            self._projected[next(iter(v_view.origin.leaves))].append(gradient)
        return True

    def _step_back(self, value: Shared, uses: list[Use]) -> bool:
        """Takes a small value, such as an activation of a latent code, back through its own node
        alone. The large weights behind it then get outer products, as if it were data."""
        views = [view for view in value.operands if view]
        if (
            value.size * _SMALL > sum(map(real_size, value.leaves.values()))
            or value.dtype.is_complex
        ):
            return False
        if any(view.repeated or view.origin.dtype.is_complex for view in views):
            return False
        if value.kind not in (*_MATRIX_PRODUCTS, *_ONE_STEP) or len(value.node._input_metadata) > 1:
            return False
        if value.kind in _ONE_STEP and any(
            math.prod(view.shape) > 4 * value.size for view in views
        ):
            return False
        shape = uses[0].backprops.shape[:2]
        self._meter.reserve(shape[1] * 2 * value.size)
        gradients = add_up(uses, value.size).view(*shape, *value.shape)
        if value.kind in _MATRIX_PRODUCTS:
            carried = list(rules.through_product(value, gradients, self._meter))
        else:
            carried = list(rules.through_node(value, gradients))
        for view, use in carried:
            self.add(view, use)
        return bool(carried)

    def _write_out(self, value: Shared, uses: list[Use], leaves: list[Tensor]) -> None:
        samples, outputs, _ = uses[0].backprops.shape
        meter, sizes = self._meter, [real_size(leaf) for leaf in leaves]
        meter.reserve(outputs * sum(sizes))
        device = uses[0].backprops.device
        whole = [torch.empty(samples, outputs, n, dtype=meter.dtype, device=device) for n in sizes]
        step = meter.samples_at_a_time(outputs * max(value.size, *sizes))
        for rows in (slice(start, start + step) for start in range(0, samples, step)):
            some = [Use(None if f is None else f[rows], g[rows], t) for f, g, t in uses]
            at_value = add_up(some, value.size, value.dtype).reshape(-1, *value.shape)
            for to, pulled in zip(whole, _pull_each(value, at_value, leaves), strict=True):
                to[rows] = real_entries(pulled, 1).unflatten(0, (-1, outputs))
        for leaf, gradient in zip(leaves, whole, strict=True):
            self._uses[id(leaf)].append(Use(None, gradient))
            self.explicit.add(id(leaf))


def _pull_each(value: Shared, gradients: Tensor, leaves: list[Tensor]) -> Sequence[Tensor]:
    def pull(gradient: Tensor) -> list[Tensor]:
        edge: Any = GradientEdge(value.node, value.output)
        pulled = torch.autograd.grad(
            [edge], leaves, [gradient], retain_graph=True, allow_unused=True
        )
        return [
            torch.zeros_like(leaf) if g is None else g.to_dense()
            for leaf, g in zip(leaves, pulled, strict=True)
        ]

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About operations that vmap has to loop over.
            return torch.func.vmap(pull)(gradients)
    except RuntimeError:  # Some cannot be batched at all. A real fault comes again here.
        return [torch.stack(parts) for parts in zip(*map(pull, gradients), strict=True)]
