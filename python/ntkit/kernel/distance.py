"""Measures the distance between two evaluations of one Jacobian."""

import math

import torch
from torch import Tensor

from ntkit.backend.portable import Backend
from ntkit.full_precision import ordinary_torch
from ntkit.jacobian.parts import add_up, total_cost
from ntkit.jacobian.protocol import Held, Jacobian, even_ranges
from ntkit.memory import chosen_budget

_PROBES = 4
_NARROW = 8  # Gradients with up to so many numbers for each of an entry's operations are compared.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**17, 2**23  # Numbers in a temporary.


def frobenius_distance(one: Jacobian, other: Jacobian, backend: Backend, doubt: float = 1) -> float:
    """Return the Frobenius norm of the difference, over the parameters of `one`.

    The share of a weight, or of gradients that are written out, is computed at the cost of reading
    them. That of any other parameter is estimated from a few vectors of random signs, and counts
    `doubt` times: a difference of low rank can look several times smaller than it is.
    """
    generator = torch.Generator("cpu").manual_seed(0)
    total = torch.zeros((), dtype=torch.float64, device=one.device)
    finer = max(one, other, key=lambda jacobian: len(jacobian.ranges))
    for span in finer.ranges:
        ours, theirs = (side.section(span).block(span) for side in (one, other))
        rest = []
        with ordinary_torch(one.device):
            for name in ours.sizes:
                if (square := _exact_square(ours, theirs, name)) is None:
                    rest.append(name)
                else:
                    total = total + square  # It may have been made in inference mode.
        ours, theirs = ours.only(rest), theirs.only(rest)
        signs = random_signs((ours.output.numel(), _PROBES), generator, one.device).double()
        # A probe's two gradients and their difference are each as long as the parameters.
        tight = 24 * _PROBES * sum(ours.sizes.values()) > chosen_budget() / 8
        for probes in signs.split(1 if tight else _PROBES, 1):
            second = theirs.vjp(probes, backend)
            for name, own in ours.vjp(probes, backend).items():
                total = total + (own - second.pop(name, 0)).square_().sum() * (doubt**2 / _PROBES)
        del ours, theirs
    return math.sqrt(total)


def _exact_square(ours: Held, theirs: Held, name: str) -> Tensor | None:
    """Return a parameter's squared distance, or None unless each side has one outer product, or
    its gradients are written out or take about as few numbers as its factors."""
    if name not in theirs.sizes:
        return None
    parts = ours.parts[name], theirs.parts[name]
    outers = [own[0].factored() if len(own) == 1 else None for own in parts]
    room = min(_CPU_BLOCK if ours.output.is_cpu else _ACCELERATOR_BLOCK, chosen_budget() / 800)
    total = ours.output.new_zeros((), dtype=torch.float64)
    if (one := outers[0]) and (other := outers[1]) and one.matrix == other.matrix:
        step = max(int(room) // (ours.outputs * max(*one.matrix, 1)), 1)
        for rows in zip(*(side.split(step) for side in (*one.sides, *other.sides)), strict=True):
            d, a, other_d, other_a = (side.double() for side in rows)
            # The difference is Δd a'ᵀ + d Δaᵀ, in which nothing large is left to cancel.
            moved_d, moved_a, dot = other_d - d, other_a - a, torch.linalg.vecdot
            first = dot(moved_d, moved_d) * dot(other_a, other_a)
            second = dot(d, d) * dot(moved_a, moved_a)
            total += (first + second + 2 * dot(moved_d, d) * dot(other_a, moved_a)).abs().sum()
        return total
    if not all(parts) or (size := ours.sizes[name]) > _NARROW * max(total_cost(parts[0]).entry, 1):
        return None
    for span in even_ranges(ours.samples, max(int(room) // (ours.outputs * size + 1), 1)):
        own, others = (
            add_up(side.only([name]).select(span).parts[name], torch.float64)
            for side in (ours, theirs)
        )
        total += (own - others).square_().sum()
    return total


def random_signs(
    shape: tuple[int, ...], generator: torch.Generator, device: torch.device
) -> Tensor:
    """Draw 1 or -1 for each entry, as int8, and the same on any device."""
    drawn = torch.randint(2, shape, generator=generator, dtype=torch.int8, device="cpu")
    return (2 * drawn - 1).to(device)
