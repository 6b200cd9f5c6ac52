"""Recognises a module that is a plain chain of layers, such as `MLP` or a hand-written SIREN.

The module is called on a placeholder, an empty tensor, and every torch operation is intercepted.
Anything but a product with a parameter, a bias, a scalar factor or a known activation ends the
attempt before it runs, even a look at the placeholder's shape. So a chain that is recognised is the
same for every batch, treats each sample alone, and has the derivatives that `backpropagate`
assumes.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ntkit.arrays import on_host
from ntkit.backend.portable import Layer
from ntkit.extract.modules import Changes, are_stateless
from ntkit.extract.randomness import python_random_state
from ntkit.extract.sandbox import Sandbox
from ntkit.networks.activations import ACTIVATIONS
from ntkit.networks.mlp import MLP
from ntkit.torch_internals import (
    base_of,
    forward_hooks,
    gradient_hooks,
    has_backward_hooks,
    is_compiled,
)

# The last chain that proved repeatable: in a training loop, this saves proving it again.
_LAST_SIGNATURE: list[tuple[object, ...]] = []


def recognise_chain(model: nn.Module, own: Collection[int], changes: Changes) -> list[Layer] | None:
    """Return the layers, if the model is a chain in which each of the parameters with ids in `own`
    is used at most once. The caller must undo the `changes` that tracing makes to it."""
    # A hook expects real tensors, and a compiler would try to compile the placeholder.
    foreign = not all(map(Sandbox.is_own_hook, forward_hooks()))
    modules = list(model.modules())
    if foreign or not ((stateless := are_stateless(modules)) or all(map(_is_eager, modules))):
        return None
    if has_backward_hooks(modules):
        return None
    if not stateless:
        changes.begin(modules)  # The trace lets nothing write to a tensor.
    layers = _layers_of(model) if stateless and type(model) is MLP else _trace(model)
    if not layers or layers[-1].activation is not None or layers[-1].s is not None:
        return None
    used = [t for layer in layers for t in (layer.weight, layer.bias) if t is not None]
    ids = [id(tensor) for tensor in used]
    if len(set(ids)) < len(ids) or not all(key in own for key in ids):
        return None
    if any(gradient_hooks(t) or not t.is_floating_point() for t in used):
        return None
    if not stateless and (signature := _signature(model, layers)) != _LAST_SIGNATURE:
        # A counter or a private generator would show as a difference between two traces.
        drawn = python_random_state()
        if signature != _signature(model, _trace(model) or []) or drawn != python_random_state():
            return None
        _LAST_SIGNATURE[:] = signature
    return layers


def _is_eager(module: nn.Module) -> bool:
    scripted = isinstance(module, torch.jit.ScriptModule)
    return not (scripted or forward_hooks(module) or is_compiled(module))


def _layers_of(model: MLP) -> list[Layer] | None:
    """Give what `_trace` would, in a tenth of the time, which a call at N = 256 notices."""
    layers: _Layers = ()
    try:
        for linear in model.layers:
            _expect(type(linear) is nn.Linear and model.activation in ACTIVATIONS)
            layers = _activation(model.activation)(_scale(layers, model.s)) if layers else ()
            layers = _linear(layers, linear.weight, linear.bias)  # type: ignore[arg-type]
    except Exception:  # Someone has rebuilt it.
        return None
    return _with_numbers(layers)


def _signature(model: nn.Module, layers: list[Layer]) -> list[tuple[object, ...]]:
    steps = [(id(w), flipped, id(bias), *rest) for w, flipped, _, _, bias, *rest in layers]
    return [(id(model), model.training), *steps]


def is_placeholder(x: Tensor) -> bool:
    """Return whether a module is being traced, and has not been given data."""
    return "ntkit_placeholder" in vars(x)


class _Unrecognised(Exception):
    pass


_Layers = tuple[Layer, ...]
_NOTHING = torch.empty(0, device="cpu")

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


class _Trace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.placeholders: dict[int, tuple[Tensor, _Layers]] = {}  # Each with the layers behind it.
        self.wrapped: set[int] = set()  # Those that have been given a leading axis of one.
        self.retired: list[Tensor] = []  # Held, so that no id is reused.
        self.refused = False  # Stays set even if the model catches the exception.

    def placeholder(self, layers: _Layers) -> Tensor:
        # A leaf that requires grad: code that bypasses this mode cannot change it in place.
        made = _NOTHING.detach().requires_grad_()
        vars(made)["ntkit_placeholder"] = True
        self.placeholders[id(made)] = made, layers
        return made

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        try:
            # With grad off this is a no_grad block or a custom Function, whose derivative differs.
            _expect(torch.is_grad_enabled())
            if func in _HARMLESS and not is_placeholder(args[0]):
                return func(*args, **(kwargs or {}))
            return self._apply(func, args, dict(kwargs or {}))
        except Exception:
            self.refused = True
            raise _Unrecognised from None

    def _apply(self, func: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
        _expect(not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda"))
        if len(args) == 2 and type(args[1]) in (int, type(None)) and (func, args[1]) in _WRAPS:
            return self._wrap(args[0], _WRAPS[func, args[1]])
        rule, in_place = _RULES[func]
        in_place |= options.pop("inplace", False)
        if rule in (_scale, _add_bias) and id(args[0]) not in self.placeholders and not in_place:
            args = args[::-1]
        placeholder, layers = self.placeholders[id(args[0])]
        layers = rule(layers, *args[1:], **options)
        if not in_place:
            if rule is _squeeze:
                self._retire(placeholder)
            made = self.placeholder(layers)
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
        self.wrapped.update([id(made)] if wraps else [])
        return made


def _trace(model: nn.Module) -> list[Layer] | None:
    trace = _Trace()
    x = trace.placeholder(())
    try:
        with trace:
            output = model(x)
    except Exception:  # A real error comes again, with its cause, when the model meets real data.
        return None
    if isinstance(output, tuple) and output and all(o is x or o is None for o in output[1:]):
        output = output[0]
    if trace.refused or id(output) not in trace.placeholders or id(output) in trace.wrapped:
        return None
    return _with_numbers(trace.placeholders[id(output)][1])


def _with_numbers(layers: _Layers) -> list[Layer] | None:
    """Read the factors that are kept as tensors, all in one wait for their device."""
    factors: list[Any] = [layer.s for layer in layers]
    read = iter(on_host([s for s in factors if isinstance(s, Tensor)]))
    plain = [
        layer._replace(s=float(next(read))) if isinstance(layer.s, Tensor) else layer
        for layer in layers
    ]
    return plain if all(math.isfinite(layer.frequency) for layer in plain) else None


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
        _expect(isinstance(s, int | float))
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
