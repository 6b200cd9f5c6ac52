"""Notices a model's random draws, and takes them back without touching other threads' draws."""

import ctypes
import random
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.torch_internals import DispatchMode, named_arguments


def python_random_state() -> object:
    """Return a value that changes whenever Python's or NumPy's global generator is drawn from."""
    bits: Any = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return random.getstate(), repr(bits.state)
    # NumPy takes 50 µs to copy out these 624 words and their position.
    return random.getstate(), ctypes.string_at(bits.ctypes.state_address, 4 * 625)


class Draws(DispatchMode):
    """Watches torch's global generators, which all threads share.

    A change in their state is the model's doing if there is no other thread. Otherwise this mode
    finds out, by seeing the operations of the model's next run. It is too slow to be always on.
    """

    def __init__(self, device: torch.device, known: bool) -> None:
        super().__init__()
        self._device, self.were_seen = device, known
        self._first = self._states()

    def _states(self) -> list[Tensor]:
        device = self._device
        there = [] if device.type == "cpu" else [getattr(torch, device.type).get_rng_state(device)]
        return [torch.get_rng_state(), *there]

    def _moved(self) -> list[bool]:
        return list(map(lambda now, then: not torch.equal(now, then), self._states(), self._first))

    def are_possible(self) -> bool:
        """Return whether anything at all, in any thread, has drawn since this was made."""
        return self.were_seen or any(self._moved())

    def are_unexplained(self) -> bool:
        return not self.were_seen and threading.active_count() > 1 and any(self._moved())

    def by_the_model(self) -> bool:
        self.were_seen = self.were_seen or (threading.active_count() == 1 and any(self._moved()))
        return self.were_seen

    def take_back(self) -> None:
        host, *there = self._moved() if self.by_the_model() else [False]
        if host:
            torch.set_rng_state(self._first[0])
        if any(there):
            getattr(torch, self._device.type).set_rng_state(self._first[1], self._device)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            given = named_arguments(func, args) | (kwargs or {})
            # Attention and RReLU carry that tag even when their randomness is off, as by default.
            idle = given.get("train") is False or (
                ("attention" in func.__name__ and not given.get("dropout_p"))
                or ("rrelu" in func.__name__ and not given.get("training"))
            )
            self.were_seen |= not idle and given.get("generator") is None
        return func(*args, **(kwargs or {}))
