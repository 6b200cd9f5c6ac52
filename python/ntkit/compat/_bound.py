"""A function of explicit parameters, as the module that the rest of ntkit takes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ntkit.arrays import as_tensor
from ntkit.errors import NTKTypeError, NTKValueError
from ntkit.extract.chain.recognise import is_placeholder
from ntkit.torch_internals import trees


class Bound(nn.Module):
    """`function(params, x)`, flattened to (samples, outputs). Exactly the values in `params`
    count, and the user's own tensors are left alone."""

    def __init__(
        self, function: Callable[..., Any], params: Any, per_sample: bool, inputs: list[Any]
    ) -> None:
        super().__init__()
        if not callable(function):
            raise NTKTypeError(f"ntk: expected a function, not {type(function).__name__}.")
        if any(isinstance(x, tuple | dict) for x in inputs):
            raise NTKTypeError(
                "ntk: x1 and x2 must each be one tensor. Join the parts by torch.cat."
            )
        leaves, structure = trees.tree_flatten_with_path(params)
        values, self.named = [], {}
        for path, value in leaves:
            value = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
            if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
                with torch.inference_mode(False):
                    own = value.detach()
                    value = nn.Parameter(own.clone() if own.is_inference() else own)
                self.named[f"params{trees.keystr(path)}"] = value
            values.append(value)
        if not self.named:
            raise NTKValueError("ntk: params holds no floating-point tensor.")
        for i, value in enumerate(self.named.values()):
            self.register_parameter(str(i), value)
        self._places = [
            i for i, value in enumerate(values) if any(value is p for p in self.named.values())
        ]
        self._parts = function, values, structure
        self._per_sample = per_sample
        # Only a batch of vectors can be a plain chain's input.
        self._traceable = all(as_tensor(x, "ntk", "x").ndim == 2 for x in inputs if x is not None)
        self._shapes: set[tuple[int, ...]] = set()

    def forward(self, x: Tensor) -> Tensor:
        if is_placeholder(x):
            if not self._traceable:
                raise NTKValueError("not a chain")
            return self._call(x)
        y = self.unflattened(x)
        return y.unsqueeze(-1).flatten(1) if y.ndim != 2 else y

    def unflattened(self, x: Tensor) -> Tensor:
        y = torch.func.vmap(self._call)(x) if self._per_sample else self._call(x)
        if not isinstance(y, Tensor):
            raise NTKTypeError(f"ntk: the function must return one tensor, not {type(y).__name__}.")
        if y.shape[:1] != x.shape[:1]:
            raise NTKValueError(
                f"ntk: the function must give one row per sample, but for x of shape "
                f"{tuple(x.shape)} it gave {tuple(y.shape)}."
            )
        self._shapes.add(tuple(y.shape[1:]))
        return y

    def output_shape(self, x: Tensor) -> tuple[int, ...]:
        """Of one sample. A plain chain has never been run, and is tried on two."""
        if not self._shapes:
            first = next(self.parameters())
            with torch.no_grad():
                self.unflattened(x[:2].to(first))
        if len(self._shapes) > 1:
            raise NTKValueError(f"ntk: x1 and x2 give outputs of different shapes, {self._shapes}.")
        return next(iter(self._shapes))

    def _call(self, x: Tensor) -> Any:
        function, values, structure = self._parts
        values = list(values)
        for i, place in enumerate(self._places):
            values[place] = getattr(self, str(i))
        return function(trees.tree_unflatten(values, structure), x)


def second_input(x1: Any, x2: Any) -> Any:
    """None if it repeats the first, so that only one triangle is computed."""
    if x2 is None or x2 is x1:
        return None
    alike = isinstance(x1, Tensor) and isinstance(x2, Tensor)
    return None if alike and (x1.dtype, x1.device) == (x2.dtype, x2.device) and x1.equal(x2) else x2
