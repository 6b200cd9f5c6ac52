"""Carries the parts of a derived value, such as a normalised weight, back to its parameters.

An outer product or a lookup keeps its form through the operations that have a rule. Through
any other it is written out, a few samples at a time, and autograd takes it the rest of the way.
"""

import math
import operator
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ntkit.arrays import real_entries, real_size
from ntkit.extract.graph import rules
from ntkit.extract.graph.axes import POINTWISE
from ntkit.extract.graph.indexing import LOOKUPS, PARTS, positions_taken
from ntkit.extract.graph.views import RESHAPES, Shared, View, long_shape
from ntkit.extract.meter import Meter
from ntkit.extract.selection import Found
from ntkit.jacobian.merging import consolidate
from ntkit.jacobian.parts import Dense, Outer, Part, Projected, add_up, along_rows, unit_rows
from ntkit.torch_internals import results_of, saved, saved_index

_SMALL = 8  # A value is small if the parameters behind it are this many times as large.
_MATRIX_PRODUCTS = {"Mm", "Addmm", "Mv", "Addmv"}
_ONE_STEP = {*RESHAPES, *POINTWISE, *PARTS, "Cat", "Stack", "Sum", "Mean"}
_OUTER_RULES = {
    "Add": rules.through_sum,
    "Sub": rules.through_sum,
    "Mm": rules.through_low_rank,
    "Mul": rules.through_scaling,
    "Div": rules.through_scaling,
}


class Carrier:
    """Collects the parts of any shared values, and ends with those of each parameter."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._waiting: dict[Shared, list[Part]] = defaultdict(list)
        self._parts: dict[int, list[Part]] = defaultdict(list)  # By the leaf's id.
        self.explicit: set[int] = set()
        self.by_rule: set[int] = set()  # Leaves that a rule has led to, and not autograd alone.

    def add(self, view: View, part: Part) -> None:
        """Take a part of a view back to the view's origin."""
        origin, part = view.origin, part.scaled(view.scale) if view.is_scaled else part
        if view.flipped:
            rows, columns = view.shape[-2:] if view.repeated else long_shape(view.shape)
            part = part.flipped(rows, columns, self._meter.reserve)
        if origin.node is None:
            self._parts[next(iter(origin.leaves))] += part.real(origin.dtype.is_complex)
        else:
            self._waiting[origin] += [part] if origin.dtype.is_complex else part.real(False)

    def finish(self, derived: Sequence[Shared], leaves: dict[int, Tensor]) -> dict[int, Found]:
        """Return the parts of those of `leaves` that any has reached."""
        for value in reversed(derived):
            own = self._waiting.pop(value, [])
            wanted = [leaf for key, leaf in value.leaves.items() if key in leaves]
            if not (own and wanted):
                continue
            if self._carry(value, own) or self._step_back(value, own):
                self.by_rule.update(value.leaves)
            else:
                self._write_out(value, own, wanted)
        reached = {key: self._parts[key] for key in leaves if self._parts[key]}
        parts, unfactored = consolidate(reached, self._meter.reserve)
        explicit = self.explicit | unfactored
        return {key: Found(leaves[key], own, key in explicit) for key, own in parts.items()}

    def _carry(self, value: Shared, parts: list[Part]) -> bool:
        """Take the parts back to the value's operands by a rule, and return whether one applied."""
        views = [view for view in value.operands if view]
        if any(view.repeated or view.origin.dtype.is_complex for view in views):
            return False
        outers = [outer for part in parts if (outer := part.factored())]
        if value.kind in (*PARTS, *LOOKUPS) and not outers:
            taken = positions_taken(value.node, value.kind, views[0], value.output).flatten()
            picked = [part.picked(taken, math.prod(views[0].shape)) for part in parts]
            return all(picked) and self._add_all((views[0], one) for one in picked if one)
        matrix = long_shape(value.shape)
        if value.dtype.is_complex or [outer.matrix for outer in outers] != [matrix] * len(parts):
            return False
        if value.kind == "WeightNormInterface":
            return self._carry_weight_norm(value, outers)
        rule = _OUTER_RULES.get(value.kind)
        if rule is None or value.shape != matrix:
            return False
        return self._add_all(pair for outer in outers for pair in rule(value, outer))

    def _add_all(self, carried: Iterable[tuple[View | None, Part]]) -> bool:
        """Add each part to its view, and return whether there were any. None is a constant."""
        pairs = list(carried)
        for view, part in pairs:
            if view is not None:
                self.add(view, part)
        return bool(pairs)

    def _carry_weight_norm(self, value: Shared, outers: list[Outer]) -> bool:
        """Take the parts of a weight g v / |v| back to g and v, and return whether that worked."""
        node, (v_view, g_view) = value.node, value.operands
        if saved_index(node, "dim") != 0 or value.shape[0] == 1:
            return False
        if v_view and (v_view.origin.node is not None or v_view.flipped or v_view.is_scaled):
            return False
        v = saved(node, "v").detach().flatten(1).to(self._meter.dtype)
        directions = unit_rows(v)
        amounts = along_rows(outers, directions)
        if g_view:
            self.add(g_view, Dense(amounts))
        if v_view:
            scales = saved(node, "g").detach().flatten().to(v.dtype) / v.norm(dim=1)
            scaled = tuple(one.with_sides(one.sides[0] * scales, one.sides[1]) for one in outers)
            self.add(v_view, Projected(amounts, scaled, directions, scales))
        return True

    def _step_back(self, value: Shared, parts: list[Part]) -> bool:
        """Take a small value, such as an activation of a latent code, back through its own node
        alone. The large weights behind it then get outer products, as if it were data."""
        views = [view for view in value.operands if view]
        is_product = value.kind in _MATRIX_PRODUCTS
        if (
            value.size * _SMALL > sum(map(real_size, value.leaves.values()))
            or value.dtype.is_complex
            or any(view.repeated or view.origin.dtype.is_complex for view in views)
            or not (is_product or value.kind in _ONE_STEP)
            or len(results_of(value.node)) > 1
            or (not is_product and any(math.prod(view.shape) > 4 * value.size for view in views))
        ):
            return False
        shape = parts[0].backprops.shape[:2]
        self._meter.reserve(shape[1] * 2 * value.size)
        gradients = add_up(parts).view(*shape, *value.shape)
        if is_product:
            return self._add_all(rules.through_product(value, gradients, self._meter))
        return self._add_all(rules.through_node(value, gradients))

    def _write_out(self, value: Shared, parts: list[Part], leaves: list[Tensor]) -> None:
        """Expand the parts, and let autograd take them back to the leaves as dense gradients."""
        samples, outputs, _ = parts[0].backprops.shape
        meter, sizes = self._meter, [real_size(leaf) for leaf in leaves]
        meter.reserve(outputs * sum(sizes))
        whole = [meter.empty((samples, outputs, size), meter.dtype) for size in sizes]
        step = meter.samples_at_a_time(outputs * max(value.size, *sizes))
        for rows in (slice(start, start + step) for start in range(0, samples, step)):
            some = [part.select(operator.itemgetter(rows)) for part in parts]
            at_value = add_up(some, value.dtype).reshape(-1, *value.shape)
            for to, pulled in zip(whole, _pull_each(value, at_value, leaves), strict=True):
                to[rows] = real_entries(pulled, 1).unflatten(0, (-1, outputs))
        for leaf, gradient in zip(leaves, whole, strict=True):
            self._parts[id(leaf)].append(Dense(gradient))
            self.explicit.add(id(leaf))


def _pull_each(value: Shared, gradients: Tensor, leaves: list[Tensor]) -> Sequence[Tensor]:
    def pull(gradient: Tensor) -> list[Tensor]:
        edge: Any = GradientEdge(value.node, value.output)
        pulled = torch.autograd.grad(
            [edge], leaves, [gradient], retain_graph=True, allow_unused=True
        )
        pairs = zip(leaves, pulled, strict=True)
        whole = (torch.zeros_like(leaf) if g is None else g for leaf, g in pairs)
        return [g if g.layout == torch.strided else g.to_dense() for g in whole]  # vmap copies.

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About operations that vmap has to loop over.
            return torch.func.vmap(pull)(gradients)
    except RuntimeError:  # Some cannot be batched at all. A real fault comes again here.
        return [torch.stack(parts) for parts in zip(*map(pull, gradients), strict=True)]
