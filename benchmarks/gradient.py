"""Times a kernel and its gradient, beside autograd through the plain formula.

python benchmarks/gradient.py
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import ntkit
import rivals
from harness import in_a_new_process, judged, require_agreement
from ntkit.bench.meters import median_seconds, with_peak
from ntkit.bench.report import Row, table

N = 4096
Attached = Callable[[Tensor], Tensor]  # From the points to a kernel that has its graph.


def formula(net: ntkit.MLP, x: Tensor) -> Tensor:
    """Return Σ (F Fᵀ + 1) ∘ (G Gᵀ), with the graph that autograd keeps of it."""
    features, zs = [], []
    for layer in net.layers:
        features.append(torch.sin(rivals.S * zs[-1]) if zs else x)
        zs.append(layer(features[-1]))
    backprops = torch.autograd.grad(zs[-1].sum(), zs, create_graph=True)
    first, *rest = ((f @ f.T + 1) * (g @ g.T) for f, g in zip(features, backprops, strict=True))
    return sum(rest, first)


def kernels(net: ntkit.MLP) -> dict[str, Attached]:
    models = rivals.models(net)
    return {
        name: partial(ntkit.ntk, models[name], differentiable=True)
        for name in ("MLP", "by its graph")
    }


def step(kernel: Attached, net: ntkit.MLP, x: Tensor) -> list[Tensor]:
    """Return K, and the gradient of yᵀ K y by the points and by every parameter. K̄ is then a
    matrix of its own, as for any loss."""
    x = x.detach().requires_grad_()
    y, matrix = x.detach().prod(1).sin(), kernel(x)
    pulled = torch.autograd.grad(y @ matrix @ y, [x, *net.parameters()], materialize_grads=True)
    return [matrix.detach(), *pulled]


def _peak_here(name: str, dtype: torch.dtype) -> int | None:
    net, x = rivals.network(dtype), rivals.points(N, dtype)
    step(kernels(net)[name], net, x[:64])  # Loads the libraries' code.
    return with_peak(lambda: step(kernels(net)[name], net, x), x.device)[1]


def gradient(dtype: torch.dtype) -> Iterator[Row]:
    if dtype != torch.float64:
        return
    net, x = rivals.network(dtype), rivals.points(N, dtype)
    ours = kernels(net)
    calls = {
        name: partial(step, kernel, net, x)
        for name, kernel in {**ours, "rival": partial(formula, net)}.items()
    }
    expected = calls["rival"]()
    for name in ours:
        for actual, wanted in zip(calls[name](), expected, strict=True):
            if wanted.any() or actual.any():  # The last bias's gradient is zero.
                require_agreement(actual, wanted, f"{name}'s kernel or gradient")
    del expected, actual, wanted
    seconds = median_seconds(calls, rounds=3)
    ratios = {name: seconds["rival"] / seconds[name] for name in ours}
    yield from judged("N = 4096: K and its gradient, against autograd", dtype, 2, ratios, seconds)

    if sys.platform == "linux":
        peaks = {name: in_a_new_process(_peak_here, name, dtype) for name in ours}
        allowed = (3 * N * N + 6 * N * rivals.DEPTH) * dtype.itemsize
        shares = {name: peak / allowed for name, peak in peaks.items()}
        measure = "N = 4096: gradient's peak memory / (3 K + 6 × factors)"
        yield from judged(measure, dtype, 1, shares, peaks, True)


PARTS = [gradient]

if __name__ == "__main__":
    print(table(list(gradient(torch.float64))))
