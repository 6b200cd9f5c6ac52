"""A layer that each sample meets at many positions, in each of the forms that it can take."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import oracle
import wild_zoo
import zoo
from ntkit.jacobian.parts import Dense, Outer, Positional
from ntkit.kernel.request import Request
from oracle import assert_close, points


def tokens(outputs=2, weight=lambda m: m.w.T):
    def forward(m, x):
        return m.b((m.a(x.view(len(x), -1, 3)).sin() @ weight(m)).tanh()).mean(1)

    return zoo.Net(forward, a=nn.Linear(3, 90), w=(90, 90), b=nn.Linear(90, outputs))


def form_of(net, x, name="w"):
    gram = Request(net, {"x": x}).gram()
    return {type(part) for _, block in gram.left.blocks() for part in block.parts[name]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("samples", "positions", "form"), [(3, 2, Outer), (3, 8, Positional), (3, 70, Dense)]
)
@pytest.mark.parametrize("weight", [lambda m: m.w, lambda m: m.w.T / 9])
@pytest.mark.parametrize("outputs", ["matrix", "trace", "diagonal"])
def test_the_form_follows_the_cost(samples, positions, form, weight, outputs, backend):
    net, x = tokens(weight=weight), points(samples, 3 * positions)
    assert form_of(net, x) == {form}
    own = ntkit.ntk(net, x, outputs=outputs, backend=backend)
    assert_close(own, oracle.kernel(net, x, outputs=outputs))
    assert torch.equal(own, own.transpose(0, 1))
    for other in (points(2, 27, seed=1), points(2, 6, seed=1), points(2, 210, seed=1)):
        cross = ntkit.ntk(net, x, other, outputs=outputs, backend=backend)
        assert_close(cross, oracle.kernel(net, x, other, outputs=outputs))


@pytest.mark.parametrize("weight", [lambda m: m.w, lambda m: m.w.T])
def test_products_rows_and_diagonal_over_positions(weight):
    net, x, v = tokens(weight=weight), points(3, 24), points(6, 2)
    gram, expected = Request(net, {"x": x}).gram(), oracle.kernel(net, x)
    assert_close(gram.matmul(v), expected @ v)
    assert_close(gram.rows(torch.tensor([4, 1])), expected[[4, 1]])
    assert_close(gram.diagonal(), expected.diagonal())


@pytest.mark.parametrize("weight", [lambda m: m.w.tanh(), lambda m: m.w + m.w.T])
def test_a_derived_weight_over_positions(weight):
    net, x = tokens(weight=weight), points(3, 24)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))


def test_a_kernel_that_lasts_or_is_chunked_has_its_gradients_written_out():
    net, x = tokens(), points(6, 24)
    assert form_of(net, x) == {Positional}
    kernel = pickle.loads(pickle.dumps(ntkit.Kernel(net, x)))
    assert_close(kernel.dense(), oracle.kernel(net, x))
    chunked = Request(net, {"x": x}).gram(chunk=3).left
    assert [type(block.parts["w"][0]) for _, block in chunked.blocks()] == [Dense, Dense]


def test_many_rows_are_not_paired_over_positions():
    """Their Gram would outgrow the gradients, and be formed whole even for a trace or a file."""
    net = zoo.Net(lambda m, x: (x @ m.w).tanh().mean(1)[:, :4], w=(400, 12))
    assert form_of(net, points(4, 4, 400)) == {Positional}
    assert form_of(net, points(500, 4, 400)) == {Dense}


def test_a_file_over_positions(tmp_path):
    net, x = tokens(), points(3, 24)
    ntkit.ntk(net, x, out=tmp_path / "kernel.npy")
    assert_close(np.load(tmp_path / "kernel.npy"), oracle.kernel(net, x))


def test_float64_sums_over_positions_stay_positive():
    net, x = tokens(1).float(), points(2, 24).repeat(3, 1)
    kernel = ntkit.ntk(net, x, dtype=torch.float64, factor_dtype=torch.float32)
    assert kernel.dtype == torch.float64
    assert torch.linalg.eigvalsh(kernel)[0] > -1e-14 * kernel.trace()


def test_a_fault_in_features_over_positions_is_reported():
    def forward(m, x):
        return (x.view(len(x), -1, 90).log() @ m.w)[:, 1:].sum((1, 2))

    net, x = zoo.Net(forward, w=(90, 90)), points(3, 720) + 2
    assert form_of(net, x) == {Positional}
    x[1, 0] = -1
    with pytest.raises(ntkit.NTKError, match="row 1"):
        ntkit.ntk(net, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("layer", "side"),
    [
        (lambda: nn.Conv2d(8, 4, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)), 7),
        (lambda: nn.Conv2d(8, 4, 3), 400),  # Its images are taken one at a time.
        (lambda: nn.Conv2d(8, 5, 1), 4),
        (lambda: nn.Conv2d(8, 96, 4, padding=1), 4),  # It is paired over positions.
    ],
)
def test_convolutions(layer, side, dtype):
    net = nn.Sequential(layer(), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    net.append(nn.Linear(net[0].out_channels, 2)).to(dtype)
    x = points(3, 8, side, side, dtype=dtype)
    expected = oracle.kernel(copy.deepcopy(net).double(), x.double())
    assert_close(ntkit.ntk(net, x), expected, 1e-12 if dtype == torch.float64 else 2e-5)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(3, 4, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)), (7, 5)),
        (lambda: nn.Conv1d(3, 4, 3, padding=2), (9,)),
        (lambda: nn.Conv3d(3, 4, 2), (3, 4, 3)),
    ],
)
def test_many_small_images(layer, shape):
    def forward(m, x):
        return m.norm(m.layer(x).flatten(2)).tanh().mean(2)[:, :2]

    net = wild_zoo.shaken(zoo.Net(forward, layer=layer(), norm=nn.BatchNorm1d(4))).eval()
    x = points(17, 3, *shape)
    assert_close(ntkit.ntk(copy.deepcopy(net).float(), x.float()), oracle.kernel(net, x), 2e-5)
