"""The private copy of x that a model is evaluated on."""

import torch
from torch import Tensor

from ntkit.arrays import dtype_name, nonfinite_rows, require_finite
from ntkit.errors import NTKValueError


def without_leading_one(x: Tensor) -> Tensor:
    """x with its samples first, taking (1, N, d) for N samples."""
    return x[0] if x.ndim > 2 and len(x) == 1 else x


def part_of(x: Tensor, samples: slice) -> Tensor:
    return x[:, samples] if x.ndim > 2 and len(x) == 1 else x[samples]


def require_finite_input(x: Tensor, name: str) -> None:
    require_finite(without_leading_one(x.detach()), "ntk", name)


def copy_input(x: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Return a contiguous copy of a finite x, which the model may overwrite and the factors may
    keep."""
    copy = x.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    narrowed = (x.dtype, dtype) == (torch.float64, torch.float32)
    if narrowed and (fault := nonfinite_rows(without_leading_one(copy))):
        raise NTKValueError(
            f"ntk: {name} is too large for {dtype_name(dtype)}, where it has {fault}. "
            "Use dtype=torch.float64."
        )
    return copy
