"""A call leaves the model as it was, works in any of torch's modes, and honours its precision."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import ntkit
import oracle
import zoo
from oracle import assert_close, points


def state(net):
    tensors = [*net.parameters(), *net.buffers()]
    return (
        [(id(t), t.dtype, t.requires_grad, t.tolist(), id(t.grad)) for t in tensors],
        [{key: id(value) for key, value in vars(m).items()} for m in net.modules()],
        [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in net.modules()],
        len(nn.modules.module._global_forward_pre_hooks),
        torch.get_rng_state().tolist(),
    )


def _keeps_notes(m, x):
    m.calls += 1
    m.last = m.a(x)
    torch.rand(3)
    return m.b(m.last.sin())


def note_keeper():
    net = zoo.two_layers(_keeps_notes)
    net.register_buffer("calls", torch.zeros(()))
    return net


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["notes", "nerf", "batch norm"])
def test_the_model_is_left_as_it_was(name, dtype, route):
    net = {
        "notes": note_keeper,
        "nerf": zoo.OTHERS["nerf"],
        "batch norm": lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout()),
    }[name]().float()
    x = points(6, 3)
    before, x_before = state(net), x.clone()
    with contextlib.suppress(ntkit.NTKError):  # A refusal must leave no trace either.
        ntkit.ntk(route(net), x, dtype=dtype)
    assert state(net) == before
    assert torch.equal(x, x_before)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_callers_modes_change_nothing(mode, route, backend):
    net = ntkit.MLP([2, 16, 16, 2])
    expected = ntkit.Kernel(route(net), ntkit.grid(3, 3), backend=backend)
    dense, product = expected.dense(), expected @ torch.ones(18)
    with mode():
        kernel = ntkit.Kernel(route(net), ntkit.grid(3, 3), backend=backend)
        assert torch.equal(kernel.dense(), dense)
        assert torch.equal(kernel @ torch.ones(18), product)
        assert torch.equal(kernel.rows([1]), expected.rows([1]))


def test_a_graph_that_the_function_closes_over_stays_usable():
    net, x = zoo.CHAINS["sine"](), points(4, 3)
    y = net(x)
    assert_close(ntkit.ntk(lambda _: y, x), oracle.kernel(net, x))
    y.sum().backward()
    assert net.a.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["sine", "nerf", "layer twice", "gains"])
def test_a_module_is_evaluated_at_the_precision_asked_for(name, stored):
    net, x = {**zoo.CHAINS, **zoo.OTHERS}[name]().to(stored), points(6, 3)
    exact = oracle.kernel(copy.deepcopy(net).double(), x)
    assert_close(ntkit.ntk(net, x, dtype=torch.float64), exact)
    assert ntkit.ntk(net, x).dtype == torch.float32
    assert_close(ntkit.ntk(net, x), exact, 1e-5)

    mixed = ntkit.ntk(net, x, dtype=torch.float64, factor_dtype=torch.float32)
    assert mixed.dtype == torch.float64
    assert 1e-12 < (mixed - exact).abs().max() / exact.max() < 1e-5
    assert ntkit.ntk(net, x, factor_dtype=torch.float64).dtype == torch.float32


def test_a_plain_tensor_attribute_is_converted_too():
    net, x = zoo.two_layers(lambda m, x: m.a((x @ m.mix).sin())).float(), points(5, 3)
    net.mix = torch.randn(3, 3)
    twin = copy.deepcopy(net).double()
    twin.mix = twin.mix.double()
    assert_close(ntkit.ntk(net, x, dtype=torch.float64), oracle.kernel(twin, x))


def test_what_cannot_run_in_float64_names_both_ways_out():
    net, x = ntkit.MLP([3, 4, 1]), points(5, 3)
    casts = zoo.two_layers(lambda m, x: m.a(x.float())).float()
    narrows = zoo.two_layers(lambda m, x: m.b(m.a(x).float().sin().double()))
    for model in (lambda x: net(x.float()).double(), casts, narrows):
        with pytest.raises(ntkit.NTKError, match=r"double\(\).*factor_dtype=torch.float32"):
            ntkit.ntk(model, x, dtype=torch.float64)
    for model in (lambda x: net(x), casts):
        assert ntkit.ntk(model, x, dtype=torch.float64, factor_dtype=torch.float32).trace() > 0


def test_parameters_lists_and_unregistered_modules_are_put_back(route):
    def forward(m, x):
        m.log.append(x)
        m.cache["x"] = x
        m.a.weight.data.mul_(0.5)
        return m.hidden[0](m.a(x))

    norm = nn.BatchNorm1d(5).double()
    net = zoo.two_layers(forward, log=[], cache={}, hidden=[norm])
    before = state(net), state(norm)
    with pytest.raises(ntkit.NTKError):
        ntkit.ntk(route(net), points(6, 3))
    assert (state(net), state(norm), net.log, net.cache) == (*before, [], {})
