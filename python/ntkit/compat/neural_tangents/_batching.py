"""Computes a kernel block by block."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.compat._nests import as_input, first_array, is_absent, is_array
from ntkit.compat.neural_tangents._arguments import Function, is_pair
from ntkit.errors import NTKValueError, require_count
from ntkit.torch_internals import trees


def tiled(function: Function) -> Function:
    """Mark a kernel function as one that keeps to the memory budget without `batch`."""
    vars(function)["works_in_tiles"] = True
    return function


def batch(
    kernel_fn: Function, batch_size: int = 0, device_count: int = -1, store_on_device: bool = True
) -> Function:
    """Make a function that computes the same kernel as `kernel_fn`, in blocks.

    Args:
        kernel_fn: `kernel_fn(x1, x2, *args, **kwargs)` gives (N, M, ...), or a nest of such arrays.
            This package's functions work in tiles already, and get all the samples in one call.
        batch_size: The samples in a block, or 0 for all. It need not divide their number.
        device_count: It changes nothing, since the work is done on the inputs' device.
        store_on_device: If False, the result is on the host.

    Returns:
        A function with the arguments and result of `kernel_fn`. A keyword that is a pair of arrays
        is cut up along with x1 and x2. With a `batch_size`, x2=None is passed on as x2=x1, so both
        halves of a pair count.

    >>> import torch
    >>> from ntkit.compat.neural_tangents import batch
    >>> batch(lambda x1, x2: x1 @ x2.T, batch_size=2)(torch.ones(5, 3)).shape
    torch.Size([5, 5])
    """
    if not isinstance(batch_size, int) or batch_size < 0:
        raise NTKValueError(f"ntk: batch_size must be a whole number, not {batch_size!r}.")
    require_count("ntk", "device_count", device_count, least=-1)

    def stored(kernel: Any) -> Any:
        return kernel if store_on_device else trees.tree_map_only(Tensor, Tensor.cpu, kernel)

    def batched_fn(x1: Any, x2: Any = None, *args: Any, **kwargs: Any) -> Any:
        if batch_size and is_absent(x2):
            x2 = x1
            kwargs |= {k: (v[0], v[0]) for k, v in kwargs.items() if is_pair(v) and v[1] is None}
        if batch_size == 0 or getattr(kernel_fn, "works_in_tiles", False):
            return stored(kernel_fn(x1, x2, *args, **kwargs))
        pairs = {key: value for key, value in kwargs.items() if is_pair(value) and key != "rng"}
        down, across = (
            _cut(as_input(x), {key: pair[side] for key, pair in pairs.items()}, batch_size)
            for side, x in enumerate((x1, x2))
        )

        def block(rows: tuple[Any, ...], columns: tuple[Any, ...]) -> Any:
            (n, a, ours), (m, b, theirs) = rows, columns
            kernel = kernel_fn(a, b, *args, **kwargs | {k: (ours[k], theirs[k]) for k in pairs})
            for part in filter(is_array, trees.tree_leaves(kernel)):
                if part.shape[:2] != (n, m):
                    raise NTKValueError(
                        f"ntk: batch needs kernels of shape (N, M, ...), but for {n} and {m} "
                        f"samples kernel_fn gave {tuple(part.shape)}."
                    )
            return stored(kernel)

        return _join([_join([block(rows, columns) for columns in across], 1) for rows in down], 0)

    return batched_fn


def _cut(x: Any, options: dict[str, Any], size: int) -> list[tuple[Any, ...]]:
    """List each block's number of samples, with its rows of x and of the keywords."""
    arrays = [a for a in trees.tree_leaves((x, options)) if is_array(a) and a.ndim]
    if first_array(x) is None or len(counts := {len(a) for a in arrays}) != 1:
        raise NTKValueError(
            "ntk: batch needs one row per sample in every array of an input and of its half of a "
            f"paired keyword, but their lengths are {[len(a) for a in arrays]}."
        )
    (samples,) = counts

    def block(rows: slice) -> tuple[Any, ...]:
        parts = trees.tree_map(lambda a: a[rows] if is_array(a) and a.ndim else a, (x, options))
        return len(range(samples)[rows]), *parts

    return [block(slice(start, start + size)) for start in range(0, max(samples, 1), size)]


def _join(kernels: list[Any], axis: int) -> Any:
    def join(*parts: Any) -> Any:
        if len(parts) == 1 or parts[0] is None:
            return parts[0]
        return (
            torch.cat(parts, axis) if isinstance(parts[0], Tensor) else np.concatenate(parts, axis)
        )

    return trees.tree_map(join, *kernels)
