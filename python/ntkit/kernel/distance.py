"""Measures the distance between two evaluations of one Jacobian."""

import math

import torch
from torch import Tensor

from ntkit.backend.portable import Backend
from ntkit.full_precision import ordinary_torch
from ntkit.jacobian.protocol import Held, Jacobian
from ntkit.memory import chosen_budget

_PROBES = 4
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**17, 2**23  # Numbers in a temporary.


def frobenius_distance(one: Jacobian, other: Jacobian, backend: Backend) -> float:
    """Return the Frobenius norm of the difference, over the parameters of `one`.

    A weight's share is computed from its two factors, at the cost of reading them. That of any
    other parameter is estimated from a few vectors of random signs.
    """
    generator = torch.Generator("cpu").manual_seed(0)
    total = torch.zeros((), dtype=torch.float64, device=one.device)
    finer = max(one, other, key=lambda jacobian: len(jacobian.ranges))
    for span in finer.ranges:
        ours, theirs = (side.section(span).block(span) for side in (one, other))
        rest = []
        with ordinary_torch(one.device):
            for name in ours.sizes:
                if (square := _by_factors(ours, theirs, name)) is None:
                    rest.append(name)
                else:
                    total += square
        ours, theirs = ours.only(rest), theirs.only(rest)
        signs = random_signs((ours.output.numel(), _PROBES), generator, one.device).double()
        # A probe's two gradients and their difference are each as long as the parameters.
        tight = 24 * _PROBES * sum(ours.sizes.values()) > chosen_budget() / 8
        for probes in signs.split(1 if tight else _PROBES, 1):
            second = theirs.vjp(probes, backend)
            for name, own in ours.vjp(probes, backend).items():
                total += (own - second.pop(name, 0)).square_().sum() / _PROBES
        del ours, theirs
    return math.sqrt(total)


def _by_factors(ours: Held, theirs: Held, name: str) -> Tensor | None:
    """Return a parameter's squared distance, or None unless both sides have one outer product."""
    outers = [part.factored() for side in (ours, theirs) for part in side.parts.get(name, [])]
    if len(outers) != 2 or name not in theirs.sizes:
        return None
    one, other = outers
    if one is None or other is None or one.matrix != other.matrix:
        return None
    room = min(_CPU_BLOCK if ours.output.is_cpu else _ACCELERATOR_BLOCK, chosen_budget() / 800)
    step = max(int(room) // (ours.outputs * max(*one.matrix, 1)), 1)
    total = ours.output.new_zeros((), dtype=torch.float64)
    for rows in zip(*(side.split(step) for side in (*one.sides, *other.sides)), strict=True):
        d, a, other_d, other_a = (side.double() for side in rows)
        # The difference is Δd a'ᵀ + d Δaᵀ, in which nothing large is left to cancel.
        moved_d, moved_a, dot = other_d - d, other_a - a, torch.linalg.vecdot
        first = dot(moved_d, moved_d) * dot(other_a, other_a)
        second = dot(d, d) * dot(moved_a, moved_a)
        total += (first + second + 2 * dot(moved_d, d) * dot(other_a, moved_a)).abs().sum()
    return total


def random_signs(
    shape: tuple[int, ...], generator: torch.Generator, device: torch.device
) -> Tensor:
    """Draw 1 or -1 for each entry, as int8, and the same on any device."""
    drawn = torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu")
    return (2 * drawn - 1).to(device)
