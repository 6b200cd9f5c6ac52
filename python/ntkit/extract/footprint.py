"""Measures the memory that torch's operations take, by watching their results come and go."""

import math
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.memory import chosen_budget, working_budget
from ntkit.torch_internals import DispatchMode, named_arguments, trees

WHOLE_SHARE = 0.75  # Of the memory budget, which also has to hold temporaries.
# A usual model takes so many bytes for a sample, or so many times the sample's own.
_USUAL_BYTES, _USUAL_GROWTH = 2**15, 2**8
_UNUSUAL = 2**5  # An unusual model takes this many times more.
_LARGE, _AFFORDABLE, _TINY = 2**30, 2**26, 2**22  # Bytes: of factors, of a trial, of a budget.
_PRIMES = (5, 7, 11, 13, 17, 19)


class TooLarge(BaseException):
    """The next operation would pass the limit. The model's own `except` must not catch this."""


class Footprint(DispatchMode):
    """Keeps the `peak` of the bytes that are allocated under it and still in use.

    Only tensors whose size is a multiple of `samples`, and not `ignored`, count. For a batch of a
    prime length, those are the ones that grow with it. An operation that would pass `limit` is
    not run.
    """

    def __init__(
        self, samples: int = 1, limit: float = math.inf, ignored: Collection[int] = ()
    ) -> None:
        super().__init__()
        self._ignored = set(ignored)
        self.samples, self._limit, self._live, self.peak = samples, limit, 0, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._limit < math.inf:
            foreseen = sum(t.nbytes for t in _foreseen(func, args, kwargs) if self._counts(t))
            if self._live + foreseen > self._limit:
                self._add(foreseen)
                raise TooLarge
        if not (given := list(_dense((args, kwargs)))) and _takes_a_number(func, args):
            args = (torch.from_numpy(np.array(args[0])), *args[1:])
        result = func(*args, **kwargs)
        old = [tensor.untyped_storage() for tensor in given]
        for tensor in _dense(result):
            storage = tensor.untyped_storage()
            if self._counts(tensor) and not any(storage is one for one in old):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _counts(self, tensor: Tensor) -> bool:
        return tensor.numel() % self.samples == 0 and tensor.numel() not in self._ignored

    def _add(self, size: int) -> None:
        self._live += size
        self.peak = max(self.peak, self._live)


def trial_for(
    samples: int, nbytes: int, sizes: Iterable[int], device: torch.device
) -> Footprint | None:
    """Return a footprint for a trial on its few `samples`, or None if the batch, of `nbytes`, is
    too small to need one. `sizes` counts the entries of each of the model's own tensors."""
    usual = max(_USUAL_BYTES * samples, _USUAL_GROWTH * nbytes)
    if usual <= min(chosen_budget() / _UNUSUAL, _LARGE):
        return None
    budget, each, sizes = working_budget(device), usual / samples, list(sizes)
    # With a prime that divides few of the model's sizes, the samples' tensors stand out.
    prime = min(_PRIMES, key=lambda prime: sum(size for size in sizes if size % prime == 0))
    if prime < samples and _UNUSUAL * prime * each <= max(budget, _AFFORDABLE):
        return Footprint(prime)
    if chosen_budget() == math.inf and usual < budget:
        return None
    few, limit = min(samples, 2), math.inf
    if 4 * few * each > budget > _TINY:  # Even these may be too many. A limit is slow.
        limit = budget * (WHOLE_SHARE if few == samples else 0.5)
    return Footprint(few, limit, ignored=sizes)


def _takes_a_number(func: Any, args: Any) -> bool:
    """The 2 that autograd saves for `2 * x` is a tensor, but reaches a mode as a Python number."""
    return isinstance(named_arguments(func, args).get("self"), int | float | complex)


def _dense(values: object) -> Iterator[Tensor]:
    plain = (v for v in trees.tree_leaves(values) if type(v) in (Tensor, torch.nn.Parameter))
    return (tensor for tensor in plain if tensor.layout == torch.strided and not tensor.is_nested)


def _foreseen(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return an operation's new results on the meta device, or none if it needs the values."""
    with suppress(Exception):
        if not (func.is_view or func.overloadpacket.__name__.endswith("_")):
            options = kwargs | ({"device": "meta"} if "device" in kwargs else {})
            args, options = trees.tree_map_only(Tensor, lambda t: t.to("meta"), (args, options))
            return list(_dense(func(*args, **options)))
    return []
