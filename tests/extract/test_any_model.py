"""Models beyond linear layers, against row-by-row autograd."""

import copy
import gc
import math
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import ntkit
import oracle
import tools
import wild_zoo
import zoo
from oracle import assert_close, points
from products import jacobian_of
from wild_zoo import MODELS


def build(name):
    return MODELS[name][0]()


# 3 to 5 are also widths, where an axis could be mistaken for the samples'.
@pytest.mark.parametrize("n", [1, 3, 4, 5, 67])
@pytest.mark.parametrize("name", MODELS)
def test_models_match_autograd(name, n):
    model, x = build(name), points(n, 3)
    assert_close(ntkit.ntk(model, x, outputs="full"), oracle.full_kernel(model, x), 1e-11)


@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_and_every_method(name):
    model, x, other = build(name), points(11, 3), points(7, 3, seed=1)
    kernel, expected = ntkit.Kernel(model, x), oracle.kernel(model, x)
    assert {key for key, how in kernel.coverage.items() if how == "explicit"} == MODELS[name][1]
    assert torch.equal(kernel.dense(), kernel.dense().T)
    v = points(len(expected), 2)
    assert_close(kernel @ v, expected @ v, 1e-11)
    assert_close(kernel.diagonal(), expected.diagonal(), 1e-11)
    assert_close(kernel.rows([7, 0]), expected[[7, 0]], 1e-11)
    assert_close(sum(part.dense() for part in kernel.by_layer().values()), expected, 1e-11)
    assert_close(kernel.cross(ntkit.Kernel(model, other)), oracle.kernel(model, x, other), 1e-11)
    traced, expected = (
        ntkit.Kernel(model, x, outputs="trace"),
        oracle.kernel(model, x, outputs="trace"),
    )
    assert_close(traced.dense(), expected, 1e-11)
    assert_close(traced @ v[:11], expected @ v[:11], 1e-11)
    for key, parameter in model.named_parameters():  # One may weigh nothing beside the rest.
        if kernel.coverage[key] != "unused":
            alone = oracle.kernel(model, x, parameters=[parameter])
            assert_close(ntkit.ntk(model, x, params=[parameter]), alone, 1e-10)


@pytest.mark.parametrize("name", MODELS)
def test_in_float32(name):
    model, x = build(name), points(9, 3)
    expected = ntkit.Kernel(model, x)
    try:
        single = ntkit.Kernel(model, x, dtype=torch.float32)
    except ntkit.NTKError as error:
        assert "cannot be evaluated in float32" in str(error) and "complex" in name
    else:
        assert single.coverage == expected.coverage
        assert_close(single.dense(), expected.dense(), 1e-4)


@pytest.mark.parametrize("shape", [(6, 3), (6, 1)])
def test_a_parameter_with_a_row_for_each_sample(shape):
    net, x = zoo.two_layers(lambda m, x: m.b(m.a(x * m.w).sin()), w=shape), points(6, 3)
    kernel = ntkit.Kernel(net, x)
    assert_close(kernel.dense(), oracle.kernel(net, x))
    assert [name for name, how in kernel.coverage.items() if how == "explicit"] == ["w"]


def test_a_parameter_that_is_itself_the_output():
    assert torch.equal(ntkit.ntk(zoo.Net(lambda m, x: m.w, w=(6, 1)), points(6, 3)), torch.eye(6))


def test_a_model_that_sorts_points_that_are_in_order_already():
    net, x = build("sorted"), torch.linspace(-1, 1, 40).double()[:, None].repeat(1, 3)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))


def test_a_function_with_data_of_its_own_gets_explicit_gradients_from_the_whole_batch():
    net, x, weights = build("grouped conv"), points(70, 3), points(70, 1)
    own = list(net.parameters())
    for model in (lambda x: net(x) * weights, lambda x: net(x) * weights[: len(x)]):
        assert_close(ntkit.ntk(model, x), oracle.kernel(model, x, parameters=own))


def test_weight_norm_across_a_change_of_the_weights():
    net, x = build("weight norm"), points(5, 3)
    first, before = ntkit.Kernel(net, x), oracle.jacobian(net, x, list(net.parameters()))
    after = oracle.jacobian(wild_zoo.shaken(net), x, list(net.parameters()))
    assert_close(first.cross(ntkit.Kernel(net, x)), before.flatten(0, 1) @ after.flatten(0, 1).T)


def test_float64_sums_of_float32_weight_norm_stay_positive():
    layer = wild_zoo.shaken(parametrizations.weight_norm(nn.Linear(3, 4)))
    options = {"dtype": torch.float64, "factor_dtype": torch.float32}
    values = ntkit.eigenvalues(ntkit.Kernel(layer, points(30, 3), **options))
    assert values[0] > -1e-14 * values[-1]


def test_a_huge_table_takes_no_memory_for_each_sample():
    table = nn.Embedding(2**20, 2)
    x = points(2000, 3, dtype=torch.float32)
    with ntkit.memory_budget(4e6):
        kernel = ntkit.Kernel(lambda x: wild_zoo.hashed(table, x, 50, 2**20), x, outputs="trace")
    assert len(jacobian_of(kernel).ranges) == 1
    weights = torch.cat([w for _, w in wild_zoo._corners(x, 50)], 1)
    assert_close(kernel.dense().diagonal(), 2 * weights.square().sum(1), 1e-6)


def test_the_values_that_can_be_checked_by_hand():
    w, a = (nn.Parameter(torch.tensor(1.0).double()) for _ in range(2))
    x = torch.tensor([[math.pi / 2]], dtype=torch.float64)

    def u(x):
        return a * torch.sin(w * x)

    values = ntkit.Kernel(u, x)
    residuals = ntkit.Kernel(lambda x: zoo.derivative(zoo.derivative(u(x), x), x), x)
    kernels = [values.dense(), values.cross(residuals), residuals.dense()]
    assert [float(kernel) for kernel in kernels] == pytest.approx([1, -1, 5])

    for detach, factor in ((torch.Tensor.detach, 4), (torch.Tensor.clone, 9)):
        finer = ntkit.ntk(lambda x, d=detach: torch.sin(d((w * x).abs() + 1) * w * x), x / x)
        assert float(finer) == pytest.approx(factor * math.cos(2) ** 2)


@pytest.mark.parametrize("width", [6, 128])
def test_the_three_kernels_of_a_pinn(width):
    net = ntkit.MLP([2, width, width, width, 1], "sin", s=3, dtype=torch.float64)
    edge, inside, own = points(5, 2), points(9, 2, seed=1), list(net.parameters())

    def residual(x):
        return zoo.laplacian(net, x) + net(x)[:, 0] ** 2

    values, residuals = ntkit.Kernel(net, edge), ntkit.Kernel(residual, inside)
    assert set(residuals.coverage.values()) == {"fused"}
    assert_close(residuals.dense(), oracle.kernel(residual, inside, parameters=own))
    assert_close(values.cross(residuals), oracle.kernel(net, edge, inside, other=residual))
    # A value, two slopes and a Laplacian; or for a narrow layer, the gradient written out.
    uses = max(map(len, jacobian_of(residuals).parts.values()))
    assert uses == (4 if width == 128 else 1)


WRAPPERS = {
    "compiled": lambda net: torch.compile(net, backend="aot_eager"),
    "compiled function": lambda net: torch.compile(lambda x: net(x), backend="aot_eager"),
    "data parallel": nn.DataParallel,
    "traced": lambda net: torch.jit.trace(net, points(2, 3)),
    "scripted": torch.jit.script,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_models(wrapper):
    net, x = build("layer norm"), points(9, 3)
    wrapped = WRAPPERS[wrapper](net)
    for _ in range(3):  # Until it has been optimised.
        wrapped(x).sum().backward()
    kernel = ntkit.Kernel(wrapped, x)
    assert_close(kernel.dense(), oracle.kernel(net, x))
    # A script that has been optimised already cannot be made to show its operations again.
    assert set(kernel.coverage.values()) == {"fused"} or wrapper == "scripted"


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast(half):
    net, x = build("layer norm").to(half), points(9, 3).to(half)
    expected = oracle.kernel(copy.deepcopy(net).double(), x.double())
    with torch.autocast("cpu", half):
        assert_close(ntkit.ntk(net, x), expected, 1e-5)
    assert_close(ntkit.ntk(lambda x: net(x), x), expected, 1e-5)
    with pytest.raises(ntkit.NTKError, match="float32 is the least"):
        ntkit.ntk(lambda x: net(x).to(half), x)


def test_inference_mode():
    net, x = build("deep sdf"), points(9, 3)
    expected = oracle.kernel(net, x)
    with torch.inference_mode():
        assert_close(ntkit.ntk(net, x.clone()), expected)
        made_there = build("layer norm")
        gains = points(9, 2)
    assert_close(ntkit.ntk(made_there, x), oracle.kernel(copy.deepcopy(made_there), x))
    with pytest.raises(ntkit.NTKError, match=r"outside torch\.inference_mode"):
        ntkit.ntk(lambda x: net(x) * gains, x)


def test_a_first_call_in_inference_mode():
    """That call also imports most of ntkit."""
    code = """if True:
        import torch, ntkit
        net, x = torch.nn.Linear(2, 1), torch.ones(1, 2)
        with torch.inference_mode():
            print(ntkit.ntk(net, x).item())
        print(ntkit.ntk(net, x).item())
    """
    assert tools.run(sys.executable, "-c", code) == ["3.0", "3.0"]


def test_a_second_reference_to_a_converted_parameter():
    layer = nn.Linear(3, 3)
    gain = layer.bias
    net = zoo.Net(lambda m, x: m.a(x).sin() * gain, a=layer).float()
    actual = ntkit.ntk(net, points(4, 3), dtype=torch.float64)
    assert_close(actual, oracle.kernel(net.double(), points(4, 3)))


def _counting(m, x):
    m.calls += 1
    return m.b(torch.sin(m.calls * m.a(x)))


@pytest.mark.parametrize(
    "make", [lambda: build("spectral norm").train(), lambda: zoo.two_layers(_counting, calls=0)]
)
def test_a_model_with_state_gives_the_kernel_of_its_next_call(make, route):
    net, x = make(), points(70, 3)
    actual = ntkit.ntk(route(net), x)
    assert_close(actual, oracle.kernel(net, x))


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_residual_that_calls_backward_leaves_grad_alone():
    net, x = build("layer norm"), points(5, 3)
    net[0].weight.grad = before = torch.ones(12, 3).double()

    def residual(x):
        net(x.requires_grad_()).sum().backward(create_graph=True)
        return x.grad

    ntkit.ntk(residual, x, params=net.named_parameters())
    assert net[0].weight.grad is before and before.eq(1).all() and net[0].bias.grad is None


def test_a_functional_call_leaves_the_module_its_own_tensors():
    net, x = build("batch norm in eval mode"), points(5, 3)
    before = {**dict(net.named_parameters()), **dict(net.named_buffers())}
    lent = {name: (2 * t.detach()).requires_grad_(t.requires_grad) for name, t in before.items()}
    own = [tensor for tensor in lent.values() if tensor.requires_grad]

    def model(x):
        return torch.func.functional_call(net, lent, (x,))

    actual = ntkit.ntk(model, x, params=own)
    after = {**dict(net.named_parameters()), **dict(net.named_buffers())}
    assert all(after[name] is tensor for name, tensor in before.items())
    assert_close(actual, oracle.kernel(model, x, parameters=own))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deep sdf", "log frequency", "grouped conv"])
def test_two_hundred_calls_leave_nothing_behind(name):
    def live_tensors():
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    net, x = build(name), points(3, 3)
    state, first = copy.deepcopy(net.state_dict()), ntkit.ntk(net, x)
    gc.collect()
    gc.disable()  # Memory must not wait for the collector.
    try:
        before = live_tensors()
        assert all(torch.allclose(ntkit.ntk(net, x), first, 1e-12) for _ in range(200))
        assert live_tensors() == before
    finally:
        gc.enable()
    assert all(torch.equal(value, state[key]) for key, value in net.state_dict().items())
    assert all(parameter.grad is None for parameter in net.parameters())
    assert not nn.modules.module._global_forward_hooks
    assert not nn.modules.module._global_forward_pre_hooks
