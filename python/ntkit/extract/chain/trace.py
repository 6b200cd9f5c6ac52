"""Finds the layers of a model that is a plain chain, such as `MLP` or a hand-written SIREN.

The model is called on a placeholder, an empty tensor, and every torch operation is intercepted.
Anything but a fixed encoding, a product with a parameter, a bias, a scalar factor or a known
activation ends the attempt before it runs, even a look at the placeholder's shape. So a chain that
is recognised is the same for every batch, treats each sample alone, and has the derivatives that
`backpropagate` assumes.
"""

import math
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ntkit.backend.portable import Layer
from ntkit.extract.chain.encoding import OPERATIONS, Encoding, Recorder
from ntkit.networks.activations import ACTIVATIONS
from ntkit.torch_internals import DispatchMode, base_of, gradient_hooks, script_witness


class Chain(NamedTuple):
    """Describes a model in which each parameter is used at most once."""

    layers: list[Layer]
    encoding: Encoding | None
    reshapes: bool  # It adds or drops an axis of length one.
    # If every layer is trainable, and all the model's parameters agree in these two.
    dtype: torch.dtype | None = None
    device: torch.device | None = None


def is_placeholder(x: Tensor) -> bool:
    """Return whether a module is being traced, and has not been given data."""
    return "ntkit_placeholder" in vars(x)


def mark_as_one_sample(placeholder: Tensor) -> None:
    """Say that the model takes one sample. An encoding counts axes as a batch has them, and so it
    is not recognised then."""
    vars(placeholder)["ntkit_one_sample"] = True


class _Unrecognised(Exception):
    pass


_Layers = tuple[Layer, ...]

# What a model may do with tensors other than the placeholder: transpose them, or ask what they are.
_HARMLESS = {
    *(Tensor.t, torch.t, Tensor.transpose, torch.transpose, Tensor.permute, torch.permute),
    *(getattr(Tensor, name).__get__ for name in ("T", "mT", "shape", "ndim", "dtype", "device")),
    *(Tensor.size, Tensor.dim, Tensor.__len__),
}

_WRAPS: dict[tuple[object, object], bool] = {
    **dict.fromkeys(
        [(Tensor.unsqueeze, 0), (torch.unsqueeze, 0), (Tensor.__getitem__, None)], True
    ),
    **dict.fromkeys([(Tensor.squeeze, 0), (torch.squeeze, 0), (Tensor.__getitem__, 0)], False),
}


def _is_wrap(func: Any, args: tuple[Any, ...], placeholders: Collection[int]) -> bool:
    is_short = len(args) == 2 and type(args[1]) in (int, type(None))
    return is_short and (func, args[1]) in _WRAPS and id(args[0]) in placeholders


class _Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.placeholders: dict[int, tuple[Tensor, _Layers]] = {}  # Each with the layers behind it.
        self.wrapped: set[int] = set()  # Those that have been given a leading axis of one.
        self.retired: list[Tensor] = []  # Held, so that no id is reused.
        self.refused = False  # Stays set even if the model catches the exception.
        self.is_in_a_call = False
        # It is no constant of the module, which may have been imported in inference mode.
        self._nothing = torch.empty(0, device="cpu")
        self.x = self.placeholder(())
        self.recorder = Recorder(self.x)
        self.sources = {id(self.x): self.x}  # For each placeholder, its first layer's input.

    def placeholder(self, layers: _Layers) -> Tensor:
        # A leaf that requires grad: code that bypasses this mode cannot change it in place.
        made = self._nothing.detach().requires_grad_()
        vars(made)["ntkit_placeholder"] = True
        self.placeholders[id(made)] = made, layers
        return made

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        try:
            self.is_in_a_call = True
            # With grad off this is a no_grad block or a custom Function, whose derivative differs.
            _expect(torch.is_grad_enabled())
            _expect(not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda"))
            options = dict(kwargs or {})
            if not _is_wrap(func, args, self.placeholders) and self.recorder.takes(
                func, args, options
            ):
                return self.recorder.record(func, args, options, self._encoded)
            if func in _HARMLESS and not is_placeholder(args[0]):
                return func(*args, **options)
            return self._apply(func, args, options)
        except Exception:
            self.refused = True
            raise _Unrecognised from None
        finally:
            self.is_in_a_call = False

    def is_data(self, value: object) -> bool:
        """Return whether a further result of the model is sure to depend on no parameter."""
        return value is None or self.recorder.has(value)

    def _encoded(self) -> Tensor:
        made = self.placeholder(())
        self.sources[id(made)] = made
        return made

    def _apply(self, func: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
        if _is_wrap(func, args, self.placeholders):
            return self._wrap(args[0], _WRAPS[func, args[1]])
        if func is Tensor.requires_grad_:  # SIREN's own code asks that of a copy of x.
            _expect(
                args[0] is not self.x and is_placeholder(args[0]) and self.recorder.has(args[0])
            )
            return args[0]
        rule, in_place = _RULES[func]
        in_place |= options.pop("inplace", False)
        if rule in (_scale, _add_bias) and id(args[0]) not in self.placeholders and not in_place:
            args = args[::-1]
        placeholder, layers = self.placeholders[id(args[0])]
        # A computed factor would not follow its source.
        _expect(
            rule is not _scale or not any(map(self.recorder.has, (*args[1:], *options.values())))
        )
        layers = rule(layers, *args[1:], **options)
        if not in_place:
            if rule is _squeeze:
                self._retire(placeholder)
            made = self.placeholder(layers)
            self.sources[id(made)] = self.sources[id(placeholder)]
            self.wrapped.update([id(made)] if id(placeholder) in self.wrapped else [])
            return made
        self.placeholders[id(placeholder)] = placeholder, layers
        return placeholder

    def _retire(self, placeholder: Tensor) -> _Layers:
        """End the use of a tensor that now has a view, since a write to one would change both."""
        self.retired.append(placeholder)
        return self.placeholders.pop(id(placeholder))[1]

    def _wrap(self, placeholder: Tensor, wraps: bool) -> Tensor:
        """Add the leading axis that a function of one sample adds first, or take it off again."""
        layers = self._retire(placeholder)
        _expect((id(placeholder) in self.wrapped) != wraps and (not wraps or not layers))
        made = self.placeholder(layers)
        self.sources[id(made)] = self.sources[id(placeholder)]
        self.wrapped.update([id(made)] if wraps else [])
        return made


class _NothingUnseen(DispatchMode):
    """Ends the trace at an operation that bypasses it, as those of TorchScript and of C++ do. One
    of them could write something of the batch into a tensor that passes for a constant."""

    def __init__(self, trace: _Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._trace.is_in_a_call:
            self._trace.refused = True
            raise _Unrecognised
        return func(*args, **kwargs or {})


def trace_chain(model: Callable[..., Any], is_opaque: bool) -> Chain | None:
    """A model `is_opaque` if its code has not been read, and so may call anything."""
    # A script can read a placeholder's shape or dtype, which is no operation that a mode sees.
    trace, ran_a_script = _Trace(), script_witness() if is_opaque else lambda: False
    try:
        with _NothingUnseen(trace) if is_opaque else nullcontext(), trace:
            output = model(trace.x)
    except Exception:  # A real error comes again, with its cause, when the model meets real data.
        return None
    if ran_a_script():
        return None
    if isinstance(output, tuple) and output and all(map(trace.is_data, output[1:])):
        output = output[0]
    if trace.refused or id(output) not in trace.placeholders or id(output) in trace.wrapped:
        return None
    layers = trace.placeholders[id(output)][1]
    try:
        source, first = trace.sources[id(output)], layers[0]
        encoding = trace.recorder.encoding(source, first.fan_in, first.weight.dtype)
    except (IndexError, ValueError):  # There is no layer, or its input is no matrix.
        return None
    if encoding and "ntkit_one_sample" in vars(trace.x):
        return None
    return Chain(list(layers), encoding, bool(trace.retired))


def _expect(condition: bool) -> None:
    if not condition:
        raise _Unrecognised


# Each rule takes the layers so far and the operation's other arguments, and gives the new layers.


def _linear(layers: _Layers, weight: Tensor, bias: Tensor | None = None) -> _Layers:
    layers = _product(layers, weight, flipped=False)
    return layers if bias is None else _add_bias(layers, bias)


def _matmul(layers: _Layers, matrix: Tensor) -> _Layers:
    return _product(layers, matrix, flipped=True)


def _product(layers: _Layers, matrix: Tensor, flipped: bool) -> _Layers:
    fan_out, fan_in = matrix.shape[::-1] if flipped else matrix.shape
    _expect(not layers or (layers[-1].activation is not None and layers[-1].fan_out == fan_in))
    if type(matrix) is not nn.Parameter:  # Then it must be one's transpose.
        base, node = base_of(matrix), matrix.grad_fn
        _expect(type(base) is nn.Parameter and not gradient_hooks(matrix))
        assert base is not None
        _expect(matrix.shape == base.shape[::-1] and matrix.stride() == base.stride()[::-1])
        if base.requires_grad:
            assert node is not None
            _expect(node.name() in ("TBackward0", "TransposeBackward0", "PermuteBackward0"))
            _expect(getattr(node.next_functions[0][0], "variable", None) is base)
        matrix, flipped = base, not flipped
    _expect(matrix.layout == torch.strided and fan_in > 0 and fan_out > 0)
    return (*layers, Layer(matrix, flipped, fan_in, fan_out))


def _add_bias(layers: _Layers, bias: Tensor) -> _Layers:
    last = layers[-1]
    _expect(last.bias is None and last.s is None and last.activation is None)
    _expect(type(bias) is nn.Parameter and bias.shape == (last.fan_out,))
    return (*layers[:-1], Layer(*last[:4], bias))


def _scale(layers: _Layers, s: float | Tensor) -> _Layers:
    last = layers[-1]
    if isinstance(s, Tensor):  # A constant that is kept as a buffer.
        _expect(s.ndim == 0 and not s.requires_grad and not s.is_complex() and not s.is_meta)
    else:
        _expect(isinstance(s, int | float) and math.isfinite(s))
        s = float(s)
    _expect(last.s is None and last.activation is None)
    return (*layers[:-1], Layer(*last[:5], s))  # type: ignore[arg-type]  # See _with_numbers.


def _activation(name: str) -> Callable[[_Layers], _Layers]:
    def rule(layers: _Layers) -> _Layers:
        _expect(layers[-1].activation is None)
        return (*layers[:-1], Layer(*layers[-1][:6], name))

    return rule


def _squeeze(layers: _Layers, dim: int) -> _Layers:
    _expect(dim == -1 and layers[-1].activation is None)  # (N, 1) and (N,) have one kernel.
    return layers


def _dropout(layers: _Layers, p: float = 0.5, training: bool = True) -> _Layers:
    _expect(p == 0 or not training)
    return layers


def _spellings(name: str) -> dict[object, bool]:
    """Return each way to call the operation, and whether it works in place."""
    forms = {name: False, f"__{name}__": False, f"{name}_": True, f"__i{name}__": True}
    if name in ("add", "mul"):
        forms[f"__r{name}__"] = False
    return {
        getattr(owner, form): in_place
        for owner in (torch, Tensor)
        for form, in_place in forms.items()
        if hasattr(owner, form)
    }


_BY_NAME: dict[str, Callable[..., _Layers]] = {
    "matmul": _matmul,
    "mm": _matmul,
    "add": _add_bias,
    "mul": _scale,
    "squeeze": _squeeze,
    **{name: _activation(name) for name in ("sin", "cos", "relu", "tanh")},
}
_RULES: dict[object, tuple[Callable[..., _Layers], bool]] = {
    functional.linear: (_linear, False),
    functional.dropout: (_dropout, True),  # When it is off, it returns its very input.
    functional.relu: (_activation("relu"), False),
    **{activation.value: (_activation(name), False) for name, activation in ACTIVATIONS.items()},
    **{
        function: (rule, in_place)
        for name, rule in _BY_NAME.items()
        for function, in_place in _spellings(name).items()
    },
}
# A model may call these and still have a snapshot: the trace sees all that they do.
TRACEABLE = {*map(id, (*_RULES, *_HARMLESS, *OPERATIONS, torch.squeeze, ACTIVATIONS))}
