"""Measures each parameter in a unit of its own, which evens out their shares of the trace.

This is Marquardt's scaling, with one number for each tensor so that J stays factored. Without it,
a damping that restrains the most sensitive layer freezes the others. It goes half way, replacing
each share by its root: equal shares would undo the balance that an initialisation has chosen, and
put too much of a step into small, strongly nonlinear layers.
"""

import dataclasses
import math
import operator
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ntkit.jacobian.joint import Member
from ntkit.jacobian.parts import Part
from ntkit.jacobian.protocol import Chunked, Held
from ntkit.kernel.operator import Kernel, kernel_of, state_of

_FAINT = 1e-8  # A smaller share of the trace may be rounding alone.


def column_squares(kernel: Kernel) -> dict[str, float]:
    """Return each parameter's share of the kernel's trace."""
    gram = state_of(kernel).gram
    totals = {name: gram.left.output.new_zeros((), dtype=gram.dtype) for name in gram.left.sizes}
    for _, block in gram.left.blocks():
        for name in block.sizes:
            totals[name] += gram.between(block.only([name])).diagonal().sum()
    return dict(zip(totals, torch.stack([*totals.values()]).tolist(), strict=True))


def units_of(squares: Sequence[float]) -> list[float]:
    """Return the unit of each parameter, given its share of the trace."""
    trace = sum(squares) or 1.0
    return [(square / trace + _FAINT) ** -0.25 / math.sqrt(trace) for square in squares]


def sized_units(squares: Sequence[float], sizes: Sequence[float], loss: float) -> list[float]:
    """Return `units_of`, allowing for the root mean square of each parameter's entries.

    In physical units, a modulus of 1e11 beside a network has a share far below `_FAINT`. It differs
    from rounding in that a change by its own size, or by 1, moves the residuals as much as such a
    change of the others does. Where its share of that is far the larger, it counts instead.
    """
    units, roots = units_of(squares), list(map(math.sqrt, squares))
    whole = math.hypot(*roots)
    moved = math.hypot(math.sqrt(loss), *map(operator.mul, roots, sizes)) or math.inf
    for i, (root, size) in enumerate(zip(roots, sizes, strict=True)):
        share = min(root * max(size, 1) / moved, 1) ** 2
        if root and _FAINT * share > (root / whole) ** 2:
            units[i] = (share + _FAINT) ** -0.25 * math.sqrt(share) / root
    return units


def rescaled(kernel: Kernel, scales: Mapping[str, float]) -> Kernel:
    """Return the kernel with each parameter's columns of J multiplied by its scale."""
    state = state_of(kernel)
    old = state.gram.left
    if isinstance(old, Chunked):
        new = dataclasses.replace(old, evaluate=lambda rows: _rescaled(old.block(rows), scales))
        return kernel_of(state._replace(gram=state.gram.between(new)))
    held = _rescaled(old.block(old.ranges[0]), scales)
    return kernel_of(state._replace(gram=state.gram.between(held)))


def _rescaled(block: Held, scales: Mapping[str, float]) -> Held:
    parts: dict[str, tuple[Part, ...]] = {}
    done: dict[int, tuple[Tensor, float]] = {}  # New backprops and their scale, by the old's id.
    # A weight comes after its bias and takes the same backprops, so the two stay one term.
    for name in sorted(block.sizes, key=lambda name: block.parts[name][0].factored() is not None):
        (first, *others), scale = block.parts[name], scales[name]
        if not others and first.factored() is first and id(first.backprops) in done:
            backprops, theirs = done[id(first.backprops)]
            parts[name] = (dataclasses.replace(first.scaled(scale / theirs), backprops=backprops),)
        else:
            parts[name] = (
                Member.of(block.only([name]), scale, {}).block(block.ranges[0]).parts[name]
            )
            done[id(first.backprops)] = parts[name][0].backprops, scale
    return dataclasses.replace(block, parts=parts)
