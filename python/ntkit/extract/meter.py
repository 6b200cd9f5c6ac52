"""Counts the memory that evaluating a model takes, and stops it before it exceeds its share."""

import torch

from ntkit.memory import ALWAYS_FITS, chosen_budget, working_budget

_STEP_BYTES = 2**24  # Of a temporary that is made for a few samples at a time.


class OverBudget(Exception):
    """The samples must be taken in smaller chunks."""

    def __init__(self, per_sample: int) -> None:
        self.per_sample = per_sample  # Bytes, at least.


class Meter:
    def __init__(
        self, samples: int, dtype: torch.dtype, device: torch.device, share: float
    ) -> None:
        """`share` is of the memory budget."""
        self.dtype, self._samples, self._device, self._share = dtype, samples, device, share
        self._per_sample = 0
        self._limit: float | None = None  # Asked for once, before it has been eaten into.

    def reserve(self, numbers_per_sample: int) -> None:
        self._per_sample += numbers_per_sample * self.dtype.itemsize
        total = self._per_sample * self._samples
        if self._limit is None:
            if total <= self._share * min(chosen_budget(), ALWAYS_FITS):
                return
            self._limit = self._share * working_budget(self._device)
        if total > self._limit:
            raise OverBudget(self._per_sample)

    def samples_at_a_time(self, numbers_per_sample: int) -> int:
        room = min(_STEP_BYTES, chosen_budget() / 16)
        return max(int(room) // max(numbers_per_sample * self.dtype.itemsize, 1), 1)
