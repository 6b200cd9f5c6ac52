"""Recognises a module that is a plain chain of layers, such as `MLP` or a hand-written SIREN.

The module is called on a placeholder, an empty tensor, and every torch operation is intercepted.
Anything but a product with a parameter, a bias, a scalar factor or a known activation ends the
attempt before it runs, even a look at the placeholder's shape. So a chain that is recognised is the
same for every batch, treats each sample alone, and has the derivatives that `backpropagate`
assumes.
"""

import math
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ntkit.arrays import on_host
from ntkit.backend.portable import Layer
from ntkit.extract.chain.snapshot import Opaque, Snapshot
from ntkit.extract.modules import Changes
from ntkit.extract.randomness import python_random_state
from ntkit.extract.sandbox import Sandbox, shielded
from ntkit.full_precision import ordinary_torch
from ntkit.networks.activations import ACTIVATIONS
from ntkit.torch_internals import (
    base_of,
    forward_hooks,
    gradient_hooks,
    has_backward_hooks,
    is_compiled,
    require_essentials,
)

# The last opaque chain that proved repeatable: in a training loop, this saves proving it again.
_LAST_SIGNATURE: list[tuple[object, ...]] = []


class Chain(NamedTuple):
    """Describes a model in which each parameter is used at most once."""

    layers: list[Layer]
    # If every layer is trainable, and all the model's parameters agree in these two.
    dtype: torch.dtype | None = None
    device: torch.device | None = None


class _Memory(NamedTuple):
    """Holds what is known of a model, for as long as it lives and its snapshot holds."""

    model: "weakref.ref[Any]"
    snapshot: Snapshot | None  # None if the model is opaque.
    chain: Chain | None


_KNOWN: dict[int, _Memory] = {}  # By the model's id.


def recognise_chain(model: nn.Module) -> Chain | None:
    """Return the chain that a module is, if it is one."""
    if _has_global_hooks():
        return None
    memory = _memory_of(model)
    return _with_numbers(memory.chain) if memory.snapshot else _recognise_opaque(model)


def known_chain(model: object) -> Chain | None:
    """Return the chain that a module or a function is, if its code is simple enough for a
    `Snapshot`. Such code has no side effects, and is traced again only after a change."""
    if not isinstance(model, nn.Module | FunctionType | MethodType) or _has_global_hooks():
        return None
    return _with_numbers(_memory_of(model).chain)


def _has_global_hooks() -> bool:
    return not all(map(Sandbox.is_own_hook, forward_hooks())) or has_backward_hooks(())


def _memory_of(model: Any) -> _Memory:
    memory = _KNOWN.get(id(model))
    if memory is None or (memory.snapshot is not None and not memory.snapshot.holds()):
        require_essentials()
        try:
            snapshot = Snapshot(model, _TRUSTED)
        except (Opaque, RecursionError):
            snapshot = None
        chain = snapshot and _recognise_simple(model, snapshot)
        memory = _Memory(weakref.ref(model, partial(_KNOWN.pop, id(model))), snapshot, chain)
        _KNOWN[id(model)] = memory
    return memory


def _recognise_simple(model: Any, snapshot: Snapshot) -> Chain | None:
    is_module = isinstance(model, nn.Module)
    own = [tensor for tensor in snapshot.tensors if isinstance(tensor, nn.Parameter)]
    if not own or not _are_eager([model] * is_module + snapshot.modules):
        return None
    with ordinary_torch(own[0].device):
        chain = shielded(partial(_trace, model))
    if not (chain and _is_sound(chain, model.parameters() if is_module else own)):
        return None
    kinds = {(tensor.dtype, tensor.device) for tensor in own}
    if len(kinds) == 1 and all(tensor.requires_grad for tensor in _parameters_of(chain)):
        return chain._replace(dtype=own[0].dtype, device=own[0].device)
    return chain


def _recognise_opaque(model: nn.Module) -> Chain | None:
    modules, own, changes = list(model.modules()), list(model.parameters()), Changes()

    def traced() -> Chain | None:
        changes.begin(modules)  # The trace lets nothing write to a tensor.
        chain = _with_numbers(_trace(model))
        if chain is None or not _is_sound(chain, own):
            return None
        if (signature := _signature(model, chain)) != _LAST_SIGNATURE:
            # A counter or a private generator would show as a difference between two traces.
            drawn, again = python_random_state(), _with_numbers(_trace(model))
            if not again or signature != _signature(model, again) or drawn != python_random_state():
                return None
            _LAST_SIGNATURE[:] = signature
        return chain

    if not _are_eager(modules):
        return None
    with ordinary_torch(own[0].device):
        return shielded(traced, changes.undo)


def _are_eager(modules: list[nn.Module]) -> bool:
    """A hook expects real tensors, and a compiler would try to compile the placeholder."""
    return not has_backward_hooks(modules) and not any(
        isinstance(module, torch.jit.ScriptModule) or forward_hooks(module) or is_compiled(module)
        for module in modules
    )


def _parameters_of(chain: Chain) -> list[Tensor]:
    return [t for layer in chain.layers for t in (layer.weight, layer.bias) if t is not None]


def _is_sound(chain: Chain, own: Iterable[Tensor]) -> bool:
    """Return whether the chain ends in a linear layer, and uses only `own`, each at most once."""
    used, last = _parameters_of(chain), chain.layers[-1]
    return (
        last.activation is None
        and last.s is None
        and len(set(map(id, used)) & set(map(id, own))) == len(used)
        and not any(gradient_hooks(t) or not t.is_floating_point() for t in used)
    )


def _signature(model: nn.Module, chain: Chain) -> list[tuple[object, ...]]:
    steps = [(id(w), flipped, id(bias), *rest) for w, flipped, _, _, bias, *rest in chain.layers]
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


def _trace(model: Callable[..., Any]) -> Chain | None:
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
    layers = trace.placeholders[id(output)][1]
    return Chain(list(layers)) if layers else None


def _with_numbers(chain: Chain | None) -> Chain | None:
    """Read the factors that are kept as tensors, all in one wait for their device."""
    if chain is None:
        return None
    factors: list[Any] = [layer.s for layer in chain.layers]
    if not (tensors := [s for s in factors if s is not None and type(s) is not float]):
        return chain
    read = iter(on_host(tensors))
    plain = [
        layer._replace(s=float(next(read))) if isinstance(layer.s, Tensor) else layer
        for layer in chain.layers
    ]
    is_finite = all(math.isfinite(layer.frequency) for layer in plain)
    return chain._replace(layers=plain) if is_finite else None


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
_TRUSTED = {*map(id, (*_RULES, *_HARMLESS, *(function for function, _ in _WRAPS), ACTIVATIONS))}
