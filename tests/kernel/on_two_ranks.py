"""Started by test_ranks.py. Each rank compares its shard with the answer of one process."""

import copy
import gc

import pytest
import torch
from torch import distributed

import ntkit
import stacks_on_ranks
import wild_zoo
from oracle import assert_close, points

distributed.init_process_group("gloo")
RANK, WORLD = distributed.get_rank(), distributed.group.WORLD


def compare(model, x, cut, outputs="matrix"):
    whole, own = ntkit.Kernel(model, x, outputs=outputs), (slice(cut), slice(cut, None))[RANK]
    shard = ntkit.Kernel(model, x[own], outputs=outputs, group=WORLD)
    each = whole.shape[0] // len(x)
    rows, v = (slice(cut * each), slice(cut * each, None))[RANK], points(whole.shape[0], 2)
    assert shard.shape == whole.shape
    assert_close(shard @ v[rows], (whole @ v)[rows])
    assert_close(shard.diagonal(), whole.diagonal()[rows])
    assert_close(shard.trace(), whole.trace())
    assert_close(shard.dense(), whole.dense()[rows])
    assert_close(sum(part @ v[rows] for part in shard.by_layer().values()), (whole @ v)[rows])

    ours, theirs = ntkit.top_eigenpairs(shard, 3), ntkit.top_eigenpairs(whole, 3)
    assert ours.converged
    assert_close(ours.values, theirs.values)
    assert_close(shard @ ours.vectors, ours.vectors * ours.values, 1e-6)
    if (theirs.values.diff() < -1e-3 * theirs.values[0]).all():  # Else they are not unique.
        assert_close(ours.vectors[:, :2], theirs.vectors[rows, :2], 1e-5)
    found = ntkit.solve(shard, v[rows], ridge=0.1, tolerance=1e-10)
    assert_close(found.solution, ntkit.solve(whole, v, ridge=0.1).solution[rows], 1e-7)
    density = ntkit.spectral_density(shard, steps=12, probes=4)
    with ntkit.memory_budget(8 * whole.shape[0] ** 2):
        for actual, expected in zip(
            density[:3], ntkit.spectral_density(whole, steps=12, probes=4), strict=False
        ):
            assert_close(actual, expected, 1e-4)


def fails_everywhere(call, message):
    with pytest.raises(ntkit.NTKError, match=message):
        call()


stacks_on_ranks.compare_all(RANK, WORLD)
net, x = ntkit.MLP([3, 24, 24, 2], "sin", s=5.0, dtype=torch.float64), points(90, 3)
compare(net, x, 31)
compare(net, x, 90, "trace")  # The second rank has no rows.
for name in ("deep sdf", "hash grid", "experts"):
    torch.manual_seed(0)
    compare(
        wild_zoo.MODELS[name][0](), x[x[:, 0].argsort()], 20
    )  # One rank never meets one expert.


narrow = ntkit.MLP([3, 4, 2], "sin", s=5.0, dtype=torch.float64)
for cut, outputs in ((31, "matrix"), (90, "trace")):  # These have more rows than parameters.
    own, y = (slice(cut), slice(cut, None))[RANK], points(90, 2, seed=1)
    shard = ntkit.Kernel(narrow, x[own], outputs=outputs, group=WORLD)
    whole = ntkit.ntk(narrow, x, outputs=outputs)
    assert_close(ntkit.eigenvalues(shard), torch.linalg.eigvalsh(whole))
    found = ntkit.solve(shard, y[own], ridge=0.1, max_iterations=1).solution
    expected = ntkit.solve(whole, y.view(len(whole), -1), ridge=0.1).solution
    assert_close(found, expected.view(90, 2)[own], 1e-9)


def weighted(x, gain):
    return net(x) * gain


gains, own = points(90, 1, seed=1), (slice(31), slice(31, None))[RANK]
shard = ntkit.Kernel(weighted, ntkit.Inputs(x[own], gains[own]), outputs="trace", group=WORLD)
assert_close(shard.dense(), (ntkit.ntk(net, x, outputs="trace") * gains * gains.T)[own])
fails_everywhere(lambda: ntkit.Kernel(net, x, group=WORLD, independent=False), "interact")

shard = ntkit.Kernel(net, x[RANK::2], group=WORLD)
fails_everywhere(lambda: ntkit.Kernel(net, x / RANK, group=WORLD), "infinity in row 0")
fails_everywhere(
    lambda: ntkit.Kernel(ntkit.MLP([3, 4, 1], seed=RANK), x, group=WORLD), "same model"
)
other = copy.deepcopy(net)
other.register_buffer("shift", torch.tensor(RANK))
fails_everywhere(lambda: ntkit.Kernel(other, x, group=WORLD), "in 'shift'")
fails_everywhere(lambda: shard @ torch.ones(90 + RANK), r"v has shape \(91,\)")
fails_everywhere(lambda: shard @ torch.ones(90, 1 + RANK), "same number of columns")
fails_everywhere(lambda: ntkit.top_eigenpairs(shard, RANK), "k must be")
fails_everywhere(lambda: ntkit.top_eigenpairs(shard, 1 + RANK), "same arguments")
fails_everywhere(lambda: ntkit.solve(shard, torch.ones(90) / RANK, ridge=1.0), "y has infinity")
fails_everywhere(
    lambda: ntkit.solve(ntkit.Kernel(net, x[:5], group=WORLD), torch.ones(10)), "rows 0 and 5"
)
fails_everywhere(lambda: ntkit.min_eigenvalue(shard), "without group=")
with ntkit.memory_budget(3e4):  # In the middle of a solver, when its factors are computed again.
    shard = ntkit.Kernel(net, x[RANK::2], group=WORLD)
net.layers[0].bias.data += RANK
fails_everywhere(lambda: ntkit.top_eigenpairs(shard, 2), "has changed")
print(f"rank {RANK} is done\n", end="", flush=True)
WORLD = None
gc.collect()
distributed.destroy_process_group()
fails_everywhere(shard.trace, "has been destroyed")
