"""Finds the parameters that several Jacobians have between them, and gives each one name."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, count
from typing import NamedTuple

from ntkit.errors import NTKValueError
from ntkit.jacobian.matching import doubt_about, is_nameless, is_stored, lineage, shares_tensors
from ntkit.jacobian.pairing import partners_of
from ntkit.jacobian.plain import Copied, Stored
from ntkit.jacobian.protocol import Jacobian, Parameter

Uses = dict[int, Parameter]  # One parameter, as each Jacobian that has it describes it.
Partners = dict[tuple[int, int], dict[str, str]]  # For each two Jacobians, the earlier first.


class Union(NamedTuple):
    """Describes the columns of a stack."""

    parameters: tuple[Parameter, ...]
    names: list[dict[str, str]]  # For each Jacobian, the union's name for each of its own.
    doubt: str | None  # A warning, if parameters that were kept apart may belong together.


def union_of(jacobians: Sequence[Jacobian]) -> Union:
    """Pair every two Jacobians' parameters as `Kernel.cross` does.

    The names are those of the Jacobian that knows the most, since a function of several modules
    tells apart what each of them alone calls `0.weight`.
    """
    partners = _partners(jacobians)
    columns = _columns(jacobians, partners)
    order = sorted(range(len(jacobians)), key=lambda i: -len(jacobians[i].coverage))
    labels = _labels(columns, order)
    names: list[dict[str, str]] = [{} for _ in jacobians]
    parameters: list[Parameter] = []
    by_identity = _keeps_identity(jacobians, partners, columns)
    for uses, (name, layer) in zip(columns, labels, strict=True):
        for i, own in uses.items():
            names[i][own.name] = name
        source = max(uses.values(), key=lambda own: (not is_stored(own), len(lineage(own))))
        if by_identity:
            parameters.append(copied := Copied(source.tensor, name, layer, *source[3:]))
            copied.original = source
        else:
            parameters.append(Stored(None, name, layer, *source[3:]))
    return Union(tuple(parameters), names, next(_doubts(jacobians, partners), None))


def _partners(jacobians: Sequence[Jacobian]) -> Partners:
    """Kernels that were pickled together may share no tensor, but each share some with a third.
    Their parameters are then known to differ, whatever their names."""
    pairs = list(combinations(range(len(jacobians)), 2))
    linked = {(i, j) for i, j in pairs if shares_tensors(jacobians[i], jacobians[j])}
    groups = _groups(len(jacobians), linked)
    return {
        (i, j): partners_of(jacobians[i], jacobians[j])
        if (i, j) in linked or groups[i] != groups[j]
        else {}
        for i, j in pairs
    }


def _groups(size: int, links: Iterable[tuple[int, int]]) -> list[int]:
    """Give one number to all that are linked, directly or through others."""
    groups = list(range(size))
    for i, j in links:
        if groups[i] != groups[j]:
            groups = [groups[i] if group == groups[j] else group for group in groups]
    return groups


def _columns(jacobians: Sequence[Jacobian], partners: Partners) -> list[Uses]:
    columns: list[Uses] = []
    homes: dict[tuple[int, str], Uses] = {}
    for j, jacobian in enumerate(jacobians):
        earlier = [{theirs: ours for ours, theirs in partners[i, j].items()} for i in range(j)]
        for own in jacobian.parameters:
            found = {i: names[own.name] for i, names in enumerate(earlier) if own.name in names}
            uses = homes[next(iter(found.items()))] if found else {}
            if found != {i: theirs.name for i, theirs in uses.items()}:
                raise NTKValueError(
                    f"stack: a stored kernel pairs by name, and '{own.name}' of kernels[{j}] could "
                    "be either of two parameters. Make the kernels again, and give each parameter "
                    "one name in all of them, with params={name: tensor}."
                )
            columns += [] if uses else [uses]
            uses[j], homes[j, own.name] = own, uses
    return columns


def _labels(columns: Sequence[Uses], order: Sequence[int]) -> list[tuple[str, str]]:
    """Return each column's name and layer. One whose every name is taken gets a new one."""
    labels: dict[int, tuple[str, str]] = {}
    taken: set[str] = set()

    def unlabelled() -> Iterator[tuple[int, int, Parameter]]:
        for i in order:
            for at, uses in enumerate(columns):
                if i in uses and at not in labels:
                    yield at, i, uses[i]

    for nameless in (False, True):
        for at, _, own in unlabelled():
            if is_nameless(own) == nameless and own.name not in taken:
                labels[at] = own.name, own.layer
                taken.add(own.name)
    for at, i, own in unlabelled():
        if is_nameless(own):
            options = (f"parameter {n} {own.name[own.name.index('(') :]}" for n in count())
        else:
            options = (f"{i}:" * n + own.name for n in count(1))
        name = next(option for option in options if option not in taken)
        labels[at] = name, f"{i}:{own.layer}"
        taken.add(name)
    return [labels[at] for at in range(len(columns))]


def _keeps_identity(
    jacobians: Sequence[Jacobian], partners: Partners, columns: Sequence[Uses]
) -> bool:
    """Return whether all the union's parameters can be recognised by their tensors. Otherwise it
    pairs by name alone: two kernels that share a tensor are never paired by name as well."""
    stored = [all(map(is_stored, uses.values())) for uses in columns]
    linked = (shares_tensors(jacobians[i], jacobians[j]) for (i, j), own in partners.items() if own)
    return not any(stored) or (all(stored) and all(linked))


def _doubts(jacobians: Sequence[Jacobian], partners: Partners) -> Iterator[str]:
    """Two Jacobians may share nothing if a third links them, or if their names show that they are
    of different parameters."""
    groups = _groups(len(jacobians), (pair for pair, shared in partners.items() if shared))
    for (i, j), shared in partners.items():
        one, other = jacobians[i], jacobians[j]
        if not shared:
            if any(map(is_stored, (*one.parameters, *other.parameters))):
                is_odd = not one.sizes.keys() & other.coverage.keys()
            else:
                is_odd = any(p.name in other.sizes and not is_nameless(p) for p in one.parameters)
            if groups[i] == groups[j] or not is_odd:
                continue
        if doubt := doubt_about(one, other, shared, "the block between them"):
            yield f"of kernels[{i}] and kernels[{j}], {doubt}"
