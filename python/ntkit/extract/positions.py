"""Finds out, without the memory for a whole batch, whether a model treats rows by their position.

Chunks cannot show that. If the first 1000 rows get one formula and the rest another, as in a PINN,
then every chunk of 100 gets the first. So the model's code is also run on a batch of the true
length whose rows are all one sample, and so take no memory. Nothing is computed for it: each torch
function is answered from recordings of the same code on two and on three rows, with the shapes
extrapolated. A model passes if it makes the same calls, cuts its tensors in the same proportions,
and never meets a tensor whose rows differ.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ntkit.errors import NTKError
from ntkit.extract.batch import Batch
from ntkit.extract.graph.forward import ModelFailure, Runner
from ntkit.torch_internals import is_transformed, trees, unobserved

_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_CUTS = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("narrow", "split", "tensor_split", "vsplit", "chunk")
}
_MAKING_EQUAL_ROWS = (Tensor.repeat, Tensor.tile, torch.tile, torch.empty)


def position_suspect(runner: Runner, batch: Batch) -> str | None:
    """Say what in the model may depend on a row's position, or return None if nothing does."""
    try:
        cast, runner.rewinds = runner.first(batch.repeated(2))[1], True
        two, three = _Recording(), _Recording()
        runner.output(cast.repeated(2), two)
        runner.output(cast.repeated(3), three)
        if [step.func for step in two.steps] != [step.func for step in three.steps]:
            return "the model's steps depend on the number of samples"
        replay = _Replay(zip(two.steps, three.steps, strict=True), len(batch))
        replay.finish(runner.output(cast.repeated(len(batch)), replay, copy=False))
    except (ModelFailure, NTKError):
        return "the model cannot be followed on a few samples"
    except _Departure as departure:
        return str(departure)
    return None


class _Departure(BaseException):
    """The whole batch is treated unlike a few rows. The model's `except` must not catch this."""


class _Step(NamedTuple):
    """One call of a torch function."""

    func: Any
    shapes: list[torch.Size]  # Of its tensor arguments.
    numbers: list[float]  # Its other numeric arguments.
    pieces: list[int]  # The lengths, along each axis, of the pieces that it cuts out.
    result: Any = None

    @staticmethod
    def of(func: Any, args: Any, kwargs: Any) -> tuple["_Step", list[Tensor]]:
        leaves = trees.tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested]
        numbers = [leaf for leaf in leaves if isinstance(leaf, int | float)]
        cut = trees.tree_leaves(func(*args, **kwargs)) if func in _CUTS else []
        if func in _INDEXING:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            kept = (i if i is None or i is ... or type(i) is slice else slice(None) for i in index)
            cut = [args[0][tuple(kept)]] if any(type(i) is slice for i in index) else []
        pieces = [length for piece in cut for length in piece.shape]
        return _Step(func, [tensor.shape for tensor in tensors], numbers, pieces), tensors


class _Recording(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step, _ = _Step.of(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        self.steps.append(step._replace(result=trees.tree_map_only(Tensor, _kept, result)))
        return result


def _kept(tensor: Tensor) -> Tensor:
    """Return a result to keep. One from inside a torch.func transform cannot outlive it."""
    if not is_transformed(tensor):
        return unobserved(lambda t: t.detach().requires_grad_(t.requires_grad), tensor)
    one = partial(torch.ones, (), dtype=tensor.dtype, device=tensor.device)
    return unobserved(lambda shape: one().expand(shape), tensor.shape)


class _Replay(TorchFunctionMode):
    def __init__(self, steps: Iterator[tuple[_Step, _Step]], samples: int) -> None:
        super().__init__()
        self._steps, self._samples = steps, samples

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        now, tensors = _Step.of(func, args, kwargs or {})
        two, three = next(self._steps, (None, None))
        if two is None or three is None or func != three.func:
            raise _Departure("the model takes other steps for the whole batch")
        name = "indexing" if func in _INDEXING else getattr(func, "__name__", "a function")
        if now.pieces != list(map(self._grown, two.pieces, three.pieces)):
            raise _Departure(f"the model cuts the batch at a fixed place, by {name}")
        if any(
            a == b != c for a, b, c in zip(two.numbers, three.numbers, now.numbers, strict=True)
        ):
            raise _Departure(f"{name} gets a number that depends on the size of the batch")
        if not (func in _MAKING_EQUAL_ROWS or is_transformed() or any(map(_is_repeated, tensors))):
            return func(*args, **(kwargs or {}))  # It does not depend on x.

        for tensor, shape in zip(tensors, three.shapes, strict=True):
            picks_own_row = func in _INDEXING and tensor is not args[0] and _counts_rows(tensor)
            if not picks_own_row and _rows_differ(tensor, shape):
                raise _Departure(f"{name} gets rows that differ, although the samples do not")
        if any(map(torch.is_tensor, trees.tree_leaves(three.result))):
            return trees.tree_map(self._extended, two.result, three.result)
        if isinstance(three.result, np.ndarray) or two.result != three.result:
            return func(*args, **(kwargs or {}))  # It asks for a shape, or for the numbers.
        return three.result

    def finish(self, output: Tensor) -> None:
        if next(self._steps, None) is not None:
            raise _Departure("the model takes other steps for the whole batch")
        if _rows_differ(output, [2 if n == self._samples else n for n in output.shape]):
            raise _Departure("the model's outputs differ, although the samples do not")

    def _grown(self, two: int, three: int) -> int:
        return three + (three - two) * (self._samples - 3)

    def _extended(self, two: Any, three: Any) -> Any:
        if not isinstance(three, Tensor) or two.shape == three.shape:
            return three.clone() if getattr(three, "requires_grad", False) else three
        pairs = zip(two.shape, three.shape, strict=True)
        first = three[tuple(slice(None if a == b else 1) for a, b in pairs)]
        return first.expand(*map(self._grown, two.shape, three.shape))


def _is_repeated(tensor: Tensor) -> bool:
    steps = tensor.stride() if tensor.layout == torch.strided else ()
    return any(n > 1 and step == 0 for n, step in zip(tensor.shape, steps, strict=False))


def _counts_rows(index: Tensor) -> bool:
    """Return whether the index is the arange in `logits[arange(n), labels]`."""
    plain = index.ndim > 0 and index.dtype == torch.int64 and not is_transformed(index)
    return plain and index.flatten().equal(torch.arange(len(index), device=index.device))


def _rows_differ(tensor: Tensor, few: Sequence[int]) -> bool:
    """Return whether the tensor varies along an axis that has grown from the shape `few`."""
    grown = [axis for axis, n in enumerate(few) if tensor.shape[axis] != n]
    return not is_transformed(tensor) and any(
        tensor.stride(axis) and not tensor.equal(tensor.narrow(axis, 0, 1).expand_as(tensor))
        for axis in grown
    )
