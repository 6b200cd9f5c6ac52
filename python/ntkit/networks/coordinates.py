"""Makes regular grids of input points."""

import math
import numbers

import torch

from ntkit.errors import NTKTypeError, NTKValueError
from ntkit.memory import require_memory


def grid(*sizes: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return the points of a regular grid, one a row, with the last axis changing fastest.

    Each axis runs from -1 to 1 inclusive; an axis of one point is at -1, as in `torch.linspace`.

    Args:
        sizes: The number of points along each axis.
        dtype: A floating-point type, by default torch's. For work in float64 pass that here, as
            widening a float32 grid keeps its rounding.

    Returns:
        A tensor with a row for each point and a column for each axis.

    >>> from ntkit import grid
    >>> grid(2, 3).tolist()
    [[-1.0, -1.0], [-1.0, 0.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 0.0], [1.0, 1.0]]
    """
    if not sizes or not all(isinstance(size, numbers.Integral) for size in sizes):
        raise NTKTypeError(
            f"grid: give one integer for each axis, as in grid(64, 64), not {sizes}."
        )
    if min(sizes) < 0:
        raise NTKValueError(f"grid: sizes cannot be negative, and these are {sizes}.")
    dtype = torch.get_default_dtype() if dtype is None else dtype
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise NTKTypeError(f"grid: dtype must be one of torch's floating types, not {dtype!r}.")
    points = math.prod(map(int, sizes))
    require_memory(
        points * len(sizes) * dtype.itemsize,
        torch.device("cpu"),
        f"grid: a grid of {points:,} points",
        "Use fewer.",
    )
    axes = [_axis(int(size)).to(dtype) for size in sizes]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).reshape(points, len(sizes))


def _axis(size: int) -> torch.Tensor:
    # One rounding each, so that the axis is exactly symmetric and its middle exactly zero.
    steps = max(size - 1, 1)
    return (2 * torch.arange(size, dtype=torch.float64) - steps) / steps
