"""Turns the rows of a site into parts of the Jacobian, for the value behind that site."""

import math
from functools import partial

import torch
from torch import Tensor

from ntkit.backend.portable import Backend
from ntkit.extract.graph.backward import Summation, at_precision
from ntkit.extract.graph.ownership import Layout
from ntkit.extract.graph.sites import Site
from ntkit.extract.graph.views import View, long_shape
from ntkit.extract.meter import Meter
from ntkit.jacobian.merging import worth_factoring, worth_keeping, worth_pairing
from ntkit.jacobian.parts import Dense, Outer, Part, Positional, Sparse
from ntkit.jacobian.rows import spaced_rows
from ntkit.torch_internals import results_of


def upright(site: Site) -> Site:
    """Restate the site of a transposed weight, as `nn.Linear` has, as one of the weight itself.
    Gradients that are written out then need no transposing."""
    view = site.view
    if not view.flipped or site.features is None:
        return site
    matrix = (site.features.shape[1], site.width)[:: 1 if site.transposed else -1]
    if matrix != (view.shape[-2:] if view.repeated else long_shape(view.shape)):
        return site
    turned = View(view.origin, matrix[::-1], scale=view.scale)
    return site._replace(view=turned, transposed=not site.transposed)


def _is_paired(site: Site, layout: Layout, outputs: int, meter: Meter) -> bool:
    if not site.fan_in or not site.rows or results_of(site.node)[0].dtype != meter.dtype:
        return False
    return worth_pairing(layout.samples, outputs, layout.repeats, site.fan_in, site.width)


def _is_factored(site: Site, layout: Layout, alone: bool) -> bool:
    if site.fan_in is None:
        return False
    sizes = layout.repeats, site.fan_in, site.width
    return worth_factoring(*sizes) or (not (alone or site.convolution) and worth_keeping(*sizes))


def summation(
    site: Site, layout: Layout, alone: bool, outputs: int, meter: Meter, backend: Backend
) -> Summation | None:
    """Choose the form of a site's parts. If writing each sample's gradient out costs least, reserve
    that for one output and return the function that does it. Otherwise the rows are kept. A site
    is `alone` if its value has no other."""
    size, fan_in = site.width * (site.fan_in or 1), site.fan_in
    if site.positions is not None or not (math.prod(site.view.shape) and site.rows):
        return None
    if layout.repeats == 1 and layout.table is None:
        return None
    if _is_factored(site, layout, alone):
        return None
    if results_of(site.node)[0].dtype != meter.dtype:  # It is complex, or more precise.
        return None
    if _is_paired(site, layout, outputs, meter):
        return None
    meter.reserve(size)
    if fan_in is None:
        return partial(_sum_rows, layout)
    return partial(_sum_products, layout, meter, backend)


def _sum_rows(layout: Layout, site: Site, gradient: Tensor) -> Tensor:
    rows = [axis for axis in range(len(site.shape)) if axis not in site.axes]
    if layout.table is None and layout.outer == 1 and site.shape[rows[0]] == layout.samples:
        if site.by_image is not None:
            return site.by_image(gradient)
        return site.gained(gradient).sum(rows[1:]).movedim(rows[0], 0).reshape(layout.samples, -1)
    return layout.split(site.backprops(gradient)).sum(1)


def _sum_products(
    layout: Layout, meter: Meter, backend: Backend, site: Site, gradient: Tensor
) -> Tensor:
    size, empty = site.width * (site.fan_in or 1), partial(meter.empty, dtype=meter.dtype)
    with spaced_rows(layout.samples, size, gradient, empty) as out:
        write_products(layout, meter, backend, site, gradient, out)
    return out


def write_products(
    layout: Layout, meter: Meter, backend: Backend, site: Site, gradient: Tensor, out: Tensor
) -> None:
    """Write each sample's gradient of a weight to `out`, given that by the site's node."""
    is_by_image = layout.table is None and (layout.outer, len(gradient)) == (1, layout.samples)
    if site.convolution and is_by_image:
        site.convolution.by_image(gradient, out, meter, backend)
    else:
        f = layout.split(at_precision(site.lent_features(), meter.dtype))
        g = layout.split(site.backprops(gradient))
        down, along = (f, g) if site.transposed else (g, f)
        backend.write_gradients(down.mT, along.mT, out)


def site_parts(
    site: Site, layout: Layout, alone: bool, backprops: Tensor, meter: Meter
) -> list[Part]:
    """Return the parts of the site's view. `backprops` is (rows, outputs, out)."""
    plain = layout.repeats == 1 and layout.table is None
    if site.positions is not None:
        entries = layout.repeats * math.prod(site.positions.shape[1:])
        meter.reserve(entries * (2 + backprops.shape[1]))
        blend = 1 if site.weights is None else site.weights.unsqueeze(1).to(backprops.dtype)
        positions = layout.split(site.positions).flatten(1).unsqueeze(1)
        values = layout.split(backprops.unsqueeze(3) * blend).transpose(1, 2).flatten(2)
        size = math.prod(site.view.shape)
        return [Sparse(values * (positions >= 0), positions.clamp(min=0), size)]
    if not plain:
        meter.reserve(layout.repeats * math.prod(backprops.shape[1:]))
    if site.fan_in is None:
        # A weight and its bias go on sharing one tensor, so that they can share a term.
        return [Dense(backprops if plain else layout.split(backprops).sum(1))]

    fan_in, outputs = site.fan_in, backprops.shape[1]
    factored = _is_factored(site, layout, alone)
    if not factored and _is_paired(site, layout, outputs, meter):
        meter.reserve(outputs * fan_in * site.width)  # It may yet be written out.
        f = layout.split(at_precision(site.lent_features(), meter.dtype))
        return [Positional.of(f, layout.split(backprops).transpose(1, 2), site.transposed)]
    features = at_precision(site.own_features(), meter.dtype)
    if plain:
        return [Outer.of(features.unsqueeze(1), backprops, site.transposed)]
    f, g = layout.split(features), layout.split(backprops)
    if factored:
        return [Outer.of(f[:, s, None], g[:, s], site.transposed) for s in range(layout.repeats)]
    meter.reserve(g.shape[2] * f.shape[2] * g.shape[3])
    formula = "nsi,nsao->naio" if site.transposed else "nsi,nsao->naoi"
    return [Dense(torch.einsum(formula, f, g).flatten(2))]
