"""Measures the memory that torch's operations take, by watching their results come and go."""

import math
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.torch_internals import DispatchMode, named_arguments, trees


class TooLarge(BaseException):
    """The next operation would pass the limit. The model's own `except` must not catch this."""


class Footprint(DispatchMode):
    """Keeps the `peak` of the bytes that are allocated under it and still in use.

    Only tensors whose size is a multiple of `samples` count. For a batch of a prime length, those
    are the ones that grow with it. An operation that would pass `limit` is not run.
    """

    def __init__(self, samples: int = 1, limit: float = math.inf) -> None:
        super().__init__()
        self._samples, self._limit, self._live, self.peak = samples, limit, 0, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._limit < math.inf and self._live + _foreseen(func, args, kwargs) > self._limit:
            raise TooLarge
        if not (given := list(_dense((args, kwargs)))) and _takes_a_number(func, args):
            args = (torch.from_numpy(np.array(args[0])), *args[1:])
        result = func(*args, **kwargs)
        old = [tensor.untyped_storage() for tensor in given]
        for tensor in _dense(result):
            storage = tensor.untyped_storage()
            if tensor.numel() % self._samples == 0 and not any(storage is one for one in old):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)


def _takes_a_number(func: Any, args: Any) -> bool:
    """The 2 that autograd saves for `2 * x` is a tensor, but reaches a mode as a Python number."""
    return isinstance(named_arguments(func, args).get("self"), int | float | complex)


def _dense(values: object) -> Iterator[Tensor]:
    plain = (v for v in trees.tree_leaves(values) if type(v) in (Tensor, torch.nn.Parameter))
    return (tensor for tensor in plain if tensor.layout == torch.strided and not tensor.is_nested)


def _foreseen(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """Return the bytes in an operation's results, or 0 if only their values can tell."""
    with suppress(Exception):
        if not func.is_view:
            options = kwargs | ({"device": "meta"} if "device" in kwargs else {})
            args, options = trees.tree_map_only(Tensor, lambda t: t.to("meta"), (args, options))
            return sum(tensor.nbytes for tensor in _dense(func(*args, **options)))
    return 0
