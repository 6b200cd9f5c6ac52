"""Finds which sample each row of a site belongs to, and which nodes have not met the data yet.

The graph's shape often proves it: see `axes.py`. Otherwise backward passes find out.
If a row belongs to one sample, weighting that sample's output weights the row's gradient alike.
Samples get weights ±2^k, which spell one base-64 digit of their index in each backward pass.
Powers of two pass through with no rounding, so the test needs no allowance for cancellation.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ntkit.arrays import real_entries
from ntkit.extract.graph.axes import locate
from ntkit.extract.graph.backward import pull_back, random_cotangent
from ntkit.extract.graph.forward import Run
from ntkit.extract.graph.reference import Reference
from ntkit.extract.graph.sites import Site
from ntkit.extract.graph.walk import read_graph
from ntkit.torch_internals import with_memory

_BASE = 64
_ANY, _SEVERAL = -1, -2  # The owners of a row that tells nothing, and of one that samples share.
_SKETCH_WIDTH = 2  # A row is tested by this many random combinations of its entries.


class Layout(NamedTuple):
    """A site's rows, in order, run through `outer` blocks, the samples, and `inner` repeats.

    Rows in any other order have a `table`, (samples, inner), of their numbers, padded with -1.
    """

    outer: int
    samples: int
    inner: int
    table: Tensor | None = None

    @property
    def repeats(self) -> int:
        return self.outer * self.inner

    def split(self, rows: Tensor) -> Tensor:
        """Group a site's rows, (rows, ...), by sample, as (samples, repeats, ...)."""
        if self.table is None:
            return rows.unflatten(0, self[:3]).transpose(0, 1).flatten(1, 2)
        return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[self.table]


class Ownership(NamedTuple):
    layouts: list[Layout | None]  # Each site's; None for one with a row that samples share.
    reference: Reference | None = None  # If there was a backward pass, which gives it cheaply.
    proven: bool = False  # No backward pass can move a gradient from one sample to another.


def find_layouts(run: Run) -> Ownership:
    """Find which sample owns each row of each site, by backward passes if need be."""
    samples, sites = len(run.output), run.graph.sites
    if samples == 0:
        return Ownership([None if site.rows else Layout(1, 0, 1) for site in sites])
    if run.graph.steps and not run.graph.has_user_code:
        steps = run.graph.steps
        return Ownership([_by_step(s, steps[s.node, 0], samples) for s in sites], proven=True)
    if samples == 1 or not sites:
        return Ownership([Layout(1, samples, site.rows // samples) for site in sites])

    cotangent, leaves = random_cotangent(run.output), run.graph.reached
    backprops, gradients = pull_back(run, cotangent, list(leaves.values()))
    before = _sketch(backprops)
    del backprops
    owners, shared = torch.zeros_like(before[:, 0]).long(), torch.zeros_like(before[:, 0]).bool()
    index = torch.arange(samples, device=cotangent.device)
    powers = cotangent.new_full((_BASE // 2, 1), 2).cumprod(0) / 2
    table = torch.cat([powers, -powers], 1).flatten()
    place = 1
    while place < samples:
        weights = table[index // place % _BASE].unsqueeze(1)
        digits, unequal = _digits(before, _sketch(pull_back(run, cotangent * weights)[0]), table)
        owners += digits * place
        shared |= unequal
        place *= _BASE

    owners.masked_fill_(shared | (owners >= samples), _SEVERAL)
    owners.masked_fill_(_is_faint(before), _ANY)
    rows = [site.rows for site in sites]
    by_site = zip(owners.split(rows), owners.cpu().split(rows), strict=True)
    layouts = [_layout(there, here, samples) for there, here in by_site]
    return Ownership(layouts, Reference(cotangent, dict(zip(leaves, gradients, strict=True))))


def settle(run: Run, found: Ownership) -> tuple[Run, Ownership]:
    """Read the graph again until every doubtful node has a site whose rows follow the samples."""
    derived: set[Any] = set()
    while True:
        sound = {site.node for site, at in zip(run.graph.sites, found.layouts, strict=True) if at}
        if not (unsound := run.graph.doubtful - sound):
            return run, found
        derived |= unsound
        graph = read_graph(run.output, len(run.output), run.selected, derived)
        graph.has_user_code = run.graph.has_user_code
        run = run._replace(graph=graph)
        found = find_layouts(run)


def _by_step(site: Site, step: int, samples: int) -> Layout:
    place = locate(site.shape, step, samples)
    assert place is not None
    later = (n for axis, n in enumerate(site.shape) if axis > place[0] and axis not in site.axes)
    inner = place[1] * math.prod(later)
    return Layout(site.rows // (samples * inner), samples, inner)


def _sketch(backprops: list[Tensor]) -> Tensor:
    """Project all sites' rows on a few random vectors, in the least precise of their dtypes."""
    mixes: dict[tuple[int, torch.dtype], Tensor] = {}
    sketches = []
    for rows in backprops:
        rows = real_entries(rows, 1)
        if (key := (rows.shape[1], rows.dtype)) not in mixes:
            mixes[key] = random_cotangent(rows.new_empty(rows.shape[1], _SKETCH_WIDTH))
        sketches.append(rows @ mixes[key])
    dtype = min((sketch.dtype for sketch in sketches), key=lambda dtype: dtype.itemsize)
    return with_memory(torch.cat([sketch.to(dtype) for sketch in sketches]))


def _is_faint(rows: Tensor) -> Tensor:
    """Mark rows that tell nothing: near zero, near overflow, or not finite (reported later)."""
    limits, sizes = torch.finfo(rows.dtype), rows.abs().amax(1)
    return ~((sizes > limits.tiny / limits.eps) & (sizes < limits.max / 2.0 ** (_BASE // 2)))


def _digits(before: Tensor, after: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's digit, and whether it differs from that digit's weight times `before`."""
    sizes, largest = before.abs().max(1, keepdim=True)
    ratios = (after.gather(1, largest) / before.gather(1, largest)).nan_to_num(1, 1, 1)
    digits = (2 * ratios.abs().log2().round() + (ratios < 0)).clamp(0, _BASE - 1).long()
    # Underflow, and atomic sums on a GPU, are not exact.
    limits = torch.finfo(before.dtype)
    allowed = 64 * limits.eps * sizes + limits.tiny / limits.eps
    return digits[:, 0], ((after / table[digits] - before).abs() > allowed).any(1)


def _layout(owners: Tensor, on_host: Tensor, samples: int) -> Layout | None:
    """Return a site's layout from each row's sample, or None if samples share a row. `on_host` is a
    copy of `owners`, on which decisions are taken so that none waits for the device."""
    if (on_host == _SEVERAL).any():
        return None
    rows, faint = torch.arange(len(owners), device="cpu"), on_host == _ANY
    repeats, rest = divmod(len(owners), samples)
    if repeats and not rest:
        small = [d for d in range(1, math.isqrt(repeats) + 1) if repeats % d == 0]
        for inner in sorted({*small, *(repeats // d for d in small)}, reverse=True):
            if ((rows // inner % samples == on_host) | faint).all():
                return Layout(repeats // inner, samples, inner)

    width = int(on_host[~faint].bincount(minlength=samples).max().clamp(min=1))
    ascending, order = owners.sort(stable=True)
    starts = torch.searchsorted(ascending, torch.arange(samples + 1, device=owners.device))
    places = starts[:-1, None] + torch.arange(width, device=owners.device)
    places.masked_fill_(places >= starts[1:, None], len(order))
    return Layout(1, samples, width, functional.pad(order, (0, 1), value=-1)[places])
