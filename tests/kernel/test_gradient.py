"""`differentiable=True` against finite differences, and autograd through explicit Jacobians."""

import gc
import runpy
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import gradcheck
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import gradient_oracle
import ntkit
import wild_zoo
import zoo
from gradient_oracle import assert_same_gradients, gradients
from ntkit.backend import pullback
from ntkit.extract.attached import factors
from ntkit.extract.footprint import Footprint
from oracle import assert_close, points
from tools import ROOT
from zoo import Net, derivative, two_layers

MODES = ("matrix", "trace", "diagonal", "full")
ZOO = {**zoo.CHAINS, **zoo.OTHERS, **{name: pair[0] for name, pair in wild_zoo.MODELS.items()}}
# test_gradient_refusals.py has these.
REFUSED = {"laplacian with layer norm", "distances", "hook on a copy", "hook on a node"}
REFUSED |= {"clipping hook", "notebook siren"}
# Torch's second derivative of its fused weight norm is partial, so it can be no oracle.
WEIGHT_NORMS = [name for name in ZOO if "weight norm" in name or name == "deep sdf"]
BY_ROWS = {
    **dict.fromkeys(("grid sample", "planes", "volume with a border", "bicubic planes"), "g"),
    **dict.fromkeys(("real weight in complex arithmetic", "conjugated weight", "ensemble"), "w"),
    **dict.fromkeys(("grouped conv", "transposed conv"), "c.weight"),
    **dict.fromkeys(("repeated code", "empty code"), "z"),
    "complex view of a real weight": "w",
    "wire": "c omega v w",
    "bilinear": "f.weight",
    "hook on a parameter": "b.weight",
}


def attached(*arguments, **options):
    return ntkit.ntk(*arguments, differentiable=True, **options)


def live(*shape, seed=0):
    return points(*shape, seed=seed).requires_grad_()


def scalar(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


def trainable(net):
    return [p for p in net.parameters() if p.requires_grad]


def assert_like_oracle(kernel, expected, tensors, tolerance=1e-10):
    assert_close(kernel.detach(), expected.detach(), tolerance)
    assert_same_gradients(gradients(kernel, tensors), gradients(expected, tensors), tolerance)


def assert_like_differences(compute, tensors):
    """Along a random direction for each tensor, by kernels that are not attached."""
    kernel = compute(True)
    mix = points(*kernel.shape, seed=9)
    slopes, differences = [], []
    for tensor, gradient in zip(tensors, gradients(kernel, tensors), strict=True):
        first, direction, sums = tensor.detach().clone(), points(*tensor.shape, seed=3), []
        for step in (1e-6, -1e-6, 0):
            tensor.data.copy_(first + step * direction)
            sums.append((compute(False) * mix).sum() if step else None)
        slopes.append((gradient * direction).sum())
        differences.append((sums[0] - sums[1]) / 2e-6)
    assert_same_gradients(slopes, differences, 1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("outputs", MODES)
@pytest.mark.parametrize("cross", [False, True])
def test_gradcheck(outputs, cross):
    net, s = two_layers(None), scalar(1.5)
    inputs = [live(3, 3), live(2, 3, seed=1)][: 1 + cross]

    def kernel(*_):
        return attached(lambda x: net.b(torch.sin(s * net.a(x))), *inputs, outputs=outputs)

    assert gradcheck(kernel, [*inputs, s, *net.parameters()], fast_mode=True)


@pytest.mark.parametrize("name", [name for name in ZOO if name not in {*REFUSED, *WEIGHT_NORMS}])
def test_the_zoos(name):
    net, turn = ZOO[name](), list(ZOO).index(name)
    inputs, outputs = [live(4, 3), live(2, 3, seed=1)][: 1 + turn // 4 % 2], MODES[turn % 4]
    kernel = attached(net, *inputs, outputs=outputs)
    assert kernel.grad_fn.pullback.by_rows == set(BY_ROWS.get(name, "").split())
    with sdpa_kernel(SDPBackend.MATH):
        expected = gradient_oracle.kernel(net, *inputs, outputs=outputs)
    assert_like_oracle(kernel, expected, [*inputs, *trainable(net)])


@pytest.mark.parametrize("name", WEIGHT_NORMS)
def test_weight_norm(name):
    net, inputs = ZOO[name](), [live(4, 3), live(3, 3, seed=1)][: 1 + len(name) % 2]
    assert not attached(net, *inputs).grad_fn.pullback.by_rows
    tensors = [*inputs, *trainable(net)[:3]]
    assert_like_differences(lambda on: ntkit.ntk(net, *inputs, differentiable=on), tensors)


@pytest.mark.parametrize("norm", [nn.LayerNorm(12), nn.GroupNorm(3, 12), wild_zoo.batch_norm()])
def test_a_residual_through_a_normalisation_gets_its_true_third_derivative(norm):
    net, x = wild_zoo.mlp(between=lambda: norm), live(4, 3)

    def kernel(on):
        return ntkit.ntk(lambda x: derivative(net(x)[:, 0], x), x, differentiable=on)

    assert_like_differences(kernel, [x, net[0].weight, net[1].weight])


def test_samples_that_interact():
    net, x = wild_zoo.mlp(between=wild_zoo.batch_norm).train(), live(4, 3)
    mean = net[1].running_mean.clone()
    kernel = attached(net, x, independent=False)
    assert torch.equal(net[1].running_mean, mean)
    assert_like_oracle(kernel, gradient_oracle.kernel(net, x), [x, *net.parameters()])


@settings(max_examples=15)
@given(
    st.sampled_from(["sine", "square tied transposed", "hash grid", "layer twice", "bilinear"]),
    st.sampled_from(MODES),
    st.integers(1, 9),
    st.none() | st.integers(1, 9),
    st.integers(1, 9),
)
def test_any_tiling(name, outputs, n, m, side):
    torch.manual_seed(n)
    net, inputs = ZOO[name](), [live(n, 3), *([live(m, 3, seed=1)] if m else [])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pullback, "_CPU_TILE", side)
        patch.setattr("ntkit.kernel.differentiable._TANGENT_BYTES", 500 * side)
        expected = gradient_oracle.kernel(net, *inputs, outputs=outputs)
        assert_like_oracle(
            attached(net, *inputs, outputs=outputs), expected, [*inputs, *trainable(net)]
        )


@pytest.mark.parametrize("activation", ["sin", "cos", "relu", "tanh", "gaussian", "sinc"])
def test_an_mlp_has_the_same_bits_as_when_detached(activation, backend):
    net, x = ntkit.MLP([3, 6, 5, 2], activation, s=2.0, dtype=torch.float64), live(4, 3)
    kernel = attached(net, x, backend=backend)
    assert torch.equal(kernel, ntkit.ntk(net, x, backend=backend))
    assert_like_oracle(kernel, gradient_oracle.kernel(net, x), [x, *net.parameters()])


USES_OF_S = {
    "frequency": lambda m, x, s: m.b(torch.sin(s * m.a(x))),
    "encoding": lambda m, x, s: m.b(m.a(torch.sin(x * s)).tanh()),
    "scaled weight": lambda m, x, s: functional.linear(m.a(x).sin(), m.b.weight * s, m.b.bias / s),
    "divided weight": lambda m, x, s: m.a(x).sin() @ (-m.b.weight / s).T,
    "shifted weight": lambda m, x, s: m.a(x).sin() @ (m.b.weight + s).tanh().T,
    "residual": lambda m, x, s: s * zoo.laplacian(lambda y: m.b(torch.sin(s * m.a(y))), x),
    "checkpoint": lambda m, x, s: checkpoint(
        lambda z: m.b(torch.sin(s * z)), m.a(x), use_reentrant=False
    ),
}


@pytest.mark.parametrize("use", USES_OF_S)
@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_tensor_that_the_function_closes_over(use, is_leaf):
    net, x, root = two_layers(None), points(4, 3), scalar(0.7)
    s = root if is_leaf else root.exp()

    def model(x):
        return USES_OF_S[use](net, x, s)

    kernel = attached(model, x, params=net.parameters())
    assert not kernel.grad_fn.pullback.by_rows
    expected = gradient_oracle.kernel(model, x, parameters=trainable(net))
    assert_like_oracle(kernel, expected, [s, *net.parameters()])


def test_tensors_that_were_computed_from_each_other_count_once():
    net, root, x = two_layers(None), scalar(0.7), points(4, 3)

    def make():
        s = root.exp()
        t = s * s
        return lambda x: net.b(torch.sin(s * net.a(x * root)) * t)

    expected = gradient_oracle.kernel(make(), x, parameters=trainable(net))
    assert_like_oracle(attached(make(), x, params=net.parameters()), expected, [root])


def test_a_tensor_that_was_computed_on_another_thread():
    net, x, root = ZOO["sine"](), points(4, 3), scalar(0.7)
    for _ in range(2000):  # A new thread counts its autograd nodes from zero.
        s = root.exp()

    def gradient():
        return gradients(attached(lambda x: net(s * x) + s * net(x), x), [s])

    with ThreadPoolExecutor(1) as pool:
        assert_same_gradients(pool.submit(gradient).result(), gradient())


@pytest.mark.parametrize("is_by_rows", [False, True])
def test_features_of_the_users_that_are_edited_before_the_backward_pass(is_by_rows):
    net, x, table = two_layers(None, w=(5, 3, 3)), live(4, 3), points(4, 3, seed=1)

    def model(x):
        return net.a(table) * x[:, :1] + (functional.bilinear(x, x, net.w) if is_by_rows else 0)

    expected = gradients(attached(model, x, independent=False), [x])
    kernel = attached(model, x, independent=False)
    table.mul_(2)
    assert_same_gradients(gradients(kernel, [x]), expected)


def test_a_float64_model_that_takes_only_float32_points():
    net, x = ZOO["sine"](), points(4, 3).float().requires_grad_()
    mix = points(3, 3, seed=1).float()
    expected = gradient_oracle.kernel(net, (x @ mix).double())
    assert_like_oracle(attached(lambda x: net((x @ mix).double()), x), expected, [x], 1e-6)


def test_a_weight_that_was_computed_from_a_parameter_beforehand():
    net, x = two_layers(None), live(4, 3)

    def make():
        weight = net.a.weight.tanh()
        return lambda x: net.b(torch.sin(x @ weight.T + net.a(x)))

    expected = gradient_oracle.kernel(make(), x, parameters=trainable(net))
    assert_like_oracle(attached(make(), x), expected, [x, *net.parameters()])


def test_points_that_come_from_the_same_parameters_are_data_to_the_jacobian():
    net, z = Net(lambda m, x: m.a(m.a(x).sin()), a=nn.Linear(3, 3)), live(4, 3)
    tensors = [z, *net.parameters()]
    assert_like_differences(lambda on: ntkit.ntk(net, net(z), z, differentiable=on), tensors)


def test_parameters_outside_params_still_get_their_gradient():
    net, x = wild_zoo.mlp(between=lambda: nn.LayerNorm(12)), live(4, 3)
    for model, chosen in ((net, [net[3].weight, net[1].bias]), (net[2:], [net[3].bias])):
        x = live(4, 3 if model is net else 12)
        expected = gradient_oracle.kernel(model, x, parameters=chosen)
        assert_like_oracle(attached(model, x, params=chosen), expected, [x, *model.parameters()])


def test_inputs():
    table, net = nn.Embedding(50, 3).double(), two_layers(None)
    x, code, s, index = live(4, 3), live(4, 5, seed=1), scalar(1.2), torch.tensor([7, 3, 7, 0])
    params = [*table.parameters(), *net.parameters()]

    def model(x, index, s, code):
        return net.b(torch.sin(s * net.a(x * table(index)) + code))

    kernel = attached(model, ntkit.Inputs(x, index, s, code=code), params=params)
    expected = gradient_oracle.kernel(lambda x: model(x, index, s, code), x, parameters=params)
    assert_like_oracle(kernel, expected, [x, code, s, *params])


@pytest.mark.parametrize("name", ["sine", "deep sdf", "hash grid", "grouped conv"])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-3),
        ({"dtype": torch.float64}, 1e-6),
        ({"dtype": torch.float64, "factor_dtype": torch.float32}, 1e-3),
        ({"factor_dtype": torch.float64}, 1e-4),
    ],
)
def test_a_float32_model(name, options, tolerance):
    net, x = ZOO[name]().float(), points(4, 3).float().requires_grad_()
    kernel = attached(net, x, **options)
    assert kernel.dtype == options.get("dtype", torch.float32)
    assert kernel.grad_fn.pullback.by_rows == set(BY_ROWS.get(name, "").split())
    actual = gradients(kernel, [x, *net.parameters()])
    assert {gradient.dtype for gradient in actual} == {torch.float32}
    x = x.detach().double().requires_grad_()
    expected = gradients(attached(net.double(), x), [x, *net.parameters()])
    assert_same_gradients(actual, expected, tolerance)


def test_a_float32_function_is_evaluated_in_float64():
    net, root, x = two_layers(None).float(), torch.full((5,), 0.5, requires_grad=True), points(4, 3)
    s = 2 * root
    kernel = attached(
        lambda x: net.b(torch.sin(s * net.a(x))), x, params=net.parameters(), dtype=torch.float64
    )
    actual, net, s = gradients(kernel, [root]), net.double(), 2 * root.double()
    expected = gradient_oracle.kernel(
        lambda x: net.b(torch.sin(s * net.a(x))), x, None, trainable(net)
    )
    assert_same_gradients(actual, gradients(expected, [root]), 1e-6)


@pytest.mark.parametrize("shape", [(4,), (1, 4, 1)])
def test_other_shapes_of_x(shape, route):
    net, x = ntkit.MLP([1, 5, 1], s=2.0, dtype=torch.float64), live(*shape)
    model = net if shape == (4,) else route(net)
    assert_like_oracle(attached(model, x), gradient_oracle.kernel(net, x.view(4, 1)), [x])


def test_no_samples_and_one_sample(route):
    net, x = ZOO["sine"](), live(1, 3)
    kernel = attached(route(net), x, x[:0])
    assert kernel.shape == (2, 0) and not any(g.any() for g in gradients(kernel, [x, net.a.bias]))
    assert_like_oracle(attached(route(net), x), gradient_oracle.kernel(net, x), [x, net.a.bias])


def test_a_residual_may_set_requires_grad_or_detach_points_that_need_none():
    net, x = ZOO["sine"](), live(4, 3)

    def sets(x):
        x.requires_grad = True
        return derivative(net(x)[:, 0], x)

    expected = gradient_oracle.kernel(
        lambda x: derivative(net(x)[:, 0], x), x, None, trainable(net)
    )
    wanted = gradients(expected, [x, net.a.weight])
    assert_same_gradients(gradients(attached(sets, x), [x, net.a.weight]), wanted)
    for model in (lambda x: sets(x.detach()), lambda x: derivative(net(x)[:, 0], x)):
        assert_same_gradients(gradients(attached(model, x.detach()), [net.a.weight]), wanted[1:])


def test_a_residual_by_torch_func():
    net, x = ZOO["sine"](), live(4, 3)
    model = torch.func.vmap(torch.func.jacrev(lambda point: net(point)[0]))
    expected = gradient_oracle.kernel(model, x, parameters=trainable(net))
    assert_like_oracle(attached(model, x), expected, [x, *net.parameters()])


def test_hooks_on_the_users_tensors_see_the_gradient_once():
    net, x, s = two_layers(None), points(4, 3), scalar(1.5)

    def kernel():
        return attached(lambda x: net.b(torch.sin(s * net.a(x))), x, params=net.parameters())

    (plain,) = gradients(kernel(), [s])
    s.register_hook(lambda gradient: 3 * gradient)
    assert_same_gradients(gradients(kernel(), [s]), [3 * plain])


def test_wrong_factors_are_noticed_and_not_used(monkeypatch):
    """These have the right values, and only their derivatives are wrong."""
    features, net = factors._features, ZOO["filter net"]()
    monkeypatch.setattr(factors, "_features", lambda site: features(site).detach())
    assert (
        attached(net, live(300, 3)).grad_fn.pullback.by_rows == dict(net.named_parameters()).keys()
    )
    x = live(4, 3)
    assert_like_oracle(attached(net, x), gradient_oracle.kernel(net, x), [x, *net.parameters()])


def test_the_model_is_only_read_and_backward_accumulates(route):
    net, x = ZOO["sine"](), points(4, 3)
    kernel = attached(route(net), x)
    assert all(p.grad is None for p in net.parameters())
    kernel.diagonal().add_(0.1)  # The result is the user's to change.
    kernel.sum().backward(retain_graph=True)
    once = net.a.weight.grad.clone()
    kernel.sum().backward()
    assert once.any() and torch.equal(net.a.weight.grad, 2 * once)
    with pytest.raises(RuntimeError, match="a second time"):
        kernel.sum().backward()


def test_the_graph_is_freed_by_the_backward_pass(route):
    kernel = attached(route(ZOO["sine"]()), live(4, 3))
    output = weakref.ref(kernel.grad_fn.pullback.tracer.traces[0].run.output)
    gc.disable()
    try:
        kernel.sum().backward()
        assert output() is None
    finally:
        gc.enable()


def test_the_backward_pass_holds_no_whole_gram(monkeypatch):
    monkeypatch.setattr(pullback, "_CPU_TILE", 64)
    kernel = attached(ntkit.MLP([2, 4, 4, 1], dtype=torch.float64), live(600, 2))
    cotangent = torch.ones_like(kernel)
    with Footprint() as footprint:
        kernel.backward(cotangent)
    assert 0 < footprint.peak < kernel.nbytes / 8


def test_weight_norm_and_a_large_table_stay_factored():
    parts = {"t": nn.Embedding(2**14, 8), "a": parametrizations.weight_norm(nn.Linear(8, 300))}
    net = Net(
        lambda m, x: m.b(m.c(m.a(m.t(x)).sin()).sin()),
        **parts,
        c=parametrizations.weight_norm(nn.Linear(300, 300)),
        b=nn.Linear(300, 1),
    )
    with ntkit.memory_budget(4e7):  # Either's gradients, written out, would take over 70 MB.
        kernel = attached(net, torch.arange(100) % 7)
        assert not kernel.grad_fn.pullback.by_rows
        assert gradients(kernel, [net.t.weight])[0][:7].all()


def test_the_example_tunes_s():
    example = runpy.run_path(str(ROOT / "docs/examples/tune_frequency.py"))
    assert example["error"](example["tuned"](2.0)) < example["error"](2.0) / 2
