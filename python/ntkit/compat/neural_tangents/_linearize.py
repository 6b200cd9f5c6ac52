"""Expands a function to first order in its parameters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ntkit.compat._nests import leaves_by_path, with_tensors
from ntkit.compat.neural_tangents._arguments import Function
from ntkit.errors import NTKTypeError, NTKValueError
from ntkit.full_precision import without_dnn_library
from ntkit.torch_internals import trees


def linearize(f: Function, params: Any) -> Function:
    """Make the first-order Taylor expansion of `f` about `params`.

    Args:
        f: `f(params, *args, **kwargs)` gives a tensor or a nest of them. It must support
            `torch.func.jvp`.
        params: The point of expansion, in any nest of tuples, lists and dicts. It is copied, so an
            optimiser may go on to change these tensors in place.

    Returns:
        `f_lin(p, *args, **kwargs)`, which gives f(params) + J (p - params), shaped like f's result.
        Autograd can differentiate it by `p`.

    >>> import torch
    >>> from ntkit.compat.neural_tangents import linearize
    >>> f_lin = linearize(lambda w, x: x * w**2, torch.tensor(3.0))
    >>> f_lin(torch.tensor(4.0), torch.tensor([1.0, 2.0])).tolist()
    [15.0, 30.0]
    """
    if not callable(f):
        raise NTKTypeError(f"linearize: expected a function, not {type(f).__name__}.")
    params, named = with_tensors(params)
    leaves, structure = leaves_by_path(params), trees.tree_structure(params)
    with torch.inference_mode(False):
        origin = {path: tensor.detach().clone() for path, tensor in named.items()}

    def f_lin(p: Any, *args: Any, **kwargs: Any) -> Any:
        given = with_tensors(p)[1]
        for path in (*origin, *given):
            if path not in given or path not in origin or given[path].shape != origin[path].shape:
                raise NTKValueError(
                    f"linearize: p must have the nest and shapes of params, but differs at p{path}."
                )

        def at(point: Mapping[str, Tensor]) -> Any:
            nest = trees.tree_unflatten([point.get(*item) for item in leaves.items()], structure)
            return f(nest, *args, **kwargs)

        steps = {path: (given[path] - start).to(start.dtype) for path, start in origin.items()}
        try:
            value, change = torch.func.jvp(at, (origin,), (steps,))[:2]
        except NotImplementedError:  # The LSTMs of oneDNN and cuDNN have no forward derivative.
            with without_dnn_library(next(iter(origin.values())).device):
                value, change = torch.func.jvp(at, (origin,), (steps,))[:2]
        return trees.tree_map(torch.add, value, change)

    return f_lin
