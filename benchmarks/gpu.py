"""Times the whole `ntkit.ntk` call on a GPU at several sizes, beside the plain torch formula and
blocked cuBLAS. Prints a JSON report, with a row for each precision, size and figure."""

import argparse
import os
import sys
import traceback
from contextlib import suppress
from functools import partial
from itertools import product
from unittest import mock

import torch
from torch import Tensor

import ntkit
import rivals
from harness import require_agreement
from ntkit.backend.cuda import gpu
from ntkit.backend.cuda.backend import POLICY_VARIABLE
from ntkit.backend.cuda.self_check import dtype_of, failure
from ntkit.bench import plain as plain_torch
from ntkit.bench.meters import Gemms, finished, machine, median_seconds, with_peak
from ntkit.bench.report import OURS, Report, Row, table
from ntkit.bench.shapes import MAIN, Shape
from ntkit.io.results import as_json
from ntkit.jacobian.terms import Term, select_block
from ntkit.kernel.operator import state_of
from ntkit.memory import free_bytes

SIZES = (256, 1024, 4096, 32768)
TILES = (512, 2048, 4096, 8192)  # Of blocked cuBLAS, whose time is that of the best one.

# For an H100. Those named in AT_LEAST are lower bounds, and the rest upper ones.
AT_EVERY_SIZE = {"speedup_over_blocked": 1.0}
AT_THE_LARGEST = {
    "float32": {"speedup": 5.0, "error_over_plain": 2.0, "memory_over_factors": 3.0},
    "float64": {"speedup": 3.0, "useful_tflops": 35.0, "memory_over_factors": 3.0},
}
AT_LEAST = ("speedup", "speedup_over_blocked", "useful_tflops")

# A round at N = 32768 should take an H100 about a second in each precision, and one of a smaller N
# a few milliseconds. Those are repeated, because the host's jitter is then a large part of a call.
REPEATED_UP_TO, REPEATS = 4096, 15


def formula(terms: list[Term], dtype: torch.dtype) -> Tensor:
    def gram(left: Tensor, right: Tensor) -> Tensor:
        return left[:, 0].to(dtype) @ right[:, 0].to(dtype).T

    return sum((gram(a[0], b[0]) + offset) * gram(a[1], b[1]) for a, b, offset in terms)


def measure(card: gpu.Gpu, label: str, n: int, rounds: int, largest: bool) -> list[Row]:
    dtype = getattr(torch, label)
    net, x = rivals.network(dtype).to(card.device), rivals.points(n, dtype).to(card.device)
    ours = partial(ntkit.ntk, net, x, backend="cuda")
    plain = partial(plain_torch.formula, net, x)
    tiles = sorted({min(tile, n) for tile in TILES if 16 * tile >= n} or TILES[-1:])
    blocked = {
        f"blocked {tile}": partial(plain_torch.blocked, net, x, None, "matrix", tile)
        for tile in tiles
    }

    require_agreement(plain(), ours(), f"ntkit in {label}")
    require_agreement(blocked[f"blocked {tiles[0]}"](), ours(), f"blocked cuBLAS in {label}")
    result, peak = with_peak(ours, card.device)
    beyond = (peak or 0) - result.nbytes
    figures = {"memory_over_factors": beyond / (n * rivals.DEPTH * dtype.itemsize)}

    gram = state_of(ntkit.Kernel(net, x, backend="cuda")).gram
    terms = gram.terms(gram.left, gram.left).fused
    if dtype == torch.float32:  # On the last rows, against float64 sums of the same factors.
        last = slice(-1024, None)
        block = select_block(terms, last, slice(None))
        exact = formula(block, torch.float64)
        errors = [(k - exact).norm() for k in (result[last], formula(block, dtype))]
        figures["error_over_plain"] = float(errors[0] / errors[1])
    del result

    def with_policy(policy: str) -> None:
        with mock.patch.dict(os.environ, {POLICY_VARIABLE: policy}):
            ours()

    gemms = Gemms(dtype, card.device, min(n, 8192))
    calls = {"ntkit": ours, "plain": plain, **blocked, **gemms.calls}
    calls["factors"] = partial(ntkit.Kernel, net, x, backend="cuda")
    for policy in card.policies:
        if dtype_of(policy) == dtype and failure(card, policy) is None:
            calls[policy] = partial(with_policy, policy)
    calls = {name: finished(call, card.device) for name, call in calls.items()}
    median_seconds(calls, rounds=1, rest=0)
    repeats = REPEATS if n <= REPEATED_UP_TO and rounds > 1 else 1
    seconds = median_seconds(calls, rounds, repeats, rest=0)

    figures["speedup"] = seconds["plain"] / seconds["ntkit"]
    figures["speedup_over_blocked"] = min(seconds[name] for name in blocked) / seconds["ntkit"]
    figures["useful_tflops"] = Shape(MAIN, n).operations / seconds["ntkit"] / 1e12
    figures["gemm_tflops"] = gemms.rate(seconds) / 1e12
    targets = {**AT_EVERY_SIZE, **(AT_THE_LARGEST[label] if largest else {})}
    rows = [Row(f"N = {n}", label, method, seconds=time) for method, time in seconds.items()]
    for name, figure in figures.items():
        goal = {"target": targets.get(name), "at_most": name not in AT_LEAST}
        rows.append(Row(f"N = {n}: {name}", label, OURS, figure=figure, **goal))
    return rows


def fitting_sizes(card: gpu.Gpu) -> list[int]:
    """Return SIZES, with the largest halved until the plain formula's seven matrices fit."""
    largest = SIZES[-1]
    while largest > SIZES[0] and 7 * 8 * largest**2 > (free_bytes(card.device) or 0):
        largest //= 2
    return [min(n, largest) for n in SIZES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--samples", type=int, nargs="+", help=f"default: {SIZES}, the last less on a small card"
    )
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    try:
        card = gpu.open_gpu(torch.device("cuda"))
    except gpu.Unusable as error:
        raise SystemExit(f"No GPU to time: {error}.") from error

    torch.set_float32_matmul_precision("highest")
    sizes = sorted(set(options.samples or fitting_sizes(card)))
    report = Report(None, machine(card.device), card=card.name, samples=sizes)
    failed = []
    # The smallest go first, so that a fault at a large size comes after their figures.
    for n, label in product(sizes, AT_THE_LARGEST):
        try:
            rows = measure(card, label, n, options.rounds, largest=n == sizes[-1])
        except Exception as error:  # The other figures are still worth having.
            rows = [Row(f"N = {n}", label, OURS, status=f"{type(error).__name__}: {error}")]
            failed.append(f"{label} at N = {n}: {traceback.format_exc()}")
        report.add(rows)
        # A run that is killed prints no report, and then has only these lines to show.
        print(table(rows), file=sys.stderr, flush=True)
        with suppress(RuntimeError):  # After a fault, every call to the device raises.
            torch.cuda.empty_cache()
    print(as_json(report.record()))
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
