"""Keeps indices that are out of range away from a GPU.

On the CPU such an index raises an exception. On CUDA it trips an assertion inside a kernel, after
which every call in the process fails. ntkit runs a model on inputs that its user never gave it
(a few rows, repeated rows, perturbed weights), so it has to survive that. Each index is clamped
before it is used, and the exception is raised when the model returns, which costs one wait for the
device however many lookups there are. The same goes for the other values that torch checks by an
assertion: a bag's offsets, the mask of `masked_scatter`, and the probabilities of a cross-entropy.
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


_BAGS = ("_embedding_bag", "_embedding_bag_forward_only")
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
    **dict.fromkeys(("embedding", *_BAGS), lambda given: ("indices", len(given["weight"]), False)),
    # The CPU counts from the end here, but CUDA may write before the table. The lookup that follows
    # refuses a negative index on both.
    "embedding_renorm": lambda given: ("indices", len(given["self"]), False),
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
_GUARDED = {*_RULES, *_BY_AXIS, "masked_scatter", "binary_cross_entropy"}


@contextmanager
def indices_in_range(device: torch.device) -> Iterator[None]:
    """Raise IndexError, as the CPU does, if the code inside uses an index that is out of range, and
    RuntimeError for the other values that are."""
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
        self._errors: list[Exception] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A function mode does not see what native code calls, and must not see it repeated here.
        with torch.DisableTorchFunction():
            return self._guarded(func, args, kwargs or {})

    def _guarded(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.__name__.partition(".")[0].removesuffix("_")
        if name in _GUARDED and func.namespace == "aten":
            given = named_arguments(func, args)
            if name in _BY_AXIS:
                given["indices"] = self._each_axis(given["self"].shape, given["indices"])
            elif name == "masked_scatter":
                given["mask"] = self._within_source(given["self"], given["mask"], given["source"])
            elif name == "binary_cross_entropy":
                given |= {key: self._probabilities(given[key]) for key in ("self", "target")}
            else:
                key, length, wraps = _RULES[name](given)
                given[key] = self._clamped(given[key], length, wraps, given.get("ignore_index"))
            if name in _BAGS:
                given["offsets"] = self._in_order(given["offsets"], given["indices"].numel())
            args = given.values()
        return func(*args, **kwargs)

    def raise_first_fault(self) -> None:
        if self._faults:
            faults = torch.stack([f.to(self._faults[0].device) for f in self._faults]).tolist()
            if any(faults):
                raise self._errors.pop(faults.index(True))

    def _note(self, fault: Tensor, error: Exception) -> None:
        if not fault.is_cpu:
            self._faults.append(fault)
            self._errors.append(error)
        elif fault:
            raise error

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
        self._note((safe != index).any(), _out_of_range(length))
        return safe

    def _in_order(self, offsets: Tensor, indices: int) -> Tensor:
        safe = offsets.clamp(0, indices).cummax(0).values
        text = f"the bags' offsets are out of order, or out of range for {indices:,} indices"
        self._note((safe != offsets).any(), RuntimeError(text))
        return safe

    def _within_source(self, target: Tensor, mask: Tensor, source: Tensor) -> Tensor:
        fault = mask.expand(torch.broadcast_shapes(mask.shape, target.shape)).sum() > source.numel()
        text = f"masked_scatter's mask asks for more than the source's {source.numel():,} numbers"
        self._note(fault, RuntimeError(text))
        return mask.masked_fill(fault, 0)

    def _probabilities(self, values: Tensor) -> Tensor:
        outside = ~((values >= 0) & (values <= 1))  # So is NaN.
        text = "binary_cross_entropy takes inputs and targets between 0 and 1"
        self._note(outside.any(), RuntimeError(text))
        return values.masked_fill(outside, 0)


def _out_of_range(length: int) -> IndexError:
    return IndexError(f"an index is out of range for an axis of length {length:,}")
