"""Solves linear systems by conjugate gradients, with a Nyström preconditioner."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ntkit.progress import Progress
from ntkit.solvers.eigh import eigh
from ntkit.solvers.protocol import Operator

_MOST_COLUMNS = 2048  # Their setting up costs about as much as forty products.


def conjugate_gradients(
    operator: Operator, ridge: float, iterations: int, seed: int, report: Progress = None
) -> Callable[[Tensor, float, Progress], Tensor]:
    """Set up the preconditioner, and return a function that solves (K + ridge I) x = columns. It
    takes the columns, the relative residual to reach, and a progress callback."""
    precondition = _preconditioner(operator, ridge, seed, report)
    return partial(_iterate, operator, precondition, ridge, iterations)


def _iterate(
    operator: Operator,
    precondition: Callable[[Tensor], Tensor],
    ridge: float,
    iterations: int,
    targets: Tensor,
    tolerance: float,
    report: Progress,
) -> Tensor:
    """Solve each column on its own, in float64, and return its best iterate."""
    ranks = operator.ranks

    def dots(left: Tensor, right: Tensor) -> Tensor:
        return ranks.sum((left * right).sum(0))

    x, residual = torch.zeros_like(targets), targets.clone()
    best, least = x.clone(), ranks.norms(targets)
    goal = tolerance / 2 * least  # The recurrence's residual drifts from the true one.
    direction = precondition(residual)
    fit = dots(residual, direction)
    for done in range(iterations):
        if not (active := (least > goal) & (fit > 0)).any():
            break
        if report is not None:  # The residual falls about geometrically.
            left = math.log(float((least / goal)[active].max())) / math.log(2 / tolerance)
            report(max(1 - left, done / iterations))
        image = ridge * direction
        image[:, active] += operator.times(direction[:, active], torch.float64)
        curvature = dots(direction, image)
        step = torch.where(active & (curvature > 0), fit / curvature, 0)
        x += step * direction
        residual -= step * image
        sizes = ranks.norms(residual)
        best, least = torch.where(sizes < least, x, best), torch.minimum(sizes, least)

        smoothed = precondition(residual)
        fit, before = torch.where(step > 0, dots(residual, smoothed), 0), fit
        direction = smoothed + torch.where(step > 0, fit / before, 0) * direction
    return best


def _preconditioner(
    operator: Operator, ridge: float, seed: int, report: Progress
) -> Callable[[Tensor], Tensor]:
    """Approximate K as L Lᵀ from sampled columns, and return a function that applies a multiple of
    (L Lᵀ + μ I)⁻¹, where μ is the ridge plus the approximation's smallest eigenvalue."""
    ranks = operator.ranks
    count = min(_MOST_COLUMNS, operator.size // 2, operator.columns_that_fit(0.25))
    indices = operator.landmarks(count, seed)
    if len(indices) == 0:
        return torch.clone
    tall = operator.block(indices)
    corner, own = (
        tall.new_zeros(len(indices), len(indices)),
        indices.to(tall.device) - operator.rows.start,
    )
    here = (own >= 0) & (own < len(tall))
    corner[here] = tall[own[here]]
    values, vectors = map(ranks.from_first, eigh(ranks.sum(corner)))
    if not (kept := values > 1e-11 * values[-1].clamp(min=0)).any():
        return torch.clone
    whitening = vectors[:, kept] * values[kept].rsqrt()
    inner, blocks = tall.new_zeros(2 * whitening.shape[1:]), tall.split(512)
    for done, block in enumerate(blocks):
        white = block[:, : len(inner)] = block @ whitening
        inner.addmm_(white.T, white)
        if report is not None:
            report((done + 1) / len(blocks))
    tall = tall[:, : len(inner)]

    values, vectors = map(ranks.from_first, eigh(ranks.sum(inner)))
    shift = ridge + max(float(values[0]), 1e-11 * float(values[-1]))
    middle = vectors / (values.clamp(min=0) + shift) @ vectors.T
    return lambda columns: columns - tall @ (middle @ ranks.inner(tall, columns))
