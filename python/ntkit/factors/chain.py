"""Recognises a module that is a plain chain of layers, such as `MLP` or a hand-written SIREN.

The module is called on a stand-in that holds no data and records what is done to it. Anything
but a product with a parameter, a bias, a scalar factor or a known activation ends the attempt,
even a look at the stand-in's shape. So a chain that is recognised is the same for every batch,
treats each sample alone, and has the derivatives that the sweep assumes.
"""

import math
import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import module as all_modules

from ntkit.networks.activations import ACTIVATIONS


class Layer(NamedTuple):
    """`activation(s * (x Wᵀ + bias))`. The last layer has no activation."""

    weight: Tensor
    flipped: bool  # The parameter holds Wᵀ.
    fan_in: int
    fan_out: int
    bias: Tensor | None = None
    s: float | None = None
    activation: str | None = None

    @property
    def frequency(self) -> float:
        return 1.0 if self.s is None else self.s


# The last chain's signature: in a training loop it saves tracing twice.
_LAST_SIGNATURE: list[tuple[object, ...]] = []


def recognise_chain(
    model: nn.Module, modules: Iterable[nn.Module], own: Collection[int]
) -> list[Layer] | None:
    """The layers, if the model is a chain in which each of the parameters with ids in `own` is
    used at most once. This runs the model's code, whose side effects are the caller's to undo."""
    if _is_observed(modules):
        return None
    layers = _trace(model)
    if not layers or layers[-1].activation is not None or layers[-1].s is not None:
        return None
    used = [t for layer in layers for t in (layer.weight, layer.bias) if t is not None]
    ids = [id(tensor) for tensor in used]
    if len(set(ids)) < len(ids) or not all(key in own for key in ids):
        return None
    if any(t._backward_hooks or not t.is_floating_point() for t in used):
        return None
    # Python's own random numbers, or a counter, would show as a difference.
    signature = _signature(layers)
    if signature != _LAST_SIGNATURE and signature != _signature(_trace(model) or []):
        return None
    _LAST_SIGNATURE[:] = signature
    return layers


def _is_observed(modules: Iterable[nn.Module]) -> bool:
    """A hook expects real tensors, and a compiler would try to compile the stand-in."""
    if all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
        return True
    return any(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._compiled_call_impl is not None
        or "_orig_mod" in module._modules
        for module in modules
    )


def _signature(layers: list[Layer]) -> list[tuple[object, ...]]:
    return [(id(w), flipped, id(bias), *rest) for w, flipped, _, _, bias, *rest in layers]


class _Unrecognised(Exception):
    pass


class _Trace:
    current: ClassVar["_Trace | None"] = None  # One at a time, under the callers' MODEL_LOCK.

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.refused = False  # Stays set even if the model catches the exception.


class _StandIn(Tensor):
    layers: tuple[Layer, ...]
    made_in: _Trace

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        state = _Trace.current
        if state is None or state.thread != threading.get_ident():
            # The model kept a stand-in, which is from now on an empty tensor.
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        try:
            stand_in = next(a for a in args if type(a) is _StandIn)
            _expect(stand_in.made_in is state)
            # With grad off this is a no_grad block or a custom Function, whose derivative differs.
            _expect(torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"))
            _expect(not torch.is_autocast_enabled("cuda"))
            rule, in_place = _RULES[func]
            if rule in (_scale, _add_bias) and args[0] is not stand_in:
                _expect(not in_place)
                args = args[::-1]
            _expect(args[0] is stand_in)
            options = dict(kwargs or {})
            in_place |= options.pop("inplace", False)
            layers = rule(stand_in.layers, *args[1:], **options)
        except Exception:
            state.refused = True
            raise _Unrecognised from None
        if not in_place:
            return _stand_in(layers, state)
        stand_in.layers = layers
        return stand_in


_NOTHING = torch.empty(0, device="cpu")


def _stand_in(layers: tuple[Layer, ...], state: _Trace) -> _StandIn:
    # A leaf that requires grad: code that bypasses __torch_function__ cannot change it in place.
    made = Tensor._make_subclass(_StandIn, _NOTHING, True)
    made.layers, made.made_in = layers, state
    return made


def _trace(model: nn.Module) -> list[Layer] | None:
    outer, state = _Trace.current, _Trace()
    _Trace.current = state
    try:
        output = model(_stand_in((), state))
    except Exception:  # A real error comes again, with its cause, when the model meets real data.
        return None
    finally:
        _Trace.current = outer
    if isinstance(output, tuple) and output:
        output = output[0]
    recognised = type(output) is _StandIn and output.made_in is state and not state.refused
    return list(output.layers) if recognised else None


def _expect(condition: bool) -> None:
    if not condition:
        raise _Unrecognised


# Each rule takes the layers so far and the operation's other arguments, and gives the new layers.
_Layers = tuple[Layer, ...]


def _linear(layers: _Layers, weight: Tensor, bias: Tensor | None = None) -> _Layers:
    layers = _product(layers, weight, flipped=False)
    return layers if bias is None else _add_bias(layers, bias)


def _matmul(layers: _Layers, matrix: Tensor) -> _Layers:
    return _product(layers, matrix, flipped=True)


def _product(layers: _Layers, matrix: Tensor, flipped: bool) -> _Layers:
    fan_out, fan_in = matrix.shape[::-1] if flipped else matrix.shape
    _expect(not layers or (layers[-1].activation is not None and layers[-1].fan_out == fan_in))
    if type(matrix) is not nn.Parameter:  # Then it must be one's transpose.
        base, node = matrix._base, matrix.grad_fn
        _expect(type(base) is nn.Parameter and not matrix._backward_hooks)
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
    return (*layers[:-1], last._replace(bias=bias))


def _scale(layers: _Layers, s: float) -> _Layers:
    last = layers[-1]
    _expect(isinstance(s, int | float) and math.isfinite(s))
    _expect(last.s is None and last.activation is None)
    return (*layers[:-1], last._replace(s=float(s)))


def _activation(name: str) -> Callable[[_Layers], _Layers]:
    def rule(layers: _Layers) -> _Layers:
        _expect(layers[-1].activation is None)
        return (*layers[:-1], layers[-1]._replace(activation=name))

    return rule


def _dropout(layers: _Layers, p: float = 0.5, training: bool = True) -> _Layers:
    _expect(p == 0 or not training)
    return layers


def _spellings(name: str) -> dict[object, bool]:
    """Each way to call the operation, and whether it works in place."""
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
