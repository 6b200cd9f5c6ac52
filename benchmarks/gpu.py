"""Times the whole `ntkit.ntk` call on a GPU, beside the plain torch formula. Prints JSON."""

import argparse
import json
import os
import sys
import traceback
from functools import partial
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
from ntkit.bench.meters import Gemms, finished, median_seconds, with_peak
from ntkit.bench.shapes import MAIN, Shape
from ntkit.jacobian.terms import Term, select_block
from ntkit.kernel.operator import state_of
from ntkit.memory import free_bytes

# For an H100, at N = 32768. The first two are at least, the rest at most.
TARGETS = {
    "float32": {"speedup": 5.0, "error_over_plain": 2.0, "memory_over_factors": 3.0},
    "float64": {"speedup": 3.0, "useful_tflops": 35.0, "memory_over_factors": 3.0},
}
AT_LEAST = ("speedup", "useful_tflops")


def formula(terms: list[Term], dtype: torch.dtype) -> Tensor:
    def gram(left: Tensor, right: Tensor) -> Tensor:
        return left[:, 0].to(dtype) @ right[:, 0].to(dtype).T

    return sum((gram(a[0], b[0]) + offset) * gram(a[1], b[1]) for a, b, offset in terms)


def measure(card: gpu.Gpu, label: str, n: int, rounds: int) -> dict[str, object]:
    dtype = getattr(torch, label)
    net, x = rivals.network(dtype).to(card.device), rivals.points(n, dtype).to(card.device)
    ours = partial(ntkit.ntk, net, x, backend="cuda")
    plain = partial(plain_torch.formula, net, x)

    require_agreement(plain(), ours(), f"ntkit in {label}")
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

    def with_policy(policy: str) -> None:
        with mock.patch.dict(os.environ, {POLICY_VARIABLE: policy}):
            ours()

    gemms = Gemms(dtype, card.device, min(n, 8192))
    calls = {"ntkit": ours, "plain": plain, **gemms.calls}
    calls["factors"] = partial(ntkit.Kernel, net, x, backend="cuda")
    for policy in card.policies:
        if dtype_of(policy) == dtype and failure(card, policy) is None:
            calls[policy] = partial(with_policy, policy)
    calls = {name: finished(call, card.device) for name, call in calls.items()}
    median_seconds(calls, rounds=1, rest=0)
    seconds = median_seconds(calls, rounds, rest=0)

    figures["speedup"] = seconds["plain"] / seconds["ntkit"]
    figures["useful_tflops"] = Shape(MAIN, n).operations / seconds["ntkit"] / 1e12
    figures["gemm_tflops"] = gemms.rate(seconds) / 1e12
    missed = [
        name
        for name, target in TARGETS[label].items()
        if not (figures[name] >= target if name in AT_LEAST else figures[name] <= target)
    ]
    return {**figures, "targets": TARGETS[label], "missed": missed, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, help="default: 32768, or less on a small card")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    try:
        card = gpu.open_gpu(torch.device("cuda"))
    except gpu.Unusable as error:
        raise SystemExit(f"No GPU to time: {error}.") from error

    torch.set_float32_matmul_precision("highest")
    n = options.samples or 32768
    while not options.samples and 7 * 8 * n * n > free_bytes(card.device):  # The plain formula's.
        n //= 2
    report: dict[str, object] = {"card": card.name, "samples": n}
    failed = []
    for label in TARGETS:
        try:
            report[label] = measure(card, label, n, options.rounds)
            torch.cuda.empty_cache()
        except Exception:  # The other precision's figures are still worth having.
            failed.append(traceback.format_exc())
    print(json.dumps(report))
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
