"""Pairs the parts of two Jacobians into the terms of J J'ᵀ."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ntkit.errors import NTKValueError
from ntkit.full_precision import ordinary_torch
from ntkit.jacobian.matching import pairs_of
from ntkit.jacobian.parts import (
    Contracted,
    Dense,
    Outer,
    Part,
    Positional,
    Projected,
    Sparse,
    add_up,
    along_rows,
    summed,
    unit_rows,
)
from ntkit.jacobian.protocol import Held, Jacobian
from ntkit.jacobian.terms import Side, Term, Terms
from ntkit.memory import require_memory

# A backend's tiles are mostly padding for so few rows, which matters if they are so long.
_FEW_ROWS, _LONG = 16, 2**16
_RUN = 512


def partners_of(left: Jacobian, right: Jacobian) -> dict[str, str]:
    """For each of the left's parameters that the right has too, return the right's name for it."""
    pairs = pairs_of(left, right)
    for one, other in pairs:
        if (one.shape, one.size) != (other.shape, other.size):
            how = (
                f"{one.shape} and {other.shape}" if one.shape != other.shape else "real and complex"
            )
            raise NTKValueError(
                f"ntk: '{one.name}' changed shape between the two kernels ({how}). If these are "
                "different parameters, name them apart with params={name: tensor}."
            )
    return {one.name: other.name for one, other in pairs}


def pair_terms(left: Held, right: Held, partners: Mapping[str, str], dtype: torch.dtype) -> Terms:
    """Return the terms of J J'ᵀ, to be summed in `dtype`. A parameter that only one side uses adds
    nothing."""
    total, theirs = _Sum(dtype), right.sizes
    for name in left.sizes:
        if partners.get(name) in theirs:
            ours, others = left.parts[name], right.parts[partners[name]]
            if not total.add(ours, others):
                total.add([_written_out(ours, name)], [_written_out(others, name)])
    return total.terms()


def own_terms(gradients: Tensor) -> list[Term]:
    """Return the terms of the Gram of gradients, (samples, outputs, size), with themselves."""
    total = _Sum(gradients.dtype)
    total.dense(Dense(gradients), Dense(gradients))
    return total.terms().fused


class _Sum:
    """Collects terms. Each of the rules returns whether it could pair the two parts as they are."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._terms = dtype, Terms([], [])
        self._plain: list[tuple[Tensor, Tensor]] = []  # Each stands for G G'ᵀ.
        self._entries: Tensor | None = None  # A summand that has been computed here already.
        self._of_long_rows: list[Tensor] = []  # More of those, in float64.

    def add(self, ours: Sequence[Part], theirs: Sequence[Part]) -> bool:
        """A parameter's parts are all alike, so only the first pair can fail."""
        rule = _RULES.get((type(ours[0]), type(theirs[0])))
        return rule is not None and all(rule(self, *pair) for pair in product(ours, theirs))

    def dense(self, one: Dense, other: Dense) -> bool:
        left, right = one.backprops, other.backprops
        few = all(0 < t.shape[0] * t.shape[1] <= _FEW_ROWS for t in (left, right))
        if few and left.is_cpu and one.size >= _LONG and left.dtype == right.dtype == self._dtype:
            with ordinary_torch(left.device):
                self._of_long_rows.append(_in_runs(left, right))
        else:
            self._plain.append((left, right))
        return True

    def contracted(self, one: Contracted, other: Contracted) -> bool:
        assert one is other
        self._of_long_rows.append(one.gram.double())
        return True

    def sparse(self, one: Sparse, other: Sparse) -> bool:
        sides = (Side(part.positions, part.backprops) for part in (one, other))
        self._terms.sparse.append(Term(next(sides), next(sides), 0.0))
        return True

    def outer(self, left: Outer | Dense, right: Outer | Dense) -> bool:
        one, other = left.factored() or _as_column(left), right.factored() or _as_column(right)
        if one.matrix != other.matrix:
            return False
        f, g = other.features, other.backprops
        if one.transposed != other.transposed:  # <g fᵀ, f' g'ᵀ> pairs f with g' and g with f'.
            f, g = g, f.expand(-1, g.shape[1], -1)
        self._terms.fused.append(Term(Side(one.features, one.backprops), Side(f, g), 0.0))
        return True

    def positional(self, one: Positional, other: Positional) -> bool:
        if (one.widths, one.transposed) != (other.widths, other.transposed):
            return False
        with ordinary_torch(one.backprops.device):
            own = _over_positions(one, other, torch.promote_types(self._dtype, one.backprops.dtype))
        self._entries = own if self._entries is None else self._entries + own
        return True

    def projected(self, one: Projected, other: Projected) -> bool:
        """Subtract the Gram of the components along the parameter's own rows."""
        same = one.directions is other.directions or torch.equal(one.directions, other.directions)
        if not (same and self.add(one.outers, other.outers)):
            return False
        left, right = one.backprops, other.backprops
        if self._dtype.itemsize <= min(left.element_size(), right.element_size()):
            self._plain.append((left * (-one.scales * other.scales), right))
        else:  # Rounded lengths would take away too much or too little, and leave K indefinite.
            directions = unit_rows(one.directions.to(self._dtype))
            left, right = (along_rows(part.outers, directions) for part in (one, other))
            self._plain.append((-left, right))
        return True

    def terms(self) -> Terms:
        """A bias with the same backprops as a weight is that weight's "+ 1", and costs nothing."""
        fused = self._terms.fused
        hosts = {(id(t.left.backprops), id(t.right.backprops)): i for i, t in enumerate(fused)}
        by_right: dict[int, tuple[Tensor, Tensor]] = {}
        for left, right in self._plain:
            if (i := hosts.get((id(left), id(right)))) is not None:
                fused[i] = fused[i]._replace(offset=fused[i].offset + 1)
            elif id(right) in by_right:
                by_right[id(right)] = by_right[id(right)][0].to(self._dtype) + left, right
            else:
                by_right[id(right)] = left, right
        entries = [] if self._entries is None else [self._entries]
        if self._of_long_rows:
            entries.append(summed(self._of_long_rows).to(self._dtype))
        if entries:  # A matrix is its own Gram with the identity.
            left = summed(entries).flatten(2)
            identity = torch.eye(left.shape[2], dtype=left.dtype, device=left.device)
            by_right[id(identity)] = left, identity.unflatten(0, entries[0].shape[2:])
        for left, right in by_right.values():
            fused.append(Term(Side(left[:, :1, :0], left), Side(right[:, :1, :0], right), 1.0))
        return self._terms


# Any other pair of forms is written out first.
_RULES: dict[tuple[type, type], Callable[[_Sum, Any, Any], bool]] = {
    (Outer, Outer): _Sum.outer,
    (Outer, Dense): _Sum.outer,
    (Dense, Outer): _Sum.outer,
    (Dense, Dense): _Sum.dense,
    (Contracted, Contracted): _Sum.contracted,
    (Sparse, Sparse): _Sum.sparse,
    (Positional, Positional): _Sum.positional,
    (Projected, Projected): _Sum.projected,
}


def _over_positions(one: Positional, other: Positional, dtype: torch.dtype) -> Tensor:
    """Return the two parts' Gram, (samples, outputs, samples', outputs'), a sample at a time."""
    ours = one.by_position(dtype)
    theirs = ours if one is other else other.by_position(dtype)
    total = ours[1].new_empty(*ours[1].shape[:2], *theirs[1].shape[:2])
    for n in range(len(total)):
        stop = n + 1 if one is other else total.shape[2]
        f, g = (
            (b[:stop].flatten(0, 2) @ a[n].flatten(0, 1).T).view(stop, *b.shape[1:3], *a.shape[1:3])
            for a, b in zip(ours, theirs, strict=True)
        )
        total[n, :, :stop] = g.mul_(f).sum((2, 4)).permute(2, 0, 1)
        if one is other:
            total[:n, :, n] = total[n, :, :n].permute(1, 2, 0)
    return total


def _in_runs(left: Tensor, right: Tensor) -> Tensor:
    """Return the Gram of a few long rows, (samples, outputs, samples', outputs'). Short runs of
    their entries are multiplied, and the runs are added in float64."""
    whole = left.shape[2] // _RUN * _RUN
    rows = left.flatten(0, 1), right.flatten(0, 1)
    ours, theirs = (t[:, :whole].unflatten(1, (-1, _RUN)).transpose(0, 1) for t in rows)
    total = torch.bmm(ours, theirs.mT).sum(0, dtype=torch.float64)
    total += rows[0][:, whole:] @ rows[1][:, whole:].T
    return total.view(*left.shape[:2], *right.shape[:2])


def _as_column(part: Part) -> Outer:
    return Outer(part.backprops, part.backprops.new_ones(()).expand(len(part.backprops), 1, 1))


def _written_out(parts: Sequence[Part], name: str) -> Dense:
    g = parts[0].backprops
    what = f"ntk: pairing '{name}', which the two sides use in different ways,"
    size = g.shape[0] * g.shape[1] * parts[0].size * g.element_size()
    require_memory(size, g.device, what, "Use fewer samples.")
    return Dense(add_up(parts))
