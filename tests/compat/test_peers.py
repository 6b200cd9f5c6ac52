"""The calls of torch.func's tutorial, ASDL and torchNTK."""

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.data import DataLoader, TensorDataset

import ntkit
import oracle
import wild_zoo
import zoo
from ntkit.compat import asdl, torch_func, torchntk
from ntkit.extract import extractor
from oracle import assert_close, points

ZOO = {**zoo.CHAINS, **zoo.OTHERS, **{name: pair[0] for name, pair in wild_zoo.MODELS.items()}}
UNDER_VMAP = [
    *("sine", "sequential", "own parameters", "nerf", "layer twice", "tied transposed", "gains"),
    *("weight on the left", "einsum", "library siren", "fourier features", "vector weight"),
    *("points folded in", "layer norm", "weight norm", "wire", "hash grid", "conv2d", "low rank"),
]


@pytest.fixture
def coverages(monkeypatch):
    """Of every evaluation."""
    seen, label = [], extractor.Extractor._checked

    def recording(*arguments):
        seen.append(label(*arguments))
        return seen[-1]

    monkeypatch.setattr(extractor.Extractor, "_checked", recording)
    return lambda: [set(factors.coverage.values()) for factors in seen]


def tutorial(net):
    def fnet_single(params, x):
        return functional_call(net, params, (x.unsqueeze(0),)).squeeze(0)

    return fnet_single, {name: value.detach() for name, value in net.named_parameters()}


@pytest.mark.parametrize("name", UNDER_VMAP)
def test_the_tutorial_is_exact_and_still_fused(name, coverages):
    net, x1, x2 = ZOO[name](), points(7, 3), points(5, 3, seed=1)
    single, params = tutorial(net)
    flat = lambda params, x: single(params, x).flatten()  # noqa: E731
    actual = torch_func.empirical_ntk_jacobian_contraction(flat, params, x1, x2)
    assert_close(actual, oracle.full_kernel(net, x1, x2), 1e-11)
    if name not in wild_zoo.MODELS or name in ("layer norm", "low rank"):
        assert [kinds - {"unused"} for kinds in coverages()] == [{"fused"}] * 2


@pytest.mark.parametrize("compute", ["full", "trace", "diagonal"])
@pytest.mark.parametrize("function", torch_func.__all__)
def test_exactly_the_given_values_count(function, compute, monkeypatch):
    monkeypatch.setattr(extractor, "capture", lambda *_: pytest.fail("a chain should be swept"))
    net, other, x = ZOO["sine"](), ZOO["sine"](), points(6, 3)
    before = list(net.parameters())
    params = {name: p.detach() for name, p in other.named_parameters()}
    actual = getattr(torch_func, function)(tutorial(net)[0], params, x, x.clone(), compute)
    assert_close(actual, oracle.kernel(other, x, outputs=compute))
    assert all(now is then for now, then in zip(net.parameters(), before, strict=True))
    assert not any(value.requires_grad for value in params.values())


def test_some_of_the_parameters():
    net, x = ZOO["sine"](), points(6, 3)
    single, params = tutorial(net)
    actual = torch_func.empirical_ntk_ntk_vps(single, {"b.weight": params["b.weight"]}, x, x)
    assert_close(actual, oracle.full_kernel(net, x, parameters=[net.b.weight]))


def test_a_tuple_of_parameters_and_a_matrix_times_one_sample(coverages):
    params, x = [points(5, 3), points(5), points(2, 5)], points(9, 3)
    actual = torch_func.empirical_ntk_ntk_vps(
        lambda p, x: p[2] @ torch.sin(p[0] @ x + p[1]), tuple(params), x, x
    )
    w, b, v = (p.clone().requires_grad_() for p in params)
    assert_close(
        actual, oracle.full_kernel(lambda x: (x @ w.T + b).sin() @ v.T, x, None, [w, b, v])
    )
    assert coverages() == [{"fused"}]


def test_images():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2)).double()
    for x in (points(4, 3, 5, 5), points(1, 3, 5, 5)):
        actual = torch_func.empirical_ntk_jacobian_contraction(*tutorial(net), x, x)
        assert_close(actual, oracle.full_kernel(net, x))


class Last(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(3, 2, batch_first=True).double()

    def forward(self, x):
        return self.layer(x)[0][:, -1]


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_recurrent_layers(kind):
    torch.manual_seed(0)
    net, x1, x2 = Last(kind), points(4, 5, 3), points(1, 6, 3, seed=1)
    for second in (x1, x2):
        actual = torch_func.empirical_ntk_ntk_vps(*tutorial(net), x1, second)
        assert_close(actual, oracle.full_kernel(net, x1, second))


@pytest.mark.parametrize("samples", [1, 6, 70])
def test_a_branch_on_the_data_after_a_write_to_it(samples):
    def single(p, x):
        x *= 2
        return (p["a"] @ x).sin() if x.sum() > 0 else (p["b"] @ x[x > -1].mean().expand(3)) ** 2

    params = {"a": points(2, 3).requires_grad_(), "b": points(2, 3, seed=1).requires_grad_()}
    x1, x2 = points(samples, 3) / 3, points(3, 3).abs()
    whole = lambda x: torch.stack([single(params, row.clone()) for row in x])  # noqa: E731
    for second in (x1, x2):
        actual = torch_func.empirical_ntk_ntk_vps(single, params, x1, second)
        assert_close(actual, oracle.full_kernel(whole, x1, second, list(params.values())))


def test_the_loop_reports_the_functions_own_error_and_refuses_noise():
    def faulty(w, x):
        if x[0] > 0.5:
            raise KeyError("no such expert")
        return w @ x

    call, w, x = torch_func.empirical_ntk_ntk_vps, points(2, 3), points(9, 3)
    with pytest.raises(ntkit.NTKError, match="KeyError: 'no such expert'") as error:
        call(faulty, w, x, x)
    assert isinstance(error.value.__cause__, KeyError) and "vmap" not in str(error.value)
    with pytest.raises(ntkit.NTKError, match="random"):
        call(lambda w, x: nn.functional.dropout(w @ x), w, x, x)
    with pytest.raises(ntkit.NTKError, match="different outputs"):
        call(lambda w, x: w @ x if x[0] > 0 else w[:1] @ x, w, x, x)


def test_a_checkpoint_is_refused():
    net, x = ZOO["checkpointed"](), points(3, 3)
    with pytest.raises(ntkit.NTKError, match="cannot use checkpoints"):
        torch_func.empirical_ntk_ntk_vps(*tutorial(net), x, x)


def test_the_loop_with_complex_and_unused_parameters():
    def single(p, x):
        return (p[0] @ (x + 0j)).exp().imag if x[0] > 0 else x[:2]

    params = [torch.complex(points(2, 3), points(2, 3, seed=1)), points(2)]
    x, leaves = points(6, 3), [p.requires_grad_() for p in params]
    whole = lambda x: torch.stack([single(params, row) for row in x])  # noqa: E731
    actual = torch_func.empirical_ntk_ntk_vps(single, params, x, x)
    assert_close(actual, oracle.full_kernel(whole, x, None, leaves))


def test_a_sample_of_several_tensors():
    w, x = points(2, 3).requires_grad_(), points(5, 4)
    nest = {"point": x[:, :3], "gain": x[:, 3]}
    actual = torch_func.empirical_ntk_ntk_vps(
        lambda w, x: x["gain"] * w @ x["point"], w, nest, nest
    )
    assert_close(actual, oracle.full_kernel(lambda x: x[:, 3:] * x[:, :3] @ w.T, x, None, [w]))


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize("outputs", ["full", "diagonal"])
def test_asdl_batch(outputs, own):
    net, x1, x2, sizes = ZOO["nerf"](), points(5, 3), points(3, 3, seed=1), []
    function = (
        asdl.empirical_direct_ntk if outputs == "full" else asdl.empirical_class_wise_direct_ntk
    )

    def counting(model, *inputs):
        sizes.append(tuple(map(len, inputs)))
        return function(model, *inputs)

    kernel_fn, loader = function if own else counting, DataLoader(TensorDataset(x1, x1[:, 0]), 2)
    assert_close(asdl.batch(kernel_fn, net, loader), oracle.kernel(net, x1, outputs=outputs))
    assert own or sizes == [(2,), (2, 2), (2, 1), (2,), (2, 1), (1,)]
    actual = asdl.batch(kernel_fn, net, x1, x2, batch_size=2, store_on_device=False)
    assert_close(actual, oracle.kernel(net, x1, x2, outputs=outputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"is_distributed": True}, "not supported"),
        ({"gather_type": "any"}, "gather_type must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"x2": [1.0]}, "x2 must be a DataLoader"),
        ({"x2": DataLoader([{"x": 1.0}])}, "each must be a tensor"),
    ],
)
def test_asdl_batch_refuses(options, message):
    with pytest.raises(ntkit.NTKError, match=message):
        asdl.batch(asdl.empirical_direct_ntk, nn.Linear(3, 1), torch.ones(2, 3), **options)


def test_wrong_arguments():
    single, params = tutorial(ZOO["sine"]())
    call, x = torch_func.empirical_ntk_jacobian_contraction, points(3, 3)
    with pytest.raises(ntkit.NTKError, match="compute must be one of"):
        call(single, params, x, x, "matrix")
    with pytest.raises(ntkit.NTKError, match="params holds no floating-point tensor"):
        call(single, {}, x, x)
    with pytest.raises(ntkit.NTKError, match="expected a function"):
        call(params, single, x, x)


@pytest.mark.parametrize("function", [name for name in asdl.__all__ if name != "batch"])
def test_asdl(function):
    net, x1, x2 = ZOO["nerf"](), points(4, 3), points(3, 3, seed=1)
    outputs = "diagonal" if "class_wise" in function else "full"
    for inputs in ((x1,), (x1, x2)):
        assert_close(
            getattr(asdl, function)(net, *inputs), oracle.kernel(net, *inputs, outputs=outputs)
        )


@pytest.mark.parametrize("name", ["sine", "nerf", "partly frozen", "deep sdf", "grouped conv"])
def test_torchntk(name, coverages):
    net, x = ZOO[name](), points(8, 3)
    first, y = (lambda x: net(x)[:, 0]), net(x)[:, 0]
    trainable = {key: p for key, p in net.named_parameters() if p.requires_grad}
    whole = oracle.kernel(first, x, parameters=list(trainable.values()))
    assert_close(torchntk.autograd_ntk(net, y), whole)
    assert ("explicit" in coverages()[0]) == (name == "grouped conv")
    parts = torchntk.autograd_components_ntk(net, y)
    assert list(parts) == list(trainable)
    for key, parameter in trainable.items():
        assert_close(parts[key], oracle.kernel(first, x, parameters=[parameter]))
    y.sum().backward()  # The user's graph is still whole.
    with pytest.raises(ntkit.NTKError, match="cannot differentiate"):
        torchntk.autograd_ntk(net, y)


def test_torchntk_gives_the_kernel_of_y_even_if_samples_interact():
    net, x = (
        nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double(),
        points(6, 3),
    )
    assert_close(torchntk.autograd_ntk(net, net(x)), oracle.kernel(net, x))
    with pytest.raises(ntkit.NTKError, match="y has no graph"):
        torchntk.autograd_ntk(net, net(x).detach())
    with pytest.raises(ntkit.NTKError, match=r"shape \(N,\) or \(N, 1\)"):
        torchntk.autograd_ntk(net, net(x).repeat(1, 2))
