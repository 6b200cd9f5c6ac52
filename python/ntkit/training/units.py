"""Measures each parameter in a unit of its own, which evens out their shares of the trace.

This is Marquardt's scaling, with one number for each tensor so that J stays factored. Without it,
a damping that restrains the most sensitive layer freezes the others. It goes half way, replacing
each share by its root: equal shares would undo the balance that an initialisation has chosen, and
put too much of a step into small, strongly nonlinear layers.
"""

import dataclasses
import math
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
