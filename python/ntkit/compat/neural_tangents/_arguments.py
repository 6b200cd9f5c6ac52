"""Reads the arguments that neural-tangents' functions share: keywords, `vmap_axes` and `get`."""

import functools
from collections import namedtuple
from collections.abc import Callable, Collection, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from ntkit.arrays import as_tensor
from ntkit.compat._bound import Bound, Call, Weights
from ntkit.compat._nests import are_equal, as_input, is_absent, is_array, leaves_by_path
from ntkit.errors import NTKValueError, warn
from ntkit.torch_internals import trees

Function = Callable[..., Any]


def is_pair(value: object) -> bool:
    """Tell whether a keyword's value is split between x1 and x2. Only a tuple of two is."""
    return isinstance(value, tuple) and len(value) == 2


def bind(
    f: Function, x1: Any, x2: Any, params: Any, options: Mapping[str, Any], vmap_axes: Any = None
) -> list[Bound]:
    """Return a module for x1 and one for x2, or only the first if the two calls are the same."""
    x1, x2 = as_input(x1), None if is_absent(x2) else as_input(x2)
    first, second = (
        {key: value[side] if is_pair(value) else value for key, value in options.items()}
        for side in (0, 1)
    )
    same_input = x2 is None or are_equal(x1, x2)
    for key in options:
        same = are_equal(first[key], second[key])
        if x2 is None or (key == "rng" and same_input):
            if not same and second[key] is not None:
                why = "x2 is None" if x2 is None else "x2 equals x1"
                warn(f"ntk: {why}, so as in neural-tangents only the first half of {key} is used.")
            second[key] = first[key]
        elif key == "rng" and same and first[key] is not None:
            warn(
                "ntk: x1 and x2 both get this rng, where neural-tangents would derive another for "
                "x2. Pass rng=(one, other)."
            )
    weights = Weights(params)
    sides = [("x1", x1, first), ("x2", x2, second)]
    return [
        Bound(_call(f, *side, vmap_axes, weights), weights)
        for side in sides[: 1 if same_input and are_equal(first, second) else 2]
    ]


def _call(
    f: Function, name: str, x: Any, options: dict[str, Any], vmap_axes: Any, weights: Weights
) -> Call:
    is_triple = isinstance(vmap_axes, tuple) and len(vmap_axes) == 3
    in_axes, out_axes, keyword_axes = vmap_axes if is_triple else (vmap_axes, vmap_axes, None)
    if isinstance(keyword_axes, Mapping):
        if unknown := [key for key in keyword_axes if key not in options]:
            raise NTKValueError(
                f"ntk: vmap_axes names the keyword {unknown[0]!r}, which is absent."
            )
        keyword_axes = {key: keyword_axes.get(key) for key in options}
    axes = _axes_by_path((in_axes, keyword_axes), (x, options), "the inputs")
    separable = bool(axes)
    if not separable:  # Then the first array counts the samples, and those as long go with it.
        arrays = {p: a for p, a in leaves_by_path((x, {})).items() if is_array(a) and a.ndim}
        axes = {p: 0 for p, a in arrays.items() if len(a) == len(next(iter(arrays.values())))}

    def of_output(output: Any) -> dict[str, int]:
        found = _axes_by_path(out_axes, output, "the output")
        if separable and len(found) < sum(
            is_array(y) and y.ndim > 0 for y in trees.tree_leaves(output)
        ):
            raise NTKValueError("ntk: vmap_axes must give the samples' axis of every output.")
        return found

    device = next(iter(weights.named.values())).device
    x = trees.tree_map_only(np.ndarray, lambda a: as_tensor(a, "ntk", name).to(device), x)
    return Call(f, name, x, options, axes, "separable" if separable else "batch", of_output)


def _axes_by_path(axes: Any, nest: Any, what: str) -> dict[str, int]:
    """Give each array its axis. In `axes`, a number or None stands for a whole branch of `nest`."""
    found = {}
    misfit = NTKValueError(f"ntk: vmap_axes does not fit {what}.")
    given = trees.tree_flatten_with_path(axes)[0]
    unused = {path for path, _ in given}
    for path, leaf in trees.tree_flatten_with_path(nest)[0]:
        matches = [(start, axis) for start, axis in given if path[: len(start)] == start]
        if not matches:
            raise misfit
        start, axis = matches[0]
        unused.discard(start)
        if axis is not None and is_array(leaf) and leaf.ndim:
            if not isinstance(axis, Integral) or not -leaf.ndim <= int(axis) < leaf.ndim:
                raise NTKValueError(
                    f"ntk: vmap_axes gives axis {axis!r} to an array of shape {tuple(leaf.shape)} "
                    f"in {what}."
                )
            found[trees.keystr(path)] = int(axis) % leaf.ndim
    if any(axis is not None and path in unused and len(path) > 1 for path, axis in given):
        raise misfit
    return found


def requested(get: Any, choices: Collection[str], caller: str) -> list[str]:
    """Return the names that `get` asks for. None asks for "nngp" and "ntk"."""
    given = ("nngp", "ntk") if get is None else get if isinstance(get, tuple | list) else [get]
    names = [str(name).lower() for name in given]
    if not names or len(set(names) & set(choices)) < len(names):
        listed = ", ".join(map(repr, choices))
        raise NTKValueError(
            f"{caller}: get must be {listed}, a tuple of them or None, not {get!r}."
        )
    return names


def answer(get: Any, title: str, results: Mapping[str, Any]) -> Any:
    """Return the one result if `get` is a string, and otherwise a named tuple of them all."""
    values = list(results.values())
    return values[0] if isinstance(get, str) else _named_tuple(title, *results)(*values)


@functools.cache
def _named_tuple(title: str, *names: str) -> Any:
    return namedtuple(title, names)
