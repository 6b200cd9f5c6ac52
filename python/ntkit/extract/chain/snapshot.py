"""Notes everything that a model's code can read, so that any later change to it is noticed.

That is possible only for simple code. It may read numbers, tensors, modules, short containers and
other such functions, through attributes, globals, closures and defaults. It may assign only to
local variables, and call only what is known to have no state. Anything else makes it `Opaque`.
"""

import builtins
import dis
import functools
import math
import operator
import weakref
from collections import OrderedDict
from collections.abc import Collection
from itertools import chain, repeat
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ntkit.torch_internals import traits_of

_ABSENT = object()
_MOST_ITEMS = 256  # A longer container holds data.
_CONSTANTS = {type(None), bool, int, float, str, range, np.float64, torch.dtype, torch.device}
_STATELESS = {
    *map(id, (len, range, enumerate, zip, reversed, list, tuple, super)),
    *map(id, (float, int, bool, abs, min, max, sum)),
    *(id(value) for name, value in vars(math).items() if callable(value) and name[0] != "_"),
}
# These methods change a container or a module, or reach what is not watched.
_UNSAFE = {*dir(list), *dir(dict), *dir(set), *dir(nn.Module)}
_UNSAFE -= {"forward", "children", "items", "keys", "values", "get", "add", "requires_grad_"}
_NOT_IN_A_CALL = {"__init__", "__repr__", "__getstate__", "__setstate__", "__annotate_func__"}
_READS_VARIABLE = ("LOAD_GLOBAL", "LOAD_DEREF")
_READS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_WRITES = ("STORE_", "DELETE_", "IMPORT_", "LOAD_BUILD_CLASS", "LOAD_NAME", "MATCH_")


class Opaque(Exception):
    """The model may read or change something that cannot be watched."""


class _Reads(NamedTuple):
    """Lists what some code reads. A path is a variable and its attributes, as in `torch.sin`."""

    globals: list[list[str]]
    cells: list[list[str]]
    attributes: set[str]


@functools.lru_cache(maxsize=1024)
def _reads_of(code: CodeType) -> _Reads | None:
    """Return None if the code writes to anything but its own variables."""
    reads, path = _Reads([], [], set()), list[str]()
    for step in dis.get_instructions(code):
        kind, name = step.opname, step.argval
        if kind in _READS_VARIABLE:
            (reads.globals if kind == "LOAD_GLOBAL" else reads.cells).append(path := [name])
        elif kind in _READS_ATTRIBUTE:
            reads.attributes.add(name)
            path.append(name)
        elif kind != "EXTENDED_ARG":
            is_local = "FAST" in kind or (kind == "STORE_DEREF" and name in code.co_cellvars)
            if kind.startswith(_WRITES) and not is_local:
                return None
            path = []
    for inner in (_reads_of(value) for value in code.co_consts if isinstance(value, CodeType)):
        if inner is None:
            return None
        reads.globals.extend(inner.globals)
        reads.cells.extend(inner.cells)
        reads.attributes.update(inner.attributes)
    unsafe = any(name in _UNSAFE or name.startswith("__") for name in reads.attributes)
    return None if unsafe else reads


class Snapshot:
    """Holds the identity of each object that a model can reach, but not the model itself, nor the
    values of its tensors. `trusted` has the ids of further objects that have no state."""

    def __init__(self, model: object, trusted: Collection[int]) -> None:
        self.modules: list[nn.Module] = []  # Apart from the model.
        self.tensors: list[Tensor] = []
        self._root, self._trusted = id(model), trusted
        self._met: set[int] = set()
        self._classes: set[type] = set()
        self._names = {"forward"}  # Of the attributes that any of the code reads.
        self._empty: list[Collection[object]] = []
        self._views: list[Collection[object]] = []  # These follow their containers.
        self._owners: list[object] = []
        self._attributes: list[str] = []
        self._scopes: list[dict[str, object]] = []
        self._variables: list[str] = []

        self._open(model, weakref.proxy(model))
        done: set[tuple[type, str]] = set()
        while rest := {(c, n) for c in self._classes for n in self._names & vars(c).keys()} - done:
            done |= rest
            for kind, name in rest:
                self._visit(vars(kind)[name])
        self._lengths, self._objects = list(map(len, self._views)), list(self._objects_now())
        self._traits = list(map(traits_of, self.tensors))

    def holds(self) -> bool:
        """Return whether everything is as it was."""
        try:
            return (
                not any(self._empty)
                and list(map(len, self._views)) == self._lengths
                and all(map(operator.is_, self._objects_now(), self._objects))
                and list(map(traits_of, self.tensors)) == self._traits
            )
        except (ValueError, RuntimeError):  # A variable was deleted, or another thread is editing.
            return False

    def _objects_now(self) -> "chain[object]":
        return chain(
            chain.from_iterable(self._views),
            map(getattr, self._owners, self._attributes, repeat(_ABSENT)),
            map(dict.get, self._scopes, self._variables, repeat(_ABSENT)),
        )

    def _watch(self, owner: object, name: str) -> Any:
        self._owners.append(owner)
        self._attributes.append(name)
        try:
            return getattr(owner, name, _ABSENT)
        except ValueError:  # A closure's variable has not been assigned.
            raise Opaque from None

    def _visit(self, value: Any) -> None:
        key = id(value)
        if type(value) in _CONSTANTS or key in self._met or key in self._trusted:
            return
        if key == self._root:  # To hold it would keep it alive for ever.
            raise Opaque
        if key not in _STATELESS:
            self._met.add(key)
            self._open(value, value)

    def _open(self, value: Any, handle: object) -> None:
        """Watch an object and all that it leads to. `handle` is what may be kept of it."""
        kind = type(value)
        if kind in (dict, OrderedDict, list, tuple, set):
            self._container(value)
        elif isinstance(value, nn.Module):
            self._module(value, handle)
        elif kind in (Tensor, nn.Parameter) and not value.is_nested:
            self.tensors.append(value)
            self._visit(vars(value))
            self._visit(traits_of(value)[-1])
        elif kind is FunctionType:
            self._function(value, handle)
        elif kind is MethodType:
            self._visit(value.__func__)
            self._visit(value.__self__)
        elif kind in (staticmethod, property):
            self._visit(value.fget if kind is property else value.__func__)
        else:
            raise Opaque

    def _container(self, items: Any) -> None:
        if len(items) > _MOST_ITEMS:
            raise Opaque
        if not items:
            self._empty.append(items)
            return
        views: list[Any] = [items.keys(), items.values()] if isinstance(items, dict) else [items]
        self._views += views
        for item in list(chain(*views)):
            self._visit(item)

    def _module(self, module: nn.Module, handle: object) -> None:
        self.modules += [module] if handle is module else []
        for kind in self._watch(handle, "__class__").__mro__:
            if kind not in self._classes and kind not in (nn.Module, object):
                self._class(kind)
        self._visit(self._watch(handle, "__dict__"))

    def _class(self, kind: type) -> None:
        self._classes.add(kind)
        members = vars(kind)
        self._views.append(members.values())
        self._watch(kind, "__call__")
        self._watch(kind, "__mro__")
        self._visit(members.get("forward"))  # Most models that are opaque show it here, and soon.
        if not kind.__module__.startswith("torch.nn.modules."):
            for name, member in members.items():
                is_implicit = name.startswith("__") or (name[0] == "_" and name in _UNSAFE)
                if is_implicit and callable(member) and name not in _NOT_IN_A_CALL:
                    self._visit(member)

    def _function(self, function: FunctionType, handle: object) -> None:
        code = self._watch(handle, "__code__")
        if (reads := _reads_of(code)) is None:
            raise Opaque
        self._names |= reads.attributes
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        found = [
            (self._watch(cells[name], "cell_contents"), rest)
            for name, *rest in reads.cells
            if name in cells and name != "__class__"
        ]
        for name, *rest in reads.globals:
            self._scopes.append(function.__globals__)
            self._variables.append(name)
            found.append((function.__globals__.get(name, getattr(builtins, name, _ABSENT)), rest))
        for value, rest in found:
            while isinstance(value, ModuleType) and rest:
                value = self._watch(value, rest.pop(0))
            self._visit(value)
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            self._visit(self._watch(handle, name))
