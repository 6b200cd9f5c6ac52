"""JᵀJ, and the solvers that use it where there are more rows than parameters."""

import numpy as np
import pytest
import torch

import ntkit
import oracle
import wild_zoo
from ntkit.kernel.gram import Gram
from ntkit.kernel.own_block import OwnBlock
from ntkit.solvers.operators import as_operator
from ntkit.solvers.parameter_side import ParameterSide, side_fits
from oracle import assert_close, points


def written_out(model, x, outputs="matrix"):
    rows = oracle.jacobian(model, x, list(model.parameters()))
    return rows.flatten(0, 1) if outputs == "matrix" else rows.flatten(1)


@pytest.mark.parametrize("budget", [1e9, 6e4])
@pytest.mark.parametrize(("outputs", "count"), [("matrix", 1), ("matrix", 3), ("trace", 2)])
def test_the_matrix_and_the_flat_products_are_those_of_autograd(outputs, count, budget):
    net, x = ntkit.MLP([2, 5, 4, count], "sin", s=3.0, dtype=torch.float64), points(150, 2)
    rows = written_out(net, x, outputs)
    with ntkit.memory_budget(budget):
        operator = as_operator(ntkit.Kernel(net, x, outputs=outputs), "test")
        side = ParameterSide.of(operator)
        v, t = points(len(rows), 3), points(rows.shape[1], 2)
        assert_close(operator.vjp(v), rows.T @ v)
        assert_close(operator.jvp(t), rows @ t)
    assert operator.parameters == rows.shape[1]
    assert side_fits(operator, 2)
    assert torch.equal(side.matrix, side.matrix.T)
    error = torch.linalg.matrix_norm(side.matrix - rows.T @ rows, 2)
    assert error <= side.in_sums <= 1e-12 * side.trace


@pytest.mark.parametrize(("outputs", "count"), [("matrix", 1), ("matrix", 2), ("trace", 2)])
def test_a_weights_own_block_comes_from_its_triangles(outputs, count, route, monkeypatch):
    net, x = ntkit.MLP([2, 19, 17, count], "sin", s=3.0, dtype=torch.float64), points(70, 2)
    rows, added, add = written_out(net, x, outputs), [], OwnBlock.add
    monkeypatch.setattr(OwnBlock, "add", lambda *given: added.append(add(*given)))
    with ntkit.memory_budget(5e6):  # Several chunks and panels.
        kernel = ntkit.Kernel(route(net), x, outputs=outputs)
        matrix, error = as_operator(kernel, "test").parameter_gram()
    assert len(added) > 1 and torch.equal(matrix, matrix.T)
    assert torch.linalg.matrix_norm(matrix - rows.T @ rows) <= error


@pytest.mark.parametrize("name", ["deep sdf", "hash grid", "wire", "conv2d", "experts"])
def test_any_form_of_part(name):
    net, x = wild_zoo.MODELS[name][0](), points(6, 3)
    small = [p for p in net.parameters() if p.numel() <= 600]
    singular = torch.linalg.svdvals(oracle.jacobian(net, x, small).flatten(0, 1))
    matrix, _ = as_operator(ntkit.Kernel(net, x, params=small), "test").parameter_gram()
    assert_close(torch.linalg.eigvalsh(matrix).flip(0)[: len(singular)], singular**2)


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr(Gram, "dense", lambda *_, **__: pytest.fail("K was formed"))


def tall(count=1):
    return ntkit.MLP([2, 6, 5, count], "sin", s=5.0, dtype=torch.float64), points(160, 2)


@pytest.mark.usefixtures("never_dense")
@pytest.mark.parametrize("outputs", ["matrix", "trace"])
def test_eigenvalues(outputs):
    net, x = tall(2)
    found = ntkit.eigenvalues(ntkit.Kernel(net, x.numpy(), outputs=outputs))
    assert_close(found, torch.linalg.eigvalsh(oracle.kernel(net, x, outputs=outputs)))
    assert (found == 0).sum() >= len(found) - written_out(net, x, outputs).shape[1] > 0
    assert isinstance(found, np.ndarray) and (np.diff(found) >= 0).all()


@pytest.mark.usefixtures("never_dense")
@pytest.mark.parametrize("ridge", [10.0, 1e-3, 1e-6])
def test_a_solution_has_as_small_a_residual_as_a_dense_one(ridge):
    (net, x), y = tall(), points(160, 3, seed=1) * torch.tensor([1, 1e-20, 0])
    shifted = oracle.kernel(net, x) + ridge * torch.eye(160).double()
    expected = torch.linalg.solve(shifted, y)
    found = ntkit.solve(ntkit.Kernel(net, x), y, ridge=ridge)
    assert found.converged and not found.solution[:, 2].any()
    assert_close(found.solution[:, 1], expected[:, 1], 1e-6)
    assert found.residual <= 4 * (shifted @ expected - y)[:, 0].norm() / y[:, 0].norm()


def regression(net, x, y, x_test, ridge):
    kernel = oracle.kernel(net, x)
    kernel.diagonal().add_(ridge)
    weights = torch.linalg.solve(kernel, (y - net(x)).flatten())
    moves = (oracle.kernel(net, own, x) @ weights for own in (x, x_test))
    return [
        (net(own) + m.view(len(own), -1)).detach()
        for own, m in zip((x, x_test), moves, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("never_dense")
@pytest.mark.parametrize("budget", [1e9, 1.6e5])
def test_kernel_regression(budget, route):
    """The smaller budget holds a factorisation of JᵀJ, but not its eigenvectors."""
    (net, x), y, x_test = tall(2), points(160, 2, seed=1), points(9, 2, seed=2)
    with ntkit.memory_budget(budget):
        found = ntkit.predict(route(net), x, y, x_test, ridge=0.01)
    for actual, expected in zip(found, regression(net, x, y, x_test, 0.01), strict=True):
        assert_close(actual, expected, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kernel_regression_where_no_matrix_fits(dtype):
    net, x, x_test = ntkit.MLP([2, 24, 24, 1], "sin", s=5.0), points(500, 2), points(40, 2, seed=2)
    y = x[:, :1].mul(4).sin()
    with ntkit.memory_budget(1.9e6):
        found = ntkit.predict(net.to(dtype), x, y, x_test, ridge=0.1)
        with pytest.raises(ntkit.NTKError, match=r"predict: .*same point.*positive ridge"):
            ntkit.predict(net, x[:250].repeat(2, 1), y)
    for actual, expected in zip(found, regression(net.double(), x, y, x_test, 0.1), strict=True):
        assert actual.dtype == dtype
        assert_close(actual, expected, 1e-3 if dtype == torch.float32 else 1e-6)


def test_an_iteration_that_falls_short_says_so(monkeypatch):
    monkeypatch.setattr("ntkit.training.regression._MOST_ITERATIONS", 2)
    net, x = ntkit.MLP([2, 24, 24, 1], "sin"), points(500, 2)
    with ntkit.memory_budget(1.9e6), pytest.warns(UserWarning, match="not converged.*ridge"):
        ntkit.predict(net, x, points(500, seed=1), ridge=1e-6)


def test_a_large_regression_is_factorised_and_not_diagonalised(monkeypatch):
    monkeypatch.setattr("ntkit.training.prediction._QUICK_ROWS", 1)
    (net, x), y = tall(), points(160, 1, seed=1)
    line = ntkit.MLP([2, 1], dtype=torch.float64)
    # A ridge that is too small for that still gets the modes.
    twice = x[:, :1].repeat(1, 2)
    assert_close(ntkit.predict(line, twice, twice[:, 0], ridge=1e-300).train, twice[:, 0])
    monkeypatch.setattr("ntkit.solvers.modes.Modes.of", None)
    found = ntkit.predict(net, x, y, x[:3] / 2, ridge=0.01)
    assert_close(found.test, regression(net, x, y, x[:3] / 2, 0.01)[1], 1e-8)
