"""Decides which parameters count, and what they are called."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from torch import Tensor, nn

from ntkit.errors import NTKTypeError, NTKValueError, warn
from ntkit.extract.closures import modules_in
from ntkit.jacobian.parts import Part
from ntkit.jacobian.protocol import Held, Parameter
from ntkit.torch_internals import tables_of

Params: TypeAlias = Tensor | Iterable[Tensor] | Mapping[str, Tensor] | None

# What a parameter's name adds to its layer's.
_OWN_PART = re.compile(r"\.(weight(_[gv]|_orig)?|bias|parametrizations\.\w+\.original\d*)$")


@functools.lru_cache(maxsize=4096)
def _layer_of(name: str) -> str:
    return _OWN_PART.sub("", name)


class Found(NamedTuple):
    """Holds what a route has found for one of the user's parameters."""

    tensor: Tensor
    parts: tuple[Part, ...]
    explicit: bool = False  # No factored form was found for it.


class _Offer(NamedTuple):
    """Holds a module's tensors by name. They are adopted together, once the model uses any."""

    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]


def _named_tensors(root: nn.Module, prefix: str) -> _Offer:
    """This is `named_parameters` and `named_buffers` in one walk, which every call would notice."""
    found, seen = _Offer({}, {}), set()
    for path, module in root.named_modules(prefix=prefix):
        for named, table in zip(found, tables_of(module), strict=False):
            for name, tensor in table.items():
                if tensor is not None and id(tensor) not in seen:
                    seen.add(id(tensor))
                    named[f"{path}.{name}" if path else name] = tensor
    return found


class Selection:
    """Reads the `params` argument once, and keeps the names that it and the model's modules give.

    A function that refers to one module has that module's names. If it refers to several, each name
    starts with the variable that holds its module.
    """

    def __init__(self, model: object, params: Params) -> None:
        self._known: dict[int, tuple[str, Tensor]] = {}
        self._buffers: dict[int, tuple[str, Tensor]] = {}
        self._offers: dict[int, _Offer] = {}  # By the id of each tensor in them.
        self._prefixes: set[str] = set()  # Those of the modules that have parameters.
        self._chosen: set[int] | None = None
        self._warned: set[str] = set()
        # Whether the kernel joins autograd, so that more than its parameters may require grad.
        self.is_attached = False
        self.own: dict[str, Tensor] = {}  # The parameters of a model that is a module.
        if isinstance(model, nn.Module):
            self.own, buffers = _named_tensors(model, "")
            self._adopt(_Offer(self.own, buffers))
            self._prefixes.add("")
        else:
            modules = modules_in(model)
            several = sum(next(m.parameters(), None) is not None for m in modules.values()) > 1
            for variable, module in modules.items():
                self.offer(module, variable if several else "")
        if params is not None:
            self._choose(params)

    @property
    def chosen(self) -> dict[str, Tensor] | None:
        """The tensors that `params` gave, by name, if it was given."""
        return None if self._chosen is None else dict(self._known[key] for key in self._chosen)

    @property
    def warns_of_others(self) -> bool:
        """Whether a tensor that requires grad, and does not count, may be an oversight."""
        return self._chosen is None and not self.is_attached

    def includes(self, tensor: Tensor, trainable: bool) -> bool:
        if self._chosen is not None:
            return id(tensor) in self._chosen
        return trainable and isinstance(tensor, nn.Parameter)

    def offer(
        self,
        module: nn.Module,
        prefix: str | None = None,
        is_users: Callable[[Tensor], bool] = lambda tensor: True,
    ) -> None:
        """Make a module's names available. One that only running a function has shown has no
        `prefix`, and is called by its class unless it is the first."""
        if prefix is None:
            prefix = type(module).__name__ if self._prefixes else ""
            prefix += str(len(self._prefixes)) * (prefix in self._prefixes)

        old = self._offers.keys() | self._known.keys() | self._buffers.keys()
        offer = _Offer(
            *(
                {name: t for name, t in named.items() if id(t) not in old and is_users(t)}
                for named in _named_tensors(module, prefix)
            )
        )
        self._prefixes.update([prefix] if offer.parameters else [])
        self._offers |= {id(tensor): offer for table in offer for tensor in table.values()}

    def claims(self, tensor: Tensor) -> bool:
        """Return whether the tensor is a parameter or buffer that has a name, or can get one."""
        if offer := self._offers.get(id(tensor)):
            self._adopt(offer)
        return id(tensor) in self._known or id(tensor) in self._buffers

    def _adopt(self, offer: _Offer) -> None:
        for named, table in zip(offer, (self._known, self._buffers), strict=True):
            taken = {name for name, _ in table.values()}
            for name, tensor in named.items():
                self._offers.pop(id(tensor), None)
                if table is self._buffers or name not in taken:
                    table.setdefault(id(tensor), (name, tensor))

    def name(self, tensor: Tensor) -> str:
        """A parameter that nobody named is called by its position and shape."""
        self.claims(tensor)
        if id(tensor) not in self._known:
            shape = "×".join(map(str, tensor.shape)) or "scalar"
            self._known[id(tensor)] = f"parameter {len(self._known)} ({shape})", tensor
        return self._known[id(tensor)][0]

    def parameters(self) -> list[tuple[str, Tensor]]:
        return list(self._known.values())

    def buffers(self) -> list[tuple[str, Tensor]]:
        return list(self._buffers.values())

    def label(self, found: Sequence[Found], output: Tensor) -> Held:
        """Name each parameter and its layer: a weight, with any bias that shares its backprops."""
        names = [self.name(one.tensor) for one in found]
        layers = {
            id(part.backprops): _layer_of(name)
            for name, one in zip(names, found, strict=True)
            for part in one.parts
            if part.factored()
        }
        parameters = []
        for name, (tensor, (first, *_), _) in zip(names, found, strict=True):
            if (layer := _layer_of(name)) == name and not first.factored():
                layer = layers.get(id(first.backprops), layer)
            parameters.append(Parameter(tensor, name, layer, tuple(tensor.shape), first.size))
        coverage = self.coverage(names, [self.name(one.tensor) for one in found if one.explicit])
        parts = {name: one.parts for name, one in zip(names, found, strict=True)}
        return Held(output, tuple(parameters), coverage, parts)

    def coverage(self, used: Collection[str], explicit: Collection[str]) -> dict[str, str]:
        ways = dict.fromkeys(used, "fused") | dict.fromkeys(explicit, "explicit")
        return {
            name: ways.get(name) or ("unused" if self.includes(t, t.requires_grad) else "frozen")
            for name, t in self._known.values()
        }

    def _choose(self, params: Params) -> None:
        if isinstance(params, Tensor):
            params = [params]
        if not isinstance(params, Iterable) or isinstance(params, np.ndarray):
            raise NTKTypeError(
                f"ntk: params must be tensors or a dict of them, not {type(params).__name__}."
            )
        if not isinstance(params, Mapping):
            params = list(params)
            if params and all(isinstance(item, tuple) and len(item) == 2 for item in params):
                params = dict(params)  # type: ignore[arg-type]  # From named_parameters().
        self._chosen = set()
        for key, tensor in params.items() if isinstance(params, Mapping) else enumerate(params):
            if not isinstance(tensor, Tensor):
                raise NTKTypeError(
                    f"ntk: params[{key!r}] is {type(tensor).__name__}, not a tensor."
                )
            if not tensor.requires_grad or not tensor.is_leaf:
                raise NTKValueError(
                    f"ntk: params[{key!r}] is not trainable: it must be a leaf tensor that the "
                    "model uses, with requires_grad=True."
                )
            if isinstance(params, Mapping):
                self._known[id(tensor)] = str(key), tensor
            else:
                self.name(tensor)
            self._chosen.add(id(tensor))
        names = [name for name, _ in self._known.values()]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise NTKValueError(f"ntk: params calls a tensor '{twice}', which names another too.")

    def warn_once(self, message: str) -> None:
        """Say what is left out of the kernel, once however often the model is evaluated."""
        if message not in self._warned:
            warn(message)
            self._warned.add(message)

    def nothing_to_train(self) -> NTKValueError:
        if self._chosen is not None:
            cause = "The output depends on none of the tensors in params."
        elif self._known and not any(t.requires_grad for _, t in self._known.values()):
            cause = "All of the model's are frozen (requires_grad=False)."
        else:
            cause = (
                "The output depends on no nn.Parameter that requires grad: check for detach() or "
                "no_grad() in the model, and pass plain tensors as params=."
            )
        return NTKValueError(f"ntk: there is no trainable parameter. {cause}")
