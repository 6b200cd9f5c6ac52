"""Finds the top of a spectrum from landmark columns, adding landmarks until it has settled.

A pass over the rows is most of the cost, and more landmarks need a new one. So their number is
first predicted, from cheap estimates of the trace that they miss, and then checked by the bounds.
"""

import math

import numpy as np

from ntkit.solvers.enclosure import Enclosure, Floats, lowered, raised
from ntkit.solvers.floor import Rounding
from ntkit.solvers.landmarks import Landmarks
from ntkit.solvers.nystrom import Nystrom, guessed_value
from ntkit.solvers.protocol import Operator
from ntkit.solvers.remainder import Room, ratio
from ntkit.solvers.routes import Answer, Question, completed
from ntkit.solvers.stages import Stages
from ntkit.solvers.tridiagonal import VECTORS_COST

RISK = 1e-6  # The probability that a call's upper bounds do not hold.

# The bounds come out a little narrower than the trace that one more landmark would take up. This
# margin on that saves steps of Lanczos, and second passes.
_MARGIN = 1.4
_LEAST_GROWTH, _MOST_GROWTH = 1.05, 2.0
_LAST_GROWTH = 1.12  # A larger stage leaves holes between its candidates, so it stops short.
_POOL = 0.6  # The fewest candidates of a stage, as a share of the landmarks so far.
_ROUNDING_SHARE = 0.02  # Of the width, for the rounding of the pass.
_RETRIES = 4


def pass_cost(operator: Operator, count: int) -> float:
    """Return the operations that choosing so many landmarks and one pass over the rows take."""
    return operator.size * count * (operator.entry_cost() + count) + 2 * VECTORS_COST * count**3


def affordable(operator: Operator, operations: float) -> int:
    """Count the landmarks that so many operations allow."""
    low, high = 0, operator.size + 1
    while (middle := (low + high) // 2) > low:
        low, high = (middle, high) if pass_cost(operator, middle) <= operations else (low, middle)
    return low


def fewest_landmarks(k: int) -> int:
    """Count the landmarks that are chosen before anything is judged."""
    return k + k // 4 + 32


def predicted_width(landmarks: Landmarks) -> float:
    """Predict how wide these landmarks' bounds will be."""
    return _MARGIN * (landmarks.decay() + 1) * landmarks.missing() / len(landmarks)


def grow_until(landmarks: Landmarks, width: float, stages: Stages) -> bool:
    """Add landmarks until the bounds are predicted to be `width` wide, and return whether that
    was reached or no landmark is left to add."""
    while not landmarks.exhausted and (predicted := predicted_width(landmarks)) > width:
        if (count := len(landmarks)) >= landmarks.most:
            return False
        excess = min(1.1 * predicted / max(width, 1e-300), 1e30)
        growth = min(excess ** (1 / (landmarks.decay() + 1)), (landmarks.most + 1) / count)
        if growth > _LAST_GROWTH:
            growth = min(growth**0.65, _MOST_GROWTH)
        stages.take(0.01)
        landmarks.grow(math.ceil(count * max(growth, _LEAST_GROWTH)), int(_POOL * count))
    return True


def streamed(
    question: Question, k: int, tolerance: float, most: int, insist: bool, stages: Stages
) -> tuple[Answer, int] | None:
    """Bound the k largest eigenvalues within `tolerance`, by at most `most` landmarks. Return the
    answer, and the number of landmarks if that was too few, or else 0. Unless `insist`, return None
    as soon as it looks too few."""
    landmarks = Landmarks(question.operator, question.diagonal, most, question.seed)
    k = min(k, question.rank)
    landmarks.grow(fewest_landmarks(k))
    if not len(landmarks):  # Every gradient is zero.
        return _zero(question), 0
    stages.take(0.02)
    width = tolerance * guessed_value(landmarks, k) if len(landmarks) >= k else 0.0
    risk = RISK
    while True:
        if not grow_until(landmarks, width, stages) and not insist:
            return None
        last = landmarks.exhausted or len(landmarks) >= most
        nystrom = Nystrom.of(question, landmarks, _ROUNDING_SHARE * width, Stages(stages.take(0.7)))
        rounding = _rounding(question, nystrom)
        room = _room(nystrom, rounding, k, tolerance)
        if nystrom.missing <= room.slack:
            return _answer(question, nystrom, None, 0.0), 0
        risk /= 2
        found = ratio(nystrom, room, question.trace, risk, last, stages.take(0.6))
        if found.most <= 1:
            return _answer(question, nystrom, room, found.most), 0
        if last:
            break
        width = predicted_width(landmarks) / max(2.5 * found.least, 2)
        del nystrom
        landmarks.grow(math.ceil(_LEAST_GROWTH * len(landmarks)), int(_POOL * len(landmarks)))
    if not (insist or landmarks.exhausted):
        return None
    # Too little room lifts every bound to ρ times the k-th value, so it is widened until E fits.
    for _ in range(_RETRIES):
        if found.most <= 1 or not room.level:
            break
        slack, risk = 1.2 * found.most * room.slack, risk / 2
        room = Room(room.level if slack < room.level else 0.0, slack)
        found = ratio(nystrom, room, question.trace, risk, True, stages.take(0.5))
    return _answer(question, nystrom, room, found.most), len(landmarks) * (not landmarks.exhausted)


def enclosure_of(question: Question, nystrom: Nystrom, room: Room | None, most: float) -> Enclosure:
    """Bound every eigenvalue, given that E ≤ `most` B. With no `room`, use E's trace alone."""
    rounding = _rounding(question, nystrom)
    values: Floats = nystrom.values[: question.rank]
    highest = np.append(nystrom.values, 0) + nystrom.missing
    if room is not None:
        each = nystrom.values + most * room.along(nystrom.values)
        by_room = np.append(np.sort(each)[::-1], 0).clip(most * room.beyond)
        highest = np.minimum(highest, by_room)
    upper = raised(highest, rounding)
    bounds = lowered(values, rounding), upper[: len(values)], float(upper[-1])
    return Enclosure(values, *bounds, question.rank, question.trace_bounds())


def _rounding(question: Question, nystrom: Nystrom) -> Rounding:
    return Rounding(nystrom.rounding.in_sums, nystrom.rounding.in_factors + question.in_factors)


def _room(nystrom: Nystrom, rounding: Rounding, k: int, tolerance: float) -> Room:
    """Give E what rounding leaves of the tolerance, and no less than rounding itself takes."""
    level = float(nystrom.values[k - 1]) if k <= len(nystrom.values) else 0.0
    low, high = rounding.bounds(level)
    slack = max(0.98 * (tolerance * low - (high - low)), 4 * nystrom.rounding.bounds(0.0)[1])
    slack = max(slack, (high - low) / 2)
    return Room(level if slack < level else 0.0, slack)


def _answer(question: Question, nystrom: Nystrom, room: Room | None, most: float) -> Answer:
    operator, targets = question.operator, question.targets
    quotient = sum(
        float(operator.vjp(some).square().sum()) for some in targets.split(8, 1) if some.shape[1]
    )
    return Answer(
        "landmarks",
        enclosure_of(question, nystrom, room, most),
        _rounding(question, nystrom),
        completed(question, nystrom.vectors(question.vectors)),
        nystrom.energy(),
        quotient,
        0.0 if room is None else RISK,
    )


def _zero(question: Question) -> Answer:
    none, trace = np.zeros(0), question.trace_bounds()
    enclosure = Enclosure(none, none, none, trace[1], question.rank, trace)
    vectors = completed(question, question.targets[:, :0])
    rounding = Rounding(0.0, question.in_factors)
    return Answer("landmarks", enclosure, rounding, vectors, question.diagonal[:0], 0.0)
