"""Keeps a model's code from changing the user's modules.

A module runs as itself, since hooks, closures and dicts may know it by identity, and what its call
changed is undone afterwards. Only where stand-ins must be put in the module's own tables, as for
TorchScript, does it run as a structural copy.
"""

import copy
import operator
import types
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ntkit.extract.closures import modules_in
from ntkit.torch_internals import EVERY_MODULES, forward_hooks, is_compiled, shallow_copy, tables_of

_ABSENT = object()
_STATELESS = {
    "ntkit.networks.mlp",
    *(
        f"torch.nn.modules.{kind}"
        for kind in ("linear", "activation", "container", "normalization")
    ),
}


class Copier:
    """Copies modules, with their lists and dicts, and puts stand-ins in place of tensors."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor]) -> None:
        self._stand_in = stand_in
        self._made: dict[int, Any] = {}
        self.originals: dict[int, nn.Module] = {}  # By the id of each module's copy.
        self.left = False  # Whether something in the copy may still refer to the original.

    def __call__(self, value: Any) -> Any:
        if id(value) in self._made:
            return self._made[id(value)]
        self.left |= _may_hold_originals(value)
        if isinstance(value, nn.Module) and not self.left:
            return self._module(value)
        if isinstance(value, nn.Parameter):
            return self._stand_in(value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self(value.__self__))
        if type(value) is tuple:
            return tuple(map(self, value))
        if isinstance(value, list | dict):
            twin = self._made[id(value)] = copy.copy(value)
            for key, item in list(twin.items() if isinstance(twin, dict) else enumerate(twin)):
                if (own := self(item)) is not item:
                    twin[key] = own
            return twin
        return value

    def _module(self, module: nn.Module) -> nn.Module:
        scripted = isinstance(module, torch.jit.ScriptModule)  # Its tables live in C++.
        twin = self._made[id(module)] = copy.deepcopy(module) if scripted else shallow_copy(module)
        pairs = zip(module.modules(), twin.modules(), strict=True) if scripted else [(module, twin)]
        for original, own in pairs:
            self.originals[id(own)] = original
            lend(original, own, self._stand_in)
        if not scripted:
            attributes, children = vars(twin), tables_of(twin)[2]
            children.update({name: self(child) for name, child in children.items()})
            for key in attributes.keys() - EVERY_MODULES:
                attributes[key] = self(attributes[key])
        return twin


def are_stateless(modules: Iterable[nn.Module]) -> bool:
    """Return whether the modules' own code is all known, and sets no attribute. They then need no
    watching, which saves a twentieth of a small call."""
    return all(
        type(module).__module__ in _STATELESS
        and not forward_hooks(module)
        and not is_compiled(module)
        and "forward" not in vars(module)
        for module in modules
    )


def _may_hold_originals(value: object) -> bool:
    """A user's hook or closure may know a module by identity, and a finaliser must run once."""
    if isinstance(value, nn.Module):
        foreign = (not type(hook).__module__.startswith("torch.") for hook in forward_hooks(value))
        return any(foreign) or hasattr(type(value), "__del__")
    if isinstance(value, dict | set | frozenset):
        return any(isinstance(key, nn.Module | Tensor) for key in value)
    return isinstance(value, types.FunctionType | partial) and bool(modules_in(value))


def lend(source: nn.Module, to: nn.Module, stand_in: Callable[[Tensor], Tensor]) -> None:
    """Give a module stand-ins for the parameters and buffers of `source`."""
    for theirs, own in zip(tables_of(source)[:2], tables_of(to), strict=False):
        for name, tensor in list(theirs.items()):
            if tensor is not None:
                own[name] = stand_in(tensor)
    if isinstance(to, nn.DataParallel):
        to.device_ids = []  # It then calls its module as it is, on one device.


class Changes:
    """Notes what calls change in the user's own modules: attributes, and their lists and dicts."""

    def __init__(self) -> None:
        self._open: dict[int, list[tuple[Any, Any]]] = {}  # By module: its tables, and copies.
        self._covered: dict[int, int] = {}  # For each module, the one whose call covers it.
        self._made: list[tuple[Any, Any, Any]] = []  # A table, and its items before and after.

    def covers(self, module: nn.Module) -> bool:
        return id(module) in self._covered

    def begin(self, modules: list[nn.Module]) -> None:
        """Start to watch the call of the first module. The others are those inside it."""
        root, tables = modules[0], []
        for module in () if are_stateless(modules) else modules:
            own = vars(module)
            extras = (own[key] for key in own.keys() - EVERY_MODULES)
            tables += [own, *tables_of(module), *(v for v in extras if isinstance(v, list | dict))]
        self._covered = dict.fromkeys(map(id, modules), id(root)) | self._covered
        self._open[id(root)] = [(table, _items(table)) for table in tables]

    def end(self, root: nn.Module) -> None:
        if id(root) in self._open:
            self._note(self._open[id(root)])
            del self._open[id(root)]
            self._covered = {key: by for key, by in self._covered.items() if by != id(root)}

    def _note(self, tables: list[tuple[Any, Any]]) -> None:
        for table, before in tables:
            if not _same(before, after := _items(table)):
                self._made.append((table, before, after))

    def undo(self) -> None:
        """Put back each item that is still as a call left it. Anything else is not the call's
        doing: `torch.func.functional_call`, for one, takes back the tensors that it lent."""
        while self._open:
            self._note(next(reversed(self._open.values())))
            self._open.popitem()
        self._covered = {}
        while self._made:
            table, before, after = self._made[-1]
            now = _items(table)
            if isinstance(table, list):
                table[:] = before if _same(now, after) else now
            else:
                for key in before.keys() | after.keys():
                    old, new = before.get(key, _ABSENT), after.get(key, _ABSENT)
                    if old is not new and now.get(key, _ABSENT) is new:
                        table.pop(key) if old is _ABSENT else operator.setitem(table, key, old)
            self._made.pop()


def _items(table: Any) -> Any:
    """Copy a list or a mapping. A scripted module's tables are not dicts."""
    if type(table) is dict:
        return table.copy()
    return list(table) if isinstance(table, list) else dict(table.items())


def _same(one: Any, other: Any) -> bool:
    if len(one) != len(other) or not one:
        return len(one) == len(other)
    if isinstance(one, dict):
        one, other = one.values(), other.values()
    return all(map(operator.is_, one, other))
