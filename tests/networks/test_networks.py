import math

import mpmath
import pytest
import torch

import ntkit
from ntkit.networks.activations import ACTIVATIONS
from oracle import assert_close, points

EXACT = {
    "cos": mpmath.cos,
    "sin": mpmath.sin,
    "relu": lambda u: max(u, 0),
    "tanh": mpmath.tanh,
    "gaussian": lambda u: mpmath.exp(-u * u),
    "sinc": mpmath.sinc,
}


@pytest.mark.parametrize("name", EXACT)
def test_activations_and_both_kinds_of_derivative(name):
    at = [-7.0, -0.5001, -0.4999, 1e-30, 1e-9, 1e-4, 0.3, 0.5, 2.0] + [0.0] * (name != "relu")
    u = torch.tensor(at, dtype=torch.float64, requires_grad=True)
    value = ACTIVATIONS[name].value(u)
    with mpmath.workprec(300):
        slopes = torch.tensor([float(mpmath.diff(EXACT[name], a)) for a in at], dtype=torch.float64)
    assert_close(value, u.new_tensor([float(EXACT[name](mpmath.mpf(a))) for a in at]), 1e-15)
    assert_close(ACTIVATIONS[name].slope(u, value), slopes, 2e-15)
    assert_close(torch.autograd.grad(value.sum(), u)[0], slopes, 2e-15)


def test_forward():
    net, x = ntkit.MLP([2, 5, 3], dtype=torch.float64), points(4, 2)
    assert_close(net(x), net.layers[1](torch.cos(30 * net.layers[0](x))))
    assert [ntkit.MLP([1, 1], name).s for name in EXACT] == [30, 30, 1, 1, 1, 1]


@pytest.mark.parametrize(("init", "variance"), [("he", 2 / 400), ("lecun", 1 / 400), ("unit", 1)])
def test_normal_initialisations(init, variance):
    layer = ntkit.MLP([400, 500], init=init).layers[0]
    assert layer.weight.var().item() == pytest.approx(variance, rel=0.02)
    assert layer.weight.abs().max() > 4 * math.sqrt(variance)
    assert 0.98 < layer.bias.abs().max() * 20 <= 1


def test_siren_initialisation():
    first, second = ntkit.MLP([4, 500, 300], s=10).layers
    assert 0.99 < first.weight.abs().max() * 4 <= 1
    assert 0.99 < second.weight.abs().max() / (math.sqrt(6 / 500) / 10) <= 1


def test_a_seed_gives_one_network_and_leaves_the_random_state_alone():
    def weights(**options):
        return torch.cat(
            [layer.weight.flatten() for layer in ntkit.MLP([2, 30, 2], **options).layers]
        )

    before = torch.get_rng_state()
    assert torch.equal(weights(seed=3), weights(seed=3, dtype=torch.float64).float())
    assert torch.equal(weights(seed=3), weights(seed=3, bias=False))
    assert not torch.equal(weights(seed=3), weights(seed=4))
    assert torch.equal(torch.get_rng_state(), before)
    assert not torch.equal(weights(seed=None), weights(seed=None))


def test_grid():
    x = ntkit.grid(3, 4, 5, dtype=torch.float64)
    axes = [torch.linspace(-1, 1, n, dtype=torch.float64) for n in (3, 4, 5)]
    assert_close(x, torch.cartesian_prod(*axes), 1e-15)
    assert torch.equal(x, -x.flip(0))
    assert ntkit.grid(1).tolist() == [[-1]]
    assert ntkit.grid(0, 3).shape == (0, 2)
    assert ntkit.grid(2).dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ntkit.MLP([2]), "widths"),
        (lambda: ntkit.MLP([2, 0, 1]), "positive"),
        (lambda: ntkit.MLP([2, 1.5]), "integers"),
        (lambda: ntkit.MLP(2), "integers"),
        (lambda: ntkit.MLP([2, 1], "swish"), "activation must be one of 'cos'"),
        (lambda: ntkit.MLP([2, 1], init="xavier"), "init must be one of"),
        (lambda: ntkit.MLP([2, 1], s=0), "s must be positive"),
        (lambda: ntkit.MLP([2, 1], s=math.nan), "s must be positive"),
        (lambda: ntkit.MLP([2, 1], seed=2**70), "64 bits"),
        (lambda: ntkit.MLP([2, 1], dtype=torch.int32), "dtype"),
        (lambda: ntkit.MLP([10**7, 10**7]), "needs .* TB|PB"),
        (lambda: ntkit.grid(), "one integer for each axis"),
        (lambda: ntkit.grid(2.5), "one integer for each axis"),
        (lambda: ntkit.grid(-1), "negative"),
        (lambda: ntkit.grid(2, dtype=torch.int64), "floating"),
        (lambda: ntkit.grid(10**7, 10**7), "needs 800 TB"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ntkit.NTKError, match=message):
        call()
