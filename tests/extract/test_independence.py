"""Models that have no one kernel are refused, with the cause."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import oracle
import zoo
from oracle import assert_close, points

MIXERS = {
    "mean": lambda h: h - h.mean(0),
    "detached mean": lambda h: h - h.mean(0).detach(),
    "faint mean": lambda h: h + 1e-9 * h.mean(0),
    "maximum": lambda h: h / h.abs().max(),
    "running sum": lambda h: h.cumsum(0),
    "neighbour": lambda h: h + h.roll(1, 0),
    "attention": lambda h: (h @ h.T).softmax(1) @ h,
    "softmax over samples": lambda h: h.softmax(0),
}


@pytest.mark.parametrize("x", [points(8, 3), points(300, 3), ntkit.grid(7, 7, 7).double()])
@pytest.mark.parametrize("place", ["input", "hidden"])
@pytest.mark.parametrize("mixer", MIXERS)
def test_interacting_samples(mixer, place, x):
    mix = MIXERS[mixer]
    forward = (lambda m, x: m.a(mix(x))) if place == "input" else (lambda m, x: m.b(mix(m.a(x))))
    with pytest.raises(ntkit.NTKError, match="samples interact"):
        ntkit.ntk(zoo.two_layers(forward), x)


@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm_is_named_and_works_in_eval_mode(affine):
    trunk = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5, affine=affine), nn.Linear(5, 1))
    net, x = zoo.Net(lambda m, x: m.trunk(x), trunk=trunk), points(9, 3)
    with pytest.raises(ntkit.NTKError) as caught:
        ntkit.ntk(net, x)
    assert str(caught.value) == (
        "ntk: samples interact in 'trunk.1' (BatchNorm1d in training mode), so the kernel would "
        "depend on the batch. Call model.eval(). Or pass independent=False to ntk or Kernel, for "
        "the kernel of this one batch."
    )
    with pytest.raises(ntkit.NTKError, match="samples interact in BatchNorm1d"):
        ntkit.ntk(lambda x: net(x), x)
    trunk[1].eval().requires_grad_(False)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))


@pytest.mark.parametrize("n", [1, 50])
@pytest.mark.parametrize("zero_head", [False, True])
def test_dropout_is_named_even_behind_a_zero_layer(n, zero_head):
    net = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Dropout(0.2, False), nn.Linear(64, 1))
    if zero_head:
        nn.init.zeros_(net[3].weight)
    with pytest.raises(ntkit.NTKError, match=r"random in '2' \(Dropout in training mode\).*eval"):
        ntkit.ntk(net, points(n, 3))
    assert_close(ntkit.ntk(net.double().eval(), points(n, 3)), oracle.kernel(net, points(n, 3)))


def test_python_randomness():
    draws = random.Random(0)
    net = zoo.two_layers(lambda m, x: m.b(torch.sin(draws.random() * m.a(x))))
    for _ in range(2):
        with pytest.raises(ntkit.NTKError, match="forward pass is random"):
            ntkit.ntk(net, points(5, 3))


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random, np.random.rand])
def test_a_layer_that_is_skipped_now_and_then(draw):
    def forward(m, x):
        h = m.a(x).sin()
        return m.b(m.c(h).sin() if draw() > 0.2 else h)

    random.seed(0)
    np.random.seed(0)
    for seed in range(10):
        torch.manual_seed(seed)
        with pytest.raises(ntkit.NTKError, match="forward pass is random"):
            ntkit.ntk(zoo.two_layers(forward, c=nn.Linear(5, 5)), points(5, 3))


HIDDEN_BY_A_ZERO = {
    "random": [
        lambda m, x: m.a(x) + m.g * nn.functional.dropout(m.a(x).sin(), 0.5),
        lambda m, x: m.a(x) + m.g * torch.randn(len(x), 1),
    ],
    "samples interact": [
        lambda m, x: m.g * m.a(x) - (m.g * m.a(x)).mean(0),
        lambda m, x: m.g * m.a(x) / x.std(),
    ],
}


@pytest.mark.parametrize(
    ("cause", "forward"), [(k, f) for k, fs in HIDDEN_BY_A_ZERO.items() for f in fs]
)
def test_a_gain_of_zero_hides_nothing(cause, forward):
    with pytest.raises(ntkit.NTKError, match=cause):
        ntkit.ntk(zoo.two_layers(forward, g=nn.Parameter(torch.zeros(5))), points(20, 3))


@pytest.mark.parametrize("seed", range(12))
def test_a_shift_by_the_first_sample(seed):
    with pytest.raises(ntkit.NTKError, match="samples interact"):
        ntkit.ntk(zoo.two_layers(lambda m, x: m.a(x - x[0])), points(16, 3, seed=seed))
