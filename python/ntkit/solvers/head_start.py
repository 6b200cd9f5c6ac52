"""Gives the solvers that work by products what a few landmark columns already tell."""

import math

import numpy as np
from torch import Tensor

from ntkit.progress import Progress
from ntkit.solvers.enclosure import Enclosure
from ntkit.solvers.landmarks import Landmarks, most_landmarks
from ntkit.solvers.nystrom import Nystrom, guessed_value
from ntkit.solvers.protocol import Operator
from ntkit.solvers.remainder import Room, ratio
from ntkit.solvers.routes import Question
from ntkit.solvers.stages import Stages
from ntkit.solvers.streamed import RISK, affordable, enclosure_of, fewest_landmarks, grow_until

_QUICK = 2e9  # Operations of products that are too few to be worth saving.
# A start goes on to a gap in the spectrum that is wider than E's norm. That is taken as so many
# times E's trace over the number of landmarks, and at most as this share of the k-th value.
_NORM, _WIDEST_GAP = 100, 0.2
_WIDTH = 5  # At a predicted width of so many times the tolerance, the residuals just meet it.
_ROUNDING = 1e-4  # Of the smallest value that matters.


def starting_vectors(
    operator: Operator, k: int, most: int, tolerance: float, seed: int, report: Progress
) -> Tensor | None:
    """Return from k to `most` vectors near the top eigenvectors, if landmarks are cheap enough and
    show that no other direction hides an eigenvalue above the k-th."""
    if not (found := _landmarks(operator, 1.5 * k + 8, 2 * fewest_landmarks(k), seed)):
        return None
    (question, landmarks), stages = found, Stages(report)
    landmarks.grow(max(landmarks.most // 4, 2 * fewest_landmarks(k)))
    if len(landmarks) <= k or not (level := guessed_value(landmarks, k)):
        return None
    grow_until(landmarks, _WIDTH * tolerance * level, stages)
    nystrom = Nystrom.of(
        question, landmarks, _ROUNDING * tolerance * level, Stages(stages.take(0.7))
    )
    values = np.append(nystrom.values, 0)
    gap = min(_NORM * nystrom.missing / len(landmarks), _WIDEST_GAP * values[k - 1])
    count = min(max(int((values > values[k - 1] - gap).sum()), k), most)
    # Outside these vectors, K is at most the next value and E's norm together.
    slack = (1 + tolerance) * values[k - 1] - nystrom.rounding.bounds(values[count])[1]
    if count > nystrom.clear or slack <= 0:
        return None
    room = Room(0.0, float(slack))
    if nystrom.missing > slack and ratio(nystrom, room, question.trace, RISK, False).most > 1:
        return None
    return nystrom.vectors(count)


def coarse_enclosure(
    operator: Operator, products: float, seed: int, report: Progress
) -> Enclosure | None:
    """Bound the eigenvalues of the factors as they are, by the landmarks that cost as much as so
    many products. Return None if those are too few."""
    if not (found := _landmarks(operator, products, fewest_landmarks(1), seed)):
        return None
    (question, landmarks), stages = found, Stages(report)
    while len(landmarks) < landmarks.most and not landmarks.exhausted:
        stages.take(0.03)
        landmarks.grow(max(math.ceil(1.6 * len(landmarks)), landmarks.most // 4, 1))
    if not len(landmarks):
        return None
    allowed = _ROUNDING * landmarks.missing() / len(landmarks)
    nystrom = Nystrom.of(question, landmarks, allowed, Stages(stages.take(0.7)))
    room = Room(0.0, max(nystrom.missing / len(landmarks), nystrom.rounding.floor))
    norm = ratio(nystrom, room, question.trace, RISK, True, stages.take(1))
    return enclosure_of(question, nystrom, room, norm.most)


def _landmarks(
    operator: Operator, products: float, fewest: int, seed: int
) -> tuple[Question, Landmarks] | None:
    """Prepare for as many landmarks as cost about the same as so many products."""
    if not operator.parameters:
        return None
    # The pass is in float64, and a product in the operator's dtype.
    operations = products * operator.shared_product_cost() * operator.dtype.itemsize / 8
    most = min(affordable(operator, 1.5 * operations), most_landmarks(operator))
    if operations < _QUICK or most < fewest:
        return None
    question = Question.of(operator, seed)
    return question, Landmarks(operator, question.diagonal, most, seed)
