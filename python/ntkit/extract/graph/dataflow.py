"""Follows a model's torch functions, to show that its graph holds all that it does with the data.

A graph hides whatever has no derivative: statistics of the input, a detached value, a mask. So each
tensor is classed as it is made. It is *shared* if the data has no part in it; *loose* if it comes
from the data alone, and has one row for each sample; or *attached*, if the graph shows how it came
from loose tensors. Any call that fits none of the rules ends the proof, and costs a numerical test.
"""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ntkit.extract.batch import Batch
from ntkit.extract.graph.axes import Edge
from ntkit.extract.stand_ins import StandIns
from ntkit.torch_internals import base_of, is_transformed, writes_to

T = TypeVar("T")
_SHARED, _LOOSE, _ATTACHED = range(3)


def _functions(names: str) -> frozenset[Any]:
    """Return the functions and methods of these names, in their plain and in-place spellings."""
    forms = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    spellings = (form.format(name) for name in names.split() for form in forms)
    found = (getattr(owner, s, None) for s in spellings for owner in (torch, Tensor, functional))
    return frozenset(filter(callable, found))


def _properties(names: str) -> frozenset[Any]:
    return frozenset(getattr(Tensor, name).__get__ for name in names.split())


# These read no entry of any tensor.
_QUERIES = _functions("size dim numel len stride is_floating_point is_complex is_contiguous")
_QUERIES |= _properties("shape ndim dtype device layout requires_grad is_nested is_cuda is_cpu")
_QUERIES |= _functions("zeros_like ones_like new_zeros new_ones")
_LIKE_ANOTHER = _functions("to type_as view_as expand_as")  # These read the first tensor alone.
_RESHAPES = _functions(
    "view reshape flatten unflatten squeeze unsqueeze contiguous clone to type_as view_as float "
    "double long"
)
_POINTWISE = _functions(
    "add sub mul div truediv neg pow square sqrt rsqrt reciprocal abs exp expm1 log log1p erf sin "
    "cos sinc tanh sigmoid softplus relu relu6 leaky_relu elu gelu silu mish hardtanh hardswish "
    "hardsigmoid clamp addcmul"
)
_LAYERS = _functions("linear conv1d conv2d conv3d matmul") - {Tensor.__rmatmul__}
_LAYERS |= {functional.embedding}
# All that these do with an attached tensor shows in the graph.
_DIFFERENTIABLE = (_RESHAPES | _POINTWISE | _LAYERS | _LIKE_ANOTHER) | _functions(
    "getitem transpose permute movedim t expand cat concat stack split chunk unbind narrow select "
    "sum mean var std amax norm normalize cumsum softmax log_softmax mm bmm addmm baddbmm einsum "
    "layer_norm group_norm batch_norm rms_norm dropout dropout2d pad interpolate masked_fill where "
    "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d "
    "adaptive_avg_pool2d adaptive_avg_pool3d prelu scaled_dot_product_attention "
    "multi_head_attention_forward"
)
_DIFFERENTIABLE |= _properties("T mT")
# These may draw from a generator whose state is put back afterwards, as in `fork_rng`.
_DRAWS = _functions(
    "rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial "
    "poisson rrelu gumbel_softmax"
)
_JOINS = _functions("cat concat")
_PLAIN = (bool, int, float, complex, str, torch.dtype, torch.device, torch.layout)
_PLAIN_TYPES = frozenset({*_PLAIN, torch.memory_format, type(None), type(...)})


class _Unknown(Exception):
    """A call fits no rule."""


class Dataflow:
    """Records one call of a model. It `is_whole` if every step of that has fitted a rule."""

    def __init__(self, stand_ins: StandIns) -> None:
        self._stand_ins, self._samples, self.is_whole = stand_ins, 0, False
        # By a tensor's id: the tensor, its class, and how often it had been written to.
        self._classes: dict[int, tuple[weakref.ref[Tensor], int, int]] = {}
        self._entries: list[tuple[Edge, int]] = []  # Where loose rows enter, and their length.
        self._made: list[list[Edge]] = []  # The results of each call that gave attached ones.
        # Each function, and then its arguments; but for a tensor, only where it came from.
        self._log: list[Any] = []
        self._outside: list[Tensor] = []  # These are kept so that their ids stay their own.

    def follow(self, call: Callable[[], T], batch: Batch) -> T:
        """Make the `call`, in which the model gets this very batch."""
        self._samples = len(batch)
        self.is_whole = not (batch.axis or batch.requires_grad)
        for tensor in batch.tensors:
            self._mark(tensor, _LOOSE)
        try:
            self._stand_ins.listener = self._hear if self.is_whole else None
            return call()
        finally:
            self._stand_ins.listener = None

    def end_with(self, output: Tensor) -> None:
        self.is_whole &= self._class_of(output) == _ATTACHED
        self._classes.clear()
        if not self.is_whole:
            self._entries.clear()
            self._made.clear()

    def lies_in(self, steps: Mapping[Edge, int]) -> bool:
        """Return whether each sample's data enters the graph in that sample's own rows, and goes
        nowhere else. A call that the graph leaves out may have been made for its side effect."""
        return (
            self.is_whole
            and all(steps.get(edge) == step for edge, step in self._entries)
            and all(any(edge in steps for edge in edges) for edges in self._made)
        )

    def is_repeated_by(self, single: "Dataflow") -> bool:
        """Return whether a run on a `single` sample made the same calls, but for the sizes."""
        if not single.is_whole or len(single._log) != len(self._log):
            return False
        return all(
            type(ours) is type(theirs)
            and (ours == theirs or (type(ours) is int and ours == theirs * self._samples))
            for ours, theirs in zip(self._log, single._log, strict=True)
        )

    def _mark(self, tensor: Tensor, kind: int) -> None:
        self._classes[id(tensor)] = weakref.ref(tensor), kind, writes_to(tensor)

    def _class_of(self, tensor: Tensor, written: bool = False) -> int | None:
        """Return None for a tensor that was made, or changed, where no mode can see, as in
        TorchScript. `written` allows for the one write of the call just made."""
        known, kind, writes = self._classes.get(id(tensor), (None, 0, 0))
        if known is None or known() is not tensor:
            return None
        return None if writes_to(tensor) > writes + written else kind

    def _hear(self, func: Any, args: list[Any], options: dict[str, Any], result: Any) -> None:
        if func in _QUERIES:
            if isinstance(result, Tensor):
                self._mark(result, _SHARED)
            return
        try:
            self._classify(func, args, options, result)
        except _Unknown:
            self.is_whole, self._stand_ins.listener = False, None

    def _read(self, value: Any, tensors: list[tuple[Tensor, int]], written: object) -> None:
        """Log an argument, and add its tensors to the list, each with its class."""
        kind = type(value)
        if kind in _PLAIN_TYPES:
            self._log.append(value)
        elif kind is Tensor or kind is nn.Parameter:
            if _may_change_unseen(value):
                raise _Unknown
            if (known := self._class_of(value, value is written)) is None:
                # It is from before the call, or else no other run will have the same one.
                if value.grad_fn is not None:
                    raise _Unknown
                self._outside.append(original := self._stand_ins.original(value))
                self._log.append((id(original), writes_to(value)))
            tensors.append((value, known or _SHARED))
        elif kind in (tuple, list, torch.Size, slice):
            for item in (value.start, value.stop, value.step) if kind is slice else value:
                if type(item) in _PLAIN_TYPES:  # Most are, and a call for each takes time.
                    self._log.append(item)
                else:
                    self._read(item, tensors, written)
        else:
            raise _Unknown

    def _classify(self, func: Any, args: list[Any], options: dict[str, Any], result: Any) -> None:
        given: list[tuple[Tensor, int]] = []
        self._log.append(func)
        in_place = _is_in_place(func) or options.get("inplace")
        self._read([args, [*options.items()]], given, result if in_place else None)
        given = given[:1] if func in _LIKE_ANOTHER else given
        classes = [kind for _, kind in given]
        results = result if isinstance(result, tuple | list) else [result]
        results = [one for one in results if one is not None]
        if "out" in options or not results or _has_side_effect(func, args, options):
            raise _Unknown
        if not any(classes):
            if in_place:  # It may change the model's state.
                raise _Unknown
            for one in results:
                if isinstance(one, Tensor) and not any(one is tensor for tensor, _ in given):
                    self._mark(one, _SHARED)
            return
        if func not in _DIFFERENTIABLE or any(type(one) is not Tensor for one in results):
            raise _Unknown
        if _LOOSE in classes and not self._keeps_rows(func, args, given, result):
            raise _Unknown
        for one in results:
            kind = _LOOSE if one.grad_fn is None else _ATTACHED
            # Other views of a tensor that is overwritten would keep their old class.
            overwritten = one is given[0][0] and kind != classes[0]
            if kind < max(classes) or overwritten or not torch.is_grad_enabled():
                raise _Unknown
            self._mark(one, kind)
            if kind == _ATTACHED and _LOOSE in classes:
                self._entries.append(((one.grad_fn, one.output_nr), math.prod(one.shape[1:])))
        # A view that is dropped, such as an unused pooled output, has computed nothing.
        if _ATTACHED in classes and (in_place or not _are_views(results, given[0][0])):
            self._made.append([(one.grad_fn, one.output_nr) for one in results])

    def _keeps_rows(
        self, func: Any, args: list[Any], given: list[tuple[Tensor, int]], result: Any
    ) -> bool:
        """Return whether row n of each loose argument goes to row n of the result alone."""
        if not isinstance(result, Tensor) or result.shape[:1] != (self._samples,):
            return False
        if func in _POINTWISE:
            return all(tensor.ndim == result.ndim for tensor, kind in given if kind == _LOOSE)
        if func in _JOINS:  # Along the rows, a result of this length would be one whole piece.
            return True
        if not args or args[0] is not given[0][0] or any(kind for _, kind in given[1:]):
            return False
        if func is Tensor.__getitem__:
            index = args[1] if type(args[1]) is tuple else (args[1],)
            if not all(i is None or i is ... or type(i) in (int, slice) for i in index):
                return False
            taken = sum(type(i) in (int, slice) for i in index)
            return index[:1] == (slice(None),) or (index[:1] == (...,) and taken < args[0].ndim)
        if func in _LAYERS:
            x, weight = given[0][0], given[1][0]
            by_rows = x.ndim > 1 and weight.ndim == 2
            return func is functional.embedding or by_rows or x.ndim == weight.ndim > 2
        return func in _RESHAPES


def _is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "_")
    return name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))


def _are_views(results: list[Tensor], of: Tensor) -> bool:
    base = of if (own := base_of(of)) is None else own
    return all(base_of(one) is base for one in results)


def _may_change_unseen(tensor: Tensor) -> bool:
    """Return whether a write could go uncounted. Memory that NumPy shares cannot be resized."""
    if tensor.layout != torch.strided or tensor.is_inference() or is_transformed(tensor):
        return True
    return tensor.is_cpu and not tensor.untyped_storage().resizable()


def _has_side_effect(func: Any, args: list[Any], options: dict[str, Any]) -> bool:
    """Return whether the call draws, updates statistics, or rewrites rows of an embedding."""
    if func in _DRAWS or options.get("dropout_p"):
        return True
    if options.get("training") and options.get("p") != 0:
        return func is not functional.multi_head_attention_forward
    return func is functional.embedding and [*args[3:4], options.get("max_norm")][0] is not None
