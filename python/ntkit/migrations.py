"""Opens what earlier releases pickled. This imports neither torch nor the rest of ntkit.

A pickle names each class by the module that held it then. An import hook supplies the modules that
have gone: a public class is found in its new home, and a private one becomes a shell that only
keeps its data. `plain_state` then turns such data into a `Kernel`'s present plain form.

In layout 1 (commit 407a590) a parameter's factors are a tuple of uses, and no output is kept. In
layout 2 (commit 92ab391) they are its size, its uses, any projection, and whether it is explicit.
"""

import functools
import math
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ntkit.errors import NTKValueError

_MOVED = {
    "ntkit.spectra": "ntkit.solvers",
    "ntkit.spectra.prediction": "ntkit.training.prediction",
    "ntkit.studies.sweep": "ntkit.studies.runs",
    **{f"ntkit.spectra.{m}": f"ntkit.solvers.{m}" for m in ("density", "floor", "linear", "top")},
}
_GONE = {
    "ntkit.factors",
    *(f"ntkit.factors.{m}" for m in ("chain", "chunks", "jacobian", "parameters", "source")),
    *("ntkit.kernel.ranks", "ntkit.kernel.shards"),
}


class _Shell:
    """Takes the place of any private class. A named tuple's items become `items`."""

    items: tuple[Any, ...]

    def __new__(cls, *items: Any) -> "_Shell":
        shell = super().__new__(cls)
        shell.items = items
        return shell

    def _evaluate(self) -> None:
        """A chunked kernel stored this method of its source, through which the model is found."""


class _EarlierModules:
    """Finds and loads those modules."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        known = name in _MOVED or name in _GONE
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_find_class, module.__name__)


def _find_class(module: str, name: str) -> object:
    if not name.lstrip("_")[:1].isupper():
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(import_module(_MOVED[module]), name) if module in _MOVED else _Shell


sys.meta_path.insert(0, _EarlierModules())


def plain_state(old: dict[str, Any]) -> dict[str, Any]:
    """Convert the attributes of a `Kernel` of layout 1 or 2."""
    factors = vars(old["_factors"])
    plain = {
        "version": 3,
        "outputs": old["_outputs"],
        "dtype": old["_dtype"],
        "backend": "auto" if "isa" in vars(old["_backend"]) else "torch",
        "gives_tensors": old["_gives_tensors"],
    }
    if "evaluate" in factors:
        return plain | {"source": _source(factors)}

    parameters, parts = [], {}
    for tensor, shape, name, layer, gradient in (entry.items for entry in factors["parameters"]):
        size, uses, projection, _ = (
            gradient.items if "output" in factors else (math.prod(shape), gradient, None, False)
        )
        parameters.append(
            {"tensor": tensor, "name": name, "layer": layer, "shape": tuple(shape), "size": size}
        )
        parts[name] = [_part(size, *use.items) for use in uses]
        if projection is not None:
            fields = dict(zip(("directions", "backprops", "scales"), projection.items, strict=True))
            parts[name] = [{"form": "projected", "outers": parts[name], **fields}]
    if (output := factors.get("output")) is None:
        first = next(iter(parts.values()))[0]["backprops"]
        output = first.new_zeros(factors["samples"], factors["outputs"])
    blocks = [{"output": output, "parts": parts}]
    return plain | {
        "jacobian": {"parameters": parameters, "coverage": factors["coverage"], "blocks": blocks}
    }


def _part(size: int, features: Any, backprops: Any, transposed: bool) -> dict[str, Any]:
    if features is None:
        return {"form": "dense", "backprops": backprops}
    if not features.is_floating_point():
        return {"form": "sparse", "backprops": backprops, "positions": features, "length": size}
    return {"form": "outer", "backprops": backprops, "features": features, "transposed": transposed}


def _source(factors: dict[str, Any]) -> dict[str, Any]:
    for name, now, then in factors["values"]:
        if not now.equal(then):
            raise NTKValueError(f"Kernel: '{name}' had changed before this kernel was stored.")
    source = vars(factors["evaluate"].func.__self__)
    known, chosen = (vars(source["_selection"])[key] for key in ("_known", "_chosen"))
    return {
        "model": source["_model"],
        "x": ((factors["x"],), {}),
        "params": None if chosen is None else dict(known[key] for key in chosen),
        "names": list(factors["coverage"]),
        "chunk": factors["size"],
        "output": factors["output"],
    }
