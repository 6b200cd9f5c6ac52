"""Times `ntkit.spectrum` on each of its routes, and `top_eigenpairs` from its landmarks.

`benchmarks/run.py` runs these at full size. For a smaller trial, name a part and a size:
`python benchmarks/whole_spectrum.py thousand 128`. It needs Linux.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

import ntkit
import rivals
from harness import in_a_new_process, judged
from ntkit.bench.meters import median_seconds, resident_bytes
from ntkit.bench.report import Row, table

K = 1000
BUDGET = 3e9  # For 1024 × 1024 points, whose factors are then computed in chunks.


def _product_seconds(kernel: ntkit.Kernel) -> float:
    one = {"product": partial(kernel.__matmul__, torch.randn(kernel.shape[0]))}
    return median_seconds(one, rounds=5)["product"]


def _require_inside(found: ntkit.Spectrum, expected: Tensor) -> None:
    if not ((found.lower <= expected) & (expected <= found.upper)).all():
        raise ValueError("an eigenvalue is outside its bounds")


def _thousand_here(side: int, with_product: bool) -> dict[str, float]:
    # The product that is the unit of time must be of held factors. In chunks it is far slower.
    with nullcontext() if with_product else ntkit.memory_budget(BUDGET):
        kernel = ntkit.Kernel(rivals.network(torch.float32), ntkit.grid(side, side))
        figures = {"product": _product_seconds(kernel)} if with_product else {}
        start = time.perf_counter()
        found = ntkit.spectrum(kernel, K)
    figures |= {"spectrum": time.perf_counter() - start, "resident": resident_bytes(peak=True)}
    return figures | {"width": float((found.upper / found.lower).max() - 1)}


def _memory_and_width(figures: dict[str, float]) -> Iterator[Row]:
    for measure, target, figure in (
        ("the same: resident GB", 4, figures["resident"] / 1e9),
        ("the same: widest interval, %", 1, 100 * figures["width"]),
    ):
        yield from judged(measure, torch.float32, target, {"MLP": figure}, figures, True)


def thousand(dtype: torch.dtype, side: int = 512) -> Iterator[Row]:
    if dtype != torch.float32:
        return
    small = in_a_new_process(_thousand_here, side, True)
    measure = f"top {K} of {side} × {side}: time, in products"
    yield from judged(
        measure, dtype, 120, {"MLP": small["spectrum"] / small["product"]}, small, True
    )
    yield from _memory_and_width(small)
    large = in_a_new_process(_thousand_here, 2 * side, False)
    measure = f"top {K} of {2 * side} × {2 * side}: time over that"
    yield from judged(
        measure, dtype, 5, {"MLP": large["spectrum"] / small["spectrum"]}, large, True
    )
    yield from _memory_and_width(large)


def against_dense(dtype: torch.dtype, side: int = 128) -> Iterator[Row]:
    """The dense kernel is that of the model evaluated in float64."""
    if dtype != torch.float32:
        return
    net, x = rivals.network(dtype), ntkit.grid(side, side)
    with ntkit.memory_budget(8 * len(x) ** 2):  # Too little for the dense route.
        found = ntkit.spectrum(ntkit.Kernel(net, x), K)
    expected = ntkit.eigenvalues(ntkit.Kernel(net, x, dtype=torch.float64)).flip(0)[:K]
    _require_inside(found, expected)
    error = float((found.values / expected - 1).abs().max())
    raw = {"error": error, "width": float((found.upper / found.lower).max() - 1)}
    measure = f"top {K} of {side} × {side}, {found.route}: worst error, %"
    yield from judged(measure, dtype, 1, {"MLP": 100 * error}, raw, True)


def _sixteen_here(side: int) -> dict[str, float]:
    kernel = ntkit.Kernel(rivals.network(torch.float32), ntkit.grid(side, side))
    figures, start = {"product": _product_seconds(kernel)}, time.perf_counter()
    found = ntkit.top_eigenpairs(kernel, 16)
    figures |= {"top": time.perf_counter() - start, "resident": resident_bytes(peak=True)}
    residuals = (kernel @ found.vectors - found.vectors * found.values).norm(dim=0)
    if not (residuals <= 1e-3 * found.values).all():
        raise ValueError(f"the residuals are {residuals / found.values}")
    return figures


def sixteen(dtype: torch.dtype, side: int = 512) -> Iterator[Row]:
    if dtype != torch.float32:
        return
    figures = in_a_new_process(_sixteen_here, side)
    measure = f"top 16 pairs of {side} × {side}: time, in products"
    yield from judged(
        measure, dtype, 60, {"MLP": figures["top"] / figures["product"]}, figures, True
    )
    ratios = {"MLP": figures["resident"] / 1e9}
    yield from judged("the same: resident GB", dtype, 4, ratios, figures, True)


def without_eigh(dtype: torch.dtype, side: int = 64) -> Iterator[Row]:
    """Both start from the model, and work in float64."""
    if dtype != torch.float64:
        return
    net, x = rivals.network(dtype), ntkit.grid(side, side, dtype=dtype)
    y = torch.sin(9 * x[:, 0] * x[:, 1]).sign() + x[:, 0]

    def ours() -> ntkit.Spectrum:
        return ntkit.spectrum(ntkit.Kernel(net, x), targets=y, vectors=8)

    def rival() -> tuple[Tensor, Tensor, Tensor]:
        values, vectors = torch.linalg.eigh(ntkit.ntk(net, x))
        return values.flip(0), (y @ vectors).square().flip(0) / (y @ y), vectors[:, -8:].flip(1)

    found, (values, energy, vectors) = ours(), rival()
    _require_inside(found, values)
    errors = (found.energy - energy).cumsum(0), (found.vectors * vectors).sum(0).abs() - 1
    if not (error := max(float(each.abs().max()) for each in errors)) < 1e-6:
        raise ValueError(f"the energy or the vectors differ from eigh's by {error:.1e}")
    seconds = median_seconds({"ours": ours, "rival": rival}, rounds=3)
    measure = f"N = {len(x)}, values, energy and 8 vectors: against eigh"
    yield from judged(measure, dtype, 1.5, {"MLP": seconds["rival"] / seconds["ours"]}, seconds)


PARTS = (thousand, against_dense, sixteen, without_eigh)

if __name__ == "__main__":
    part = {part.__name__: part for part in PARTS}[sys.argv[1]]
    sizes = [int(side) for side in sys.argv[2:]]
    print(table([row for dtype in (torch.float32, torch.float64) for row in part(dtype, *sizes)]))
