"""Holds a model's input, with the axis that counts its samples."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ntkit.arrays import (
    FLOATS,
    Inputs,
    arguments_of,
    as_inputs,
    as_tensor,
    nonfinite_rows,
    require_finite,
)
from ntkit.errors import NTKValueError
from ntkit.torch_internals import trees


class _Call(NamedTuple):
    """Holds a call's arguments as a flat list, in which the batch's tensors go at `places`."""

    leaves: list[Any]
    structure: Any
    places: list[int]
    labels: list[str]  # What messages call each of the tensors.

    @staticmethod
    def of(inputs: Inputs, name: str) -> tuple["_Call", list[Any]]:
        """Return the call, and the tensors and arrays that are taken out of it."""
        found, structure = trees.tree_flatten_with_path(arguments_of(inputs))
        call, values = _Call([], structure, [], []), []
        alone = len(inputs.args) == 1 and not inputs.kwargs
        for place, (path, leaf) in enumerate(found):
            is_text = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "US"
            if has_rows := isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0 and not is_text:
                values.append(leaf)
                call.places.append(place)
                call.labels.append(name + trees.keystr(path[2:] if alone else path[1:]))
            call.leaves.append(None if has_rows else leaf)
        return call, values


@dataclass(frozen=True, eq=False)
class Batch:
    """Holds the tensors of x, and makes a model's arguments from any selection of their rows.

    The samples run along the first axis, except that (1, N, d) is taken for N of them, as SIREN has
    it. The model's output can still show that to be one sample: see `one_row_each`.
    """

    tensors: tuple[Tensor, ...]
    # Each tensor's sample axis. Beside (1, N, d), one such as SIREN's `idx` may have none.
    axes: tuple[int | None, ...]
    name: str  # For messages.
    call: _Call | None = None  # None if the model's one argument is the one tensor.

    @staticmethod
    def of(x: object, name: str, device: torch.device | None = None) -> "Batch":
        """Check a user's x. Its arrays go to `device`, or else to where its tensors are."""
        inputs = None if isinstance(x, Tensor) else as_inputs(x)
        call, values = (None, [x]) if inputs is None else _Call.of(inputs, name)
        if not values:
            raise NTKValueError(f"ntk: {name} holds no tensor or array with a row for each sample.")
        device = next((value.device for value in values if isinstance(value, Tensor)), device)
        tensors = []
        for value, label in zip(values, call.labels if call else [name], strict=True):
            tensor = as_tensor(value, "ntk", label)
            tensors.append(tensor if tensor is value else tensor.to(device))
        if tensors[0].ndim == 0:
            raise NTKValueError(f"ntk: {name} is a single number, and needs one row per sample.")
        if inputs is not None and call is not None:
            _require_alike(tensors, call.labels)
            if not inputs.kwargs and len(inputs.args) == 1 and inputs.args[0] is values[0]:
                call = None
        wrapped = [t.shape[1] for t in tensors if t.ndim > 2] if len(tensors[0]) == 1 else []
        axes = [(1 if t.shape[1:2] == (wrapped[0],) else None) if wrapped else 0 for t in tensors]
        return Batch(tuple(tensors), tuple(axes), name, call)

    def __len__(self) -> int:
        return self.tensors[self.axes.index(1)].shape[1] if self.axis else len(self.tensors[0])

    @property
    def axis(self) -> int:
        return int(1 in self.axes)

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in self.tensors)

    @property
    def labelled(self) -> Iterator[tuple[str, Tensor]]:
        return zip(self.call.labels if self.call else [self.name], self.tensors, strict=True)

    def describe(self) -> str:
        shapes = [str(tuple(tensor.shape)) for tensor in self.tensors]
        return f"shape{'s' * (len(shapes) > 1)} {' and '.join(shapes)}"

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(tuple(map(change, self.tensors)), self.axes, self.name, self.call)

    def _chosen(self, choose: Callable[[Tensor, int], Tensor]) -> "Batch":
        pairs = zip(self.tensors, self.axes, strict=True)
        tensors = (tensor if axis is None else choose(tensor, axis) for tensor, axis in pairs)
        return Batch(tuple(tensors), self.axes, self.name, self.call)

    def slice(self, samples: slice) -> "Batch":
        return self._chosen(lambda tensor, axis: tensor[:, samples] if axis else tensor[samples])

    def take(self, samples: Tensor) -> "Batch":
        return self._chosen(lambda tensor, axis: tensor.index_select(axis, samples))

    def repeated(self, count: int, sample: int = 0) -> "Batch":
        """Return one sample `count` times over, in no more memory."""
        return self.slice(slice(sample, sample + 1))._chosen(
            lambda tensor, axis: tensor.expand(
                *tensor.shape[:axis], count, *tensor.shape[axis + 1 :]
            )
        )

    def along_first_axis(self) -> "Batch":
        return dataclasses.replace(self, axes=(0,) * len(self.axes))

    def points(self) -> Tensor:
        """Return all of each sample's numbers as one row."""
        pairs = zip(self.tensors, self.axes, strict=True)
        rows = [
            t.detach().movedim(a, 0).unsqueeze(-1).flatten(1) for t, a in pairs if a is not None
        ]
        return rows[0] if len(rows) == 1 else torch.cat(rows, 1).nan_to_num(neginf=0)

    def require_finite(self) -> None:
        for label, tensor in self.labelled:
            require_finite(self._checkable(tensor), "ntk", label)

    def _checkable(self, tensor: Tensor) -> Tensor:
        """Return a tensor's rows. One of several inputs may be an additive mask, which holds −∞."""
        if len(self.tensors) > 1 and tensor.is_floating_point():
            tensor = tensor.nan_to_num(math.nan, math.inf, 0)
        return tensor[0] if self.axis else tensor

    def cast(self, dtype: torch.dtype, integers: bool = True) -> "Batch":
        """Return a contiguous copy of a finite batch, which the factors may keep. Integers and
        booleans are converted only if `integers`."""

        def converted(tensor: Tensor) -> Tensor:
            own = dtype if integers or tensor.is_floating_point() else tensor.dtype
            return tensor.detach().to(own, copy=True, memory_format=torch.contiguous_format)

        cast = self.mapped(converted)
        for (label, given), copy in zip(self.labelled, cast.tensors, strict=True):
            narrowed = (given.dtype, dtype) == (torch.float64, torch.float32)
            if narrowed and (fault := nonfinite_rows(self._checkable(copy))):
                raise NTKValueError(
                    f"ntk: {label} is too large for float32, where it has {fault}. "
                    "Use dtype=torch.float64."
                )
        return cast

    def casts(self, wide: bool) -> Iterator[tuple["Batch", torch.dtype]]:
        """Yield copies in each dtype that a model may want. As given, or widened, comes first, and
        integers are first left as they are, since they may be indices."""
        given = [tensor.dtype for tensor in self.tensors]
        floats = FLOATS[::-1] if wide or torch.float64 in given else FLOATS
        kinds = {dtype.is_floating_point for dtype in given}
        for dtype in floats if True in kinds else given[:1]:
            yield self.cast(dtype, integers=False), dtype
        for dtype in floats if False in kinds else ():
            yield self.cast(dtype), dtype

    def copied(self, requires_grad: bool) -> "Batch":
        """Return a copy that the model may overwrite."""
        return self.mapped(
            lambda t: t.detach().clone().requires_grad_(requires_grad and t.is_floating_point())
        )

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and keyword arguments of one call."""
        if self.call is None:
            return self.tensors, {}
        leaves = list(self.call.leaves)
        for place, tensor in zip(self.call.places, self.tensors, strict=True):
            leaves[place] = tensor
        return trees.tree_unflatten(leaves, self.call.structure)

    def one_row_each(self, output: Tensor) -> tuple["Batch", Tensor]:
        """Return the batch with its axis settled, and the output as (samples, outputs)."""
        first, shape = len(self.tensors[0]), output.shape
        if shape[:2] == (1, len(self)) and (len(shape) == 3 or (len(shape) > 3 and self._is_siren)):
            batch, rows = self, output[0]
        elif shape[:1] == (first,) and (len(shape) > 1 or first != 1):
            batch, rows = self.along_first_axis() if self.axis else self, output
        elif shape[:1] == (len(self),) and self.axis:
            batch, rows = self, output
        elif first == 1 and len(shape) < 2 and (not self.axis or math.prod(shape) == 1):
            batch, rows = self.along_first_axis(), output.reshape(1, -1)  # It called squeeze().
        else:
            batch, rows = self, output.new_empty(0, 0)
        if rows.ndim != 2:
            rows = rows.unsqueeze(1) if rows.ndim == 1 else rows.flatten(1)
        if rows.shape[1] == 0:
            raise NTKValueError(
                f"ntk: the model must give one row per sample, along its output's first axis, but "
                f"for {self.name} of {self.describe()} it gave {tuple(shape)}."
            )
        return batch, rows

    @property
    def _is_siren(self) -> bool:
        return self.axis == 1 and all(tensor.ndim <= 3 for tensor in self.tensors)


def _require_alike(tensors: Sequence[Tensor], labels: Sequence[str]) -> None:
    first = tensors[0]
    for tensor, label in zip(tensors, labels, strict=True):
        if len(tensor) != len(first):
            raise NTKValueError(
                f"ntk: each tensor needs one row per sample, but {labels[0]} has {len(first):,} "
                f"and {label} has {len(tensor):,}. Pass what all samples share from inside a "
                "function: ntkit.ntk(lambda x: model(x, shared), x)."
            )
        if tensor.device != first.device:
            raise NTKValueError(
                f"ntk: {labels[0]} is on {first.device} and {label} is on {tensor.device}. Move "
                "them to one device."
            )
