"""A weight that a differential operator uses many times keeps one use for each derivative."""

import copy
import math
import pickle
import random

import pytest
import torch
from torch import nn
from torch.func import hessian, jacfwd, jacrev, vmap
from torch.nn.utils.parametrizations import weight_norm

import ntkit
import oracle
import zoo
from ntkit.jacobian.merging import consolidate
from ntkit.jacobian.parts import Dense, Outer
from ntkit.jacobian.rows import multiply_into, spaced_rows
from ntkit.kernel.request import Request
from oracle import assert_close, points


def network(fan_in, outputs, width=64, wrap=lambda layer: layer):
    torch.manual_seed(0)
    hidden = nn.Linear(fan_in, width), nn.Tanh(), wrap(nn.Linear(width, width)), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(width, outputs)).double()


def parts_of(function, x):
    """The parts of the middle layer's weight."""
    parts = Request(function, {"x": x}).gram().left.parts
    return next(own for name, own in parts.items() if name.endswith("2.weight"))


def expected(function, net, x, other=None, **options):
    return oracle.kernel(function, x, other, parameters=[*net.parameters()], **options)


def _trace_of(second):
    return lambda net, x: vmap(second(net))(x).diagonal(dim1=-1, dim2=-2).sum(-1)


LAPLACIANS = {
    "autograd": zoo.laplacian,
    "hessian": _trace_of(hessian),
    "reverse twice": _trace_of(lambda net: jacrev(jacrev(net))),
    "forward twice": _trace_of(lambda net: jacfwd(jacfwd(net))),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("axes", "width"), [(2, 64), (5, 128)])
@pytest.mark.parametrize("way", LAPLACIANS)
def test_a_laplacian_keeps_the_value_each_slope_and_itself(way, axes, width):
    net, x = network(axes, 1, width), points(5, axes)

    def residual(x):
        return LAPLACIANS[way](net, x)

    assert [type(part) for part in parts_of(residual, x)] == [Outer] * (axes + 2)
    assert_close(ntkit.ntk(residual, x), expected(lambda x: zoo.laplacian(net, x), net, x))


@pytest.mark.parametrize("outputs", ["matrix", "trace", "diagonal"])
def test_a_system_keeps_four_uses(outputs, backend):
    net, x, other = network(2, 3), points(6, 2), points(4, 2, seed=1)

    def flow(x):
        return zoo.navier_stokes(net, x)

    assert [type(part) for part in parts_of(flow, x)] == [Outer] * 4
    options = {"outputs": outputs, "backend": backend}
    assert_close(ntkit.ntk(flow, x, **options), expected(flow, net, x, outputs=outputs))
    assert_close(
        ntkit.ntk(flow, x, other, **options), expected(flow, net, x, other, outputs=outputs)
    )


@pytest.mark.parametrize("wrap", [lambda layer: layer, weight_norm])
def test_a_system_as_a_kernel(wrap):
    net, x, v = network(2, 3, wrap=wrap), points(6, 2), points(18, 2)

    def flow(x):
        return zoo.navier_stokes(net, x)

    kernel, dense = ntkit.Kernel(flow, x), expected(flow, net, x)
    assert_close(kernel @ v, dense @ v)
    assert_close(kernel.diagonal(), dense.diagonal())
    assert_close(pickle.loads(pickle.dumps(kernel)).dense(), dense)
    rows, columns = (oracle.jacobian(f, x, [*net.parameters()]).flatten(0, 1) for f in (flow, net))
    assert_close(kernel.cross(ntkit.Kernel(net, x)), rows @ columns.T)


def test_a_system_in_float32_with_rows_that_vanish():
    net, x = network(2, 3), points(40, 2)
    narrow = copy.deepcopy(net).float()

    def flow(x, net=narrow):
        return zoo.navier_stokes(net, x) * (x[:, :1] > 0)

    assert len(parts_of(flow, x.float())) == 4
    dense = expected(lambda x: flow(x, net), net, x)
    assert_close(ntkit.ntk(flow, x.float()), dense, 2e-6)


@pytest.mark.parametrize("row", range(13))
def test_a_derivative_that_only_one_row_carries_is_kept(row):
    net, x = network(2, 3), points(13, 2)
    x[row, 0] = 2

    def flow(x):
        x = x.clone().requires_grad_()
        mixed = zoo.derivative(zoo.derivative(net(x)[:, 0], x)[:, 0], x)[:, 1:]
        return zoo.navier_stokes(net, x) + 1e-8 * mixed * (x[:, :1] > 1.5)

    assert_close(ntkit.ntk(flow, x), expected(flow, net, x), 1e-13)


def test_uses_that_agree_only_while_the_first_output_is_pulled_back():
    def forward(m, x):
        h = m.a(x) + m.b(x.sin())
        side = m.c(x)
        return torch.cat([m.first((h + side).tanh()), m.second(side.tanh())], 1)

    wide = {name: nn.Linear(3, 16) for name in "abc"}
    net = zoo.Net(forward, first=nn.Linear(16, 1), second=nn.Linear(16, 1), **wide)
    assert_close(ntkit.ntk(net, points(5, 3)), oracle.kernel(net, points(5, 3)))


def _combinations(seed, dtype):
    """Return outer products whose factors on one side lie in a small span, and its size."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    outputs, rank, side = draw.randint(1, 3), draw.randint(1, 3), draw.randint(0, 1)

    def normal(*shape):
        return torch.randn(30, *shape, generator=generator, dtype=torch.float64)

    basis, scales, outers = normal(rank, 50), (3 * normal(1, 1)).exp(), []
    for _ in range(draw.randint(4, 9)):
        transposed = draw.random() < 0.5
        rows = [1, outputs] if transposed else [outputs, 1]
        sides = [normal(rows[0], 50), normal(rows[1], 50)]
        sides[side] = normal(rows[side], rank) @ basis * scales
        f, g = (t.to(dtype) for t in sides[:: 1 if transposed else -1])
        outers.append(Outer(g, f, transposed))
    return outers, rank


def _merged(outers):
    """Return the merged parts, and the largest error in a row relative to that row."""
    parts = consolidate({0: outers}, lambda numbers: None)[0][0]
    before, after = (sum(part.expand(torch.float64) for part in own) for own in (outers, parts))
    scale = before.abs().amax(2, keepdim=True)
    return parts, (((after - before) / scale).norm(dim=2) / (before / scale).norm(dim=2)).max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_random_combinations_reduce_to_their_rank(dtype):
    for seed in range(30):
        outers, rank = _combinations(seed, dtype)
        parts, error = _merged(outers)
        assert [type(part) for part in parts] == [Outer] * rank
        assert error < 32 * torch.finfo(dtype).eps


@pytest.mark.parametrize("scale", [1, 1e-24, 1e20])
def test_a_row_outside_the_span_is_noticed_at_any_scale(scale):
    for seed in range(30):
        outers, _ = _combinations(seed, torch.float32)
        generator = torch.Generator().manual_seed(seed)
        for outer in outers:
            outer.features[seed].normal_(generator=generator)
            outer.backprops[seed].normal_(generator=generator).mul_(scale)
        assert _merged(outers)[1] < 32 * torch.finfo(torch.float32).eps


def test_uses_that_agree_only_in_the_first_outputs():
    def forward(m, x):
        h, g = x @ m.w, x.sin() @ m.w
        return torch.cat([(h + g).sin()[:, :8], (h * g)[:, :2]], 1)

    net, x = zoo.Net(forward, w=(40, 40)), points(5, 40)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))


def test_rows_that_are_spaced_apart(tmp_path):
    def forward(m, x):
        return m.b((m.a(x.view(-1, 5, 1)).sin() @ m.w).tanh()).mean(1)

    net = zoo.Net(forward, a=nn.Linear(1, 32), w=(32, 16), b=nn.Linear(16, 1))
    x, v = points(256, 5), points(256, 2)
    (part,) = Request(net, {"x": x}).gram().left.parts["w"]
    assert type(part) is Dense and part.backprops.stride(0) > part.size
    kernel, dense = ntkit.Kernel(net, x), oracle.kernel(net, x)
    assert_close(kernel @ v, dense @ v)
    kernel.save(tmp_path / "kernel")
    for own in (kernel, ntkit.load(tmp_path / "kernel"), pickle.loads(pickle.dumps(kernel))):
        assert_close(own.dense(), dense)


@pytest.mark.parametrize("outputs", ["matrix", "trace", "diagonal"])
def test_a_few_long_rows(outputs):
    net = zoo.Net(lambda m, x: (x @ m.w.sin()).tanh().view(len(x), 2, -1).sum(2), w=(257, 258))
    x, other = points(3, 257) / 16, points(2, 257, seed=1) / 16
    own = ntkit.ntk(net, x, outputs=outputs)
    assert_close(own, oracle.kernel(net, x, outputs=outputs))
    assert torch.equal(own, own.transpose(0, 1))
    cross = ntkit.ntk(net, x, other, outputs=outputs)
    assert_close(cross, oracle.kernel(net, x, other, outputs=outputs))


def _stencil(net, x, reach=1):
    """A second difference, from one call on all the points."""
    steps = torch.arange(-reach, reach + 1, dtype=x.dtype)
    weights = steps.square() - steps.square().mean()
    return (net(x.unsqueeze(1) + 1e-3 * steps.unsqueeze(1)) * weights.unsqueeze(1)).sum(1)


def _both_ways(net, x):
    def tied(x):
        return net[4]((net[:4](x) @ net[2].weight).tanh())

    return tied(x + 1e-6) - tied(x)


DIFFERENCES = {
    "three calls": (lambda net, x: net(x + 1e-3) - 2 * net(x) + net(x - 1e-3), Outer),
    "one call": (_stencil, Outer),
    "many positions": (lambda net, x: _stencil(net, x, reach=6), Dense),
    "a weight and its transpose": (_both_ways, None),
}


@pytest.mark.parametrize("wrap", [lambda layer: layer, weight_norm])
@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("name", DIFFERENCES)
def test_uses_that_cancel_lose_no_more_than_in_autograd(name, outputs, wrap):
    (difference, form), net, x = DIFFERENCES[name], network(2, outputs, 128, wrap), points(4, 2)

    def residual(x):
        return difference(net, x)

    dense = expected(residual, net, x)
    assert_close(ntkit.ntk(residual, x), dense, 1e-8)
    assert_close(ntkit.ntk(residual, x, x[:2]), dense[:, : 2 * outputs], 1e-8)
    assert_close(ntkit.Kernel(residual, x).diagonal(), dense.diagonal(), 1e-8)
    if form and wrap is not weight_norm:
        assert {type(part) for part in parts_of(residual, x)} == {form}


def test_uses_that_cancel_in_one_row():
    net, x = network(2, 1), points(40, 2)
    x[7, 1] = 1e-6

    def odd_part(x):
        return net(x) - net(x * torch.tensor([1, -1]))

    assert_close(ntkit.ntk(odd_part, x)[7, 7], expected(odd_part, net, x)[7, 7], 1e-8)


@pytest.mark.parametrize("scale", [1e-24, 1e20])
def test_a_row_that_shares_no_factor_is_noticed_at_any_scale(scale):
    features, others = (points(30, 1, 50, seed=seed, dtype=torch.float32) for seed in (0, 1))
    shared = points(30, 1, 50, seed=2, dtype=torch.float32)
    shared[0] *= scale
    unlike = shared.clone()
    unlike[0] = shared[0].flip(1)
    outers = [Outer(shared, features), Outer(unlike, others)]
    assert _merged(outers)[1] < 32 * torch.finfo(torch.float32).eps


@pytest.mark.parametrize("budget", [math.inf, 4e6])
def test_spaced_rows_are_filled_in_several_steps(budget):
    left, right = points(301, 32, 3), points(301, 3, 32, seed=1)

    def empty(shape):
        return left.new_full(shape, math.nan)

    with ntkit.memory_budget(budget), spaced_rows(301, 1024, left, empty) as out:
        multiply_into(out, left, right)
    assert_close(out, (left @ right).flatten(1))
    assert not out.is_contiguous() and out.as_strided((301 * out.stride(0),), (1,)).isfinite().all()
