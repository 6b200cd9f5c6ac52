"""Turns a Jacobian into tensors, lists and dicts that name no class of ntkit's, and back."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ntkit.jacobian.parts import Dense, Outer, Part, Projected, Sparse
from ntkit.jacobian.protocol import Held, Jacobian, Parameter, Stacked

# These names, and those of the classes' fields, are part of the stored format.
_FORMS: dict[str, type[Part]] = {
    "outer": Outer,
    "dense": Dense,
    "sparse": Sparse,
    "projected": Projected,
}


class Stored(Parameter):
    """A parameter of a kernel that was stored, and so may be recognised by its name."""


class Copied(Parameter):
    """A parameter of a deep-copied kernel, which also stands for its original."""

    original: Parameter


def as_stored(jacobian: Jacobian) -> Jacobian:
    return dataclasses.replace(jacobian, parameters=tuple(Stored(*p) for p in jacobian.parameters))


def as_copy_of(original: Jacobian, jacobian: Jacobian) -> Jacobian:
    sources = {parameter.name: parameter for parameter in original.parameters}
    parameters = tuple(Copied(*parameter) for parameter in jacobian.parameters)
    for parameter in parameters:
        parameter.original = sources[parameter.name]
    return dataclasses.replace(jacobian, parameters=parameters)


def to_plain(jacobian: Jacobian) -> dict[str, Any]:
    return {
        "parameters": [parameter._asdict() for parameter in jacobian.parameters],
        "coverage": jacobian.coverage,
        "blocks": [plain_block(block) for _, block in jacobian.blocks()],
    }


def plain_block(block: Held) -> dict[str, Any]:
    parts = {name: list(map(_plain_part, block.parts[name])) for name in block.sizes}
    return {"output": block.output, "parts": parts}


def _plain_part(part: Part) -> dict[str, Any]:
    fields = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    if "outers" in fields:
        fields["outers"] = list(map(_plain_part, fields["outers"]))
    return {"form": next(name for name, form in _FORMS.items() if form is type(part)), **fields}


def from_plain(plain: dict[str, Any]) -> Jacobian:
    parameters = tuple(Stored(**fields) for fields in plain["parameters"])
    blocks = [block_from(block, parameters, plain["coverage"]) for block in plain["blocks"]]
    whole = dataclasses.replace(blocks[0], parameters=parameters)
    return whole if len(blocks) == 1 else Stacked.of(blocks, like=whole)


def block_from(
    plain: dict[str, Any], parameters: Sequence[Parameter], coverage: dict[str, str]
) -> Held:
    parts = {name: tuple(map(_part_from, own)) for name, own in plain["parts"].items()}
    return Held(plain["output"], tuple(p for p in parameters if p.name in parts), coverage, parts)


def _part_from(plain: dict[str, Any]) -> Part:
    fields = {key: value for key, value in plain.items() if key != "form"}
    if "outers" in fields:
        fields["outers"] = tuple(map(_part_from, fields["outers"]))
    return _FORMS[plain["form"]](**fields)
