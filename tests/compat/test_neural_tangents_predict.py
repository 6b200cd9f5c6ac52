"""`gp_inference` and `max_learning_rate`, against linear models whose weights are explicit."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ntkit
from ntkit.compat.neural_tangents import predict
from oracle import assert_close, points


def kernel(one, other):
    """Features are (N, P) for a traced kernel, and (N, O, P) for a full one."""
    return torch.einsum("np,mp->nm" if one.ndim == 2 else "nap,mbp->nmab", one, other)


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("outputs", [(), (2,)])
def test_gp_inference(outputs, absolute):
    train, test = (
        {"nngp": points(n, *outputs, 20, seed=n), "ntk": points(n, *outputs, 20, seed=n + 1)}
        for n in (6, 3)
    )
    kernels = [
        SimpleNamespace(**{kind: kernel(a[kind], b[kind]) for kind in a})
        for a, b in ((train, train), (test, train), (test, test))
    ]
    y = points(6, 2)
    predict_fn = predict.gp_inference(kernels[0], y, 0.1, absolute, () if outputs else (-1,))
    results = predict_fn(("nngp", "ntk", "ntkgp"), *kernels[1:])
    for name, (mean, covariance) in results._asdict().items():
        kind = "nngp" if name == "nngp" else "ntk"
        seen, unseen = train[kind].flatten(0, -2), test[kind].flatten(0, -2)
        ridge = 0.1 * (1 if absolute else seen.square().sum(1).mean())
        inverse = torch.linalg.inv(seen.T @ seen + ridge * torch.eye(20).double())
        fit = unseen @ inverse @ seen.T  # Ridge regression, in the space of the weights.
        assert_close(mean, (fit @ y.reshape(len(seen), -1)).view(3, 2), 1e-11)
        if name == "ntk":  # What is left of a random initial function.
            root = test["nngp"].flatten(0, -2) - fit @ train["nngp"].flatten(0, -2)
        else:
            root = unseen @ torch.linalg.cholesky(ridge * inverse)
        assert_close(covariance, kernel(*[root.view(3, *outputs, 20)] * 2), 1e-11)
    means = predict_fn(k_test_train=kernels[1])
    assert means._fields == ("nngp", "ntk") and torch.equal(means.ntk, results.ntk.mean)
    mean, covariance = predict_fn("NTK", None, True)
    assert torch.equal(mean, y) and torch.equal(covariance, torch.zeros_like(kernels[0].ntk))


def test_gp_inference_on_bare_arrays():
    features, y = points(4, 9).numpy(), points(2, 4).numpy()
    k = features @ features.T
    predict_fn = predict.gp_inference(k, y, trace_axes=0)
    mean = predict_fn("ntk", k[:3])
    assert isinstance(mean, np.ndarray)
    assert_close(mean, y[:, :3])
    for arguments, message in [
        (("ntk", k, k), "needs both nngp and ntk"),
        (("nngp", k[:3], k), "k_test_test has shape"),
        (("nngp", k[:, :3]), "does not fit y_train"),
        (("nngp", SimpleNamespace(ntk=k)), r"needs k_test_train\.nngp"),
        (("gp",), "get must be"),
    ]:
        with pytest.raises(ntkit.NTKError, match=message):
            predict_fn(*arguments)


@pytest.mark.parametrize("momentum", [0.0, 0.5])
@pytest.mark.parametrize("outputs", [(), (2,)])
def test_descent_diverges_just_above_the_max_learning_rate(outputs, momentum):
    features = points(4, *outputs, 12)
    k, rows = kernel(features, features), features.flatten(0, -2)
    limit = predict.max_learning_rate(k, None if outputs else 8, momentum)
    largest = float(torch.linalg.svdvals(rows)[0]) ** 2
    assert limit == pytest.approx(16 * (1 + momentum) / largest, 1e-11)
    for share in (0.98, 1.02):
        residual, velocity = points(len(rows), seed=1), 0
        for _ in range(300):
            velocity = momentum * velocity + rows @ (rows.T @ residual) / 8
            residual = residual - share * limit * velocity
        assert (residual.norm() > 10) == (share > 1)
    with pytest.raises(ntkit.NTKError, match="equal pairs"):
        predict.max_learning_rate(k[1:])
