"""Times λ_min, a whole image's eigenvalues, products, and a kernel on disk. It needs Linux."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, grad, jvp, vjp, vmap

import ntkit
import rivals
from harness import GEMM_SIZE, in_a_new_process, judged
from ntkit.bench.meters import Gemms, median_seconds, resident_bytes
from ntkit.bench.plain import formula
from ntkit.bench.report import Row


def _cube() -> tuple[ntkit.MLP, Tensor]:
    net = ntkit.MLP([3, *rivals.WIDTHS[1:]], "sin", rivals.S, dtype=torch.float64)
    return net, ntkit.grid(20, 20, 20, dtype=torch.float64)


def _smallest_here(tolerance: float | None) -> tuple[ntkit.Estimate, float, int]:
    net, x = _cube()
    ntkit.min_eigenvalue(ntkit.Kernel(net, x[:300]))  # Loads the libraries' code.
    before, start = resident_bytes(), time.perf_counter()
    estimate = ntkit.min_eigenvalue(ntkit.Kernel(net, x), tolerance=tolerance, progress=False)
    return estimate, time.perf_counter() - start, resident_bytes(peak=True) - before


def smallest(dtype: torch.dtype) -> Iterator[Row]:
    if dtype != torch.float64:
        return
    (net, x), tolerances = _cube(), {"MLP": None, "MLP, tolerance=0.1": 0.1}
    runs = {name: [in_a_new_process(_smallest_here, own)] for name, own in tolerances.items()}
    start = time.perf_counter()
    expected = float(torch.linalg.eigvalsh(formula(net, x))[0])
    seconds, peak = {"rival": time.perf_counter() - start}, 0
    for name, own in tolerances.items():
        estimates, times, peaks = zip(
            *runs[name], in_a_new_process(_smallest_here, own), strict=True
        )
        if not estimates[0].lower <= expected <= estimates[0].upper:
            raise SystemExit(f"eigvalsh gives {expected}, outside {estimates[0]}")
        seconds[name], peak = sum(times) / 2, max(peak, *peaks)
    ratios = {name: seconds["rival"] / seconds[name] for name in tolerances}
    yield from judged("λ_min, N = 8000: against eigvalsh", dtype, 4, ratios, seconds)
    allowed = 8 * (1.3 * len(x) ** 2 + 3 * len(x) * (rivals.DEPTH + 1))
    ratios, raw = {"MLP": peak / allowed}, {"peak": float(peak)}
    yield from judged("the same: memory / (1.3 K + 3 factors)", dtype, 1, ratios, raw, True)


def _by_torch_func(net: ntkit.MLP, x: Tensor) -> Tensor:
    """Return JᵀJ's eigenvalues. It is added up in x's dtype, from per-sample Jacobians."""

    def one_sample(values: dict[str, Tensor], point: Tensor) -> Tensor:
        return functional_call(net, values, (point[None],))[0, 0]

    values = rivals.detached(net)
    total = x.new_zeros(2 * [sum(value.numel() for value in values.values())])
    for chunk in x.split(2048):
        gradients = vmap(grad(one_sample), (None, 0))(values, chunk)
        rows = torch.cat([own.flatten(1) for own in gradients.values()], 1)
        total.addmm_(rows.T, rows)
    return torch.linalg.eigvalsh(total.double())


def every_eigenvalue(dtype: torch.dtype, side: int = 256) -> Iterator[Row]:
    """ntkit sums in float64 for either dtype, and the rival in the model's."""
    net = ntkit.MLP([2, 64, 64, 1], "sin", rivals.S, dtype=dtype)
    x, found = ntkit.grid(side, side, dtype=dtype), {}

    def ours() -> None:
        found["ours"] = ntkit.eigenvalues(ntkit.Kernel(net, x), progress=False)

    def rival() -> None:
        found["rival"] = _by_torch_func(net, x)

    seconds = median_seconds({"ours": ours, "rival": rival}, rounds=1)
    gaps = found["ours"][-len(found["rival"]) :] - found["rival"]
    if not (error := float(gaps.abs().max() / found["rival"][-1])) < 1000 * torch.finfo(dtype).eps:
        raise SystemExit(f"the eigenvalues differ from torch.func's by {error:.1e} of the largest")
    ratios = {"MLP": seconds["rival"] / seconds["ours"]}
    measure = f"every eigenvalue of {side} × {side}, 2-64-64-1: against torch.func"
    yield from judged(measure, dtype, 1.5, ratios, seconds)


def product(dtype: torch.dtype) -> Iterator[Row]:
    if dtype != torch.float32:
        return
    net, x, gemms = rivals.network(dtype), ntkit.grid(256, 256), Gemms(dtype, size=GEMM_SIZE)
    values, v = rivals.detached(net), torch.randn(len(x))

    def outputs(values: dict[str, Tensor]) -> Tensor:
        return functional_call(net, values, (x,))[:, 0]

    def rival() -> Tensor:
        return jvp(outputs, (values,), vjp(outputs, values)[1](v))[1]

    ours = partial(ntkit.Kernel(net, x).__matmul__, v)
    if not (error := float((ours() - rival()).norm() / ours().norm())) < 1e-4:
        raise SystemExit(f"K @ v differs from torch.func by {error:.1e}")
    seconds = median_seconds({"ours": ours, "rival": rival} | gemms.calls, rounds=7)
    ratios = {"MLP": seconds["rival"] / seconds["ours"]}
    yield from judged("K @ v, N = 65536: against vjp + jvp", dtype, 3, ratios, seconds)
    ratios = {"MLP": 4 * len(x) * rivals.PARAMETERS / seconds["ours"] / gemms.rate(seconds)}
    yield from judged("the same: share of the best GEMM rate", dtype, 0.6, ratios, seconds)


def _product_here(n: int) -> dict[str, float]:
    net, x = rivals.network(torch.float32), ntkit.grid(512, 512)[:: 512 * 512 // n][:n]
    ntkit.Kernel(net, x[:64]) @ torch.ones(64)
    before, kernel = resident_bytes(), ntkit.Kernel(net, x)
    one = {"product": partial(kernel.__matmul__, torch.randn(n))}
    return median_seconds(one, rounds=7) | {"bytes": resident_bytes(peak=True) - before}


def image(dtype: torch.dtype) -> Iterator[Row]:
    if dtype != torch.float32:
        return
    tenth, whole = (in_a_new_process(_product_here, n) for n in (512 * 512 // 10, 512 * 512))
    ratios = {
        "time": whole["product"] / tenth["product"],
        "memory": whole["bytes"] / tenth["bytes"],
    }
    yield from judged("a product on ten times the points", dtype, 12, ratios, tenth, True)


def _disk_here(folder: str) -> dict[str, float]:
    net, x = rivals.network(torch.float32), rivals.points(50_000, torch.float32)
    start = time.perf_counter()
    written = ntkit.ntk(net, x, out=Path(folder) / "K.npy")
    figures = {"seconds": time.perf_counter() - start, "resident": resident_bytes(peak=True)}
    rows = np.random.default_rng(0).choice(len(x), 40)
    expected = ntkit.Kernel(net, x).rows(rows).numpy()
    if not (error := np.abs(written[rows] - expected).max() / expected.max()) < 1e-6:
        raise ValueError(f"rows of the file differ by {error:.1e}")
    return figures


def disk(dtype: torch.dtype) -> Iterator[Row]:
    if dtype != torch.float32:
        return
    with tempfile.TemporaryDirectory(dir=".") as folder:  # Not /tmp, which may be in memory.
        figures = in_a_new_process(_disk_here, folder)
    ratios = {"MLP": figures["resident"] / 1e9}
    yield from judged("N = 50000 to disk: resident GB", dtype, 3, ratios, figures, True)


PARTS = (smallest, every_eigenvalue, product, image, disk)
