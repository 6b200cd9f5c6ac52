"""Run by kernel/on_two_ranks.py. Each rank compares its rows of a stack with autograd's."""

import pytest
import torch
from torch import nn

import ntkit
import oracle
from oracle import assert_close, points
from stacks import WEIGHTS, Problem
from zoo import Net


def own_share(x, cut, rank):
    return x[:cut] if rank == 0 else x[cut:]


def compare_stack(rank, group, cuts, width):
    problem = Problem((9, 7, 3, 2), width)
    whole, ranks_rows = problem.xs, []
    for other in (0, 1):
        problem.xs = [own_share(x, cut, other) for x, cut in zip(whole, cuts, strict=True)]
        blocks = zip(problem.functions, problem.xs, WEIGHTS, strict=True)
        ranks_rows.append(
            [
                w * oracle.jacobian(f, x, problem.parameters).flatten(0, 1)
                for f, x, w in blocks
                if len(x)
            ]
        )
    rows = torch.cat([block for own in ranks_rows for block in own])
    first = sum(map(len, ranks_rows[0]))
    own, matrix = (slice(first), slice(first, None))[rank], rows @ rows.T
    problem.xs = [own_share(x, cut, rank) for x, cut in zip(whole, cuts, strict=True)]
    kernels = problem.kernels(group=group)
    kernel = ntkit.stack([ntkit.stack(kernels[:3], WEIGHTS[:3]), kernels[3]], [1, WEIGHTS[3]])

    v, values = points(len(rows), 2), torch.linalg.svdvals(rows) ** 2
    assert kernel.shape == matrix.shape
    assert_close(kernel.dense(), matrix[own])
    assert_close(kernel.diagonal(), matrix.diagonal()[own])
    assert_close(kernel @ v[own], (matrix @ v)[own])
    assert_close(kernel.jvp(kernel.vjp(v[own])), (matrix @ v)[own])
    assert_close(kernel.vjp(v[own, 0])["u.layers.0.bias"], v[:, 0] @ rows[:, 2 * width : 3 * width])
    assert_close(sum(part @ v[own] for part in kernel.by_layer().values()), (matrix @ v)[own])
    assert_close(ntkit.top_eigenpairs(kernel, 2).values, values[:2], 1e-9)
    found = ntkit.spectrum(kernel, 3)
    assert (found.lower <= values[:3]).all() and (values[:3] <= found.upper).all()
    expected = torch.linalg.solve(matrix + torch.eye(len(rows)), v)
    assert_close(
        ntkit.solve(kernel, v[own], ridge=1, tolerance=1e-11).solution, expected[own], 1e-7
    )
    assert torch.equal(ntkit.select(kernel, 5), ntkit.select(matrix, 5))


def _routed(net, x):
    y = x.new_zeros(len(x), 2)
    for expert, own in ((net.low, x[:, 0] < 0), (net.high, x[:, 0] >= 0)):
        if own.any():
            y[own] = expert(x[own]).sin()
    return y


def compare_experts(rank, group):
    """Each rank meets one expert in training, and the other one in the test."""
    torch.manual_seed(0)
    net, x = Net(_routed, low=nn.Linear(3, 2), high=nn.Linear(3, 2)).double(), points(40, 3)
    ends = x[x[:, 0].argsort()][[0, 1, 2, -3, -2, -1]]
    train, test = (ntkit.Kernel(net, own_share(ends, 3, r), group=group) for r in (rank, 1 - rank))
    assert "unused" in train.coverage.values()
    matrix = oracle.kernel(net, ends)
    half, v = len(matrix) // 2, points(len(matrix))
    expected = own_share(matrix @ v, half, 1 - rank)
    assert_close(test.jvp(pulled := train.vjp(own_share(v, half, rank))), expected)
    assert_close(test.jvp({name: 1 * g for name, g in pulled.items()}), expected)
    assert_close(ntkit.stack([train, test]).jvp(pulled)[half:], expected)
    assert_close(ntkit.stack([train, test]).trace(), 2 * matrix.trace())


def refusals(rank, group):
    net, x = ntkit.MLP([2, 16, 1], dtype=torch.float64), points(8, 2)
    shard, alone = ntkit.Kernel(net, x[rank::2], group=group), ntkit.Kernel(net, x)
    swapped = ntkit.Kernel(lambda x: net(x) - 1, x[1 - rank :: 2][:1], group=group)
    for call, message in [
        (lambda: ntkit.stack([shard, alone]), "differ in group="),
        (lambda: ntkit.stack([shard], [1 + rank]), "the same weights"),
        (lambda: ntkit.stack([shard], [1] * rank), "0 weights for 1 kernel"),
        (lambda: shard.vjp(torch.ones(4 + rank)), r"v has shape \(5,\)"),
        (lambda: shard.vjp(torch.ones(4, 1 + rank)), "same number of columns"),
        (lambda: shard.jvp(dict(net.named_parameters()) if rank else {}), "lacks"),
        (lambda: ntkit.solve(ntkit.stack([shard, swapped], [1, 3]), torch.ones(5)), "0 and 9 of"),
    ]:
        with pytest.raises(ntkit.NTKError, match=message):
            call()


def compare_all(rank, group):
    compare_stack(rank, group, (4, 2, 3, 0), 6)
    compare_stack(rank, group, (9, 7, 3, 2), 2)  # The second rank has no rows.
    compare_experts(rank, group)
    refusals(rank, group)
