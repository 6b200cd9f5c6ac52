"""What `differentiable=True` refuses by name, where it could only give part of a gradient."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function, forward_ad
from torch.autograd.function import once_differentiable
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import gradient_oracle
import ntkit
import wild_zoo
import zoo
from gradient_oracle import assert_same_gradients, gradients
from oracle import points
from zoo import derivative, two_layers


def attached(*arguments, **options):
    return ntkit.ntk(*arguments, differentiable=True, **options)


def sine(slope, wrap=lambda backward: backward):
    """sin(s z), whose backward takes the gradient by z from `slope(ctx, gradient, z, s)`."""

    class Sine(Function):
        @staticmethod
        def forward(ctx, z, s):
            ctx.save_for_backward(z, s)
            ctx.cosine, ctx.number = torch.cos(s * z), s.item()
            return torch.sin(s * z)

        @staticmethod
        @wrap
        def backward(ctx, gradient):
            z, s = ctx.saved_tensors
            return slope(ctx, gradient, z, s), (gradient * z * torch.cos(s * z)).sum()

    return Sine.apply


def right(ctx, g, z, s):
    return g * s * torch.cos(s * z)


def by_numpy(tensor):
    return torch.from_numpy(np.cos(tensor.detach().numpy()))


PARTIAL = {
    "detached input": lambda ctx, g, z, s: g * s * torch.cos(s * z.detach()),
    "detached gradient": lambda ctx, g, z, s: g.detach() * s * torch.cos(s * z),
    "detached result": lambda *given: right(*given).detach(),
    "numpy": lambda ctx, g, z, s: g * s * by_numpy(s * z),
    "kept from the forward": lambda ctx, g, z, s: g * s * ctx.cosine,
    "s as a number": lambda ctx, g, z, s: g * ctx.number * torch.cos(s * z),
    "a tenth detached": lambda *given: 0.9 * right(*given) + 0.1 * right(*given).detach(),
}


def with_activation(activation, dtype=torch.float64):
    """Return a function with a ReLU before the activation, its parameters, x and s."""
    net = two_layers(None, c=nn.Linear(5, 5)).to(dtype)
    s, x = torch.tensor(1.5, dtype=dtype), points(40, 3, dtype=dtype)
    s.requires_grad_()
    return lambda x: net.b(activation(net.c(net.a(x).relu()), s)), list(net.parameters()), x, s


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", PARTIAL)
def test_a_backward_that_autograd_cannot_follow(name, dtype):
    model, params, x, _ = with_activation(sine(PARTIAL[name]), dtype)
    with pytest.raises(ntkit.NTKError, match="backward of Sine cannot be differentiated"):
        attached(model, x, params=params)


def test_a_backward_that_leaves_torch_without_detaching():
    model, params, x, _ = with_activation(sine(lambda ctx, g, z, s: torch.from_numpy(g.numpy())))
    with pytest.raises(ntkit.NTKError, match="backward of Sine fails on tensors that require grad"):
        attached(model, x, params=params)


def test_an_encoding_that_a_residual_differentiates():
    net, x, s = zoo.CHAINS["sine"](), points(4, 3).requires_grad_(), torch.tensor(2.0).double()
    encoding = sine(PARTIAL["detached input"])
    with pytest.raises(ntkit.NTKError, match="backward of Sine cannot be differentiated"):
        attached(lambda x: derivative(net(encoding(x, s)), x), x)


def by_backward(f, x):
    f(x).sum().backward(create_graph=True, inputs=[x])
    return x.grad


def by_duals(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


DERIVATIVES = {
    "grad": lambda f, x: derivative(f(x), x),
    "backward": by_backward,
    "func.grad": lambda f, x: torch.func.vmap(torch.func.grad(lambda p: f(p).sum()))(x),
    "func.jvp": lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1],
    "duals": by_duals,
}


def bent(slope):
    """z + a sin z in every mode of autograd, with `slope(z, a)` as its derivative by z."""

    class Bent(Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(z, a):
            return z + a * z.sin()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            z, a = ctx.saved_tensors
            return gradient * slope(z, a), (gradient * z.sin()).sum()

        @staticmethod
        def jvp(ctx, tangent, _):
            return tangent * slope(*ctx.saved_tensors)

    return Bent.apply


@pytest.mark.filterwarnings("ignore:.*create_graph", "ignore:.*torch.jit.script")
@pytest.mark.parametrize("way", DERIVATIVES)
def test_a_function_that_a_residuals_graph_does_not_hold(way):
    """The derivative of a last activation does not need its value."""
    net, x = zoo.CHAINS["sine"](), points(4, 3).requires_grad_()
    a = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)

    def residual(activation):
        return lambda x: DERIVATIVES[way](lambda y: activation(net(y), a), x)

    for slope in (lambda z, a: 1 + a * z.detach().cos(), lambda z, a: 1 + a.detach() * z.cos()):
        with pytest.raises(ntkit.NTKError, match="Bent cannot be differentiated"):
            attached(residual(bent(slope)), x)
    sound = attached(residual(bent(lambda z, a: 1 + a * z.cos())), x)
    plain = attached(residual(lambda z, a: z + a * z.sin()), x)
    assert_same_gradients(*(gradients(one, [x, a, net.a.weight]) for one in (sound, plain)))


def test_a_residual_through_a_last_function_that_is_once_differentiable():
    net, s = zoo.CHAINS["sine"](), torch.tensor(1.5).double()
    once = sine(right, once_differentiable)
    with pytest.raises(ntkit.NTKError, match="Sine is once_differentiable"):
        attached(lambda x: derivative(once(net(x), s), x), points(4, 3))


@pytest.mark.parametrize("is_argument", [True, False])
def test_a_backward_that_uses_a_tensor_and_gives_it_no_gradient(is_argument):
    """The kernel would have the share of s in the backprops, and not that in the features."""

    class Sine(Function):
        @staticmethod
        def forward(ctx, z, _):
            ctx.save_for_backward(z)
            return torch.sin(s * z)

        @staticmethod
        def backward(ctx, gradient):
            return right(ctx, gradient, *ctx.saved_tensors, s), None

    model, params, x, s = with_activation(lambda z, s: Sine.apply(z, s if is_argument else None))
    with pytest.raises(ntkit.NTKError, match="Sine uses a tensor that requires grad, and gives"):
        attached(lambda x: model(s * x), x, params=params)
    s.requires_grad_(False)
    assert gradients(attached(model, x, params=params), params)[0].any()


def test_a_hook_that_uses_a_tensor_that_requires_grad():
    net, s = two_layers(None), torch.ones((), dtype=torch.float64, requires_grad=True)

    def hooked(x):
        hidden = net.a(x)
        hidden.register_hook(lambda gradient: s * gradient)
        return net.b(hidden.sin())

    with pytest.raises(ntkit.NTKError, match="A gradient hook uses a tensor that requires grad"):
        attached(hooked, points(4, 3))
    net.a.weight.register_hook(lambda gradient: s * gradient)
    with pytest.raises(ntkit.NTKError, match=r"hook of 'a\.weight' uses a tensor that requires"):
        attached(lambda x: net.b(net.a(s * x).sin()), points(4, 3))


def test_a_hook_on_a_parameter_that_detaches():
    net = zoo.CHAINS["sine"]()
    net.a.bias.register_hook(lambda gradient: gradient.detach())
    with pytest.raises(ntkit.NTKError, match=r"gradient hook of 'a\.bias' cannot"):
        attached(net, points(4, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sound_backward_is_taken(dtype):
    model, params, x, s = with_activation(sine(right), dtype)
    tensors = [x.requires_grad_(), s, *params]
    expected = gradients(gradient_oracle.kernel(model, x[:6], parameters=params), tensors)
    actual = gradients(attached(model, x[:6], params=params), tensors)
    assert_same_gradients(actual, expected, 1e4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sound_backward_with_kinks_is_taken_on_many_samples(dtype):
    class Relu(Function):
        @staticmethod
        def forward(ctx, z):
            ctx.mask = (z > 0).to(z)
            return z * ctx.mask

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.mask

    net, x = ntkit.MLP([2, 64, 64, 1], dtype=dtype), points(500, 2, dtype=dtype)
    a, b, c = net.layers

    def gradient(relu):
        kernel = attached(lambda x: c(relu(b(torch.sin(30 * a(x))))), x)
        return gradients(kernel, [a.weight, b.weight])

    assert_same_gradients(gradient(Relu.apply), gradient(torch.relu), 1e4 * torch.finfo(dtype).eps)


def test_once_differentiable():
    once = sine(right, once_differentiable)
    model, params, x, s = with_activation(once)
    with pytest.raises(ntkit.NTKError, match="Sine is once_differentiable"):
        attached(model, x, params=params)
    with pytest.raises(ntkit.NTKError, match="once_differentiable"):
        attached(lambda x: derivative(model(x), x), x, params=params)

    # Before every parameter, it is differentiated only once.
    net, x = zoo.CHAINS["sine"](), x[:4]
    expected = gradient_oracle.kernel(net, torch.sin(s * x))
    kernel = attached(lambda x: net(once(x, s)), x, params=net.parameters())
    assert_same_gradients(gradients(kernel, [s]), gradients(expected, [s]))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("distances", "twice.*cdist_backward"),
        ("laplacian with layer norm", "LayerNorm"),
        ("hook on a copy", "gradient hook"),
        ("hook on a node", "gradient hook"),
        ("clipping hook", "gradient hook"),
    ],
)
def test_models_of_the_zoo(name, cause):
    with pytest.raises(ntkit.NTKError, match=cause):
        attached(wild_zoo.MODELS[name][0](), points(4, 3))


def test_no_second_derivative_is_found_on_many_samples_too():
    net = two_layers(lambda m, x: torch.cdist(m.a(x), m.b.weight.detach(), p=3))
    with pytest.raises(ntkit.NTKError, match="cdist_backward"):
        attached(net, points(300, 3))


def test_a_backward_that_clips():
    model, params, x, _ = with_activation(sine(lambda *given: right(*given).clamp(-50, 50)))
    with pytest.raises(ntkit.NTKError, match="nonlinear"):
        attached(model, x, params=params)


def test_a_fused_normalisation_that_cannot_be_replaced():
    def forward(m, x):
        return x @ torch.ops.aten._weight_norm(m.v, m.g).T

    with pytest.raises(ntkit.NTKError, match="WeightNormInterface"):
        attached(zoo.Net(forward, v=(2, 3), g=(2, 1)), points(4, 3))


def test_a_model_that_detaches_its_input():
    net, x = zoo.OTHERS["notebook siren"](), points(4, 3)
    for model in (net, lambda x: net(x)[0] + net.a(x)[:, :2]):
        with pytest.raises(ntkit.NTKError, match="x requires grad, but the model detaches it"):
            attached(model, x.clone().requires_grad_())
    tensors = list(net.parameters())
    expected = gradients(gradient_oracle.kernel(net, x), tensors)
    assert_same_gradients(gradients(attached(net, x), tensors), expected)


@pytest.mark.parametrize(
    "cut", [lambda z: z.clone().detach(), lambda z: z.data, lambda z: z.detach()[None].clone()]
)
def test_a_model_that_detaches_a_tuned_value_as_siren_does(cut):
    net, x = zoo.CHAINS["sine"](), points(4, 3)
    s = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)

    def model(x):
        return net(cut(s * x).requires_grad_())

    with pytest.raises(ntkit.NTKError, match=r"detaches a value of shape \(4, 3\)"):
        attached(model, x)
    s.requires_grad_(False)
    assert gradients(attached(model, x), [net.a.weight])[0].any()


def test_a_value_that_the_model_caches():
    net, x = zoo.CHAINS["sine"](), points(4, 3)
    parametrizations.orthogonal(net.a)
    for_b = {"params": list(net.b.parameters())}
    expected = gradients(attached(net, x, **for_b), own := list(net.parameters()))
    for before in (lambda: None, lambda: ntkit.ntk(net, x), lambda: net(x)):
        with parametrize.cached():
            before()
            assert_same_gradients(gradients(attached(net, x, **for_b), own), expected)


@pytest.mark.parametrize("plain_call_first", [False, True])
def test_a_cache_of_the_users_own(plain_call_first):
    net, x, kept = zoo.CHAINS["sine"](), points(4, 3), {}

    def model(x):
        return net.b(torch.sin(x @ kept.setdefault("weight", 2 * net.a.weight).T))

    for_b = {"params": list(net.b.parameters())}
    if plain_call_first:
        ntkit.ntk(model, x, **for_b)
    with pytest.raises(ntkit.NTKError, match="cached in an earlier run"):
        attached(model, x, **for_b)


def test_a_computed_tensor_that_is_also_in_a_weight_from_beforehand():
    net, s = two_layers(None), torch.ones((), dtype=torch.float64, requires_grad=True).exp()
    weight = s * net.a.weight
    with pytest.raises(ntkit.NTKError, match="used both by the model and in a value"):
        attached(lambda x: net.b(torch.sin(s * x @ weight.T)), points(4, 3))


def test_a_checkpoint_around_the_call(route):
    net, x = route(zoo.CHAINS["sine"]()), points(4, 3).requires_grad_()
    with pytest.raises(ntkit.NTKError, match="inside a checkpoint"):
        checkpoint(attached, net, x, use_reentrant=False)


def test_tensors_that_reach_a_function_unseen():
    net, x, root = two_layers(None), points(4, 3), torch.ones((), dtype=torch.float64)
    s, activation = root.requires_grad_().exp(), sine(right)

    def kernel(given):
        return attached(lambda x: net.b(activation(net.a(x), given())), x, params=net.parameters())

    with pytest.raises(ntkit.NTKError, match=r"SineBackward is handed .* clone\(\)"):
        kernel(lambda: s)
    assert gradients(kernel(lambda: s.clone()), [s])[0] != 0
    root.register_hook(lambda gradient: 2 * gradient)
    with pytest.raises(ntkit.NTKError, match="hook would run twice"):
        kernel(lambda: root)


def test_a_second_derivative_of_the_kernel():
    net, x = zoo.CHAINS["sine"](), points(4, 3).requires_grad_()
    (slope,) = torch.autograd.grad(attached(net, x).sum() + x.exp().sum(), x, create_graph=True)
    (plain,) = torch.autograd.grad(attached(net, x).sum() + x.exp().sum(), x)
    assert torch.equal(slope, plain)
    with pytest.raises(ntkit.NTKError, match="first derivative, and no second"):
        torch.autograd.grad(slope.sum(), x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_transforms_and_forward_mode():
    net, x = zoo.CHAINS["sine"](), points(4, 3)
    with pytest.raises(ntkit.NTKError, match=r"torch\.func"):
        torch.func.grad(lambda x: attached(net, x).sum())(x)
    with forward_ad.dual_level(), pytest.raises(ntkit.NTKError, match="forward-mode"):
        attached(net, forward_ad.make_dual(x, x))
    with pytest.raises(ntkit.NTKError, match="cannot be batched"):
        torch.autograd.functional.jacobian(lambda x: attached(net, x), x, vectorize=True)


@pytest.mark.parametrize("which", ["x", "parameter"])
def test_a_tensor_that_is_edited_before_the_backward_pass(which, route):
    net, x = zoo.CHAINS["sine"](), points(4, 3).requires_grad_()
    tensor = x if which == "x" else net.a.weight
    expected = gradients(attached(route(net), x), [tensor])
    kernel = attached(route(net), x)
    tensor.data.mul_(2)  # Autograd cannot see this, and the gradient is that of the first values.
    assert_same_gradients(gradients(kernel, [tensor]), expected)
    kernel = attached(route(net), x)
    with torch.no_grad():
        tensor.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        kernel.sum().backward()


def test_combinations(tmp_path, route):
    net, x = route(zoo.CHAINS["sine"]()), points(4, 3)
    out = torch.zeros(8, 8, dtype=torch.float64)
    for place in (out, out.numpy(), tmp_path / "K.npy"):
        with pytest.raises(ntkit.NTKError, match="takes no out="):
            attached(net, x, out=place)
    assert not out.any() and not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match="needs x as a tensor"):
        attached(net, x.numpy())
    assert torch.equal(attached(net, x, x.numpy()), ntkit.ntk(net, x, x.clone()))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), pytest.raises(ntkit.NTKError, match="no_grad or inference mode"):
            attached(net, x)
    with pytest.raises(TypeError, match="differentiable must be True or False, not 'yes'"):
        ntkit.ntk(net, x, differentiable="yes")


@pytest.mark.parametrize("budget", [2e4, 1.3e5])  # Too small for the factors, or for their graph.
def test_a_budget_that_is_too_small(budget):
    net, x = zoo.CHAINS["sine"](), points(400, 3)
    with ntkit.memory_budget(budget), pytest.raises(MemoryError, match="graph for all 400 samples"):
        attached(net, x)
