"""Factors that exceed the memory budget."""

import math
import sys

import pytest
import torch

import ntkit
import oracle
import wild_zoo
import zoo
from oracle import assert_close, points
from products import chunked
from tools import ROOT, run

ZOO = {**zoo.CHAINS, **{name: pair[0] for name, pair in wild_zoo.MODELS.items()}}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sine", "deep sdf", "squashed", "hash grid", "experts", "conv2d"])
def test_every_method(name):
    model, x, other = ZOO[name](), points(25, 3), points(19, 3, seed=1)
    (kernel, budget), expected = chunked(model, x), oracle.kernel(model, x)
    assert kernel.coverage == ntkit.Kernel(model, x).coverage
    dense, v = kernel.dense(), points(50, 2)
    assert torch.equal(dense, dense.T)
    assert_close(dense, expected)
    assert_close(kernel @ v, expected @ v)
    assert_close(kernel.diagonal(), expected.diagonal())
    assert_close(kernel.rows([49, 0, 3, 20]), expected[[49, 0, 3, 20]])
    assert_close(sum(part @ v for part in kernel.by_layer().values()), expected @ v)
    assert_close(ntkit.Kernel(model, other).cross(kernel), oracle.kernel(model, other, x))
    traced = chunked(model, x, outputs="trace")[0]
    assert_close(traced @ v[:25], oracle.kernel(model, x, outputs="trace") @ v[:25])
    with ntkit.memory_budget(budget):
        actual = ntkit.ntk(model, x, other, outputs="diagonal")
        own = ntkit.ntk(model, x, outputs="diagonal")
    assert_close(own, oracle.kernel(model, x, outputs="diagonal"))
    assert_close(actual, oracle.kernel(model, x, other, outputs="diagonal"))


def test_a_model_that_has_changed_is_not_used_again(route):
    net, x = ntkit.MLP([3, 8, 1]), points(40, 3)
    kernel, _ = chunked(route(net), x)
    before = kernel.diagonal()
    x.zero_()
    assert torch.equal(kernel.diagonal(), before)
    net.layers[0].weight.data[0, 0] += 1e-3
    with pytest.raises(ntkit.NTKError, match=r"'.*' has changed since this kernel was made"):
        kernel.diagonal()


def test_nor_is_one_whose_code_has():
    scale = [1.0]
    kernel, _ = chunked(zoo.two_layers(lambda m, x: m.a(x) * scale[0]), points(40, 3))
    scale[0] = 1.001
    with pytest.raises(ntkit.NTKError, match="the model has changed"):
        kernel.diagonal()


def test_nor_one_whose_change_does_not_show_in_its_output(route):
    net = zoo.two_layers(lambda m, x: m.b(torch.sin(m.s * m.a(x))), s=1.0)
    torch.nn.init.zeros_(net.b.weight)
    kernel, _ = chunked(lambda x: net(x), points(40, 3))
    net.s = 3.0
    with pytest.raises(ntkit.NTKError, match="the model has changed"):
        kernel.diagonal()
    kernel, _ = chunked(route(net), points(40, 3))
    net.b.requires_grad_(False)
    with pytest.raises(ntkit.NTKError, match="has changed"):
        kernel.diagonal()


def test_codes_for_each_row_that_start_at_zero():
    net = zoo.two_layers(
        lambda m, x: m.a(x + m.z[: len(x)]), z=torch.nn.Parameter(torch.zeros(40, 3))
    )
    with ntkit.memory_budget(2e4), pytest.raises(ntkit.NTKError, match="where it is in the batch"):
        ntkit.Kernel(net, points(40, 3))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: m.a(x) * points(40, 1), "the model failed.*computed in chunks"),
        (lambda m, x: m.a(x) * points(40, 1)[: len(x)], "depends on where it is in the batch"),
        (lambda m, x: m.a(x - x.mean(0)), "samples interact"),
        (lambda m, x: m.a(x / (x[:, :1] < 0.9)), "chunk that starts at row"),
    ],
)
def test_what_cannot_be_taken_in_chunks(forward, message):
    with ntkit.memory_budget(5000), pytest.raises(ntkit.NTKError, match=message):
        ntkit.Kernel(zoo.two_layers(forward), points(40, 3))


@pytest.mark.parametrize("budget", [0, -1, math.nan, "4 GB", None])
def test_a_wrong_budget(budget):
    with pytest.raises(ntkit.NTKError, match="memory_budget"), ntkit.memory_budget(budget):
        pass


_PEAK = """
import resource, torch, ntkit, zoo
parts = {"a": torch.nn.Linear(2, 200), "w": (200, 200)}
net = zoo.Net(lambda m, x: (m.a(x).sin() @ m.w.tanh()).sin().sum(1), **parts)
x = torch.rand(800, 2).double()
ntkit.ntk(net, x[:4])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with ntkit.memory_budget(80e6):
    ntkit.ntk(net, x)
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_explicit_gradients_stay_within_the_budget():
    """They come to 256 MB."""
    assert int(run(sys.executable, "-c", _PEAK, cwd=ROOT / "tests")[0]) < 80e6 + 8 * 800**2
