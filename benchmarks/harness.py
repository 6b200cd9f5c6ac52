"""Sets figures beside their targets, checks agreement, and runs calls in a fresh process."""

import multiprocessing
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from ntkit.arrays import dtype_name
from ntkit.bench.meters import compare
from ntkit.bench.report import Row

T = TypeVar("T")
GEMM_SIZE = 4096


def judged(
    measure: str,
    dtype: torch.dtype,
    target: float,
    figures: dict[str, float],
    raw: dict[str, float],
    at_most: bool = False,
) -> Iterator[Row]:
    """Yield a row for each model's figure. `raw` has the seconds or bytes behind the figures."""
    shared = {"target": target, "at_most": at_most, "details": {"raw": raw}}
    for model, figure in figures.items():
        yield Row(measure, dtype_name(dtype), model, figure=figure, **shared)


def require_agreement(actual: Tensor, expected: Tensor, what: str) -> None:
    error, agrees = compare(actual, expected, actual.dtype)
    if not agrees:
        raise ValueError(f"{what} differs from its rival by {error:.1e}")


def in_a_new_process(function: Callable[..., T], *arguments: object) -> T:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)
