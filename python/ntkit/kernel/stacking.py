"""`stack`: one `Kernel` with the rows of several."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce

import torch

from ntkit.arrays import Array, as_tensor, dtype_name, nonfinite_rows
from ntkit.errors import NTKTypeError, NTKValueError, plural, warn
from ntkit.jacobian.joint import Joint, Member
from ntkit.jacobian.protocol import Jacobian, Parameter
from ntkit.jacobian.sharded import Sharded
from ntkit.jacobian.union import Union, union_of
from ntkit.kernel.gram import Gram
from ntkit.kernel.operator import Kernel, kernel_of, state_of
from ntkit.kernel.sensitivity import Recipes
from ntkit.kernel.state import State


def stack(kernels: Iterable[Kernel], weights: Sequence[float] | Array | None = None) -> Kernel:
    """Join kernels into one that has each one's rows in turn, such as a PINN's boundary, initial
    and residual rows.

    Block (i, j) is `weights[i] * weights[j] * kernels[i].cross(kernels[j])`. No entry is computed
    until it is asked for, and everything that takes a `Kernel` takes the result.

    Args:
        kernels: `Kernel`s on one device. They may differ in their points, their number of outputs
            and the parameters that they depend on, and may be stacks themselves. Under `group=`
            all must have the same group, and each rank stacks its own rows.
        weights: One number for each kernel, which multiplies its rows of the Jacobian, and so its
            own block by the square. By default all are 1.

    Returns:
        A `Kernel` in the widest of their dtypes, over all their parameters. Its results are NumPy
        arrays if those of all the kernels are.

    >>> import torch
    >>> from ntkit import Kernel, stack
    >>> layer = torch.nn.Linear(1, 1)
    >>> inside = Kernel(layer, torch.tensor([[1.0], [2.0]]))
    >>> edge = Kernel(layer, torch.tensor([[0.0]]))
    >>> stack([inside, edge], weights=[1, 10]).dense().tolist()
    [[2.0, 3.0, 10.0], [3.0, 5.0, 10.0], [10.0, 10.0, 100.0]]
    """
    states = _checked_states(kernels)
    first, ranks = states[0].gram, states[0].gram.left.ranks
    with ranks.together():
        factors = _checked_weights(weights, len(states))
        _require_one_place(states)
        # A kernel with no rows has no say in the number of outputs, and uses no parameter.
        kept = [i for i, state in enumerate(states) if state.gram.shape[1]] or [0]
        reduction = _reduction({i: states[i].gram for i in kept})
        union = union_of([state.columns() for state in states])
        members, recipes = [], []
        for i in kept:
            for leaf, weight, names in states[i].leaves():
                joint_names = {own: union.names[i][name] for own, name in names.items()}
                members.append(Member.of(leaf.gram.left, weight * factors[i], joint_names))
                recipes.append(leaf.own_recipe)
        used = {name for member in members for name in member.names.values()}
        parameters = [parameter for parameter in union.parameters if parameter.name in used]
        unused, coverage = _account(states, union, used)
        joint: Jacobian = Joint.of(members, parameters, coverage)
        dtype = reduce(torch.promote_types, (state.gram.dtype for state in states))
        gram = Gram(joint, joint, reduction, dtype, first.backend)
        for member in members:
            _require_in_range(member, gram)
    if ranks.size > 1:
        ranks.require_same(factors, "stack: every rank must pass the same weights.")
        ranks.require_same(
            union.names,
            "stack: the ranks name the parameters differently. Pass params={name: tensor} to each "
            "Kernel.",
        )
        gram = gram.between(Sharded.of(joint, ranks, reduction, {}))
    if union.doubt:
        warn(f"stack: {union.doubt}")
    gives_tensors = any(state.gives_tensors for state in states)
    return kernel_of(State(gram, Recipes(tuple(recipes)), gives_tensors, unused))


def _checked_states(kernels: object) -> list[State]:
    if isinstance(kernels, Mapping) or not isinstance(kernels, Iterable):
        raise NTKTypeError(
            f"stack: kernels must be a list of Kernels, not {type(kernels).__name__}. Use "
            "stack([first, second])."
        )
    states = []
    for i, kernel in enumerate(kernels):
        if not isinstance(kernel, Kernel):
            raise NTKTypeError(
                f"stack: kernels[{i}] is {type(kernel).__name__}, not a Kernel. The blocks between "
                "kernels come from their factors, so make each with ntkit.Kernel(model, x)."
            )
        states.append(state_of(kernel))
    if not states:
        raise NTKValueError("stack: kernels is empty, and needs at least one Kernel.")
    return states


def _checked_weights(weights: object, count: int) -> list[float]:
    if weights is None:
        return [1.0] * count
    if isinstance(weights, Mapping | set | str) or not (
        isinstance(weights, Iterable) and getattr(weights, "ndim", None) != 0
    ):
        raise NTKTypeError(
            f"stack: weights must be a list with one number for each kernel, not {weights!r}."
        )
    numbers = []
    for i, weight in enumerate(weights):
        given = as_tensor(weight, "stack", f"weights[{i}]").detach()
        if given.numel() != 1:
            raise NTKValueError(
                f"stack: weights[{i}] has shape {tuple(given.shape)}, and must be one number. To "
                "weight each point, multiply the function's output before making its Kernel."
            )
        if not math.isfinite(number := float(given)):
            raise NTKValueError(f"stack: weights[{i}] is {number}, and must be finite.")
        numbers.append(number)
    if len(numbers) != count:
        raise NTKValueError(
            f"stack: it got {plural(len(numbers), 'weight')} for {plural(count, 'kernel')}."
        )
    return numbers


def _require_one_place(states: Sequence[State]) -> None:
    first = states[0].gram.left
    for i, own in enumerate(state.gram.left for state in states):
        if own.device != first.device:
            raise NTKValueError(
                f"stack: kernels[0] is on {first.device} and kernels[{i}] is on {own.device}. "
                "Make them on one device."
            )
        if own.ranks.processes != first.ranks.processes and own.ranks.size * first.ranks.size > 1:
            raise NTKValueError(
                f"stack: kernels[0] and kernels[{i}] differ in group=. Make all with one group. A "
                "rank may have no rows of a kernel."
            )


def _reduction(grams: Mapping[int, Gram]) -> str:
    """With one output, `matrix` and `trace` are the same."""
    kinds = {i: (gram.reduction, gram.left.outputs) for i, gram in grams.items()}
    if len(set(kinds.values())) == 1:
        return next(iter(kinds.values()))[0]
    for i, (reduction, outputs) in kinds.items():
        if reduction == "trace" and outputs > 1:
            j = next(j for j in kinds if kinds[j] != kinds[i])
            raise NTKValueError(
                f"stack: kernels[{i}] sums over {outputs} outputs (outputs='trace'), and "
                f"kernels[{j}] has {plural(kinds[j][1], 'output')} and outputs='{kinds[j][0]}', so "
                "there is no block between them. Make all with outputs='matrix'."
            )
    return "matrix"


def _account(
    states: Sequence[State], union: Union, used: set[str]
) -> tuple[tuple[Parameter, ...], dict[str, str]]:
    """Return the parameters on which no row depends, and the stack's coverage."""
    unused = [parameter for parameter in union.parameters if parameter.name not in used]
    coverage = {p.name: "fused" if p.name in used else "unused" for p in union.parameters}
    for state, names in zip(states, union.names, strict=True):
        jacobian = state.gram.left
        known = {id(p.tensor) for p in (*union.parameters, *unused) if p.tensor is not None}
        found = {p.name for p in state.unused if id(p.tensor) in known}
        unused += (p for p in state.unused if p.name not in found and p.name not in coverage)
        keeps_names = all(own == name for own, name in names.items())
        for own, way in jacobian.coverage.items():
            if way == "explicit" and names[own] in used:
                coverage[names[own]] = way
            elif own not in names and own not in found and (keeps_names or way == "unused"):
                coverage.setdefault(own, way)
    return tuple(unused), coverage


def _require_in_range(member: Member, gram: Gram) -> None:
    """Refuse a weight that would make the entries overflow, or the factors vanish."""
    size, dtype = abs(member.weight), member.jacobian.dtype
    if 0 < size < math.sqrt(torch.finfo(dtype).tiny):
        fault = f"has a square too small for {dtype_name(dtype)}"
    elif size > 1 and _overflows(member, gram):
        fault = f"makes the kernel overflow {dtype_name(dtype)}"
    else:
        return
    raise NTKValueError(f"stack: a weight of {member.weight:g} {fault}. Rescale the weights.")


def _overflows(member: Member, gram: Gram) -> bool:
    """No entry exceeds the largest on the diagonal."""
    blocks = map(member.block, member.jacobian.ranges)
    return any(nonfinite_rows(gram.between(block).diagonal()) for block in blocks)
