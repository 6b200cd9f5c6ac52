"""Reads a trace's factors at its sites, with the graph that leads to them.

Their form is chosen by shapes alone. Two factors that are equal, or one that is zero, may still
differ in their derivatives, so nothing is merged or dropped.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ntkit.extract.attached.leaves import Leaves
from ntkit.extract.attached.trace import Trace, Tracer
from ntkit.extract.footprint import WHOLE_SHARE
from ntkit.extract.graph.ownership import Layout, find_layouts, settle
from ntkit.extract.graph.sites import ELEMENTWISE, PRODUCTS, Site, alpha_of
from ntkit.extract.graph.views import Shared, long_shape, other_operand
from ntkit.extract.meter import Meter
from ntkit.extract.selection import Found
from ntkit.jacobian.merging import consolidate, worth_factoring
from ntkit.jacobian.parts import (
    Dense,
    Outer,
    Part,
    Projected,
    Sparse,
    add_up,
    along_rows,
    unit_rows,
)
from ntkit.jacobian.protocol import Held
from ntkit.torch_internals import kind_of, results_of, saved, with_memory

_KINDS = {*PRODUCTS, *ELEMENTWISE, "Expand", "Convolution"}
_DERIVED_COPIES = (
    8  # The way back from a derived value keeps about so many arrays of its gradients.
)


def attached_jacobian(tracer: Tracer, trace: Trace) -> Held:
    """Return the columns of the parameters that have factors. Raise `OverBudget` if they and their
    graph would exceed this trace's share of the memory budget."""
    output = trace.run.output
    share = WHOLE_SHARE * len(output) / sum(len(one.run.output) for one in tracer.traces)
    meter = Meter(len(output), output.dtype, output.device, share)
    parts, found = _parts_by_leaf(trace, tracer.leaves, meter), []
    for leaves in trace.named.values():
        if all(id(leaf) in parts for leaf in leaves):
            own = _in_one_form([part for leaf in leaves for part in parts[id(leaf)]], meter)
            found.append(Found(trace.sources[leaves[0]], own))
    return tracer.extractor.selection.label(found, output.detach())


def _parts_by_leaf(trace: Trace, leaves: Leaves, meter: Meter) -> dict[int, list[Part]]:
    """Return the parts of each parameter that has a known site on every path, by its leaf's id."""
    run, ownership = settle(trace.run, find_layouts(trace.run))
    samples, outputs = run.output.shape
    values = sum(math.prod(one.shape) for node in trace.affected for one in results_of(node))
    meter.reserve((2 + outputs) * values // samples)

    left, uses = set(run.graph.uncovered), []
    for site, layout in zip(run.graph.sites, ownership.layouts, strict=True):
        if layout is not None and _is_known(site, meter.dtype):
            uses.append((site, layout))
        else:
            left.update(site.view.origin.leaves)
    uses = [(site, layout) for site, layout in uses if not site.view.origin.leaves.keys() <= left]

    by_origin: dict[Shared, list[Part]] = defaultdict(list)
    for (site, layout), g in zip(uses, _backprops(run.output, uses), strict=True):
        view = site.view
        for part in _site_parts(site, layout, g, meter):
            if (scale := _scale(site, trace)) is not None:
                part = part.scaled(scale)
            if view.flipped:
                rows, columns = view.shape[-2:] if view.repeated else long_shape(view.shape)
                part = part.flipped(rows, columns, meter.reserve)
            by_origin[view.origin].append(part)

    found: dict[int, list[Part]] = defaultdict(list)
    for origin, parts in by_origin.items():
        if origin.node is None:
            carried = dict.fromkeys(origin.leaves, parts)
        else:
            carried = _through_weight_norm(origin, parts, leaves) or _derived(origin, parts, meter)
        left.update(origin.leaves.keys() - carried.keys())
        for key, own in carried.items():
            found[key] += own
    return {key: parts for key, parts in found.items() if key not in left}


def _in_one_form(parts: Sequence[Part], meter: Meter) -> tuple[Part, ...]:
    """Return a parameter's parts in a form that can be paired."""
    if not any(inner.factored() for part in parts for inner in part.summands()):
        return consolidate({0: parts}, meter.reserve)[0][0]
    outers = _alike(parts)
    if len(parts) == 1 or (outers and worth_factoring(len(outers), *outers[0].matrix)):
        return tuple(parts)
    meter.reserve(2 * parts[0].backprops.shape[1] * parts[0].size)
    return (Dense(_written_out(parts)),)


def _alike(parts: Sequence[Part]) -> list[Outer]:
    """Return the parts as outer products, if all are that and have one shape."""
    outers = [outer for part in parts if (outer := part.factored())]
    return (
        outers if [o.matrix for o in outers] == [o.matrix for o in outers[:1]] * len(parts) else []
    )


def _written_out(parts: Sequence[Part]) -> Tensor:
    if not (outers := _alike(parts)):
        return add_up(parts)
    rows = parts[0].backprops.shape[:2]
    down, along = (torch.stack([o.sides[i].expand(*rows, -1) for o in outers], 2) for i in (0, 1))
    return (down.mT @ along).flatten(2)


def _is_known(site: Site, dtype: torch.dtype) -> bool:
    origin = site.view.origin
    dtypes = {
        origin.dtype,
        results_of(site.node)[0].dtype,
        *(t.dtype for t in origin.leaves.values()),
    }
    is_lookup = site.positions is not None and site.weights is None
    return (
        dtypes == {dtype} and math.prod(site.view.shape) > 0 and (site.kind in _KINDS or is_lookup)
    )


def _backprops(output: Tensor, uses: Sequence[tuple[Site, Layout]]) -> list[Tensor]:
    """Return each site's backprops, (rows, outputs, out). A weight and its bias share a tensor."""
    edges: list[Any] = [GradientEdge(site.node, 0) for site, _ in uses]
    by_output = []
    for a in range(output.shape[1] if uses else 0):
        cotangent = torch.zeros_like(output)
        cotangent[:, a].fill_(1)
        pulled = torch.autograd.grad(output, edges, cotangent, create_graph=True, allow_unused=True)
        by_output.append(pulled)
    made: dict[object, Tensor] = {}
    results: list[Tensor] = []
    for (site, _), pulled in zip(uses, zip(*by_output, strict=True), strict=True):
        is_plain = isinstance(site.gain, int | float) and site.gain == 1
        key = (*map(id, pulled), site.shape, site.axes) if is_plain else len(results)
        if key not in made:
            whole = (output.new_zeros(site.shape) if g is None else with_memory(g) for g in pulled)
            rows = [site._replace(gain=1.0).backprops(_gained(site, g)) for g in whole]
            made[key] = torch.stack(rows, 1) if len(rows) > 1 else rows[0].unsqueeze(1)
        results.append(made[key])
    return results


def _gained(site: Site, gradient: Tensor) -> Tensor:
    if isinstance(site.gain, int | float):
        return site.gained(gradient)
    if site.kind == "Mul":
        return gradient * other_operand(site.node, site.operand)
    results = site.node(gradient)
    result = results if isinstance(results, Tensor) else results[site.operand]
    # Anything else is already summed. Zeros fail the check against autograd.
    return result if result is not None and result.shape == gradient.shape else gradient * 0


def _features(site: Site) -> Tensor:
    """Return the site's features, (rows, in)."""
    if site.convolution is not None:
        return site.convolution._replace(images=saved(site.node, "input")).patches().flatten(0, 1)
    (_, left), (right_operand, right) = PRODUCTS[site.kind]
    if site.operand == right_operand:
        features = saved(site.node, left)
    else:
        features = saved(site.node, right)
        features = features.mT if features.ndim > 1 else features
    if not features.requires_grad:  # It may be the user's own, and be written to later.
        features = features.clone()
    alpha = alpha_of(site.node, site.kind)
    return (features if alpha == 1 else features * alpha).reshape(site.rows, site.fan_in)


def _site_parts(site: Site, layout: Layout, backprops: Tensor, meter: Meter) -> list[Part]:
    is_plain = layout.repeats == 1 and layout.table is None
    g = layout.split(backprops).transpose(1, 2)  # (samples, outputs, repeats, out)
    if site.positions is not None:
        positions = layout.split(site.positions).flatten(1).unsqueeze(1)
        size = math.prod(site.view.shape)
        return [Sparse(g.flatten(2) * (positions >= 0), positions.clamp(min=0), size)]
    if site.fan_in is None:
        return [Dense(backprops if is_plain else g.sum(2))]
    f = layout.split(_features(site)).unsqueeze(1)
    if is_plain:
        return [Outer.of(f[:, 0], backprops, site.transposed)]
    if worth_factoring(layout.repeats, site.fan_in, site.width):
        pairs = zip(f.unbind(2), g.unbind(2), strict=True)
        return [Outer.of(*pair, site.transposed) for pair in pairs]
    meter.reserve(2 * g.shape[1] * site.fan_in * (site.width + layout.repeats))
    return [Dense((f.mT @ g if site.transposed else g.mT @ f).flatten(2))]


def _scale(site: Site, trace: Trace) -> Tensor | float | None:
    """Return the factor between a site's value and its origin, or None if there is none. The
    view's own is a number, even if it came from a tensor that requires grad."""
    node, scale = site.node.next_functions[site.operand][0], None
    while node is not site.view.origin.node and node.next_functions:
        kind, operands = kind_of(node.__class__), [one for one, _ in node.next_functions]
        own = next(i for i, one in enumerate(operands) if one in trace.affected)
        if kind in ("Mul", "Div", "Neg"):
            factor = -1.0 if kind == "Neg" else other_operand(node, own)
            if isinstance(factor, Tensor):  # A saved Python number would multiply in float32.
                is_number = factor.is_cpu and not factor.requires_grad
                factor = factor.item() if is_number else factor.to(site.view.origin.dtype)
            scale = (1.0 if scale is None else scale) * (1 / factor if kind == "Div" else factor)
        node = operands[own]
    return scale


def _through_weight_norm(
    origin: Shared, parts: list[Part], leaves: Leaves
) -> dict[int, list[Part]]:
    """Take outer products back through g v / |v| in factored form, or return nothing."""
    outers = _alike(parts)
    if origin.node not in leaves.normalised or not outers:
        return {}
    v, g = leaves.normalised[origin.node]
    rows = v.flatten(1)
    is_cheap = worth_factoring(len(outers), *outers[0].matrix)
    if not (is_cheap and outers[0].matrix == rows.shape and origin.leaves.keys() <= {id(v), id(g)}):
        return {}
    if not all(one.is_leaf for one in (v, g)) or g.numel() != len(rows):
        return {}
    directions, scales = unit_rows(rows), g.flatten() / rows.norm(dim=1)
    amounts = along_rows(outers, directions)
    scaled = tuple(one.with_sides(one.sides[0] * scales, one.sides[1]) for one in outers)
    both = {id(g): Dense(amounts), id(v): Projected(amounts, scaled, directions, scales)}
    return {key: [both[key]] for key in origin.leaves}


def _derived(origin: Shared, parts: list[Part], meter: Meter) -> dict[int, list[Part]]:
    """Write the parts out, and let autograd take them to the leaves. Return nothing if it can't."""
    leaves, rows = list(origin.leaves.values()), parts[0].backprops.shape[:2]
    meter.reserve(_DERIVED_COPIES * rows[1] * max(origin.size, sum(t.numel() for t in leaves)))
    edge: Any = GradientEdge(origin.node, origin.output)

    def pull(gradient: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad([edge], leaves, [gradient], create_graph=True)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About operations that vmap has to loop over.
            pulled = torch.func.vmap(pull)(_written_out(parts).reshape(-1, *origin.shape))
    except RuntimeError:
        return {}
    pairs = zip(origin.leaves, pulled, strict=True)
    return {key: [Dense(one.reshape(*rows, -1))] for key, one in pairs}
