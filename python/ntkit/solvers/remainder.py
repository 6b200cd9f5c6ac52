"""Bounds what the landmarks leave of a kernel, E = K − K̂, by a few steps of Lanczos.

If E ≤ ρ B for a matrix B that has K̂'s eigenvectors, then K ≤ K̂ + ρ B, whose eigenvalues are known.
B = I gives Weyl's bound, λ̂ + ‖E‖. But E lies mostly along eigenvectors far below the k-th, where
there is room for it. A B that is small only on the first k gives bounds about eight times narrower.

The least ρ is the largest eigenvalue of B^(-1/2) E B^(-1/2). Lanczos makes unit vectors p(·) v from
a start v, so |p(ρ)| is at most 1 over v's component along that eigenvector. For a normal v that is
rarely small, and p rises steeply beyond its roots, which bounds ρ from above.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ntkit.progress import Progress
from ntkit.solvers.enclosure import EPS, Floats
from ntkit.solvers.nystrom import Nystrom

_MOST_STEPS = 24
_CLOSE = 1.25  # A bound within this factor of the Ritz value is not worth improving.
_PRODUCT_NOISE = 8  # J v and Jᵀ v are off by at most so many times ε ‖v‖ √trace.
_MOST_NOISE = 0.01  # Beyond this share of the result, products are summed in float64.


@dataclass(frozen=True)
class Room:
    """Describes B. It is `slack` along the k-th eigenvector of K̂, whose value is `level`, and
    grows slowly towards the first. Each later one has the room that is left below the k-th."""

    level: float
    slack: float

    @property
    def beyond(self) -> float:
        """Return B's value where K̂ is zero."""
        return self.level + self.slack

    def along(self, values: Floats) -> Floats:
        """Return B's value along the eigenvectors of K̂ that have these values."""
        if not self.level:
            return np.full_like(values, self.slack)
        above = (self.slack * np.sqrt(values / self.level)).clip(max=self.beyond)
        return np.where(values < self.level, self.beyond - values, above)


class Ratio(NamedTuple):
    """Holds bounds on the least ρ for which E ≤ ρ B."""

    least: float
    most: float


def ratio(
    nystrom: Nystrom, room: Room, trace: float, risk: float, persist: bool, report: Progress = None
) -> Ratio:
    """Bound ρ, wrongly with a probability of at most `risk`. Stop once it is shown to be at most 1,
    or, unless `persist`, once that is out of reach."""
    landmarks, operator = nystrom.landmarks, nystrom.landmarks.operator
    dtype, spread = operator.factor_dtype, _PRODUCT_NOISE * math.sqrt(trace / room.slack)
    if spread * torch.finfo(dtype).eps > _MOST_NOISE or not 1e-20 < trace < 1e20:
        dtype = torch.float64
    noise = 4 * spread * torch.finfo(dtype).eps
    in_sums = nystrom.rounding.bounds(0.0)[1] / room.slack

    def normal(tangent: Tensor) -> Tensor:
        length = tangent.norm().clamp(min=1e-300)
        return operator.normal((tangent / length).to(dtype)).double() * length

    def weighed(pulled: Tensor, power: float) -> Tensor:
        """Turn Jᵀ y into Jᵀ B^(-power) y."""
        if room.level:
            values = nystrom.values.clip(EPS * room.level)
            gains = np.expm1(-power * np.log(room.along(values) / room.beyond)) / values
            along = nystrom.mixes.T @ landmarks.coordinates(pulled)
            along *= torch.from_numpy(gains).to(along.device)[:, None]
            pulled = pulled + normal(landmarks.lift(nystrom.mixes @ along))
        return pulled / room.beyond**power

    # The steps are on the parameters' side, with H = I − Q Qᵀ as the inner product. That takes two
    # products for each, not three. The start's component is √ρ times a standard normal number.
    start = operator.random(1, landmarks.draw_seed())
    current = weighed(operator.vjp(start.to(dtype)).double(), 0.5)
    previous, found = torch.zeros_like(current), Ratio(0.0, math.inf)
    diagonal: list[float] = []
    lengths: list[float] = []
    for step in range(_MOST_STEPS + 1):
        outside = landmarks.outside(current)
        square = float(operator.ranks.from_first((current * outside).sum()))
        lengths.append(math.sqrt(max(abs(square), EPS * float(current.square().sum()), 1e-300)))
        least, most = _extremes(np.array(diagonal), np.array(lengths), risk)
        most = min(found.most, most + noise * (math.sqrt(most) + most) + in_sums)
        found = Ratio(least, most)
        hopeless = least > 1 if persist else least * _CLOSE**0.5 > 1
        ended = step == _MOST_STEPS or square <= 0
        done = most <= 1 or ended or (hopeless and (not persist or most <= _CLOSE * least))
        if operator.ranks.gather(done)[0]:
            break
        if report is not None:
            report(step / (step + 4))
        current, outside = current / lengths[-1], outside / lengths[-1]
        image = weighed(normal(outside), 1.0)
        diagonal.append(float(operator.ranks.from_first((outside * image).sum())))
        current, previous = image - diagonal[-1] * current - lengths[-1] * previous, current
    return operator.ranks.gather(found)[0]


def _extremes(diagonal: Floats, lengths: Floats, risk: float) -> tuple[float, float]:
    """Return the largest Ritz value, and the ρ above it at which √ρ |g| p(ρ) reaches 1, for the
    size |g| that a standard normal number exceeds but for the `risk`."""
    matrix = np.diag(diagonal) + np.diag(lengths[1:-1], -1)
    roots = np.linalg.eigvalsh(matrix) if len(diagonal) else diagonal
    least = float(roots.max(initial=0.0))
    goal = np.log(lengths).sum() - math.log(risk * math.sqrt(math.pi / 2))
    low, high = -200.0, 200.0  # Logarithms of ρ − least.
    for _ in range(40):
        gap = math.exp(middle := (low + high) / 2)
        reached = math.log(least + gap) / 2 + np.log(least - roots + gap).sum() >= goal
        low, high = (low, middle) if reached else (middle, high)
    return least, least + math.exp(high)
