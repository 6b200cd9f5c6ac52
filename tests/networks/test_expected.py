from itertools import pairwise

import mpmath
import numpy as np
import pytest
import torch

import ntkit
from ntkit.networks import expected
from ntkit.networks.activations import ACTIVATIONS
from ntkit.networks.initialisations import INITIALISATIONS, draw_layer
from oracle import assert_close, points


def real_kernels(x, widths, activation, s, init, bias, count):
    """Draws `count` networks as `MLP` does, and finds each one's kernel by plain autograd."""
    generator, features, inputs, zs = torch.Generator().manual_seed(0), x, [], []
    for depth, (fan_in, units) in enumerate(pairwise(widths)):
        weight, offset = draw_layer(init, fan_in, count * units, s, depth == 0, generator)
        z = features @ weight.view(count, units, fan_in).mT + bias * offset.view(count, 1, units)
        inputs.append(features.detach())
        zs.append(z if depth else z.requires_grad_())
        features = ACTIVATIONS[activation].value(s * z)
    backprops = torch.autograd.grad(zs[-1].sum(), zs)
    return sum((f @ f.mT + bias) * (g @ g.mT) for f, g in zip(inputs, backprops, strict=True))


def assert_is_the_mean(kernel, real, bias_share):
    """Allows five standard errors, and the closed form's own error as a share of the diagonal."""
    scale = kernel.diagonal().sqrt()
    scale, noise = scale[:, None] * scale, real.std(0) / len(real) ** 0.5
    assert (noise / scale).max() < 0.02  # Or the comparison would show nothing.
    assert ((kernel - real.mean(0)).abs() <= 5 * noise + bias_share * scale).all()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("init", INITIALISATIONS)
@pytest.mark.parametrize("activation", expected.CLOSED_FORMS)
def test_it_is_the_mean_of_real_networks(activation, init, bias):
    x, s = points(4, 2), 5.0 if init == "siren" else 1.5
    x[1] = x[0] + 0.03
    exact = activation != "relu" or (init != "siren" and not bias)
    # Unit weights magnify every layer's fluctuations, unless s makes up for it.
    for widths, own_s, count, share in (
        ([2, 3, 1], s, 40_000, 0.0 if exact else 0.03),
        ([2, 64, 48, 1], 0.3 if init == "unit" else s, 600, 0.03),
    ):
        options = {"activation": activation, "s": own_s, "init": init, "bias": bias}
        real = real_kernels(x, widths, count=count, **options)
        assert_is_the_mean(ntkit.expected_ntk(x, widths=widths, **options), real, share)


def test_it_is_the_mean_of_deep_mlps_with_the_default_settings():
    x, widths = points(5, 2) / 8, [2, 64, 64, 64, 2]
    nets = (ntkit.MLP(widths, seed=seed, dtype=torch.float64) for seed in range(250))
    real = torch.stack([ntkit.ntk(net, x, outputs="trace") / 2 for net in nets])
    assert_is_the_mean(ntkit.expected_ntk(x, widths=widths), real, 0.03)


@pytest.mark.parametrize(("activation", "sign"), [("cos", 1), ("sin", -1)])
def test_rounding_is_not_magnified_through_the_layers(activation, sign):
    x, widths, s = [0.3, 0.3001, -0.3, 0.0, 0.9], [1, 400, 300, 200, 100, 1], 30

    def entry(p, q):
        a, b, c = p * p, q * q, p * q  # The features' inner products.
        kernel = c
        for units in widths[1:-1]:
            near, far = (mpmath.exp(s * s * (k * c - (a + b) / 2)) for k in (1, -1))
            a, b = (units * (1 + sign * mpmath.exp(-2 * s * s * m)) / 2 for m in (a, b))
            c = units * (near + sign * far) / 2
            kernel = c + units * s * s * (near - sign * far) / 2 * kernel
        return float(kernel)

    with mpmath.workdps(80):
        wanted = np.array([[entry(mpmath.mpf(p), mpmath.mpf(q)) for q in x] for p in x])
    options = {"activation": activation, "s": s, "init": "unit", "bias": False}
    found = ntkit.expected_ntk(np.array(x), widths=widths, **options)
    np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("activation", expected.CLOSED_FORMS)
def test_blocks_cross_kernels_and_kinds(activation, monkeypatch):
    x, options = points(11, 3), {"widths": [3, 20, 20, 1], "activation": activation}
    whole = ntkit.expected_ntk(x, **options)
    monkeypatch.setattr(expected, "_BLOCK_ENTRIES", 44)
    blocked = ntkit.expected_ntk(x, **options)
    assert torch.equal(blocked, blocked.T) and torch.linalg.eigvalsh(blocked)[0] > 0
    assert_close(blocked, whole)
    assert_close(ntkit.expected_ntk(x[2:], x[:7], **options), whole[2:, :7])
    assert ntkit.expected_ntk(x.float().numpy(), **options).dtype == np.float32
    assert ntkit.expected_ntk(x[:0], x, **options).shape == (0, 11)
    assert ntkit.expected_ntk(x, x[:0], **options).shape == (11, 0)
    assert_close(ntkit.expected_ntk(x, widths=[3, 1], activation=activation), x @ x.T + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "tanh"}, "activation must be one of 'cos', 'sin', 'relu'"),
        ({"init": "xavier"}, "init must be one of"),
        ({"s": 0}, "s must be finite and positive"),
        ({"widths": 8}, "widths must be a list"),
        ({"widths": [2]}, "the input's and the output's"),
        ({"widths": [2, 0, 1]}, "each of widths must be at least 1"),
        ({"widths": [8, 8, 1]}, r"x1 must have shape \(N, 8\), not \(3, 2\)"),
        ({"x2": torch.full((1, 2), torch.nan)}, "x2 has NaN in row 0"),
        ({"s": 1e200, "init": "unit"}, "overflows float64"),
        ({"s": 1e200, "init": "unit", "activation": "relu"}, "overflows float64"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ntkit.NTKError, match=message):
        ntkit.expected_ntk(points(3, 2), **{"widths": [2, 4, 1]} | change)
