"""Turns a function of explicit parameters into the module that the rest of ntkit takes."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ntkit.arrays import Inputs, as_tensor
from ntkit.compat._nests import is_array, leaves_by_path, with_tensors
from ntkit.compat._samples import by_loop, by_vmap, without_branches
from ntkit.errors import NTKTypeError, NTKValueError
from ntkit.extract.chain.trace import is_placeholder
from ntkit.kernel.gram import Gram
from ntkit.kernel.request import Request
from ntkit.torch_internals import trees

# What a function takes: a whole batch; one sample, without the samples' axis; or a batch in which
# the user has said that each sample is to be treated alone.
Takes = Literal["batch", "sample", "separable"]


class Call:
    """Holds a call `function(params, x, **options)` whose samples can be exchanged for others.

    `axes` gives the samples' axis of each array that has one, by its path in `(x, options)`.
    `out_axes` gives that of each output, from the nest of outputs. `name` is x's, for messages.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        x: Any,
        options: Mapping[str, Any],
        axes: Mapping[str, int],
        takes: Takes,
        out_axes: Callable[[Any], Mapping[str, int]] = lambda _: {},
    ) -> None:
        if not callable(function):
            raise NTKTypeError(f"ntk: expected a function, not {type(function).__name__}.")
        if not axes:
            raise NTKTypeError(f"ntk: {name} holds no tensor or array with one row per sample.")
        self.name, self._function, self._takes, self._out_axes = name, function, takes, out_axes
        self._leaves, self._axes = leaves_by_path((x, options)), axes
        self._structure = trees.tree_structure((x, options))
        self.rows = [_samples_first(self._leaves[path], axis) for path, axis in axes.items()]
        if len(counts := {len(rows) for rows in self.rows}) > 1:
            raise NTKValueError(
                f"ntk: the arrays that go with {name} must have equally many samples, not "
                f"{sorted(counts)}."
            )
        self._loops = False  # Whether only a loop over the samples has been found to work.
        # These describe the output once the function has run: its nest, and for each tensor in it
        # the samples' axis and one sample's shape.
        self.structure: Any = None
        self.shapes: dict[str, tuple[int, tuple[int, ...]]] = {}

    def may_be_a_chain(self) -> bool:
        """Tell whether the input is one batch of vectors, the only kind that a chain takes."""
        return list(self._axes.values()) == [0] and self.rows[0].ndim == 2

    def plainly(self, params: Any, rows: list[Tensor]) -> Any:
        """Call the function on arrays that are laid out as it expects them."""
        leaves = self._leaves | dict(zip(self._axes, rows, strict=True))
        x, options = trees.tree_unflatten(list(leaves.values()), self._structure)
        return self._function(params, x, **options)

    def sample_axes(self, output: Any) -> list[int]:
        axes = self._out_axes(output)
        return [axes.get(path, 0) for path, y in leaves_by_path(output).items() if y is not None]

    def joined(self, params: Any, rows: list[Tensor], leaves: list[Tensor]) -> Tensor:
        """Return all the outputs side by side, as (samples, outputs), attached to `leaves`."""
        if self._takes == "batch" or (self._takes == "separable" and len(rows[0]) == 0):
            return self._on_batch(params, rows)
        if self._takes == "separable" and not self._loops:
            y = without_branches(lambda: self._on_batch(params, [t.clone() for t in rows]))
            if y is not None:
                return y
        function = functools.partial(self._on_sample, params)
        # A checkpoint runs again after `functional_call` has taken `params` back from the module.
        with torch.autograd.graph.disable_saved_tensors_hooks(
            "a function of one sample cannot use checkpoints or saved tensor hooks"
        ):
            if not self._loops and (y := by_vmap(function, rows)) is not None:
                return y
            if len(rows[0]) == 0:
                raise ValueError("it has no samples")  # The core may yet try another dtype.
            y = by_loop(function, rows, leaves)
        self._loops = True
        return y

    def _on_sample(self, params: Any, *sample: Tensor) -> Tensor:
        own = [tensor.clone() for tensor in sample]  # A failed attempt may have written to them.
        if self._takes == "separable":
            return self._on_batch(params, [tensor.unsqueeze(0) for tensor in own]).squeeze(0)
        y = self.plainly(params, own)
        if not isinstance(y, Tensor):
            raise NTKTypeError(f"ntk: the function must return one tensor, not {type(y).__name__}.")
        self._note(y, {"": (0, tuple(y.shape))})
        return y if y.ndim == 1 else y.reshape(-1)

    def _on_batch(self, params: Any, rows: list[Tensor]) -> Tensor:
        samples, laid_out = len(rows[0]), zip(rows, self._axes.values(), strict=True)
        output = self.plainly(params, [t.movedim(0, axis) if axis else t for t, axis in laid_out])
        found = {path: y for path, y in leaves_by_path(output).items() if y is not None}
        shapes, columns = {}, []
        for path, y in (found or {"": output}).items():
            if not isinstance(y, Tensor):
                raise NTKTypeError(
                    f"ntk: the function must return tensors, but its output{path} is "
                    f"{type(y).__name__}."
                )
        for (path, y), axis in zip(found.items(), self.sample_axes(output), strict=True):
            y = y.unsqueeze(0) if (samples, y.ndim) == (1, 0) else y  # It called squeeze().
            if y.shape[axis : axis + 1] != (samples,):
                raise NTKValueError(
                    f"ntk: the function must give one row per sample, but for {samples} of "
                    f"{self.name} its output{path} has shape {tuple(y.shape)}. vmap_axes says "
                    "which axes of the inputs, outputs and keywords count the samples."
                )
            y = y.movedim(axis, 0) if axis else y
            shapes[path] = axis, tuple(y.shape[1:])
            columns.append(y if y.ndim == 2 else y.unsqueeze(-1).flatten(1))
        self._note(output, shapes)
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)

    def _note(self, output: Any, shapes: dict[str, tuple[int, tuple[int, ...]]]) -> None:
        if self.shapes and list(shapes.items()) != list(self.shapes.items()):
            before, now = ([shape for _, shape in s.values()] for s in (self.shapes, shapes))
            raise NTKValueError(
                f"ntk: the samples of {self.name} give different outputs, of shapes {before} and "
                f"{now}."
            )
        self.structure, self.shapes = trees.tree_map(lambda _: None, output), shapes

    def columns(self) -> dict[str, slice]:
        """Return the columns that each output has in the result of `joined`."""
        spans, start = {}, 0
        for path, (_, shape) in self.shapes.items():
            spans[path] = slice(start, start := start + math.prod(shape))
        return spans

    def nested(self, values: Mapping[str, Any]) -> Any:
        """Put one value for each output, given by its path, in a nest like the function's."""
        leaves = [values.get(path) for path in leaves_by_path(self.structure)]
        return trees.tree_unflatten(leaves, trees.tree_structure(self.structure))


def _samples_first(array: Any, axis: int) -> Any:
    if not is_array(array) or array.ndim == 0:
        raise NTKValueError(f"ntk: expected an array with one row per sample, not {array!r}.")
    if axis == 0:
        return array
    return array.movedim(axis, 0) if isinstance(array, Tensor) else np.moveaxis(array, axis, 0)


class Weights:
    """Holds a nest of parameters. Exactly these values count, and the user's are left alone."""

    def __init__(self, params: Any) -> None:
        params, tensors = with_tensors(params)
        self._leaves, self._structure = leaves_by_path(params), trees.tree_structure(params)
        with torch.inference_mode(False):
            own = {path: tensor.detach() for path, tensor in tensors.items()}
            self._own = {
                p: nn.Parameter(t.clone() if t.is_inference() else t) for p, t in own.items()
            }
        self.named = {f"params{path}": parameter for path, parameter in self._own.items()}

    def nest(self, parameters: list[Tensor]) -> Any:
        """Return the user's nest, with these tensors in the places of `named`."""
        leaves = self._leaves | dict(zip(self._own, parameters, strict=True))
        return trees.tree_unflatten(list(leaves.values()), self._structure)


class Bound(nn.Module):
    """Makes a `Call` with some `Weights`, and gives (samples, outputs). `x` is its input."""

    def __init__(self, call: Call, weights: Weights) -> None:
        super().__init__()
        self.call, self.weights = call, weights
        for i, parameter in enumerate(weights.named.values()):
            self.register_parameter(str(i), parameter)

    @property
    def x(self) -> Any:
        # The core would take one sample of shape (1, L, d) for L samples, so that goes as a row.
        rows = [t.reshape(1, -1) if _is_one_grid(t) else t for t in self.call.rows]
        return rows[0] if len(rows) == 1 else Inputs(*rows)

    def forward(self, *rows: Tensor) -> Tensor:
        leaves = [getattr(self, str(i)) for i in range(len(self.weights.named))]
        params = self.weights.nest(leaves)
        if not is_placeholder(rows[0]):
            pairs = zip(rows, self.call.rows, strict=True)
            given = [
                t.reshape(len(t), *own.shape[1:]) if _is_one_grid(own) else t for t, own in pairs
            ]
            return self.call.joined(params, given, leaves)
        y = self.call.plainly(params, list(rows)) if self.call.may_be_a_chain() else None
        if not isinstance(y, Tensor) or self.call.sample_axes(_MATRIX) != [0]:
            raise NTKValueError("not a chain")
        return y

    def learn_shapes(self) -> None:
        """Run the function on two samples if it has never run, as a plain chain has not."""
        if not self.call.shapes:
            few = as_tensor(self.call.rows[0][:2], "ntk", self.call.name)
            with torch.no_grad():
                self(few.to(next(self.parameters())))


def _is_one_grid(rows: Any) -> bool:
    return bool(len(rows) == 1 and rows.ndim > 2)


_MATRIX = np.empty((0, 0))  # It stands for a chain's output.


def gram_between(sides: list[Bound], outputs: str = "matrix", lasting: bool = False) -> Gram:
    """Return the Gram of the first side with the last. One side alone gives a symmetric Gram."""
    requests = [
        Request(side, {side.call.name: side.x}, outputs, side.weights.named) for side in sides
    ]
    grams = [request.gram(lasting) for request in requests]
    return grams[0].between(grams[0].left, grams[-1].left)
