"""`predict`, against real training."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import oracle
from oracle import assert_close, points


def train(model, x, y, x_test, steps, rate):
    model, history = copy.deepcopy(model), []
    optimiser = torch.optim.SGD(model.parameters(), rate)
    for _ in range(max(steps) + 1):
        with torch.no_grad():
            history.append((model(x), model(x_test)))
        optimiser.zero_grad()
        nn.MSELoss()(model(x), y).backward()
        optimiser.step()
    return [torch.stack([history[step][part] for step in steps]) for part in (0, 1)]


@pytest.mark.parametrize("n", [3, 20])  # Fewer rows than parameters, and more.
@pytest.mark.parametrize("rate", [0.01, 0.9])
def test_a_linear_model_matches_sgd_to_rounding(n, rate):
    net, x, y, x_test = (
        nn.Linear(4, 2).double(),
        points(n, 4),
        points(n, 2, seed=1),
        points(5, 4, seed=2),
    )
    steps = [0, 1, 7, 300]
    predicted = ntkit.predict(net, x, y, x_test, steps=steps, learning_rate=rate)
    for actual, expected in zip(predicted, train(net, x, y, x_test, steps, rate), strict=True):
        assert_close(actual, expected)
    assert_close(ntkit.predict(net, x, y, steps=7, learning_rate=rate).train, predicted.train[2])
    if rate > 0.5:
        limit = train(net, x, y, x_test, [1500], rate)
        for actual, expected in zip(ntkit.predict(net, x, y, x_test), limit, strict=True):
            assert_close(actual, expected[0], 1e-9)


def test_a_wide_siren_is_tracked():
    net, x, x_test = (
        ntkit.MLP([1, 512, 512, 1], "sin", s=10.0),
        points(24, 1).float(),
        ntkit.grid(50),
    )
    y, steps = 0.2 * torch.sin(7 * x), [0, 10, 100]
    rate = len(x) / 2 / float(ntkit.eigenvalues(ntkit.ntk(net, x))[-1])
    predicted = ntkit.predict(net, x, y, x_test, steps=steps, learning_rate=rate)
    assert predicted.test.dtype == torch.float32
    for actual, expected in zip(predicted, train(net, x, y, x_test, steps, rate), strict=True):
        assert (actual - expected).norm() < 0.02 * (expected - expected[0]).norm()


def test_kernel_regression_with_a_ridge(route):
    net, x, y, x_test = ntkit.MLP([2, 9, 1], s=2.0), points(30, 2), points(30), points(4, 2, seed=1)
    wide = copy.deepcopy(net).double()
    kernel, cross = oracle.kernel(wide, x), oracle.kernel(wide, x_test, x)
    weights = torch.linalg.solve(kernel + 0.1 * torch.eye(30).double(), y - wide(x)[:, 0]).detach()
    predicted = ntkit.predict(route(net), x.numpy(), y.numpy(), x_test.numpy(), ridge=0.1)
    assert isinstance(predicted.test, np.ndarray)
    assert_close(predicted.train, wide(x)[:, 0].detach() + kernel @ weights, 1e-4)
    assert_close(predicted.test, wide(x_test)[:, 0].detach() + cross @ weights, 1e-4)


@pytest.mark.parametrize("width", [11, 20])  # Fewer parameters than rows, and more.
def test_modes_that_are_found_in_steps_give_the_same(width, monkeypatch):
    net, x, y = ntkit.MLP([2, width, width, 1], dtype=torch.float64), points(300, 2), points(300)
    options = {"steps": [3, 5000], "learning_rate": 1e-4}
    expected = ntkit.predict(net, x, y, x / 2, **options)
    monkeypatch.setattr("ntkit.solvers.modes._QUICK_ROWS", 0)
    monkeypatch.setattr("ntkit.solvers.modes.eigh", None)
    assert_close(ntkit.predict(net, x, y, x / 2, **options).test, expected.test, 1e-10)


def test_what_cannot_be_trusted_comes_with_a_warning():
    net, x = ntkit.MLP([1, 200, 1], "tanh", dtype=torch.float64), ntkit.grid(60)
    with pytest.warns(UserWarning, match="below the rounding floor.*ridge"):
        ntkit.predict(net, x, points(60))
    with pytest.warns(UserWarning, match="diverges.*stable below"):
        ntkit.predict(net, x, points(60), steps=3, learning_rate=10)
    with (
        pytest.warns(UserWarning, match="diverges"),
        pytest.raises(ntkit.NTKError, match="overflow"),
    ):
        ntkit.predict(net, x, points(60), steps=10**6, learning_rate=10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 3}, "needs a learning_rate"),
        ({"steps": 3, "learning_rate": 0.1, "ridge": 1.0}, "only at convergence"),
        ({"steps": [1.5], "learning_rate": 0.1}, "whole number"),
        ({"steps": -1, "learning_rate": 0.1}, "whole number"),
        ({"steps": 1, "learning_rate": 0}, "learning_rate must be finite and positive"),
        ({"ridge": -1.0}, "ridge must be finite and at least zero"),
        ({"y_train": points(5)}, r"shape \(5,\), and the model's output has \(5, 2\)"),
        ({"y_train": points(5, 2) / 0}, "y_train has infinity"),
        ({"x_test": points(2, 4)}, "x_test has 4 features"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(ntkit.NTKError, match=message):
        ntkit.predict(
            nn.Linear(3, 2), **{"x_train": points(5, 3), "y_train": points(5, 2), **options}
        )


@pytest.mark.parametrize("shape", [(5, 6), (5, 2, 3), (5, 1, 6), (1, 5, 6)])
def test_results_take_the_shape_of_one_target(shape):
    net, x, y, x_test = nn.Linear(3, 6).double(), points(5, 3), points(5, 6), points(2, 3, seed=1)
    found = ntkit.predict(net, x, y.view(shape), x_test, steps=[1, 4], learning_rate=0.1)
    own = shape[1:] if shape[0] == 5 else shape[2:]
    for actual, expected in zip(found, train(net, x, y, x_test, [1, 4], 0.1), strict=True):
        assert_close(actual, expected.unflatten(2, own))
    empty = ntkit.predict(net, x, y.view(shape), x_test, steps=[], learning_rate=0.1)
    assert empty.test.shape == (0, 2, *own)
