"""Decides whether a model is a plain chain, and remembers that until the model changes."""

import gc
import math
import weakref
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ntkit.arrays import on_host
from ntkit.extract.chain.snapshot import Opaque, Snapshot
from ntkit.extract.chain.trace import TRACEABLE, Chain, trace_chain
from ntkit.extract.closures import modules_in
from ntkit.extract.modules import Changes
from ntkit.extract.randomness import python_random_state
from ntkit.extract.sandbox import Sandbox, shielded
from ntkit.full_precision import ordinary_torch
from ntkit.torch_internals import (
    forward_hooks,
    gradient_hooks,
    has_backward_hooks,
    is_compiled,
    require_essentials,
)

FUNCTIONS = (FunctionType, MethodType)  # Beside modules, these may be chains.
# The last opaque chain that proved repeatable: in a training loop, this saves proving it again.
_LAST_SIGNATURE: list[tuple[object, ...]] = []


class _Memory(NamedTuple):
    """Holds what is known of a model, for as long as it lives and its snapshot holds."""

    model: "weakref.ref[Any]"
    snapshot: Snapshot | None  # None if the model is opaque.
    chain: Chain | None


class _Memories(dict[int, _Memory]):
    """Holds them by the model's id, until the next full garbage collection.

    A snapshot holds a model's own dicts, and so whatever is put there later, such as a trainer that
    refers to the model. Were this table reachable, that model could never be freed.
    """

    _latest: "weakref.ref[_Memories] | None" = None
    _itself: "_Memories"

    @classmethod
    def current(cls) -> "_Memories":
        if cls._latest is None or (table := cls._latest()) is None:
            table = cls()
            table._itself, cls._latest = table, weakref.ref(table)
            gc.collect(1)  # That moves it to the oldest generation, which is seldom collected.
        return table


def recognise_chain(model: nn.Module) -> Chain | None:
    """Return the chain that a module is, if it is one."""
    if _has_global_hooks():
        return None
    memory = _memory_of(model)
    return _with_numbers(memory.chain) if memory.snapshot else _recognise_opaque(model)


def known_chain(model: object) -> Chain | None:
    """Return the chain that a module or a function is, if its code is simple enough for a
    `Snapshot`. Such code has no side effects, and is traced again only after a change."""
    if not isinstance(model, (nn.Module, *FUNCTIONS)) or _has_global_hooks():
        return None
    return _with_numbers(_memory_of(model).chain)


def is_still(model: object, chain: Chain) -> bool:
    """Return whether the model is the chain that it was, apart from its tensors' values."""
    now = recognise_chain(model) if isinstance(model, nn.Module) else known_chain(model)
    return now is not None and _steps_of(now) == _steps_of(chain)


def _has_global_hooks() -> bool:
    return not all(map(Sandbox.is_own_hook, forward_hooks())) or has_backward_hooks(())


def _memory_of(model: Any) -> _Memory:
    known = _Memories.current()
    memory = known.get(id(model))
    if memory is None or (memory.snapshot is not None and not memory.snapshot.holds()):
        require_essentials()
        snapshot: Snapshot | None
        try:
            snapshot = Snapshot(model, TRACEABLE)
            chain = _recognise_simple(model, snapshot)
        except (Opaque, RecursionError):
            snapshot = chain = None
        memory = _Memory(weakref.ref(model, partial(known.pop, id(model))), snapshot, chain)
        # An opaque function is not traced, so its route and its bits would depend on its past.
        if snapshot is None and not isinstance(model, nn.Module):
            known.pop(id(model), None)
        else:
            known[id(model)] = memory
    return memory


def _recognise_simple(model: Any, snapshot: Snapshot) -> Chain | None:
    is_module, changes = isinstance(model, nn.Module), Changes()
    modules = [model] * is_module + snapshot.modules
    own = [tensor for tensor in snapshot.tensors if isinstance(tensor, nn.Parameter)]
    if not (own and _are_eager(modules)):
        return None

    def traced() -> Chain | None:
        if modules:
            changes.begin(modules)
        chain = trace_chain(model, is_opaque=False)
        if not snapshot.holds():  # A list can still grow, by `+=` on a local name for it.
            raise Opaque
        return chain

    with ordinary_torch(own[0].device):
        chain = shielded(traced, changes.undo)
    # A parameter has a name only if one of these holds it.
    holders = [model] if is_module else modules_in(model).values()
    if not (chain and _is_sound(chain, (t for holder in holders for t in holder.parameters()))):
        return None
    kinds = {(tensor.dtype, tensor.device) for tensor in own}
    if len(kinds) == 1 and all(tensor.requires_grad for tensor in _parameters_of(chain)):
        return chain._replace(dtype=own[0].dtype, device=own[0].device)
    return chain


def _recognise_opaque(model: nn.Module) -> Chain | None:
    modules, own, changes = list(model.modules()), list(model.parameters()), Changes()

    def traced() -> Chain | None:
        changes.begin(modules)  # The trace lets nothing write to a tensor.
        chain = _with_numbers(trace_chain(model, is_opaque=True))
        if chain is None or not _is_sound(chain, own):
            return None
        if (signature := _signature(model, chain)) != _LAST_SIGNATURE:
            # A counter or a private generator would show as a difference between two traces.
            drawn = python_random_state()
            again = _with_numbers(trace_chain(model, is_opaque=True))
            if not again or signature != _signature(model, again) or drawn != python_random_state():
                return None
            _LAST_SIGNATURE[:] = signature
            # It may have lost what made it opaque, such as a hook.
            _Memories.current().pop(id(model), None)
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
    return [(id(model), model.training), *_steps_of(chain)]


def _steps_of(chain: Chain) -> list[tuple[object, ...]]:
    steps = [(id(w), flipped, id(bias), *rest) for w, flipped, _, _, bias, *rest in chain.layers]
    return [(chain.encoding and chain.encoding.signature(),), *steps]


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
