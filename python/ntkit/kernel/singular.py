"""Finds the causes that make a kernel exactly singular, in time linear in the number of samples."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from ntkit.errors import plural
from ntkit.jacobian.joint import Joint
from ntkit.jacobian.parts import add_up
from ntkit.jacobian.protocol import Jacobian
from ntkit.jacobian.sharded import Sharded, local_of
from ntkit.kernel.gram import Gram
from ntkit.kernel.sensitivity import Recipe, Recipes

_MOST_CANDIDATES = 32
# Torch may round a row by its place in the batch, so equal points need not agree in every bit.
_UNITS_APART = {torch.float32: 8, torch.float64: 256}


def why_singular(gram: Gram, recipe: Recipe | Recipes | None) -> str | None:
    """Say why a symmetric Gram is exactly singular, if that can be seen without forming it."""
    jacobian, each = gram.left, gram.rows_per_sample
    start, rows = (each * samples for samples in jacobian.extent)
    traced = jacobian.outputs // each
    if rows > (rank := sum(jacobian.sizes.values()) * traced):
        against = "parameters" if traced == 1 else "parameters times outputs"
        what = "points" if each == 1 else "rows"
        return f"there are more {what} ({rows:,}) than {against} ({rank:,})"
    if isinstance(recipe, Recipes):
        if cause := _weak_members(gram):
            return cause
        # No other weight changes the rank, and without them equal rows are equal again.
        gram = _unweighted(gram, [member.jacobian for member, _ in recipe.members(gram)])
        jacobian = gram.left

    @cache
    def finest() -> Jacobian:
        """Return the Jacobian that must confirm a zero, as float32 can round a difference away."""
        if recipe is None or jacobian.ranks.size > 1:
            return jacobian
        if isinstance(recipe, Recipe):
            return recipe.widened(gram)
        members = [(gram.between(member.jacobian), own) for member, own in recipe.members(gram)]
        return _unweighted(gram, [own.widened(g) if own else g.left for g, own in members]).left

    diagonal = gram.at(torch.float64).diagonal()
    if cause := _equal_rows(gram, diagonal, recipe, finest):
        return cause
    zeros = (diagonal == 0).nonzero()[:_MOST_CANDIDATES, 0] + start
    for row in [row for theirs in jacobian.ranks.gather(zeros.tolist()) for row in theirs]:
        own = slice(None) if each == 1 else slice(row % each, row % each + 1)
        # A square that underflows is zero too, so the gradients themselves are read.
        if not any(
            jacobian.ranks.gather(any(g[own].any() for (g,) in _rows(finest(), row // each)))
        ):
            return f"row {row} has no gradient"
    return None


def _joint_of(gram: Gram) -> Joint:
    joint = local_of(gram.left)
    assert isinstance(joint, Joint)
    return joint


def _unweighted(gram: Gram, members: Sequence[Jacobian]) -> Gram:
    joint = _joint_of(gram).with_members(members)
    if isinstance(gram.left, Sharded):
        return gram.between(dataclasses.replace(gram.left, local=joint))
    return gram.between(joint)


def _weak_members(gram: Gram) -> str | None:
    """Look for rows of a stack that have a weight of zero, or too few parameters between them."""
    joint, each, whole = _joint_of(gram), gram.rows_per_sample, gram.left
    own = [
        (
            each * (whole.extent[0] + span.start),
            each * (span.stop - span.start),
            m.weight,
            {*m.names.values()},
        )
        for m, span in zip(joint.members, joint.spans, strict=True)
        if span.start < span.stop
    ]
    members = [member for theirs in whole.ranks.gather(own) for member in theirs]
    for first, _, weight, names in members:
        if weight == 0:
            return f"row {first} has a weight of zero"
        rows = sum(count for _, count, _, theirs in members if theirs <= names)
        size = sum(whole.sizes[name] for name in names)
        if size and rows > size * (whole.outputs // each):
            return (
                f"{rows:,} rows of the stack, among them row {first}, depend on only "
                f"{plural(size, 'parameter')}"
            )
    return None


def _point(gram: Gram, recipes: Recipes, sample: int) -> tuple[list[float], int | None] | None:
    """Return the input of one of a stack's samples, if it is known. Beside it is a number that all
    samples of one output of one plain chain share."""
    joint, found = _joint_of(gram), None
    sample -= gram.left.extent[0]
    for i, (span, recipe) in enumerate(zip(joint.spans, recipes.each, strict=True)):
        if recipe is not None and span.start <= sample < span.stop:
            at, output = divmod(
                sample - span.start, joint.members[i].jacobian.outputs // joint.outputs
            )
            point = (
                recipe.batch.slice(slice(at, at + 1)).mapped(lambda t: t.cpu().double()).points()
            )
            kind = output * len(joint.members) + i if recipe.treats_rows_alike else None
            found = point.flatten().tolist(), kind
    return next(filter(None, gram.left.ranks.gather(found)), None)


def _equal_in_stack(
    gram: Gram, recipes: Recipes, i: int, j: int, finest: Callable[[], Jacobian]
) -> bool:
    """Return whether two samples are one point, in one member or in two, and their gradients
    are the same but for a sign."""
    one, other = _point(gram, recipes, i), _point(gram, recipes, j)
    if one is None or other is None or one[0] != other[0]:
        return False
    in_one_chain = one[1] is not None and one[1] == other[1]
    alike = (all(gram.left.ranks.gather(_alike(finest(), i, j, sign))) for sign in (1, -1))
    return in_one_chain or any(alike)


def _equal_rows(
    gram: Gram, diagonal: Tensor, recipe: Recipe | Recipes | None, finest: Callable[[], Jacobian]
) -> str | None:
    """Look for two samples with the same Jacobian, or opposite ones.

    Such samples give the same number, but for its sign, when a random direction is pushed through,
    and have the same `diagonal`. Sorting by those, or by the points, only finds candidates. Their
    gradients decide.
    """
    jacobian, generator = gram.left, torch.Generator("cpu").manual_seed(0)
    ranks, eps = jacobian.ranks, torch.finfo(jacobian.dtype).eps
    tangents = {
        name: torch.randn(1, size, dtype=torch.float32, device="cpu", generator=generator).to(
            diagonal
        )
        for name, size in jacobian.sizes.items()
    }
    pushed = jacobian.jvp(tangents, diagonal.new_empty(0, 1), gram.backend)
    lengths = (
        diagonal.view(jacobian.samples, gram.rows_per_sample).sum(1, keepdim=True).abs().sqrt()
    )
    both = torch.cat([pushed.unflatten(0, jacobian.output.shape).abs().sum(1), lengths], 1)
    keys = torch.cat(ranks.gather(both.cpu()))
    scale = eps**0.5 * keys.sum(1)

    if isinstance(recipe, Recipe):
        own = recipe.batch.mapped(lambda tensor: tensor.cpu().double()).points()
        points = torch.cat(ranks.gather(own if len(own) == jacobian.samples else own.view(1, -1)))
        mix = torch.rand(points.shape[1], dtype=torch.float64, device="cpu", generator=generator)
        for i, j in _neighbours((points * mix).sum(1, keepdim=True), torch.zeros_like(scale)):
            if not torch.equal(points[i], points[j]):
                continue
            chain = all(ranks.gather(recipe.treats_rows_alike))
            if chain or all(ranks.gather(_alike(finest(), i, j))):
                return f"rows {i} and {j} of x are the same point"
    for i, j in _neighbours(keys, scale * eps**0.25):
        rows, aside = f"rows {i} and {j} of x", ""
        if isinstance(recipe, Recipes):
            each, aside = gram.rows_per_sample, ", but for any weights"
            rows = f"rows {i * each} and {j * each} of the stack"
            if _equal_in_stack(gram, recipe, i, j, finest):
                return f"{rows} are the same point"
        if _sign_between(jacobian, i, j) and (sign := _sign_between(finest(), i, j)):
            return f"{rows} have {'the same' if sign > 0 else 'opposite'} gradients{aside}"
    return None


def _neighbours(keys: Tensor, allowed: Tensor) -> Iterator[tuple[int, int]]:
    """Yield pairs of rows whose keys are close, those of the earliest rows first."""
    order = keys[:, 0].argsort(stable=True)
    close = keys[order].diff(dim=0).abs().sum(1) <= allowed[order][1:]
    pairs = torch.stack([order[:-1], order[1:]], 1)[close].sort(1).values
    return map(tuple, pairs[pairs[:, 0].argsort(stable=True)][:_MOST_CANDIDATES].tolist())


def _rows(jacobian: Jacobian, *samples: int) -> Iterator[list[Tensor]]:
    """Yield, for one parameter after another, each sample's gradients, (outputs, size)."""
    taken = jacobian.take(torch.tensor(samples, device="cpu"))
    rows = [b.select(slice(n, n + 1)) for _, b in taken.blocks() for n in range(b.samples)]
    for name, size in jacobian.sizes.items():
        # In float64, where no product of two float32 factors is rounded or vanishes.
        yield [
            add_up(row.parts[name], torch.float64)[0]
            if name in row.sizes
            else row.output.new_zeros(row.outputs, size, dtype=torch.float64)
            for row in rows
        ]


def _sign_between(jacobian: Jacobian, i: int, j: int) -> int:
    """Return 1 or -1 if that turns one sample's gradients into the other's exactly, else 0."""
    signs = {1, -1}
    for one, other in _rows(jacobian, i, j):
        if not (signs := {sign for sign in signs if torch.equal(one, sign * other)}):
            break
    return max(set.intersection(*jacobian.ranks.gather(signs)), default=0)


def _alike(jacobian: Jacobian, i: int, j: int, sign: int = 1) -> bool:
    """Return whether two samples' gradients differ only by rounding. Each parameter is judged on
    its own scale, so that a small one is not lost beside a large one."""
    share = _UNITS_APART[jacobian.dtype] * torch.finfo(jacobian.dtype).eps
    return all(
        ((one - sign * other).abs() <= share * one.abs().amax(1, keepdim=True)).all()
        and torch.equal(one == 0, other == 0)
        for one, other in _rows(jacobian, i, j)
        if one.numel()
    )
