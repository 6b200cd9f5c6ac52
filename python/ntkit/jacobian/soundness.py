"""Checks the plain form of a Jacobian that comes from a file, before anything computes with it.

Native code trusts shapes, and a GPU trusts positions. Each function raises ValueError at a fault.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ntkit.arrays import FLOATS
from ntkit.jacobian.protocol import Parameter


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def are_counts(*values: object) -> bool:
    return all(type(value) is int and 0 <= value < 2**62 for value in values)


def without_repeats(tensor: Tensor) -> Tensor:
    """Return a view in which each axis that was made by `expand` has one entry."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def check_parameters(parameters: Sequence[Parameter], coverage: Mapping[str, str]) -> None:
    ways = ("fused", "explicit", "unused", "frozen")
    require(all(way in ways for way in coverage.values()), "its coverage is not valid")
    require(0 < len({p.name for p in parameters}) == len(parameters), "its names are not distinct")
    for _, name, layer, shape, size in parameters:
        require(name in coverage and isinstance(layer, str), f"{name!r} is not described")
        require(
            are_counts(size, *shape) and size in (math.prod(shape), 2 * math.prod(shape)),
            f"the size of {name!r} does not fit its shape",
        )


def check_block(block: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
    output = block["output"]
    is_matrix = output.ndim == 2 and output.shape[1] > 0 and output.dtype in FLOATS
    require(is_matrix, "its outputs are not a real matrix")
    for name, parts in block["parts"].items():
        layouts = {_layout(part, output) for part in parts}
        require(
            len(layouts) == 1 and math.prod(layouts.pop()[1]) == sizes[name],
            f"the factors of {name!r} do not fit its shape",
        )


def _layout(part: Mapping[str, Any], output: Tensor) -> tuple[str, tuple[int, ...]]:
    """Check one part. Return its form and the shape of the gradient that it stands for."""
    (samples, outputs), form = output.shape, part["form"]

    def width(field: str, *middles: int, dtypes: Sequence[torch.dtype] = FLOATS) -> int:
        tensor = part[field]
        fits = tensor.ndim == 3 and len(tensor) == samples and tensor.shape[1] in middles
        require(fits and tensor.dtype in dtypes, f"its {field} have the wrong shape or dtype")
        return tensor.shape[2]

    own = width("backprops", outputs)
    if form == "dense":
        return form, (own,)
    if form == "outer":
        require(isinstance(part["transposed"], bool), "a flag is neither true nor false")
        other = width("features", 1)
        return form, (other, own) if part["transposed"] else (own, other)
    if form == "sparse":
        fits = width("positions", 1, outputs, dtypes=[torch.int64]) == own
        at, length = without_repeats(part["positions"]), part["length"]
        inside = are_counts(length) and (not at.numel() or 0 <= at.min() <= at.max() < length)
        require(fits and inside, "its positions do not fit their table")
        return form, (length,)
    require(form == "projected", f"it has a part of the unknown form {form!r}")
    directions, scales = part["directions"], part["scales"]
    require(
        {_layout(outer, output) for outer in part["outers"]} == {("outer", directions.shape)}
        and scales.shape == directions.shape[:1] == (own,)
        and {directions.dtype, scales.dtype} <= {*FLOATS},
        "the factors of a normalised weight do not fit each other",
    )
    return form, tuple(directions.shape)
