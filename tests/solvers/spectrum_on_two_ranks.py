"""Started by test_spectrum.py. Each rank compares its spectrum with the dense one."""

import math
from unittest import mock

import pytest
import torch
from torch import distributed

import ntkit
import wild_zoo
from ntkit.solvers.operators import as_operator
from oracle import assert_close, points

distributed.init_process_group("gloo")
RANK, WORLD = distributed.get_rank(), distributed.group.WORLD
NO_EXACT = mock.patch("ntkit.solvers.spectrum.exact_plan", lambda _: (math.inf, math.inf, False))
EAGER = mock.patch.multiple("ntkit.solvers.head_start", _QUICK=0, affordable=lambda *_: 90)


def same_everywhere(value):
    told = [None, None]
    distributed.all_gather_object(told, value)
    return told[0] == told[1]


def compare(model, x, cut, route, outputs="matrix"):
    matrix, own = ntkit.ntk(model, x, outputs=outputs), (slice(cut), slice(cut, None))[RANK]
    shard = ntkit.Kernel(model, x[own], outputs=outputs, group=WORLD)
    each, y = len(matrix) // len(x), points(len(matrix))
    rows = (slice(cut * each), slice(cut * each, None))[RANK]
    expected = ntkit.spectrum(matrix, 5, targets=y)
    spectra = [ntkit.spectrum(shard, 5, targets=y[rows], vectors=2)]
    with NO_EXACT:
        spectra.append(ntkit.spectrum(shard, 5, targets=y[rows], vectors=2))
    assert [found.route for found in spectra] == [route, "landmarks"]
    for found in spectra:
        assert same_everywhere([t.tolist() for t in (found.lower, found.upper, found.energy)])
        assert (found.lower <= expected.upper).all() and (expected.lower <= found.upper).all()
        assert (found.upper <= 1.01 * found.lower).all()
        assert_close(shard @ found.vectors, found.vectors * found.values[:2], 0.03)
        assert_close(found.energy.sum(), expected.energy.sum(), 0.05)
        assert found.alignment().lower <= expected.alignment().value <= found.alignment().upper
    whole = ntkit.Kernel(model, x, outputs=outputs)
    assert torch.equal(ntkit.select(shard, 12), ntkit.select(whole, 12))
    some = torch.arange(len(matrix)).view(-1, each)[::7].flatten()
    assert_close(as_operator(shard, "test").block(some, square=True), matrix[some][:, some])
    with EAGER:
        assert_close(ntkit.top_eigenpairs(shard, 3).values, expected.values[:3], 1e-9)
        edges, counts, errors, _ = ntkit.spectral_density(shard, steps=6, probes=2)
    exact = torch.histogram(torch.linalg.eigvalsh(matrix).clamp(min=edges[0]), edges).hist
    assert ((counts - exact).abs() <= 1.5 * errors + 1e-9)[1:].all()


net, x = ntkit.MLP([3, 24, 24, 2], "sin", s=8.0, dtype=torch.float64), points(150, 3)
compare(net, x, 41, "dense")
compare(net, x, 150, "dense", "trace")  # The second rank has no rows.
compare(ntkit.MLP([3, 6, 6, 1], "sin", s=8.0, dtype=torch.float64), x, 100, "parameters")
torch.manual_seed(0)
experts = wild_zoo.MODELS["experts"][0]()
compare(experts, x[x[:, 0].argsort()], 20, "parameters", "trace")  # A rank misses an expert.

shard = ntkit.Kernel(net, x[RANK::2], group=WORLD)
for call, message in (
    (lambda: ntkit.spectrum(shard, RANK), "k must be"),
    (lambda: ntkit.spectrum(shard, 1 + RANK), "same arguments"),
    (lambda: ntkit.spectrum(shard, targets=torch.ones(150 + RANK)), r"shape \(151,\)"),
    (lambda: ntkit.spectrum(shard, targets=torch.ones(150, 1 + RANK)), "same columns"),
    (lambda: ntkit.select(shard, RANK), "same arguments"),
):
    with pytest.raises(ntkit.NTKError, match=message):
        call()
with ntkit.memory_budget((1e9, 1e5)[RANK]), pytest.raises(MemoryError, match="Pass k"):
    ntkit.spectrum(shard)
print(f"rank {RANK} is done\n", end="", flush=True)
WORLD = None
distributed.destroy_process_group()
