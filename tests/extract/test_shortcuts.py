"""Models that break what a faster route assumes must leave that route."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ntkit
import oracle
from oracle import assert_close, points

HOOKS = {
    "clamp": lambda g: g.clamp(-0.3, 0.3),
    "one side": lambda g: g.clamp(min=0),
    "by norm, if large": lambda g: g * 0.3 / g.norm() if g.norm() > 0.3 else None,
    "threshold": lambda g: g * (g.abs() > 0.1),
}


class Hooked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, hook):
        ctx.hook = hook
        return value.clone()

    @staticmethod
    def backward(ctx, g):
        return (g if (changed := ctx.hook(g)) is None else changed), None


@pytest.mark.parametrize("place", ["parameter", "derived", "function", "activation"])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_backward_pass_that_is_not_linear(hook, place):
    for seed in range(12):
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Linear(2, 8), nn.PReLU(), nn.Linear(8, 1)).double()
        if place == "parameter":
            net[1].weight.register_hook(HOOKS[hook])

        def model(x, net=net):
            slope, z = net[1].weight * 1, net[0](x)
            if place in ("derived", "activation"):
                (slope if place == "derived" else z).register_hook(HOOKS[hook])
            slope = Hooked.apply(slope, HOOKS[hook]) if place == "function" else slope
            return net[2](torch.prelu(z, slope))

        x = 2 * points(16, 2, seed=seed)
        assert_close(ntkit.ntk(model, x), oracle.of_output(model(x), net.parameters()))


def test_a_hook_that_only_watches_costs_no_factors():
    net = nn.Sequential(nn.Linear(2, 8), nn.GELU(), nn.Linear(8, 1))
    net[0].weight.register_hook(lambda g: None)
    assert set(ntkit.Kernel(net, points(16, 2)).coverage.values()) == {"fused"}


def through_the_view(y):
    y.squeeze(-1).mul_(3).sin_()
    return y


def through_the_base(y):
    flat = y.squeeze(-1)
    y *= 3
    y.tanh_()
    return flat.unsqueeze(-1)


def only_scaled(y):
    flat = torch.squeeze(y, dim=-1)
    flat *= 3
    return y


@pytest.mark.parametrize("write", [through_the_view, through_the_base, only_scaled])
@pytest.mark.parametrize("width", [1, 3])
def test_a_write_through_a_view_in_a_chain(write, width):
    class Net(nn.Sequential):
        def forward(self, x):
            y = write(self[0](x))
            return y if write is only_scaled else self[1](y.flatten(1) if y.ndim > 2 else y)

    net, x = Net(nn.Linear(2, width), nn.Linear(width, 1)).double(), points(4, 2)
    assert_close(ntkit.ntk(net, x), oracle.of_output(net(x), net.parameters()))


def test_a_checkpoint_that_would_be_recomputed_on_other_parameters():
    class Net(nn.Sequential):
        def forward(self, x):
            return self[1](checkpoint(self[0], x, use_reentrant=False))

    net = Net(nn.Sequential(nn.Linear(2, 4), nn.Tanh()), nn.Linear(4, 1))
    lent = {name: nn.Parameter(2 * p.detach()) for name, p in net.named_parameters()}
    with pytest.raises(ntkit.NTKError, match="checkpoint recomputes Linear"):
        ntkit.ntk(lambda x: torch.func.functional_call(net, lent, x), points(3, 2), params=lent)
