"""Finds the modules that a function refers to, so that their parameters can have their names."""

import functools
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

_DEPTH = 4  # References to follow: a residual calls a function, which has an object with a network.
_MOST_ITEMS = 64  # A longer list or dict holds data.


def modules_in(function: object) -> dict[str, nn.Module]:
    """Return the outermost modules, each under the name of the variable that holds it."""
    found: dict[str, nn.Module] = {}
    level, seen = [("", function)], set()
    for _ in range(_DEPTH + 1):
        further: list[tuple[str, object]] = []
        for name, value in level:
            if id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, nn.Module):
                    found[name if name not in found else f"{name}{len(found)}"] = value
                else:
                    further += _references(name, value)
        level = further
    if len(found) < 2:
        return found
    inner = {id(m) for root in found.values() for m in root.modules() if m is not root}
    return {name: module for name, module in found.items() if id(module) not in inner}


def _references(name: str, value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.FunctionType):
        code = value.__code__
        for variable, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has not been assigned yet.
                yield variable, cell.cell_contents
        defaults = value.__defaults__ or ()
        yield from zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
        if not str(value.__module__).startswith("torch."):
            yield from ((key, value.__globals__.get(key)) for key in code.co_names)
    elif isinstance(value, types.MethodType):
        yield from ((name or "self", value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from [(name, value.func), *value.keywords.items()]
        yield from ((f"argument{i}", item) for i, item in enumerate(value.args))
    elif isinstance(value, list | tuple | dict):
        if len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}.{key}", item) for key, item in list(items))
    elif type(value).__dictoffset__ and not isinstance(value, type | types.ModuleType):
        yield from list(vars(value).items())
