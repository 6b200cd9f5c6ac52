"""Every model of both zoos, against row-by-row autograd on the host."""

import pytest
import torch
from torch import nn

import ntkit
import oracle
import wild_zoo
import zoo
from ntkit.compat.torchntk import autograd_ntk
from ntkit.jacobian.parts import Positional
from ntkit.kernel.request import Request
from ntkit.networks.factories import convert
from oracle import assert_close, points

ZOO = {**zoo.CHAINS, **zoo.OTHERS, **{name: pair[0] for name, pair in wild_zoo.MODELS.items()}}


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo(name, device):
    net, x = ZOO[name](), points(7, 3)
    expected, coverage = oracle.kernel(net, x), ntkit.Kernel(net, x).coverage
    kernel = ntkit.Kernel(convert(net, torch.float64, device), x.to(device))
    assert kernel.coverage == coverage and "cuda" in repr(kernel)
    assert_close(kernel.dense().cpu(), expected, 1e-11)
    assert_close((kernel @ expected[0].to(device)).cpu(), expected @ expected[0], 1e-11)
    assert_close(kernel.diagonal().cpu(), expected.diagonal(), 1e-11)


@pytest.mark.parametrize("tf32", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "lstm",
        "gru",
        "grid sample",
        "rms norm",
        "batch norm in eval mode",
        "conv2d",
        "deep sdf",
        "attention within a sample",
        "scaled by a buffer",
    ],
)
def test_layers_that_a_gpu_fuses_keep_their_sites_in_float32(name, tf32, device):
    net, x = ZOO[name](), points(7, 3)
    expected, coverage = oracle.kernel(net, x), ntkit.Kernel(net, x).coverage
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        kernel = ntkit.Kernel(convert(net, torch.float32, device), x.float().to(device))
    assert kernel.coverage == coverage
    assert_close(kernel.dense().cpu(), expected, 2e-5)


@pytest.mark.parametrize(
    ("name", "node"),
    [("rms norm", "FusedRmsNorm"), ("lstm", "ThnnFusedLstmCell"), ("gru", "ThnnFusedGruCell")],
)
def test_the_second_device_makes_a_gpus_nodes(name, node, device, simulated):
    net = convert(ZOO[name](), torch.float64, device)
    nodes, names = [net(points(3, 3).to(device)).grad_fn], set()
    while nodes:
        names.add((last := nodes.pop()).name())
        nodes += [operand for operand, _ in last.next_functions if operand]
    assert f"{node}Backward0" in names


@pytest.mark.parametrize("outputs", ["matrix", "trace"])
def test_a_gram_over_positions(outputs, device):
    net = zoo.Net(lambda m, x: (m.a(x).sin() @ m.w).mean(1)[:, :2], a=nn.Linear(3, 90), w=(90, 90))
    x, other = points(3, 8, 3), points(2, 9, 3, seed=1)
    expected = [oracle.kernel(net, x, x2, outputs=outputs) for x2 in (None, other)]
    net, x, other = convert(net, torch.float64, device), x.to(device), other.to(device)
    ((_, block),) = Request(net, {"x": x}).gram().left.blocks()
    assert type(block.parts["w"][0]) is Positional
    assert_close(ntkit.ntk(net, x, outputs=outputs).cpu(), expected[0], 1e-11)
    assert_close(ntkit.ntk(net, x, other, outputs=outputs).cpu(), expected[1], 1e-11)


def test_a_proven_convolution(device, monkeypatch):
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(27, 2)).double()
    expected = oracle.kernel(net, x := points(5, 2, 4, 4))
    monkeypatch.setattr("ntkit.extract.graph.capture.Probe", lambda *_: pytest.fail("no proof"))
    assert_close(ntkit.ntk(convert(net, torch.float64, device), x.to(device)).cpu(), expected)


def _with_cudnn(m, x):
    """What `grid_sample` and `BatchNorm1d` call on a GPU, unless cuDNN is off."""
    grid, n = x[None, None, :, :2], m.n
    statistics = n.weight, n.bias, n.running_mean, n.running_var, False, 0.1, n.eps
    if x.is_cpu:
        h = nn.functional.grid_sample(m.g, grid, align_corners=True)[0, :, 0].T
        return n(h).sin().sum(1)
    h = torch.cudnn_grid_sampler(m.g, grid.contiguous())[0, :, 0].T.contiguous()
    return torch.cudnn_batch_norm(h[..., None], *statistics)[0].sin().sum((1, 2))


def test_a_graph_that_the_user_built_with_cudnn(device, monkeypatch):
    net = zoo.Net(_with_cudnn, g=(1, 12, 9, 9), n=wild_zoo.batch_norm()).eval()
    expected = oracle.kernel(net, x := points(7, 3))
    y = convert(net, torch.float64, device)(x.to(device))
    monkeypatch.setattr(
        "ntkit.extract.graph.capture.explicit_gradients", lambda *_: pytest.fail("a site was lost")
    )
    assert_close(autograd_ntk(net, y).cpu(), expected)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(nn.BatchNorm1d(4), "samples interact in '1'"), (nn.Dropout(), "random in '1'")],
)
def test_what_is_refused_is_named(layer, message, device):
    net = nn.Sequential(nn.Linear(3, 4), layer).to(device)
    with pytest.raises(ntkit.NTKError, match=message):
        ntkit.ntk(net, points(9, 3).to(device))


def test_factors_that_agree_only_in_their_first_rows_are_not_merged(device):
    def forward(m, x):
        return m.b(m.a(x).sin() + m.a(x * (x[:, :1] < 0) + 2 * x * (x[:, :1] >= 0)).cos())

    net, x = zoo.two_layers(forward), points(12, 3)
    x = x[x[:, 0].argsort()]
    assert (x[:4, 0] < 0).all() and x[-1, 0] > 0
    expected = oracle.kernel(net, x)
    kernel = ntkit.Kernel(net.to(device), x.to(device))
    assert set(kernel.coverage.values()) == {"fused"}
    assert_close(kernel.dense().cpu(), expected)
