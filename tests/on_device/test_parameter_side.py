"""The parameters' side, kernel regression by iteration and a loose λ_min, away from the host."""

import torch

import ntkit
from oracle import assert_close, points


def results(place):
    def network(*widths):
        return ntkit.MLP([2, *widths, 1], "sin", dtype=torch.float64).to(place)

    x, y = points(400, 2).to(place), points(400, seed=1).to(place)
    tall = ntkit.Kernel(network(16, 16), x)
    found = [
        ntkit.eigenvalues(tall),
        ntkit.solve(tall, y, ridge=1.0).solution,
        ntkit.predict(network(4), x, y, x[:5] / 2).test,
        ntkit.predict(network(4), x, y, x[:5] / 2, steps=[1, 9], learning_rate=1e-4).test,
    ]
    with ntkit.memory_budget(4e5):
        found.append(ntkit.predict(network(12, 12), x[:150], y[:150], x[:5] / 2, ridge=1e3).test)
    assert all(one.device == x.device for one in found)
    least = ntkit.min_eigenvalue(torch.linspace(1, 9, 260).double().diag().to(place), tolerance=0.1)
    return [*(one.cpu() for one in found), torch.tensor([least.lower, least.upper])]


def test_the_device_agrees_with_the_host(device):
    for actual, expected in zip(results(device), results("cpu"), strict=True):
        assert_close(actual, expected, 1e-6)
