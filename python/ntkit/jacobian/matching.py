"""Decides which parameters of two Jacobians are the same, and says where that is in doubt."""

import re
from collections.abc import Mapping, Sequence

import torch

from ntkit.errors import NTKValueError
from ntkit.jacobian.plain import Copied, Stored
from ntkit.jacobian.protocol import Jacobian, Parameter

Pairs = list[tuple[Parameter, Parameter]]

# This is the name of a tensor that nobody named. It tells its position in one call, and its shape.
_MADE_UP = re.compile(r"parameter \d+ \(([\d×]+|scalar)\)")
_NAME_THEM = "give them the same names in both kernels, with params={name: tensor}"


def pairs_of(left: Jacobian, right: Jacobian) -> Pairs:
    """Pair parameters by identity. If none is shared and a side was stored, pair them by name.

    Kernels that were pickled together still share tensors, and those tell more than names do.
    """
    pairs = _by_identity(left, right)
    return _by_name(left, right) if not pairs and _any_stored(left, right) else pairs


def doubt_about(
    left: Jacobian, right: Jacobian, partners: Mapping[str, str], result: str = "the result"
) -> str | None:
    """Return a warning if the pairing leaves out parameters that may belong together."""
    if not partners:
        remedy = (
            f"A stored kernel pairs by name, and these have '{left.parameters[0].name}' and "
            f"'{right.parameters[0].name}'. If any parameters are the same, {_NAME_THEM}"
            if _any_stored(left, right)
            else "Make both from the same model object, not from a copy. To pair two models' "
            "parameters by name, save one kernel and load it again"
        )
        return f"the two kernels share no parameter, so {result} is zero. {remedy}."
    ours = [p for p in left.parameters if p.name not in partners]
    taken = set(partners.values())
    theirs = {p.name: p for p in right.parameters if p.name not in taken}
    if _by_identity(left, right):
        for one in ours:
            if one.name in theirs and _is_copy(one, theirs[one.name]):
                return (
                    f"each kernel has its own copy of '{one.name}', which therefore adds zero. "
                    "If it is one parameter, make both kernels from the same tensor."
                )
        return None
    strangers = {p.shape: p for p in theirs.values() if not _knows(left, p)}
    for one in ours:
        if one.shape in strangers and not _knows(right, one):
            return (
                f"only one kernel has '{one.name}' and only the other has "
                f"'{strangers[one.shape].name}', of the same shape, so they add zero. If they are "
                f"one parameter, {_NAME_THEM}."
            )
    return None


def lineage(parameter: Parameter) -> list[Parameter]:
    """List a parameter, the one that it was copied from, and so on."""
    return [parameter, *(lineage(parameter.original) if isinstance(parameter, Copied) else ())]


def is_stored(parameter: Parameter) -> bool:
    return isinstance(lineage(parameter)[-1], Stored)


def shares_tensors(left: Jacobian, right: Jacobian) -> bool:
    """Return whether the two pair by identity, and not by name."""
    return bool(_by_identity(left, right))


def _any_stored(left: Jacobian, right: Jacobian) -> bool:
    return any(map(is_stored, (*left.parameters, *right.parameters)))


def _by_identity(left: Jacobian, right: Jacobian) -> Pairs:
    def keys(parameter: Parameter) -> list[int]:
        return [id(p if p.tensor is None else p.tensor) for p in lineage(parameter)]

    theirs = {key: parameter for parameter in right.parameters for key in keys(parameter)}
    found = ((one, [theirs[key] for key in keys(one) if key in theirs]) for one in left.parameters)
    return [(one, others[0]) for one, others in found if others]


def _by_name(left: Jacobian, right: Jacobian) -> Pairs:
    named = {p.name: p for p in right.parameters if not is_nameless(p)}
    pairs = [(one, named[one.name]) for one in left.parameters if one.name in named]
    ours = [p for p in left.parameters if not _knows(right, p)]
    theirs = [p for p in right.parameters if not _knows(left, p)]
    all_match = sorted(p.shape for p in ours) == sorted(p.shape for p in theirs)
    for shape in dict.fromkeys(p.shape for p in (*ours, *theirs) if is_nameless(p)):
        one, other = ([p for p in side if p.shape == shape] for side in (ours, theirs))
        if not (one and other):
            continue
        # A nameless tensor is taken for a named one only if no parameter is left over.
        alike = all_match or is_nameless(one[0]) == is_nameless(other[0])
        if not (alike and _is_alone(one, left) and _is_alone(other, right)):
            name = next(p.name for p in (*one, *other) if is_nameless(p))
            raise NTKValueError(
                f"ntk: a stored kernel pairs by name, but '{name}' has no name of its own, and its "
                f"shape does not settle which parameter it is. Make the kernels again, and "
                f"{_NAME_THEM}."
            )
        pairs.append((one[0], other[0]))
    return pairs


def is_nameless(parameter: Parameter) -> bool:
    return _MADE_UP.fullmatch(parameter.name) is not None


def _knows(jacobian: Jacobian, parameter: Parameter) -> bool:
    """Return whether the Jacobian's model has a parameter of this name, even an unused one."""
    return parameter.name in jacobian.coverage and not is_nameless(parameter)


def _is_alone(candidates: Sequence[Parameter], jacobian: Jacobian) -> bool:
    """Return whether there is one candidate, and no other nameless tensor has its shape."""
    shape = "×".join(map(str, candidates[0].shape)) or "scalar"
    names = {
        name for name in jacobian.coverage if (m := _MADE_UP.fullmatch(name)) and m[1] == shape
    }
    return len(names | {p.name for p in candidates}) == 1


def _is_copy(one: Parameter, other: Parameter) -> bool:
    """Compare the values. Equal constants show nothing, as many layers start with zeros or ones."""
    if one.tensor is None or other.tensor is None or one.tensor.shape != other.tensor.shape:
        return False
    a, b = (tensor.detach().to_dense().flatten().cpu() for tensor in (one.tensor, other.tensor))
    return torch.equal(a, b) and (len(a) == 1 or bool((a != a[:1]).any()))
