"""How often ntkit waits for the device. The count must not grow with the model."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import ntkit
import zoo
from ntkit.networks.factories import convert
from oracle import assert_close, kernel, points


def stack(depth, between=nn.GELU, wrap=lambda layer: layer):
    """Each layer has a width of its own. With a depth of 3 there are eight parameters."""
    widths, layers = [3, *range(40, 40 + depth), 1], []
    for fan_in, fan_out in itertools.pairwise(widths):
        layers += [wrap(nn.Linear(fan_in, fan_out)), between()]
    return nn.Sequential(*layers[:-1])


class Sine(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("s", torch.tensor(2.0))

    def forward(self, x):
        return torch.sin(self.s * x)


def _scaled(m, x):
    for layer in m.net[::2]:
        x = nn.functional.linear(x, layer.weight * m.k, layer.bias).tanh()
    return x


def _looked_up(m, x):
    cells = ((x[:, 0] + 1) * 40).long()
    return sum(table(cells) for table in m.tables).sin()


def _sorted(m, x):
    order = x[:, 0].argsort()
    return m.net(x[order])[order.argsort()]


def _repeated(depth, make):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (make(), nn.Tanh())))


MODELS = {
    "chain": lambda depth: stack(depth, Sine),
    "row-wise": stack,
    "softmax": lambda depth: stack(depth, lambda: nn.Softmax(1)),
    "weight norm": lambda depth: stack(depth, wrap=weight_norm),
    "scaled by a buffer": lambda depth: zoo.Net(_scaled, net=stack(depth), k=torch.tensor(0.5)),
    "convolutions": lambda depth: nn.Sequential(
        nn.Unflatten(1, (1, 3)),
        _repeated(depth, lambda: nn.Conv1d(1, 1, 3, padding=1)),
        nn.Flatten(),
    ),
    "residual": lambda depth: zoo.Net(
        lambda m, x: zoo.laplacian(m.net, x), net=stack(depth, nn.Tanh)
    ),
    "system": lambda depth: zoo.Net(
        lambda m, x: zoo.navier_stokes(lambda x: m.net(x)[:, :3], x[:, :2]),
        net=nn.Sequential(nn.Linear(2, 3), stack(depth, nn.Tanh)[:-1]),
    ),
    "tables": lambda depth: zoo.Net(
        _looked_up, tables=nn.ModuleList(nn.Embedding(80, 2) for _ in range(depth))
    ),
    "sorted": lambda depth: zoo.Net(_sorted, net=stack(depth)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_capture_waits_at_most_eight_times_and_a_call_no_more_for_more_layers(
    name, device, waits
):
    x, calls = points(9, 3).to(device), set()
    for depth in (3, 7):
        net = convert(MODELS[name](depth), torch.float64, device)
        ntkit.ntk(net, x)  # The kernels check themselves on their first use.
        capture = waits(partial(ntkit.Kernel, net, x))
        assert 0 < len(capture) <= 8, capture
        calls.add(len(waits(partial(ntkit.ntk, net, x))) - len(capture))
    # Sparse rows are multiplied on the host, and a chain's x is checked along with its factors.
    assert calls == {{"tables": 3, "chain": -1}.get(name, 0)}


def test_explicit_gradients_wait_no_more_for_more_parameters(device, waits):
    def count(depth):
        layers = _repeated(depth, lambda: nn.Conv1d(4, 4, 3, padding=1, groups=2))
        net = nn.Sequential(nn.Unflatten(1, (4, 3)), layers, nn.Flatten(), nn.Linear(12, 1))
        x = points(5, 12).to(device)
        return len(waits(lambda: ntkit.Kernel(net.to(device, torch.float64), x)))

    assert count(2) == count(6)


@pytest.mark.parametrize("reach", [1, 6])
def test_uses_that_cancel_are_noticed_after_the_one_wait(reach, device):
    def forward(m, x):
        steps = torch.arange(-reach, reach + 1, dtype=x.dtype, device=x.device).unsqueeze(1)
        weights = steps.square() - steps.square().mean()
        return (m.net(x.unsqueeze(1) + 1e-3 * steps) * weights).sum(1)

    hidden = nn.Linear(3, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh()
    net, x = zoo.Net(forward, net=nn.Sequential(*hidden, nn.Linear(128, 1))), points(4, 3)
    expected = kernel(net, x)
    assert_close(ntkit.ntk(net.to(device), x.to(device)).cpu(), expected, 1e-8)
