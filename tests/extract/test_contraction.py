"""`ntk` reduces a large weight's gradients to their Gram during the backward pass."""

import copy

import pytest
import torch
from torch import nn

import ntkit
import oracle
import zoo
from ntkit.extract.graph.contraction import Contractor
from oracle import assert_close, points


@pytest.fixture
def contracted(monkeypatch):
    """List the size of each weight that is contracted."""
    sizes, summation = [], Contractor.summation

    def watched(self, number, *arguments):
        result = summation(self, number, *arguments)
        sizes.extend([self.parts[number].size] if number in self.parts else [])
        return result

    monkeypatch.setattr(Contractor, "summation", watched)
    return sizes


def tokens(middle=lambda m, h: h @ m.w / 16, outputs=1, gain=1.0):
    """Return a model whose `w` has 256² entries, with a larger weight on either side of it."""

    def forward(m, x):
        return gain * m.out(m.b(middle(m, m.a(x).sin()).tanh()).tanh()).mean(1)

    layers = {"a": nn.Linear(300, 256), "b": nn.Linear(256, 257), "out": nn.Linear(257, outputs)}
    net = zoo.Net(forward, w=(256, 256), **layers)
    return net, points(3, 120, 300)


@pytest.mark.parametrize("outputs", ["matrix", "trace", "diagonal", "full"])
def test_linear_layers(contracted, outputs, backend):
    net, x = tokens()
    kernel = ntkit.ntk(net, x, outputs=outputs, backend=backend)
    assert sorted(contracted) == [256 * 256, 256 * 257, 256 * 300]
    assert_close(kernel, oracle.kernel(net, x, outputs=outputs))
    assert torch.equal(kernel, kernel.transpose(0, 1))


@pytest.mark.parametrize("samples", [2, 17, 40])
def test_a_convolution(contracted, samples):
    layers = nn.Conv2d(64, 128, 3, padding=1), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    net, x = nn.Sequential(*layers, nn.Linear(128, 1)).double(), points(samples, 64, 9, 12)
    expected = oracle.kernel(net, x)
    assert_close(ntkit.ntk(net, x), expected)
    assert_close(ntkit.ntk(copy.deepcopy(net).float(), x.float()), expected, 2e-6)
    assert contracted == [128 * 64 * 9] * 2


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, w):
        return 2 * w

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


@pytest.mark.parametrize(
    "middle",
    [
        lambda m, h: (h @ m.w / 16).sin() @ m.w.T / 16,
        lambda m, h: h @ m.w / 16 + m.w[0],
        lambda m, h: h @ m.w / 16 + h @ Doubling.apply(m.w) / 32,
        lambda m, h: h @ (m.w / 16),
        lambda m, h: h @ m.w.tanh() / 16,
    ],
)
def test_a_weight_is_kept_if_its_site_does_not_hold_its_whole_gradient(contracted, middle):
    net, x = tokens(middle)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
    assert 256 * 256 not in contracted


def test_whatever_needs_the_gradients_keeps_them(contracted):
    net, x = tokens()
    expected, v = oracle.kernel(net, x), points(3)
    assert_close(ntkit.Kernel(net, x) @ v, expected @ v)
    assert_close(ntkit.ntk(net, x, x[:2].clone()), expected[:, :2])
    wide = ntkit.ntk(net, x[[0, 1, 0]], factor_dtype=torch.float32)
    assert abs(torch.linalg.eigvalsh(wide)[0]) < 1e-14 * wide.trace()
    net, x = tokens(outputs=2)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
    assert contracted == []


def test_a_layer_without_a_gradient_keeps_its_rows_from_the_next(contracted):
    net, x = tokens(lambda m, h: h + 0 * (h @ m.w))
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
    assert sorted(contracted) == [256 * 257, 256 * 300]


def test_the_ends_of_the_range_are_reported():
    net, x = tokens(gain=1e20)
    with pytest.raises(ntkit.NTKError, match="the kernel overflows float32"):
        ntkit.ntk(net.float(), x.float())
    with pytest.warns(UserWarning, match="underflows float32"):
        ntkit.ntk(tokens(gain=1e-23)[0].float(), x.float())
    net = tokens(lambda m, h: (h @ m.w).square().sqrt() / 16)[0]
    net.a.bias.data.zero_()
    x[1, 0] = 0
    with pytest.raises(ntkit.NTKError, match=r"is undefined.*row 1"):
        ntkit.ntk(net, x)
