"""`Kernel.vjp` and `Kernel.jvp`, against autograd."""

import copy
import gc
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import oracle
import wild_zoo
import zoo
from ntkit.kernel import tangents
from oracle import assert_close, points
from products import jacobian_of
from stacks import WEIGHTS, Problem

MODELS = {name: make for name, (make, _) in wild_zoo.MODELS.items()} | {
    name: zoo.OTHERS[name] for name in ("nerf", "tied transposed", "gains", "laplacian")
}


def check(kernel, net, x):
    named = {name: p for name, p in net.named_parameters() if p.requires_grad}
    rows = oracle.jacobian(net, x, list(named.values())).flatten(0, 1)
    v = points(len(rows), seed=3)
    found = kernel.vjp(v)
    assert type(found) is dict
    assert [(n, g.shape, g.dtype) for n, g in found.items()] == [
        (n, p.shape, p.dtype) for n, p in named.items()
    ]
    assert_close(torch.cat([*map(oracle.real_entries, found.values())]), v @ rows, 1e-11)
    moves = {name: torch.randn_like(p) for name, p in reversed(named.items())}
    flat = torch.cat([oracle.real_entries(moves[name]) for name in named])
    assert_close(kernel.jvp(moves), rows @ flat, 1e-11)


@pytest.mark.parametrize("name", MODELS)
def test_any_model(name):
    net, x = MODELS[name](), points(3, 3)
    check(ntkit.Kernel(net, x), net, x)


@pytest.mark.parametrize("name", ["nerf", "deep sdf"])
@pytest.mark.parametrize("budget", [1e9, 2.5e4])
def test_chunked_saved_and_copied_kernels(name, budget, tmp_path):
    net, x = MODELS[name](), points(16, 3)
    with ntkit.memory_budget(budget):
        kernel = ntkit.Kernel(net, x)
    assert (len(jacobian_of(kernel).ranges) > 1) == (budget < 1e9)
    kernel.save(tmp_path / "K.ntk")
    twins = [kernel, ntkit.load(tmp_path / "K.ntk"), copy.deepcopy(kernel)]
    if budget == 1e9:
        twins.append(pickle.loads(pickle.dumps(kernel)))
    for twin in twins:
        check(twin, net, x)
        assert_close(twin.jvp(kernel.vjp(v := points(kernel.shape[0]))), kernel @ v)


def test_shapes_and_kinds(backend):
    net, x = ntkit.MLP([2, 5, 3], dtype=torch.float64), points(4, 2)
    kernel, v = ntkit.Kernel(net, x.numpy(), backend=backend), points(12, 2)
    one, both = kernel.vjp(v[:, 0]), kernel.vjp(v.numpy())
    for name, gradient in one.items():
        assert type(both[name]) is np.ndarray and both[name].shape == (2, *gradient.shape)
        assert_close(both[name][0], gradient)
        for shape in ((4, 3), (4, 3, 1), (1, 4, 3), (12, 1)):
            assert torch.equal(kernel.vjp(v[:, 0].view(shape))[name], gradient)
    assert type(kernel.jvp(both)) is np.ndarray and type(kernel.jvp(one)) is torch.Tensor
    assert_close(kernel.jvp(both), oracle.kernel(net, x) @ v)
    assert kernel.jvp(kernel.vjp(v[:, :0])).shape == (12, 0)
    assert kernel.jvp({name: g.float() for name, g in one.items()}).dtype == torch.float64
    assert not kernel.jvp(dict(net.named_parameters())).requires_grad
    empty = ntkit.Kernel(net, x[:0], backend=backend)
    assert not any(g.any() for g in empty.vjp(v[:0, 0]).values()) and empty.jvp(one).shape == (0,)


def test_the_result_is_a_plain_dict_that_torch_takes():
    net, x, v = nn.Linear(2, 1).double(), points(4, 2), points(4)
    kernel, file = ntkit.Kernel(net, x), io.BytesIO()
    torch.save(found := kernel.vjp(v), file)
    file.seek(0)
    assert_close(kernel.jvp(torch.load(file, weights_only=True)), kernel @ v)
    own = {name: p.detach() for name, p in net.named_parameters()}
    moved = torch.func.jvp(lambda p: torch.func.functional_call(net, p, x), (own,), (found,))[1]
    assert_close(moved[:, 0], kernel @ v)
    keys = set(map(id, found.values()))
    assert keys <= tangents._ORIGINS.keys()
    del found
    gc.collect()
    assert not keys & tangents._ORIGINS.keys()


def test_one_kernel_after_another_is_their_cross_whatever_their_names():
    problem = Problem()
    kernels, rows = problem.kernels(), problem.jacobian([1] * 4).split([10, 21, 3, 2])
    sides = [*zip(kernels, rows, strict=True), (ntkit.stack(kernels, WEIGHTS), problem.jacobian())]
    for test, left in sides:
        for train, right in sides:
            if (left @ right.T).any():
                v = points(len(right))
                assert_close(test.jvp(train.vjp(v)), left @ right.T @ v)
    v, (train, right) = points(36), sides[-1]
    pulled = train.vjp(v)
    assert_close(sum(own.jvp(pulled) for own in train.by_layer().values()), right @ right.T @ v)


def test_kernels_that_share_no_parameter():
    net, x, v = ntkit.MLP([2, 3, 1], dtype=torch.float64), points(4, 2), points(4, 2, seed=1)
    first, last = (ntkit.Kernel(net, x, params=layer.parameters()) for layer in net.layers)
    with pytest.warns(UserWarning, match="share no parameter"):
        assert torch.equal(first.jvp(last.vjp(v)), torch.zeros_like(v))
    kernel, twin = ntkit.Kernel(net, x), ntkit.Kernel(copy.deepcopy(net), x)
    assert_close(twin.jvp(kernel.vjp(v)), oracle.kernel(net, x) @ v)


def test_another_model_with_the_same_names_gives_a_warning():
    (one, other), x, v = (ntkit.MLP([2, 3, 1], seed=i) for i in (0, 1)), points(4, 2), points(4)
    kernel, pulled = ntkit.Kernel(one, x), ntkit.Kernel(other, x).vjp(v)
    with pytest.warns(UserWarning, match="vjp of another model"):
        found = kernel.jvp(pulled)
    assert torch.equal(kernel.jvp({name: g.clone() for name, g in pulled.items()}), found)
    ntkit.Kernel(copy.deepcopy(other).double(), x).jvp(pulled)


def test_made_up_names_from_another_kernel_give_a_warning(tmp_path):
    a, b, x = nn.Parameter(points(2)), nn.Parameter(points(2, seed=1)), points(4, 2)
    train, test = (
        ntkit.Kernel(f, x) for f in (lambda x: x @ a + x**2 @ b, lambda x: x**2 @ b + x @ a)
    )

    def doubled(kernel):
        return {name: 2 * g for name, g in kernel.vjp(x[:, 0]).items()}

    assert_close(test.jvp(train.vjp(x[:, 0])), train @ x[:, 0])
    with pytest.warns(UserWarning, match="only tells the order"):
        test.jvp(doubled(train))
    train.save(tmp_path / "K.ntk")
    for own in (train, ntkit.stack([train]), ntkit.load(tmp_path / "K.ntk")):
        assert_close(own.jvp(doubled(own)), 2 * (train @ x[:, 0]))


def test_frozen_and_unused_parameters():
    net, x = zoo.OTHERS["nerf"](), points(3, 3)
    net.first.requires_grad_(False)
    kernel = ntkit.Kernel(net, x)
    check(kernel, net, x)
    everything = dict(net.named_parameters())
    needed = {name: p for name, p in everything.items() if kernel.coverage[name] == "fused"}
    assert len(needed) == len(everything) - 4
    assert torch.equal(kernel.jvp(everything), kernel.jvp(needed))


def test_a_trace_needs_one_output():
    net, x = ntkit.MLP([2, 3, 1], dtype=torch.float64), points(4, 2)
    check(ntkit.Kernel(net, x, outputs="trace"), net, x)
    kernel = ntkit.Kernel(nn.Linear(2, 2), x, outputs="trace")
    for call in (lambda: kernel.vjp(x[:, 0]), lambda: kernel.jvp({})):
        with pytest.raises(ntkit.NTKError, match="with outputs='matrix'"):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, t: k.vjp(torch.ones(3)), r"must be \(6,\) or \(6, k\), or \(3, 2\)"),
        (lambda k, t: k.vjp(torch.ones(2, 3)), r"v has shape \(2, 3\)"),
        (lambda k, t: k.vjp(torch.tensor(1.0)), r"v has shape \(\)"),
        (lambda k, t: k.vjp(torch.ones(6) / 0), "v has infinity"),
        (lambda k, t: k.vjp(torch.full((6,), 3e38)), "overflows float32"),
        (lambda k, t: k.vjp(t), "v must be a tensor"),
        (lambda k, t: k.jvp(list(t.values())), "must be a dict"),
        (lambda k, t: k.jvp({"weight": t["weight"]}), "lacks 'bias'"),
        (lambda k, t: k.jvp({}), "lacks 'weight', 'bias'"),
        (lambda k, t: k.jvp(t | {"gain": t["bias"]}), "no parameter called 'gain'"),
        (lambda k, t: k.jvp({"weight": t["weight"], "b": t["bias"]}), "called 'b'"),
        (lambda k, t: k.jvp(t | {"weight": t["weight"].T}), r"\(4, 2\), and the parameter has"),
        (lambda k, t: k.jvp(t | {"bias": t["bias"][None]}), "differ in their first axis"),
        (lambda k, t: k.jvp(t | {"bias": None}), r"tangents\['bias'\] must be a tensor"),
        (lambda k, t: k.jvp(t | {"bias": t["bias"] * 1j}), "is complex"),
        (lambda k, t: k.jvp(t | {"bias": t["bias"] * torch.nan}), "has NaN"),
        (lambda k, t: k.jvp(t | {"weight": t["weight"] * 1e38}), "overflows float32"),
    ],
)
def test_bad_input(call, message):
    kernel = ntkit.Kernel(nn.Linear(4, 2), torch.ones(3, 4))
    with pytest.raises(ntkit.NTKError, match=message):
        call(kernel, kernel.vjp(torch.ones(6)))
