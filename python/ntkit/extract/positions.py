"""Finds out, without the memory for a whole batch, whether a model treats rows by their position.

Chunks cannot show that. If the first 1000 rows get one formula and the rest another, as in a PINN,
then every chunk of 100 gets the first. So the model's code is also run on a batch of the true
length whose rows are all one sample, and so take no memory. Nothing is computed for it: each torch
function is answered from recordings of the same code on two and on three rows, with the shapes
extrapolated. A model passes if it makes the same calls, cuts its tensors in the same proportions,
and never meets a tensor whose rows differ.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from ntkit.errors import NTKError
from ntkit.extract.batch import Batch
from ntkit.extract.graph.forward import ModelFailure, Runner
from ntkit.torch_internals import as_leaf, is_transformed, results_of, trees, unobserved

_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_CUTS = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("narrow", "split", "tensor_split", "vsplit", "chunk")
}
# These make a batch of equal rows from nothing. The first three are not worth computing.
_EQUAL_ROWS = ("repeat", "tile", "empty", "expand", "broadcast_to", "zeros", "ones", "full")


def position_suspect(runner: Runner, batch: Batch) -> str | None:
    """Say what in the model may depend on a row's position, or return None if nothing does."""
    try:
        for sample in (0, len(batch) - 1):  # The two may take different branches.
            cast, runner.rewinds = runner.first(batch.repeated(2, sample))[1], True
            two, three = _Recording(2), _Recording(3)
            for recording in (two, three):
                recording.finish(runner.output(cast.repeated(recording.samples), recording))
            if [step.func for step in two.steps] != [step.func for step in three.steps]:
                return "the model's steps depend on the number of samples"
            replay = _Replay(zip(two.steps, three.steps, strict=True), len(batch))
            replay.finish(runner.output(cast.repeated(len(batch)), replay, copy=False))
    except (ModelFailure, NTKError, RuntimeError):
        return "the model cannot be followed on a few samples"
    except _Departure as departure:
        return str(departure)
    return None


class _Departure(BaseException):
    """The whole batch is treated unlike a few rows. The model's `except` must not catch this."""


class _Step(NamedTuple):
    """Describes one call of a torch function."""

    func: Any
    tensors: list[Tensor]  # Its tensor arguments, and their shapes.
    shapes: list[torch.Size]
    options: list[object]  # Its numbers and strings.
    pieces: list[int]  # The lengths, along each axis, of the pieces that it cuts out.
    result: Any = None

    @staticmethod
    def of(func: Any, args: Any, kwargs: Any, samples: int) -> "_Step":
        leaves = trees.tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested]
        options: list[object] = [leaf for leaf in leaves if isinstance(leaf, int | float | str)]
        cut = trees.tree_leaves(func(*args, **kwargs)) if func in _CUTS else []
        if func in _INDEXING:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            kept = (i if i is None or i is ... or type(i) is slice else slice(None) for i in index)
            # An empty axis is one that a mask has chosen, and other samples would fill.
            whole = np.broadcast_to(0, [length or samples for length in args[0].shape])
            cut = [whole[tuple(kept)]] if any(type(i) is slice for i in index) else []
        pieces = [length for piece in cut for length in piece.shape]
        return _Step(func, tensors, [tensor.shape for tensor in tensors], options, pieces)


class _Follower(TorchFunctionMode):
    """Sees each step of a model. It also calls the model's own backward code, in gradient hooks and
    custom Functions, so as to see the steps of that."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self.samples, self._nodes = samples, set[Any]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step = _Step.of(func, args, kwargs or {}, self.samples)
        for tensor in () if is_transformed() else step.tensors:
            self._follow_back(tensor)
        if func is Tensor.register_hook:
            with torch.no_grad(), self:
                args[1](args[0].detach())
        return self.answer(step, partial(func, *args, **(kwargs or {})), args)

    def answer(self, step: _Step, call: Callable[[], Any], args: Any) -> Any:
        raise NotImplementedError

    def finish(self, output: Tensor) -> None:
        self._follow_back(output)

    def _follow_back(self, tensor: Tensor) -> None:
        node: Any = unobserved(operator.attrgetter("grad_fn"), tensor)
        if isinstance(node, BackwardCFunction) and node not in self._nodes:
            self._nodes.add(node)
            one = partial(torch.ones, (), device=tensor.device)
            gradients = [
                one(dtype=result.dtype).expand(result.shape) for result in results_of(node)
            ]
            with torch.no_grad(), self:
                node.apply(*gradients)


class _Recording(_Follower):
    def __init__(self, samples: int) -> None:
        super().__init__(samples)
        self.steps: list[_Step] = []

    def answer(self, step: _Step, call: Callable[[], Any], args: Any) -> Any:
        result = call()
        self.steps.append(step._replace(result=trees.tree_map_only(Tensor, _kept, result)))
        return result


def _kept(tensor: Tensor) -> Tensor:
    """Return a result to keep. One from inside a torch.func transform cannot outlive it."""
    if not is_transformed(tensor):
        return unobserved(lambda t: as_leaf(Tensor, t.detach(), t.requires_grad), tensor)
    one = partial(torch.ones, (), dtype=tensor.dtype, device=tensor.device)
    return unobserved(lambda shape: one().expand(shape), tensor.shape)


class _Replay(_Follower):
    def __init__(self, steps: Iterator[tuple[_Step, _Step]], samples: int) -> None:
        super().__init__(samples)
        self._steps, self._counted, self._picked = steps, False, False

    def answer(self, step: _Step, call: Callable[[], Any], args: Any) -> Any:
        two, three = next(self._steps, (None, None))
        if two is None or three is None or (func := step.func) != three.func:
            raise _Departure("the model takes other steps for the whole batch")
        name = "indexing" if func in _INDEXING else getattr(func, "__name__", "a function")
        if step.pieces != list(map(self._grown, two.pieces, three.pieces)):
            raise _Departure(f"the model cuts the batch at a fixed place, by {name}")
        options = zip(two.options, three.options, step.options, strict=True)
        tensors = zip(two.tensors, three.tensors, step.tensors, strict=True)
        if any(a == b != c for a, b, c in options) or any(a is b is not c for a, b, c in tensors):
            raise _Departure(f"{name} gets an argument that depends on the size of the batch")
        if _makes_positions(name, two, three):
            raise _Departure(f"{name} tells the rows apart")
        if not (
            name in _EQUAL_ROWS[:3] or is_transformed() or any(map(_is_repeated, step.tensors))
        ):
            result = call()  # It does not depend on x.
            self._counted |= func is torch.arange and result.shape != three.result.shape
            return result

        for tensor, shape in zip(step.tensors, three.shapes, strict=True):
            if func in _INDEXING and tensor is not args[0] and _counts_rows(tensor):
                self._picked = True
            elif _rows_differ(tensor, shape):
                raise _Departure(f"{name} gets rows that differ, although the samples do not")
        if any(map(torch.is_tensor, trees.tree_leaves(three.result))):
            return trees.tree_map(self._extended, two.result, three.result)
        if isinstance(three.result, np.ndarray) or two.result != three.result:
            return call()  # It asks for a shape, or for the numbers.
        return three.result

    def finish(self, output: Tensor) -> None:
        super().finish(output)
        if next(self._steps, None) is not None:
            raise _Departure("the model takes other steps for the whole batch")
        if self._counted and not self._picked:
            raise _Departure("the model numbers its rows, by arange")
        if _rows_differ(output, [2 if n == self.samples else n for n in output.shape]):
            raise _Departure("the model's outputs differ, although the samples do not")

    def _grown(self, two: int, three: int) -> int:
        return three + (three - two) * (self.samples - 3)

    def _extended(self, two: Any, three: Any) -> Any:
        if not isinstance(three, Tensor) or two.shape == three.shape:
            return three.clone() if getattr(three, "requires_grad", False) else three
        pairs = zip(two.shape, three.shape, strict=True)
        first = three[tuple(slice(None if a == b else 1) for a, b in pairs)]
        return first.expand(*map(self._grown, two.shape, three.shape))


def _makes_positions(name: str, two: _Step, three: _Step) -> bool:
    """Return whether a step can make rows differ in a way that the replay would not compute."""
    if name.rstrip("_") in ("tril", "triu"):
        return two.shapes[0][-2:] != three.shapes[0][-2:]
    if name.rstrip("_") == "cumsum" and isinstance(axis := next(iter(three.options), None), int):
        return two.shapes[0][axis] != three.shapes[0][axis]
    grows = isinstance(two.result, Tensor) and two.result.shape != three.result.shape
    from_nothing = grows and two.shapes == three.shapes
    return from_nothing and is_transformed() and name.removeprefix("new_") not in _EQUAL_ROWS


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
