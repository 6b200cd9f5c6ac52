"""Keeps indices that are out of range away from a GPU.

On the CPU such an index raises an exception. On CUDA it trips an assertion inside a kernel, after
which every call in the process fails. ntkit runs a model on inputs that its user never gave it
(a few rows, repeated rows, perturbed weights), so it has to survive that. Each index is clamped
before it is used, and the exception is raised when the model returns, which costs one wait for the
device however many lookups there are.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ntkit.torch_internals import DispatchMode, named_arguments

# From an operation's arguments, by name: the index argument, the length of the axis that it
# indexes, and whether it may count from the end.
_Rule: TypeAlias = Callable[[dict[str, Any]], tuple[str, int, bool]]


def _along_axis(wraps: bool) -> _Rule:
    return lambda given: ("index", (given["self"].shape or (1,))[given["dim"]], wraps)


def _classes(given: dict[str, Any]) -> tuple[str, int, bool]:
    return "target", given["self"].shape[min(given["self"].ndim - 1, 1)], False


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(
        (
            *("gather", "scatter", "scatter_add", "scatter_reduce"),
            *("index_select", "index_add", "index_copy", "index_reduce"),
        ),
        _along_axis(wraps=False),
    ),
    "index_fill": _along_axis(wraps=True),
    **dict.fromkeys(("take", "put"), lambda given: ("index", given["self"].numel(), True)),
    **dict.fromkeys(
        ("embedding", "_embedding_bag", "_embedding_bag_forward_only"),
        lambda given: ("indices", len(given["weight"]), False),
    ),
    "embedding_renorm": lambda given: ("indices", len(given["self"]), True),
    "embedding_dense_backward": lambda given: ("indices", given["num_weights"], False),
    **dict.fromkeys(
        ("max_unpool2d", "max_unpool3d"),
        lambda given: ("indices", math.prod(given["output_size"]), False),
    ),
    **dict.fromkeys(
        (
            *("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"),
            *("multi_margin_loss", "multi_margin_loss_backward"),
        ),
        _classes,
    ),
}
# These take one index for each axis, as in `table[rows, :, columns]`.
_BY_AXIS = ("index", "_unsafe_index", "index_put", "_index_put_impl", "_unsafe_index_put")


@contextmanager
def indices_in_range(device: torch.device) -> Iterator[None]:
    """Raise IndexError, as the CPU does, if the code inside uses an index that is out of range."""
    if device.type == "cpu":
        yield
        return
    guard = _Guard()
    try:
        with guard:
            yield
    except Exception:  # A clamped index may be what led to it.
        guard.raise_first_fault()
        raise
    guard.raise_first_fault()


class _Guard(DispatchMode):
    """Clamps the indices of each operation, and records which were out of range."""

    def __init__(self) -> None:
        super().__init__()
        self._faults: list[Tensor] = []  # For each index, on the device: whether it was clamped.
        self._lengths: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__.partition(".")[0].removesuffix("_")
        if (name in _RULES or name in _BY_AXIS) and func.namespace == "aten":
            given = named_arguments(func, args)
            if name in _BY_AXIS:
                given["indices"] = self._each_axis(given["self"].shape, given["indices"])
            else:
                key, length, wraps = _RULES[name](given)
                given[key] = self._clamped(given[key], length, wraps, given.get("ignore_index"))
            args = given.values()
        return func(*args, **kwargs)

    def raise_first_fault(self) -> None:
        if self._faults:
            faults = torch.stack([f.to(self._faults[0].device) for f in self._faults]).tolist()
            if any(faults):
                raise _out_of_range(self._lengths[faults.index(True)])

    def _each_axis(self, shape: torch.Size, indices: list[Tensor | None]) -> list[Tensor | None]:
        axis, clamped = 0, []
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and axis < len(shape):
                index = self._clamped(index, shape[axis], wraps=True)
            clamped.append(index)
            axis += index.ndim if index is not None and is_mask else 1
        return clamped

    def _clamped(
        self, index: Tensor, length: int, wraps: bool, ignored: int | None = None
    ) -> Tensor:
        if index.numel() == 0 or index.is_floating_point():  # Torch refuses the second itself.
            return index
        if length == 0:
            raise _out_of_range(length)
        safe = index.clamp(-length if wraps else 0, min(length - 1, torch.iinfo(index.dtype).max))
        if ignored is not None:
            safe = torch.where(index == ignored, index, safe)
        fault = (safe != index).any()
        if not index.is_cpu:
            self._faults.append(fault)
            self._lengths.append(length)
        elif fault:
            raise _out_of_range(length)
        return safe


def _out_of_range(length: int) -> IndexError:
    return IndexError(f"an index is out of range for an axis of length {length:,}")
