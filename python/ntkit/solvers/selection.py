"""Chooses the rows of a kernel that say most about the others."""

from __future__ import annotations

from typing import Any

import torch

from ntkit.errors import NTKMemoryError, require_count
from ntkit.progress import ProgressOption, reporting
from ntkit.solvers.landmarks import Landmarks, most_landmarks
from ntkit.solvers.operators import Symmetric, as_operator

_POOL = 4096  # With no more rows than this, all are candidates, and nothing is left to chance.
_FIRST = 64  # Rows in the first stage of a larger kernel.
_GROWTH = 1.5


def select(kernel: Symmetric, count: int, *, seed: int = 0, progress: ProgressOption = None) -> Any:
    """Choose the most informative rows of a kernel, such as pixels or collocation points.

    This is pivoted Cholesky: each row is the one whose gradient the rows before it explain least.
    Beyond 4096 rows, or what the memory budget allows, it is the best of a few thousand candidates,
    which are drawn where most is left to explain. The matrix is never formed.

    Args:
        kernel: A `Kernel`, or a positive semidefinite matrix. With O outputs, row i of a `Kernel`
            belongs to sample i // O. To choose whole samples, make it with `outputs="trace"`.
        count: How many rows. Once the chosen ones explain all others to rounding, the rest of the
            list is drawn at random.
        seed: The seed with which the candidates are drawn.
        progress: True or False for a bar, or a function that gets the fraction done, as for `ntk`.

    Returns:
        Distinct int64 row numbers, the most informative first. Under `group=` they count the rows
        of all ranks, and every rank gets them all.

    >>> import torch
    >>> from ntkit import select
    >>> select(torch.tensor([[4.0, 4.0, 0.0], [4.0, 5.0, 0.0], [0.0, 0.0, 2.0]]), 2).tolist()
    [1, 2]
    """
    operator = as_operator(kernel, "select")
    with operator.ranks.together():
        require_count("select", "count", count, least=0, most=operator.size)
        require_count("select", "seed", seed, least=0)
    operator.ranks.require_same((count, seed), "select: every rank must pass the same arguments.")
    wanted, room = min(int(count), operator.parameters or operator.size), most_landmarks(operator)
    with reporting(progress, "select") as report:
        landmarks = Landmarks(operator, operator.diagonal(), min(wanted, room), int(seed))
        stage = wanted if operator.size <= min(_POOL, room) else _FIRST
        while len(landmarks) < landmarks.most and not landmarks.exhausted:
            landmarks.grow(max(stage, int(_GROWTH * len(landmarks))), _POOL)
            if report is not None:
                report(len(landmarks) / wanted)
        if len(landmarks) < wanted and not landmarks.exhausted:
            raise NTKMemoryError(
                f"select: the memory budget has room for {room:,} rows, not {count:,}. Raise it, "
                "or ask for fewer."
            )
        generator = torch.Generator("cpu").manual_seed(int(seed))
        others = torch.randperm(operator.size, generator=generator, device="cpu")
        rows = torch.cat([landmarks.rows, others[~torch.isin(others, landmarks.rows)]])
        return operator.give(rows[:count].to(operator.device, copy=True))
