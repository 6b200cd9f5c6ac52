"""Stacks and Jacobian products, away from the host."""

import pickle

import pytest
import torch

import ntkit
from oracle import assert_close, points
from stacks import WEIGHTS, Problem


def test_a_stack_agrees_with_autograd_on_the_host(device, tmp_path):
    rows = Problem(width=16).jacobian()
    matrix, v, values = rows @ rows.T, points(len(rows), 2), torch.linalg.svdvals(rows) ** 2
    kernel = ntkit.stack(Problem(width=16, device=device).kernels(), WEIGHTS)
    kernel.save(tmp_path / "K.ntk")
    there, least = v.to(device), ntkit.min_eigenvalue(kernel)
    assert least.resolved and least.lower <= values[-1] <= least.upper
    assert all(gradient.device == device for gradient in kernel.vjp(there).values())
    for found, expected in [
        (kernel.dense(), matrix),
        (ntkit.load(tmp_path / "K.ntk", device=device).cross(kernel), matrix),
        (kernel.rows([35, 11, 0]), matrix[[35, 11, 0]]),
        (kernel.diagonal(), matrix.diagonal()),
        (kernel @ there, matrix @ v),
        (kernel.jvp(kernel.vjp(there)), matrix @ v),
        (ntkit.spectrum(kernel).values, values),
        (ntkit.select(kernel, 6), ntkit.select(matrix, 6)),
        (ntkit.solve(kernel, there, ridge=1).solution, (matrix + torch.eye(36)).inverse() @ v),
    ]:
        assert found.device == device
        assert_close(found.cpu(), expected, 1e-10)
    assert_close(kernel.dense(torch.empty_like(matrix)), matrix)
    assert_close(kernel.jvp(kernel.vjp(v.numpy())), matrix @ v)
    assert "same point" in ntkit.min_eigenvalue(ntkit.stack([kernel, kernel], [1, 3])).reason


def test_devices_do_not_mix(device):
    net, x = ntkit.MLP([2, 3, 1]), points(4, 2).float()
    host = ntkit.Kernel(net, x)
    there = ntkit.Kernel(pickle.loads(pickle.dumps(net)).to(device), x.to(device))
    for call, message in [
        (lambda: ntkit.stack([host, there]), "Make them on one device"),
        (lambda: there.vjp(x[:, 0]), "v is on cpu"),
        (lambda: there.jvp(dict(net.named_parameters())), "is on cpu"),
    ]:
        with pytest.raises(ntkit.NTKError, match=message):
            call()
