"""Turns the rows of a site into parts of the Jacobian, for the value behind that site."""

import math

import torch
from torch import Tensor

from ntkit.extract.graph.backward import at_precision
from ntkit.extract.graph.ownership import Layout
from ntkit.extract.graph.sites import Site
from ntkit.extract.meter import Meter
from ntkit.jacobian.merging import worth_factoring
from ntkit.jacobian.parts import Dense, Outer, Part, Sparse


def site_parts(site: Site, layout: Layout, backprops: Tensor, meter: Meter) -> list[Part]:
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
    if site.features is None:
        # A weight and its bias go on sharing one tensor, so that they can share a term.
        return [Dense(backprops if plain else layout.split(backprops).sum(1))]

    features = at_precision(site.features, meter.dtype)
    if plain:
        return [Outer.of(features.unsqueeze(1), backprops, site.transposed)]
    f, g = layout.split(features), layout.split(backprops)
    if worth_factoring(layout.repeats, f.shape[2], g.shape[3]):
        return [Outer.of(f[:, s, None], g[:, s], site.transposed) for s in range(layout.repeats)]
    meter.reserve(g.shape[2] * f.shape[2] * g.shape[3])
    formula = "nsi,nsao->naio" if site.transposed else "nsi,nsao->naoi"
    return [Dense(torch.einsum(formula, f, g).flatten(2))]
