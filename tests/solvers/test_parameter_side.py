"""JᵀJ, and the solvers that use it where there are more rows than parameters."""

import pytest
import torch

import ntkit
import oracle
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
