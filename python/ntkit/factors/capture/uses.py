"""Turns the rows of a site into uses of the value behind it."""

import math

import torch
from torch import Tensor

from ntkit.factors.capture.backward import at_precision
from ntkit.factors.capture.ownership import Layout
from ntkit.factors.capture.sites import Site
from ntkit.factors.capture.views import View, long_shape
from ntkit.factors.jacobian import Use, add_up, outer, real_entries
from ntkit.factors.meter import Meter

# A sparse entry costs at least this many dense ones.
SPARSE_COST = 16


def site_uses(site: Site, layout: Layout, backprops: Tensor, meter: Meter) -> list[Use]:
    """Uses of the site's view. `backprops` is (rows, outputs, out)."""
    plain = layout.repeats == 1 and layout.table is None
    if not plain and site.positions is None:
        meter.reserve(layout.repeats * math.prod(backprops.shape[1:]))
    if site.positions is not None:
        meter.reserve(
            layout.repeats * math.prod(site.positions.shape[1:]) * (2 + backprops.shape[1])
        )
        blend = 1 if site.weights is None else site.weights.unsqueeze(1).to(backprops.dtype)
        positions = layout.split(site.positions).flatten(1).unsqueeze(1)
        values = layout.split(backprops.unsqueeze(3) * blend).transpose(1, 2).flatten(2)
        return [Use(positions.clamp(min=0), values * (positions >= 0))]
    if site.features is None:
        # A weight and its bias go on sharing one tensor, so that they can share a term.
        return [Use(None, backprops if plain else layout.split(backprops).sum(1))]

    features = at_precision(site.features, meter.dtype)
    if plain:
        return [outer(features.unsqueeze(1), backprops, site.transposed)]
    f, g = layout.split(features), layout.split(backprops)
    if worth_factoring(layout.repeats, f.shape[2], g.shape[3]):
        return [outer(f[:, s, None], g[:, s], site.transposed) for s in range(layout.repeats)]
    meter.reserve(g.shape[2] * f.shape[2] * g.shape[3])
    formula = "nsi,nsao->naio" if site.transposed else "nsi,nsao->naoi"
    return [Use(None, torch.einsum(formula, f, g).flatten(2))]


def worth_factoring(uses: int, rows: int, columns: int) -> bool:
    """S uses make S² terms."""
    return uses == 1 or 0 < uses * uses * (rows + columns) <= rows * columns


def through_view(view: View, use: Use, meter: Meter) -> Use:
    """A use of a view as a use of its origin."""
    if view.is_scaled:
        if use.features is not None and use.is_outer:
            use = use._replace(features=use.features * view.scale)
        else:
            use = use._replace(backprops=use.backprops * view.scale)
    if not view.flipped:
        return use
    rows, columns = view.shape[-2:] if view.repeated else long_shape(view.shape)
    if use.features is not None and use.is_lookup:
        return use._replace(features=use.features % columns * rows + use.features // columns)
    if use.matrix == (rows, columns):
        return use._replace(transposed=not use.transposed)
    meter.reserve(use.backprops.shape[1] * rows * columns)
    return Use(None, add_up([use], rows * columns).unflatten(2, (rows, columns)).mT.flatten(2))


def real_uses(use: Use, keep_imaginary: bool) -> list[Use]:
    """Of a complex parameter, whose two parts both count; or of a real one, the real part."""
    if not use.backprops.is_complex():
        return [use]
    if use.features is None:
        values = real_entries(use.backprops, 2) if keep_imaginary else use.backprops.real
        return [Use(None, values.contiguous())]
    down, along = use.sides
    parts = [(down.real, along), (down.imag, 1j * along)]
    return [
        use.with_sides(
            a.contiguous(), real_entries(b, 2) if keep_imaginary else b.real.contiguous()
        )
        for a, b in parts
    ]
