"""Several inputs, dicts, outputs with any axes, and samples that interact."""

import pickle
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import oracle
from ntkit import Inputs
from oracle import assert_close, points
from products import chunked

F64 = torch.float64


def gelu(*widths):
    first, hidden, last = widths
    return nn.Sequential(nn.Linear(first, hidden), nn.GELU(), nn.Linear(hidden, last)).double()


class DeepONet(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.trunk = gelu(4, 8, 5), gelu(2, 8, 5)

    def forward(self, u, y, gain=1.0):
        return gain * (self.branch(u) * self.trunk(y)).sum(1)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 4).double(), gelu(4, 6, 2)

    def forward(self, ids, mask):
        return self.head(self.table(ids).masked_fill(~mask[..., None], 0).sum(1))


class Siren(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = gelu(2, 8, 1)

    def forward(self, given):
        assert given["idx"].shape == (1,)
        return self.net(given["coords"])


def targets(n):
    net = gelu(2, 8, 3)

    def loss(x, labels):
        return -net(x).log_softmax(1)[torch.arange(len(x)), labels]

    return loss, net, Inputs(points(n, 2), torch.arange(n) % 3)


def module(kind, make_input):
    return lambda n: (*[kind()] * 2, make_input(n))


def nested(n):
    net = gelu(3, 6, 1)
    x = {"space": [points(n, 1), points(n, 1, seed=1)], "t": points(n, 1, seed=2), "tag": "a"}
    return (lambda given: net(torch.cat([*given["space"], given["t"]], 1))), net, x


CASES = {
    "two tensors": module(DeepONet, lambda n: Inputs(points(n, 4), points(n, 2, seed=1))),
    "keywords": module(
        DeepONet, lambda n: Inputs(y=points(n, 2), u=points(n, 4), gain=torch.tensor(3.0))
    ),
    "ids and a mask": module(
        Text, lambda n: Inputs((points(n, 5).abs() * 11).long(), mask=points(n, 5, seed=1) > -0.5)
    ),
    "siren's dict": module(Siren, lambda n: {"idx": torch.tensor([0]), "coords": points(1, n, 2)}),
    "points and targets": targets,
    "nested": nested,
}


def called(model, x):
    return model(*x.args, **x.kwargs) if isinstance(x, Inputs) else model(x)


@pytest.mark.parametrize("name", CASES)
def test_several_inputs(name):
    model, net, x = CASES[name](9)
    other = CASES[name](4)[2]
    both = torch.cat([called(model, x).flatten(), called(model, other).flatten()])
    expected, rows = oracle.of_output(both, net.parameters()), called(model, x).numel()
    assert_close(ntkit.ntk(model, x), expected[:rows, :rows])
    assert_close(ntkit.ntk(model, x, other), expected[:rows, rows:])
    estimate = ntkit.min_eigenvalue(ntkit.Kernel(model, x))
    assert estimate.lower <= max(torch.linalg.eigvalsh(expected[:rows, :rows])[0], 0) + 1e-13
    assert estimate.upper >= torch.linalg.eigvalsh(expected[:rows, :rows])[0] - 1e-13


@pytest.mark.parametrize("name", CASES)
def test_several_inputs_in_chunks(name):
    model, _, x = CASES[name](60)
    expected, (kernel, _) = ntkit.ntk(model, x), chunked(model, x)
    assert_close(kernel.dense(), expected)
    if isinstance(model, nn.Module):
        assert_close(pickle.loads(pickle.dumps(kernel)).dense(), expected)


def test_predict_takes_several_inputs():
    model, x, y = DeepONet(), Inputs(points(6, 4), points(6, 2, seed=1)), points(6, seed=2)
    assert_close(ntkit.predict(model, x, y, x).test, y, 1e-8)


def test_arrays_and_other_dtypes():
    model, u, y = DeepONet(), points(5, 4), points(5, 2).float()
    expected = ntkit.ntk(model, Inputs(u, y.double()))
    as_arrays = ntkit.ntk(model, Inputs(u.numpy(), y.numpy()))
    assert isinstance(as_arrays, np.ndarray)
    assert_close(as_arrays, expected)
    assert torch.equal(ntkit.Kernel(model, Inputs(u.numpy(), y)).dense(), expected)


def test_any_mapping_arrives_as_a_dict():
    net, x = gelu(2, 4, 1), points(5, 2)
    for given in (UserDict(x=x), Inputs(UserDict(x=x, names=np.array([*"abcde"])))):
        assert_close(ntkit.ntk(lambda given: net(given["x"]), given), oracle.kernel(net, x))


def test_an_additive_mask():
    net, x, mask = gelu(2, 4, 3), points(5, 2), torch.zeros(5, 3, dtype=F64)
    mask[::2, 0] = -torch.inf
    kernel = ntkit.ntk(lambda x, mask: (net(x) + mask).softmax(1), Inputs(x, mask))
    assert_close(kernel, oracle.of_output((net(x) + mask).softmax(1), net.parameters()))


def test_an_optional_input_is_not_lost_to_the_closed_form():
    class Net(nn.Linear):
        def forward(self, x, gain=None):
            return super().forward(x) if gain is None else super().forward(x) * gain

    net, x, gain = Net(2, 1).double(), points(5, 2), points(5, 1, seed=1)
    assert_close(ntkit.ntk(net, Inputs(x, gain)), oracle.of_output(net(x, gain), net.parameters()))


def test_a_residual_differentiates_by_each_of_its_inputs():
    net = gelu(2, 6, 1)

    def residual(x, t):
        u = net(torch.cat([x, t], 1))
        return sum(torch.autograd.grad(u.sum(), (x, t), create_graph=True))

    x, t = points(6, 1), points(6, 1, seed=1)
    y = residual(x.clone().requires_grad_(), t.clone().requires_grad_())
    assert_close(ntkit.ntk(residual, Inputs(x, t)), oracle.of_output(y, net.parameters()))


def test_trainable_codes_among_the_inputs_are_said_to_be_data():
    model, codes = DeepONet(), nn.Embedding(5, 4).double()
    with pytest.warns(UserWarning, match=r"x\[0\] is taken as data"):
        ntkit.ntk(model, Inputs(codes(torch.arange(5)), points(5, 2)))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (Inputs(points(5, 4), y=points(6, 2)), r"x\[0\] has 5 and x\['y'\] has 6"),
        (Inputs(3.0), "holds no tensor"),
        (Inputs(points(5, 4), points(5, 2).abs() / 0), r"x\[1\] has infinity in row 0"),
        ((points(5, 4), points(5, 2)), r"not an array of numbers\. .* ntkit.Inputs\(\*x\)"),
        ([points(5, 4), points(5, 4)], r"ntkit.Inputs\(\*x\)"),
        (points(5, 4), r"other arguments .* ntkit.Inputs\("),
    ],
)
def test_errors_name_the_input_and_the_remedy(x, message):
    with pytest.raises(ntkit.NTKError, match=message):
        ntkit.ntk(DeepONet(), x)


@pytest.mark.parametrize("samples", [1, 2, 3])
@pytest.mark.parametrize("outputs", ["matrix", "trace", "full"])
def test_an_image_for_each_sample(samples, outputs):
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.ConvTranspose2d(3, 2, 2)).double()
    x = points(samples, 2, 3, 2)
    expected = oracle.kernel(lambda x: net(x).flatten(1), x, None, [*net.parameters()])
    full = expected.view(samples, 12, samples, 12).transpose(1, 2)
    assert_close(ntkit.ntk(net, x, outputs=outputs), oracle.arrange(full, outputs))


def test_a_single_sequence_beside_several_is_one_sample():
    net, many, one = gelu(2, 4, 2), points(3, 4, 2), points(1, 4, 2, seed=1)

    def attention(x):
        return net(x).softmax(1)

    expected = oracle.kernel(lambda x: attention(x).flatten(1), many, one, [*net.parameters()])
    assert_close(ntkit.ntk(attention, many, one), expected)


@pytest.mark.parametrize(
    "join", [list, tuple, lambda parts: (parts[0], SimpleNamespace(rest=parts[1:]))]
)
def test_later_equations_are_not_dropped_in_silence(join):
    net, x = ntkit.MLP([2, 6, 3], "tanh", dtype=F64), points(5, 2)
    with pytest.warns(UserWarning, match="column_stack") as heard:
        kernel = ntkit.Kernel(lambda x: join(net(x).unbind(1)), x)
        ntkit.min_eigenvalue(kernel)
    assert len(heard) == 1
    assert_close(kernel.dense(), ntkit.ntk(net, x)[::3, ::3])


def test_a_chain_that_returns_two_heads_warns_too():
    class Heads(nn.Sequential):
        def forward(self, x):
            return self[0](x), self[1](x)

    with pytest.warns(UserWarning, match="only the first counts"):
        ntkit.ntk(Heads(nn.Linear(2, 1), nn.Linear(2, 1)), points(3, 2))


@pytest.mark.parametrize(
    ("wrap", "line"),
    [
        (lambda y: {"logits": y}, r"model\(x\)\['logits'\]"),
        (lambda y: ({"logits": y}, None), r"model\(x\)\[0\]\['logits'\]"),
        (lambda y: SimpleNamespace(logits=y), r"model\(x\)\.logits"),
    ],
)
def test_an_output_that_is_no_tensor_gets_the_line_that_mends_it(wrap, line):
    table = nn.Embedding(3, 1)
    with pytest.raises(ntkit.NTKError, match=line):
        ntkit.ntk(lambda ids: wrap(table(ids).sum(1)), torch.tensor([[0, 1], [1, 2]]))


def batch_norm():
    return nn.Sequential(nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2)).double()


def centred():
    net = gelu(2, 5, 1)
    net.register_forward_hook(lambda module, x, y: (y - y.mean()) * x[0].std())
    return net


def counted():
    table = nn.Embedding(3, 2, scale_grad_by_freq=True).double()
    table.register_forward_pre_hook(lambda module, x: (x[0][:, 0] > 0).long())
    return table


@pytest.mark.parametrize("samples", [2, 5, 70])
@pytest.mark.parametrize("make", [batch_norm, centred, counted])
def test_samples_that_interact(make, samples):
    net, x = make(), points(samples, 2)
    with pytest.raises(ntkit.NTKError, match=r"samples interact.*independent=False"):
        ntkit.ntk(net, x)
    before = [buffer.clone() for buffer in net.buffers()]
    kernel = ntkit.Kernel(net, x, independent=False)
    dense = ntkit.ntk(net, x, independent=False)
    assert all(map(torch.equal, before, net.buffers()))
    assert_close(dense, oracle.kernel(net, x), 1e-11)
    assert torch.equal(kernel.dense(), dense)


def test_samples_that_interact_are_one_whole_batch_and_not_random():
    net, x = batch_norm(), points(400, 2)
    with pytest.raises(ntkit.NTKError, match="takes no x2"):
        ntkit.ntk(net, x, x[:3], independent=False)
    with ntkit.memory_budget(1e5), pytest.raises(MemoryError, match="cannot be split"):
        ntkit.ntk(net, x, independent=False)
    with pytest.raises(ntkit.NTKError, match="random in '4'"):
        ntkit.ntk(net.append(nn.Dropout()), x[:9], independent=False)
