"""Finds which sample each row of a site belongs to, and checks the factors against autograd."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ntkit.factors.capture.backward import pull_back
from ntkit.factors.capture.forward import Run

# Samples are told apart by weights ±2^k with k below half of this: one base-64 digit of the
# sample's index in each backward pass.
_BASE = 64


_WHY = "a value computed from parameters alone, or a batch that is split or reordered"


class Layout(NamedTuple):
    """A site's rows, in order, run through `outer` blocks, the samples, and `inner` repeats."""

    outer: int
    samples: int
    inner: int

    def split(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, self)


def natural_layout(rows: int, samples: int) -> Layout:
    return Layout(1, samples, rows // samples if samples else 1)


def check_sites(run: Run) -> tuple[list[Layout], list[tuple[Tensor, str]]]:
    """Each site's layout; or else the parameters that have none, each with the cause."""
    sites = run.graph.sites
    leaves = list({id(site.leaf): site.leaf for site in sites}.values())
    generator = torch.Generator().manual_seed(0)
    # Of either sign and never small; not just ±1, with which two outputs could cancel.
    drawn = torch.randn(run.output.shape, generator=generator, device="cpu")
    cotangent = (drawn + drawn.sign()).to(run.output)
    backprops, gradients = pull_back(run, cotangent, leaves)

    layouts = _surviving_layouts(run, cotangent, backprops)
    faults = [
        (
            site.leaf,
            f"is used by {site.node.name()} on rows that do not follow the samples ({_WHY})",
        )
        for site, survivors in zip(sites, layouts, strict=True)
        if not survivors
    ]
    faults += [
        (leaf, "gets a gradient that differs from the one its layer gives, perhaps from a hook")
        for leaf, gradient in zip(leaves, gradients, strict=True)
        if not _reproduces(run, leaf, backprops, gradient)
    ]
    return ([] if faults else [survivors[0] for survivors in layouts]), faults


def _surviving_layouts(run: Run, cotangent: Tensor, backprops: list[Tensor]) -> list[list[Layout]]:
    """If a row belongs to one sample, weighting that sample's output weights the row alike.

    Powers of two pass through a backward pass with no rounding, so the test needs no allowance
    for cancellation, and no two samples have the same weight in every pass.
    """
    samples = len(cotangent)
    layouts = [_candidates(len(rows), samples) for rows in backprops]
    index = torch.arange(samples, device=cotangent.device)
    table = cotangent.new_tensor([(-1) ** digit * 2.0 ** (digit // 2) for digit in range(_BASE)])
    place = 1
    while place < samples:
        weights = table[index // place % _BASE]
        weighted, _ = pull_back(run, cotangent * weights.unsqueeze(1))
        layouts = [
            [layout for layout in survivors if _scales(layout, before, after, weights)]
            for survivors, before, after in zip(layouts, backprops, weighted, strict=True)
        ]
        place *= _BASE
    return layouts


def _candidates(rows: int, samples: int) -> list[Layout]:
    if rows % samples or rows == 0:
        return []
    repeats = rows // samples
    small = [d for d in range(1, math.isqrt(repeats) + 1) if repeats % d == 0]
    outers = sorted({*small, *(repeats // d for d in small)})
    return [Layout(outer, samples, repeats // outer) for outer in outers]


def _scales(layout: Layout, before: Tensor, after: Tensor, weights: Tensor) -> bool:
    restored = (layout.split(after) / weights[:, None, None]).flatten(0, 2)
    if torch.equal(restored, before):
        return True
    # Underflow, and atomic sums on a GPU, are not exact. NaN passes here and is reported later.
    limits = torch.finfo(before.dtype)
    allowed = 64 * limits.eps * before.abs().amax(1, keepdim=True) + limits.tiny / limits.eps
    return not bool(((restored - before).abs() > allowed).any())


def _reproduces(run: Run, leaf: Tensor, backprops: list[Tensor], gradient: Tensor) -> bool:
    """Whether Gᵀ F, over the parameter's sites, is its gradient; relative to its own size."""
    error, size = gradient.flatten().clone(), 0.0
    for site, rows in zip(run.graph.sites, backprops, strict=True):
        if site.leaf is leaf:
            features = rows.new_ones(len(rows), 1) if site.features is None else site.features
            error -= (features.T @ rows if site.transposed else rows.T @ features).flatten()
            size += float((features.norm(dim=1) * rows.norm(dim=1)).norm())
    limits = torch.finfo(error.dtype)
    return not float(error.norm()) > math.sqrt(limits.eps) * size + math.sqrt(
        limits.tiny / limits.eps
    )
