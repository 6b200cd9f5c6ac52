"""Settles the choice of s by a few trials of real training, starting from the kernel's choice.

The initial kernel knows where s becomes too high to interpolate. It does not know that training
raises a low s's frequencies, so its choice is an upper end. Short trials find most of the way down.
They in turn are unfair to an s that learns slowly, so the last step down gets the full length.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ntkit.studies.descent import adam_steps, loss_of
from ntkit.studies.runs import Row

USELESS = 0.9  # From this share of the signal's variance up, an error is hardly below the mean's.
_SHORTER = 5  # A short trial has this many times fewer steps.
_REACH = 2.5  # Long trials go down to the short trials' best s over this, or else one candidate.
_FITTED = 0.002  # Once the loss is this share of the held-out error, more steps change little.
_CHECK_EVERY = 10


class Outcome(NamedTuple):
    """Holds the mean squared errors that a trial ends with. They are infinite if it diverged."""

    error: float  # On the held-out points.
    loss: float  # On the training points.

    @property
    def fitted(self) -> bool:
        return self.loss <= _FITTED * self.error < math.inf


def run_trial(
    network: nn.Module, x: Tensor, y: Tensor, rest: Tensor, test: Tensor, steps: int, rate: float
) -> Row:
    """Train on the rows `rest` for `steps` steps, or until they are fitted, and judge on `test`."""
    training, testing = (x[rest], y[rest]), (x[test], y[test])
    for step in adam_steps(network, *training, steps, rate):
        if step % _CHECK_EVERY == 0 or step == steps:
            with torch.no_grad():
                outcome = Outcome(loss_of(network, *testing), loss_of(network, *training))
            if outcome.fitted or math.isnan(outcome.loss):
                break
    return {"steps": step, **outcome._asdict()}


def search(
    candidates: list[float], start: float, steps: int, trial: Callable[[float, int], Outcome]
) -> tuple[float, float]:
    """Return the best of the ascending `candidates`, and its held-out error in its last trial.

    `start` is the kernel's choice, and `steps` is the length of real training. `trial` takes an s
    and a number of steps. It is called for each s at most once at each of two lengths.
    """
    found: dict[float, Outcome] = {}
    short = max(steps // _SHORTER, 1)

    def best() -> float:
        return min(found, key=lambda s: found[s].error)

    def walk(path: list[float]) -> None:
        for s in path:
            found[s] = trial(s, short)
            if best() != s and found[best()].error < USELESS:
                break

    def lengthen(s: float) -> None:
        if s not in found or (short < steps and not found[s].fitted):
            found[s] = trial(s, steps)

    walk([s for s in reversed(candidates) if s <= start])
    if best() == start or found[best()].error >= USELESS:
        walk([s for s in candidates if s > start])

    leader = best()
    below = [s for s in reversed(candidates) if s < leader]
    for s in [s for s in below if s * _REACH >= leader] or below[:1]:
        lengthen(s)
        if best() != s:
            break
    if best() != leader:  # It may have lost only because its own trial was short.
        lengthen(leader)
    return best(), found[best()].error
