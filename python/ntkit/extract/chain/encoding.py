"""Records a fixed encoding before a chain, such as Fourier features, and repeats it on data.

An encoding has no trainable parameter, so the kernel needs only its values. Each operation must
leave the samples along the first axis and treat them alone, which the numbers of axes can show.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


def _functions(names: str) -> set[object]:
    forms = [form for name in names.split() for form in (name, f"__{name}__", f"__r{name}__")]
    return {getattr(own, form) for own in (torch, Tensor) for form in forms if hasattr(own, form)}


_ELEMENTWISE = _functions("add sub mul div truediv pow neg sin cos tanh exp clone detach")
_PRODUCTS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, functional.linear}
_JOINS = {torch.cat, torch.concat, torch.concatenate}
_FLATTENS, _UNSQUEEZES = _functions("flatten"), _functions("unsqueeze")
_TRANSPOSES = {*_functions("t transpose permute"), Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_ON_DATA = {*_ELEMENTWISE, *_PRODUCTS, *_JOINS, *_FLATTENS, *_UNSQUEEZES}
_ON_DATA |= {torch.stack, Tensor.__getitem__}
OPERATIONS = {*_ON_DATA, *_TRANSPOSES, *_functions("view reshape unbind arange linspace")}


class _Earlier(NamedTuple):
    """Stands for a value of the encoding. The first is x, and each step adds one."""

    place: int


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any]


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Change each leaf of some arguments."""
    if type(value) is dict:
        return {key: _mapped(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_mapped(change, item) for item in value])
    return change(value)


def _leaves(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        yield from _leaves(item) if type(item) in (list, tuple) else (item,)


@dataclass(eq=False)
class Encoding:
    """Holds the steps from x to the first layer's input, which is the last step's result."""

    steps: list[_Step]
    width: int  # The first layer's.
    _sizes: dict[int, int | None] = field(default_factory=dict)

    def __call__(self, x: Tensor, numbers: Callable[[Tensor], Tensor] = Tensor.detach) -> Tensor:
        """Encode x, (samples, features). `numbers` gives the values of a constant."""
        return self._values(x, numbers)[-1].contiguous()

    def _values(self, x: Tensor, numbers: Callable[[Tensor], Tensor]) -> list[Tensor]:
        def filled(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return numbers(leaf).to(x.dtype) if leaf.is_floating_point() else leaf
            return values[leaf.place] if type(leaf) is _Earlier else leaf

        values = [x]
        for function, args, options in self.steps:
            value = function(*_mapped(filled, args), **_mapped(filled, options))
            values.append(value.to(x.dtype) if value.is_floating_point() else value)
        return values

    def numbers_held(self, x: Tensor) -> int | None:
        """Count the numbers that a sample takes, or return None if x does not suit the encoding."""
        if x.ndim != 2 or not x.is_floating_point():
            return None
        if (features := x.shape[1]) not in self._sizes:
            self._sizes[features] = self._tried(x.new_zeros(1, features, dtype=torch.float32))
        return self._sizes[features]

    def _tried(self, sample: Tensor) -> int | None:
        try:
            once, twice = (self._values(x, Tensor.detach) for x in (sample, sample.repeat(2, 1)))
        except (RuntimeError, IndexError, TypeError):  # The model's own call will show the cause.
            return None
        if once[-1].shape != (1, self.width):
            return None
        return sum(two.numel() - one.numel() for one, two in zip(once, twice, strict=True))

    def signature(self) -> object:
        """Return what is equal for two records of the same steps on the same constants."""
        return [
            _mapped(lambda leaf: id(leaf) if isinstance(leaf, Tensor) else leaf, tuple(step))
            for step in self.steps
        ]


class Recorder:
    """Follows the placeholders that no layer has touched yet, and the constants that they meet."""

    def __init__(self, x: Tensor) -> None:
        self._steps: list[_Step] = []
        self._places = {id(x): (x, 0)}  # Each tensor is held, so that no id is reused.
        self._axes = {id(x): 2}  # Of the placeholders.

    def has(self, tensor: object) -> bool:
        """Return whether this is x, or the result of a step."""
        return id(tensor) in self._places

    def takes(self, function: object, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
        """Return whether a call involves nothing but x's encodings, constants and numbers."""
        if function not in OPERATIONS or "out" in options:
            return False
        if function is functional.linear and nn.Parameter in map(type, (*args, *options.values())):
            return False  # A frozen layer is still a layer.
        return all(map(self._is_fixed, _leaves((*args, *options.values()))))

    def _is_fixed(self, leaf: Any) -> bool:
        if type(leaf) is slice:
            return all(type(end) in (int, type(None)) for end in (leaf.start, leaf.stop, leaf.step))
        if type(leaf) not in (Tensor, nn.Parameter):
            return (
                leaf is None
                or leaf is ...
                or isinstance(leaf, int | float | torch.dtype | torch.device)
            )
        if leaf.requires_grad:
            return self.has(leaf)
        return leaf.layout == torch.strided and not leaf.is_complex()

    def record(
        self,
        function: Any,
        args: tuple[Any, ...],
        options: dict[str, Any],
        placeholder: Callable[[], Tensor],
    ) -> Any:
        """Note a call that it `takes`, and return a new `placeholder`, or a constant's result.
        Raise if the call might not treat each sample alone."""
        if any(id(leaf) in self._axes for leaf in _leaves((*args, *options.values()))):
            axes, result = self._axes_after(function, args, options), placeholder()
            self._axes[id(result)] = axes
        elif isinstance(result := function(*args, **options), tuple):  # The rows, from `unbind`.
            _require(args[1:] in ((), (0,)) and not options)
            return tuple(
                self._noted(row, torch.select, (args[0], 0, i), {}) for i, row in enumerate(result)
            )
        return self._noted(result, function, args, options)

    def _noted(self, result: Tensor, function: Any, args: Any, options: Any) -> Tensor:
        def marked(leaf: Any) -> Any:
            return _Earlier(self._places[id(leaf)][1]) if self.has(leaf) else leaf

        self._steps.append(_Step(function, _mapped(marked, args), _mapped(marked, options)))
        self._places[id(result)] = result, len(self._steps)
        return result

    def _axes_after(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> int:
        first, *rest = args
        if function in _ELEMENTWISE:
            (axes,) = {self._axes[id(one)] for one in args if id(one) in self._axes}
            fixed = [one for one in args if isinstance(one, Tensor) and id(one) not in self._axes]
            _require(all(one.ndim < axes or (one.ndim == axes and len(one) == 1) for one in fixed))
            _require(not options)
            return axes
        if function in _JOINS or function is torch.stack:
            (axes,) = {self._axes[id(one)] for one in first}
        else:
            axes = self._axes[id(first)]
        if function in _PRODUCTS:
            _require(not options and not any(id(one) in self._axes for one in rest))
            _require(
                axes > 1 and rest[0].ndim == 2 and all(b is None or b.ndim < 2 for b in rest[1:])
            )
            return axes
        if function is Tensor.__getitem__:
            index = rest[0] if type(rest[0]) is tuple else (rest[0],)
            _require(all(type(i) in (int, slice, type(None), type(...)) for i in index))
            used = sum(type(i) in (int, slice) for i in index)
            _require(index[0] == slice(None) or (index[0] is ... and used < axes))
            return axes + index.count(None) - sum(type(i) is int for i in index)
        _require(function in _ON_DATA)
        (axis,) = *rest, *options.values()
        axes += function is torch.stack or function in _UNSQUEEZES
        _require(type(axis) is int and axis % axes > 0 and "end_dim" not in options)
        return axis % axes + 1 if function in _FLATTENS else axes

    def encoding(self, result: Tensor, width: int) -> Encoding | None:
        """Return the steps that lead to a first layer's input, or None if that is x itself."""
        _require(self._axes[id(result)] == 2)
        place = self._places[id(result)][1]
        return Encoding(self._steps[:place], width) if place else None


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("This is no fixed encoding.")
