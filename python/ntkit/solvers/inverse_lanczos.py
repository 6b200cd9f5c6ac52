"""Brackets λ_min from the Cholesky factor of K alone, by Lanczos iteration on A = K⁻¹.

No Ritz value exceeds A's largest eigenvalue μ, which bounds λ_min = 1 / μ from above. For the other
side, a run from a Gaussian vector ω makes unit vectors p(A) ω / ‖ω‖, for polynomials p that grow
beyond the Ritz values. So (uᵀω)² ≤ ‖ω‖² / p(μ)², where u is μ's eigenvector. Summed over the runs,
the left side is χ²-distributed whatever the matrix, and μ cannot lie where the right side is less
than that distribution allows.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ntkit.progress import Progress

NARROWEST = 1e-3  # A narrower bracket could not be told from the rounding of the solves.
_RUNS = 8  # They share one pass over the factor, and so take little longer than one.
_FAILURE = 1e-12
# P(χ² < x) ≤ (x / 2)^(runs / 2) / (runs / 2)!, which is `_FAILURE` here.
_LEAST_SQUARES = 2 * (_FAILURE * math.gamma(_RUNS / 2 + 1)) ** (2 / _RUNS)
_MOST_STEPS = 60  # These take about as long as the second factorisation that they are to save.


def bracket_by_lanczos(
    solve: Callable[[Tensor], Tensor], like: Tensor, width: float, report: Progress
) -> tuple[float, float] | None:
    """Return bounds on λ_min that are within `width` of each other, or None if that takes too long.
    `solve` applies K⁻¹ to columns, and `like` has K's rows and device."""
    generator = torch.Generator("cpu").manual_seed(0)
    start = torch.randn(len(like), _RUNS, generator=generator, dtype=torch.float64, device="cpu")
    squares = start.square().sum(0)
    vectors = (start / squares.sqrt()).to(like.device)
    before, beta = torch.zeros_like(vectors), vectors.new_zeros(_RUNS)
    steps: list[NDArray[np.float64]] = []
    widths = np.geomspace(NARROWEST, width, 32)
    for _ in range(_MOST_STEPS):
        image = solve(vectors) - beta * before
        alpha = (vectors * image).sum(0)
        image -= alpha * vectors
        # Where a run has exhausted its space, the rounding of the solve stands in for what is left.
        beta = torch.maximum(image.norm(dim=0), 1e-15 * alpha.abs()).clamp(min=1e-300)
        before, vectors = vectors, image / beta
        steps.append(torch.stack([alpha, beta]).cpu().numpy())

        alphas, betas = np.stack(steps, 2)
        high = 1 / _largest_ritz_value(alphas, betas)
        lows = high * (1 - widths)
        room = squares.numpy() @ _inverse_squares(alphas, betas, 1 / lows)
        if room[-1] < _LEAST_SQUARES:
            return float(lows[room < _LEAST_SQUARES].max()), high
        if report is not None:
            report(1 - math.log(room[-1] / _LEAST_SQUARES, float(squares.sum()) / _LEAST_SQUARES))
    return None


def _largest_ritz_value(alphas: NDArray[np.float64], betas: NDArray[np.float64]) -> float:
    lower = [np.diag(a) + np.diag(b[:-1], -1) for a, b in zip(alphas, betas, strict=True)]
    return float(torch.linalg.eigvalsh(torch.from_numpy(np.stack(lower))).max())


def _inverse_squares(
    alphas: NDArray[np.float64], betas: NDArray[np.float64], points: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the least 1 / p² among each run's polynomials, (runs, points), at points beyond the
    Ritz values. There each p is positive, and the ratio of two neighbours cannot overflow."""
    carried = np.zeros((len(alphas), len(points)))
    logarithm, most = carried.copy(), carried.copy()
    for alpha, beta in zip(alphas.T[:, :, None], betas.T[:, :, None], strict=True):
        pivot = points - alpha - carried
        logarithm += np.log(pivot) - np.log(beta)
        most, carried = np.maximum(most, logarithm), beta * (beta / pivot)
    return np.exp(-2 * most.clip(max=300))
