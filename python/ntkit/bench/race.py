"""Checks several methods against float64 on one problem, and then times them in turns."""

import copy
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ntkit.arrays import dtype_name
from ntkit.bench import plain
from ntkit.bench.meters import Gemms, compare, finished, median_seconds, with_peak
from ntkit.bench.report import OURS, Row
from ntkit.bench.shapes import Shape
from ntkit.kernel.function import ntk
from ntkit.memory import free_bytes, ran_out_of_memory
from ntkit.networks.mlp import MLP

BLOCKED, FORMULA = "torch, blocked", "torch, as written"
OUT_OF_MEMORY, DISAGREES = "out of memory", "disagrees with float64"
_CHECKED = 48  # Samples on each side.
_TURN = 0.25  # Seconds that a short call is repeated for.


@dataclass(frozen=True)
class Problem:
    shape: Shape
    net: MLP
    x1: Tensor
    x2: Tensor | None

    @staticmethod
    def of(shape: Shape, dtype: torch.dtype, device: torch.device) -> "Problem":
        generator = torch.Generator().manual_seed(1)
        x = torch.rand(shape.n + (shape.m or 0), shape.widths[0], dtype=dtype, generator=generator)
        x, net = (2 * x - 1).to(device), MLP(shape.widths, shape.activation, dtype=dtype).to(device)
        return Problem(shape, net, x[: shape.n], x[shape.n :] if shape.m else None)

    def expected(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return some rows and columns, spread over the kernel, and their entries in float64."""
        each = self.shape.rows_per_sample
        sides = self.x1, self.x1 if self.x2 is None else self.x2
        chosen = [torch.linspace(0, len(x) - 1, _CHECKED).round().long() for x in sides]
        x1, x2 = (x[samples].double() for x, samples in zip(sides, chosen, strict=True))
        entries = plain.formula(copy.deepcopy(self.net).double(), x1, x2, self.shape.outputs)
        rows, columns = ((each * i[:, None] + torch.arange(each)).flatten() for i in chosen)
        return rows, columns, entries.cpu()


class Trial(NamedTuple):
    """Holds the sampled entries, time and peak memory of a contender's first call."""

    entries: Tensor
    seconds: float
    peak_bytes: int | None
    remarks: Mapping[str, Any] = {}


class Excused(Exception):
    """A contender cannot run this problem. The message says why."""


class Contender(Protocol):
    def trial(self, rows: Tensor, columns: Tensor) -> Trial: ...

    def __call__(self) -> object:
        """Compute the kernel. A contender that is timed in another process returns its seconds."""


@dataclass
class Local:
    """Runs a contender in this process."""

    call: Callable[[], Tensor]
    device: torch.device
    needs: int  # Bytes.

    def trial(self, rows: Tensor, columns: Tensor) -> Trial:
        if self.needs > (free_bytes(self.device) or math.inf):
            raise Excused(OUT_OF_MEMORY)
        start = time.perf_counter()
        kernel, peak = with_peak(self, self.device)
        seconds = time.perf_counter() - start
        return Trial(kernel[rows[:, None], columns].cpu(), seconds, peak)

    def __call__(self) -> Tensor:
        try:
            return finished(self.call, self.device)()
        except (MemoryError, RuntimeError) as error:
            if ran_out_of_memory(error):
                raise Excused(OUT_OF_MEMORY) from error
            raise


def local_contenders(problem: Problem) -> dict[str, Contender]:
    shape, net, x1, x2 = problem.shape, problem.net, problem.x1, problem.x2
    kernel = shape.entries * x1.element_size()
    factors = shape.numbers * x1.element_size() - kernel
    ntk(net, x1[:_CHECKED], outputs=shape.outputs)  # Loads its code, and runs any self-check.
    ours = partial(ntk, net, x1, x2, outputs=shape.outputs, progress=False)
    blocked = partial(plain.blocked, net, x1, x2, shape.outputs, _best_tile(problem))
    written = partial(plain.formula, net, x1, x2, shape.outputs)
    return {
        OURS: Local(ours, x1.device, kernel + factors),
        BLOCKED: Local(blocked, x1.device, kernel + 2 * factors),
        FORMULA: Local(written, x1.device, 5 * kernel + 3 * factors),
    }


def _best_tile(problem: Problem) -> int:
    """Return the fastest of three tile sizes for `plain.blocked`, on a part of the problem."""
    shape, x1, x2 = problem.shape, problem.x1, problem.x2
    tiles = (256, 512, 1024) if x1.device.type == "cpu" else (2048, 4096, 8192)
    samples = 2 * tiles[-1] // shape.rows_per_sample
    part = x1[:samples], None if x2 is None else x2[:samples]
    blocked = partial(plain.blocked, problem.net, *part, shape.outputs)
    calls = {str(tile): Local(partial(blocked, tile), x1.device, 0) for tile in tiles}
    try:
        seconds = median_seconds(calls, 3 if shape.depth < 4000 else 1, rest=0)
    except Excused:
        return tiles[0]
    return int(min(seconds, key=seconds.__getitem__))


def _recording(contender: Contender, row: Row) -> Callable[[], object]:
    """Wrap a contender so that, if it drops out, its row says why and the others go on."""

    def call() -> object:
        try:
            return None if row.status else contender()
        except Excused as cause:
            row.status = str(cause)
            return None

    return call


def race(
    name: str,
    problem: Problem,
    contenders: Mapping[str, Contender],
    rounds: int,
    slow: float = math.inf,
) -> list[Row]:
    """Check and time the contenders, and return a row for each. A rival whose first call took over
    `slow` seconds is timed only once more, and the better time counts."""
    shape, dtype = problem.shape, problem.x1.dtype
    rows, columns, expected = problem.expected()
    results, first = {}, {}
    for method, contender in contenders.items():
        results[method] = row = Row(name, dtype_name(dtype), method)
        try:
            trial = contender.trial(rows, columns)
        except Excused as cause:
            row.status = str(cause)
            continue
        row.error, agrees = compare(trial.entries, expected, dtype)
        row.peak_bytes, row.details = trial.peak_bytes, dict(trial.remarks)
        if agrees:
            first[method] = trial.seconds
        else:
            row.status = DISAGREES

    gemms = Gemms(dtype, problem.x1.device)
    calls = {method: _recording(contenders[method], results[method]) for method in first}
    once = {m: calls.pop(m) for m in first if first[m] > slow and m not in (OURS, BLOCKED)}
    repeats = {method: min(math.ceil(_TURN / seconds), 50) for method, seconds in first.items()}
    seconds = median_seconds(calls | gemms.calls, rounds, repeats | dict.fromkeys(gemms.calls, 2))
    seconds |= {method: min(t, first[method]) for method, t in median_seconds(once, 1).items()}
    rate, written = gemms.rate(seconds), shape.numbers * dtype.itemsize
    for method, row in results.items():
        row.details |= {"operations": shape.operations, "bytes": written, "gemm_rate": rate}
        if not row.status:
            row.seconds = seconds[method]
            row.share_of_gemm = shape.operations / row.seconds / rate
    return list(results.values())
