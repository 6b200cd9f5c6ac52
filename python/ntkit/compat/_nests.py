"""Helpers for nests: arrays inside tuples, lists and dicts, which JAX calls pytrees."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ntkit.arrays import working_dtype
from ntkit.errors import NTKTypeError, NTKValueError
from ntkit.torch_internals import trees


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def leaves_by_path(nest: Any) -> dict[str, Any]:
    """Return each leaf under its path, such as "['w'][0]". A bare leaf has the path ""."""
    return {trees.keystr(path): leaf for path, leaf in trees.tree_flatten_with_path(nest)[0]}


def first_array(nest: Any) -> Any:
    """Return the leaf that decides whether results are tensors or NumPy arrays."""
    return next(filter(is_array, trees.tree_leaves(nest)), None)


def is_absent(x: Any) -> bool:
    """Tell whether x is None, or a nest of nothing else."""
    return all(leaf is None for leaf in trees.tree_leaves(x))


def as_input(x: Any) -> Any:
    """Turn a table of plain numbers into one array, and return any other nest as it is."""
    leaves = trees.tree_leaves(x)
    if isinstance(x, list | tuple) and all(isinstance(leaf, Number) for leaf in leaves):
        try:
            return np.asarray(x)
        except ValueError:
            raise NTKValueError("ntk: the rows of the input have different lengths.") from None
    if not is_array(x) and hasattr(x, "__array__"):
        return np.asarray(x)
    return dict(x) if isinstance(x, Mapping) and leaves and leaves[0] is x else x


def are_equal(one: Any, other: Any) -> bool:
    """Tell whether two nests are sure to hold the same values, in the same types."""

    def equal(a: Any, b: Any) -> bool:
        if a is b or type(a) is not type(b):
            return a is b
        if isinstance(a, Tensor):
            alike = (a.dtype, a.device, a.layout) == (b.dtype, b.device, torch.strided)
            return alike and b.layout == a.layout and not a.is_meta and a.equal(b)
        if isinstance(a, np.ndarray):
            return a.dtype == b.dtype and np.array_equal(a, b)
        return isinstance(a, Number | str) and a == b

    (ours, structure), (theirs, other_structure) = map(trees.tree_flatten, (one, other))
    return structure == other_structure and all(map(equal, ours, theirs))


def with_tensors(params: Any) -> tuple[Any, dict[str, Tensor]]:
    """Return `params` with arrays and floats as tensors, and the differentiable leaves by path."""
    tensors = [leaf for leaf in trees.tree_leaves(params) if isinstance(leaf, Tensor)]
    device = tensors[0].device if tensors else "cpu"

    def convert(leaf: Any) -> Any:
        return torch.from_numpy(leaf.copy()).to(device) if isinstance(leaf, np.ndarray) else leaf

    params = trees.tree_map(convert, params)
    dtype = working_dtype(filter(_is_differentiable, trees.tree_leaves(params))) or torch.float64
    params = trees.tree_map_only(
        (float, np.floating), lambda v: torch.tensor(float(v), dtype=dtype, device=device), params
    )
    leaves = leaves_by_path(params)
    for path, leaf in leaves.items():
        if _hides_parameters(leaf):
            raise NTKTypeError(
                f"ntk: params{path} is a {type(leaf).__name__}, whose tensors would be left out. "
                "Hold them in tuples, lists and dicts, as dict(net.named_parameters()) does."
            )
    named = {path: leaf for path, leaf in leaves.items() if _is_differentiable(leaf)}
    if not named:
        raise NTKValueError("ntk: params holds no floating-point tensor.")
    return params, named


def _is_differentiable(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _hides_parameters(leaf: Any) -> bool:
    if isinstance(leaf, nn.Module):
        return any(True for _ in leaf.parameters())
    inside = dict(leaf) if isinstance(leaf, Mapping) else getattr(leaf, "__dict__", {})
    return not is_array(leaf) and any(map(_is_differentiable, trees.tree_leaves(inside)))
