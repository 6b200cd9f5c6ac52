"""Counts the memory that evaluating a model takes, and stops it before it exceeds its share."""

import math

import torch

from ntkit.memory import ALWAYS_FITS, allocate, chosen_budget, working_budget

_STEP_BYTES = 2**22  # Of a temporary that is made for a few samples at a time, and stays in cache.
# Each group of outputs runs the model again, so a group is not made smaller than these.
_GROUP_BYTES, _FEWEST_OUTPUTS = 2**25, 16


class OverBudget(Exception):
    """The samples must be taken in smaller chunks."""

    def __init__(self, per_sample: int) -> None:
        self.per_sample = per_sample  # Bytes, at least.


class ManyOutputs(Exception):
    """The backprops grow as the square of the outputs, which should be taken in groups."""

    def __init__(self, outputs: int, entries: float) -> None:
        self.outputs, self._entries = outputs, entries  # Samples times outputs, in a group.

    def at_a_time(self, samples: int) -> int:
        return max(int(self._entries / samples), _FEWEST_OUTPUTS)


class Meter:
    """Adds up what an evaluation is about to allocate, against its `share` of the memory budget.
    If the caller is able to take the outputs `in_groups`, it is told when that would pay."""

    def __init__(
        self,
        samples: int,
        dtype: torch.dtype,
        device: torch.device,
        share: float,
        in_groups: bool = False,
    ) -> None:
        self._in_groups = in_groups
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

    def reserve_backprops(self, outputs: int, sizes: list[int], reserved: int) -> None:
        """Reserve backprops for all outputs, given the size of each site's for one output, and
        how many of these numbers are `reserved` already."""
        one_output = sum(sizes) * self.dtype.itemsize
        is_square = max(sizes, default=0) >= outputs * self._samples
        if self._in_groups and is_square and outputs > _FEWEST_OUTPUTS:
            room = min(_GROUP_BYTES, chosen_budget() / 4)
            if outputs * one_output > room:
                raise ManyOutputs(outputs, self._samples * room / one_output)
        self.reserve((outputs * sum(sizes) - reserved) // max(self._samples, 1))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Allocate an array that has been reserved."""
        # Huge pages are faster to fill, but a `Footprint` cannot see them, and they are padded.
        if dtype == self.dtype and self._share < math.inf and chosen_budget() == math.inf:
            return allocate(shape, dtype, self._device)
        return torch.empty(shape, dtype=dtype, device=self._device)

    def samples_at_a_time(self, numbers_per_sample: int) -> int:
        room = min(
            _STEP_BYTES if self._device.type == "cpu" else 16 * _STEP_BYTES, chosen_budget() / 16
        )
        return max(int(room) // max(numbers_per_sample * self.dtype.itemsize, 1), 1)
