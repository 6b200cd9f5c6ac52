"""Keeps tensors in the members of an uncompressed .npz file, so that shared memory stays shared.

A member is a flat array. A tensor is a view of one: [member, offset, shape, strides], in entries.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from zipfile import ZipFile

import numpy as np
import torch
from torch import Tensor

from ntkit.jacobian.soundness import are_counts, require, without_repeats
from ntkit.memory import require_memory

View = list[Any]

_DTYPES = ("<f4", "<f8", "<i8")


class TensorWriter:
    """Adds tensors to an archive. An array that it has written before is not written again."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._members: dict[tuple[str, bytes], str] = {}

    def write(self, tensors: Sequence[Tensor]) -> list[View]:
        """Write the tensors' numbers, and return the view that stands for each."""
        by_memory = defaultdict(list)
        views: dict[int, View] = {}
        for tensor in tensors:
            by_memory[tensor.untyped_storage().data_ptr(), tensor.dtype].append(tensor)
        for group in by_memory.values():
            views.update(zip(map(id, group), self._write_group(group), strict=True))
        return [views[id(tensor)] for tensor in tensors]

    def _write_group(self, group: list[Tensor]) -> Iterator[View]:
        """Write the memory that these tensors share, unless they are smaller one by one."""
        start = min(int(t.storage_offset()) for t in group)
        stop = max(int(t.storage_offset()) + _reach(t.shape, t.stride()) for t in group)
        if 0 < stop - start <= sum(without_repeats(t).numel() for t in group):
            member = self._add(group[0].as_strided((stop - start,), (1,), start))
            for t in group:
                yield [member, t.storage_offset() - start, t.shape, t.stride()]
        else:
            for t in group:
                own = without_repeats(t).contiguous()
                yield [self._add(own.flatten()), 0, t.shape, own.expand_as(t).stride()]

    def _add(self, flat: Tensor) -> str:
        array = flat.detach().cpu().contiguous().numpy()
        key = array.dtype.str, hashlib.sha256(array.data).digest()
        if key not in self._members:
            self._members[key] = f"{len(self._members)}.npy"
            with self._archive.open(self._members[key], "w", force_zip64=True) as file:
                header = np.lib.format.header_data_from_array_1_0(array)
                np.lib.format.write_array_header_1_0(file, header)
                file.write(array.view(np.uint8).data)  # NumPy's own writer would copy it.
        return self._members[key]


class TensorReader:
    """Turns views into tensors on a device, and reads each member once. A fault is a ValueError."""

    def __init__(self, archive: ZipFile, device: torch.device) -> None:
        self._archive, self._device = archive, device
        self._arrays: dict[str, Tensor] = {}

    def read(self, view: View) -> Tensor:
        member, offset, shape, strides = view
        if member not in self._arrays:
            self._arrays[member] = self._array(member).to(self._device)
        flat = self._arrays[member]
        require(
            are_counts(offset, math.prod(shape), *shape, *strides)
            and len(shape) == len(strides) <= 3
            and offset + _reach(shape, strides) <= len(flat),
            f"it claims a tensor of shape {shape} that '{member}' does not hold",
        )
        return flat.as_strided(shape, strides, offset)

    def _array(self, member: str) -> Tensor:
        size = self._archive.getinfo(member).file_size
        with self._archive.open(member) as file:
            require(np.lib.format.read_magic(file) == (1, 0), f"'{member}' is not a plain array")
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            require(dtype.str in _DTYPES, f"'{member}' holds {dtype}")
            require(
                len(shape) == 1 and file.tell() + shape[0] * dtype.itemsize == size,
                f"'{member}' claims the shape {shape}, and has {size:,} bytes",
            )
            for device in {self._device, torch.device("cpu")}:
                require_memory(size, device, "load: one of the factors", "Free some memory.")
            file.seek(0)
            array = np.lib.format.read_array(file, allow_pickle=False)
        ends = array.min(initial=0), array.max(initial=0)
        require(np.isfinite(ends).all(), f"'{member}' holds NaN or infinity")
        return torch.from_numpy(array)


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the entries of memory from a view's first to its last."""
    steps = ((length - 1) * step for length, step in zip(shape, strides, strict=True))
    return 0 if 0 in shape else 1 + sum(steps)
