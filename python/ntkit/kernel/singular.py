"""Finds the causes that make a kernel exactly singular, in time linear in the number of samples."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ntkit.jacobian.parts import add_up
from ntkit.jacobian.protocol import Stacked
from ntkit.kernel.gram import Gram
from ntkit.kernel.sensitivity import Recipe

_MOST_CANDIDATES = 32


def why_singular(gram: Gram, recipe: Recipe | None) -> str | None:
    """Say why a symmetric Gram is exactly singular, if that can be seen without forming it."""
    jacobian, each = gram.left, gram.rows_per_sample
    start, rows = (each * samples for samples in jacobian.extent)
    traced = jacobian.outputs // each
    if rows > (rank := sum(jacobian.sizes.values()) * traced):
        against = "parameters" if traced == 1 else "parameters times outputs"
        what = "points" if each == 1 else "rows"
        return f"there are more {what} ({rows:,}) than {against} ({rank:,})"
    if cause := _equal_rows(gram, recipe):
        return cause
    # In float64, where no square of a float32 vanishes.
    zeros = (gram.at(torch.float64).diagonal() == 0).nonzero()[:1, 0] + start
    found = [row for theirs in jacobian.ranks.gather(zeros.tolist()) for row in theirs]
    return f"row {found[0]} has no gradient" if found else None


def _equal_rows(gram: Gram, recipe: Recipe | None) -> str | None:
    """Look for two samples with the same Jacobian, or opposite ones.

    Such samples give the same number, but for its sign, when a random direction is pushed through.
    Sorting by that finds candidates, whose factors are then compared exactly.
    """
    jacobian, generator = gram.left, torch.Generator("cpu").manual_seed(0)
    ranks, eps = jacobian.ranks, torch.finfo(jacobian.dtype).eps
    tangents = {
        name: torch.randn(2, size, dtype=torch.float64, device="cpu", generator=generator).to(
            gram.device
        )
        for name, size in jacobian.sizes.items()
    }
    like = torch.empty(0, 2, dtype=torch.float64, device=gram.device)
    pushed = jacobian.jvp(tangents, like, gram.backend)
    keys = torch.cat(ranks.gather(pushed.unflatten(0, jacobian.output.shape).abs().sum(1).cpu()))
    scale = eps**0.5 * keys.sum(1)

    if recipe is not None:
        # Torch may round a row by its place in the batch, so equal points need not agree exactly. A
        # function, though, may hold data of its own for each row, and must agree to rounding.
        allowed = scale if isinstance(recipe.extractor.model, nn.Module) else 16 * eps * keys.sum(1)
        own = recipe.batch.points().cpu().double()
        points = torch.cat(ranks.gather(own if len(own) == jacobian.samples else own.view(1, -1)))
        mix = torch.rand(points.shape[1], dtype=torch.float64, device="cpu", generator=generator)
        for i, j in _neighbours((points * mix).sum(1, keepdim=True), torch.zeros_like(scale)):
            if torch.equal(points[i], points[j]) and (keys[i] - keys[j]).abs().sum() <= allowed[i]:
                return f"rows {i} and {j} of x are the same point"
    for i, j in _neighbours(keys, scale * eps**0.25):
        signs = _signs_between(jacobian.take(torch.tensor([i, j], device="cpu")))
        if sign := max(set.intersection(*ranks.gather(signs)), default=0):
            return f"rows {i} and {j} of x have {'the same' if sign > 0 else 'opposite'} gradients"
    return None


def _neighbours(keys: Tensor, allowed: Tensor) -> Iterator[tuple[int, int]]:
    """Yield pairs of rows whose keys are close, those of the earliest rows first."""
    order = keys[:, 0].argsort(stable=True)
    close = keys[order].diff(dim=0).abs().sum(1) <= allowed[order][1:]
    pairs = torch.stack([order[:-1], order[1:]], 1)[close].sort(1).values
    return map(tuple, pairs[pairs[:, 0].argsort(stable=True)][:_MOST_CANDIDATES].tolist())


def _signs_between(pair: Stacked) -> set[int]:
    """Return those of 1 and -1 that turn one of two samples' Jacobians into the other's."""
    one, other = (b.select(slice(n, n + 1)) for _, b in pair.blocks() for n in range(b.samples))
    signs = {1, -1} if one.sizes == other.sizes else set()
    for name in one.sizes:
        if signs:
            ours, theirs = (add_up(row.parts[name], torch.float64) for row in (one, other))
            signs = {sign for sign in signs if torch.equal(ours, sign * theirs)}
    return signs
