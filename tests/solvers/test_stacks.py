"""Every solver on a stack of kernels with unequal outputs."""

import copy
import functools
import math

import pytest
import torch
from torch import nn

import ntkit
from ntkit.solvers import spectrum as module
from ntkit.solvers.operators import as_operator
from oracle import assert_close, points
from stacks import WEIGHTS, Problem, joint_jacobian

WIDE, TALL = ((5, 7, 3, 2), 16), ((40, 30, 9, 4), 5)


@functools.cache
def case(sizes, chunked=()):
    problem = Problem(*sizes)
    rows = problem.jacobian()
    return ntkit.stack(problem.kernels(chunked), WEIGHTS), rows


@pytest.mark.parametrize(
    ("sizes", "chunked", "route"), [(WIDE, (), "dense"), (TALL, (0,), "parameters")]
)
def test_exact_routes(sizes, chunked, route):
    kernel, rows = case(sizes, chunked)
    matrix, y = rows @ rows.T, points(len(rows))
    values = torch.linalg.eigvalsh(matrix)
    assert_close(ntkit.eigenvalues(kernel), values)
    found = ntkit.spectrum(kernel, targets=y, vectors=2)
    assert found.route == route
    exact = torch.linalg.svdvals(rows) ** 2
    assert (found.lower <= exact).all() and (exact <= found.upper).all()
    assert_close(matrix @ found.vectors, found.vectors * exact[:2], 1e-9)
    assert_close(ntkit.top_eigenpairs(kernel, 3).values, exact[:3], 1e-9)
    solution = ntkit.solve(kernel, y, ridge=0.1).solution
    assert_close(matrix @ solution + 0.1 * solution, y, 1e-8)
    assert torch.equal(ntkit.select(kernel, 12), ntkit.select(matrix, 12))
    density = ntkit.spectral_density(kernel)
    assert_close(density[0].max(), exact[0], 1e-6)


@pytest.mark.parametrize("chunked", [(), (0,)])
def test_matrix_free(chunked, monkeypatch):
    kernel, rows = case(TALL, chunked)
    exact, y = torch.linalg.svdvals(rows) ** 2, points(len(rows))
    with ntkit.memory_budget(1e5):
        solution = ntkit.solve(kernel, y, ridge=5.0, tolerance=1e-8).solution
        assert_close(ntkit.top_eigenpairs(kernel, 2).values, exact[:2], 1e-8)
    assert_close(rows @ (rows.T @ solution) + 5 * solution, y, 1e-7)
    monkeypatch.setattr(module, "exact_plan", lambda question: (math.inf, math.inf, False))
    found = ntkit.spectrum(kernel, 4)
    assert found.route == "landmarks"
    assert (found.lower <= exact[:4]).all() and (exact[:4] <= found.upper).all()
    assert_close(found.values, exact[:4], 1e-3)


def test_the_operator_on_both_sides():
    kernel, rows = case(((40, 30, 9, 4), 16))
    operator, matrix = as_operator(kernel, "test"), rows @ rows.T
    some = torch.tensor([1, 2, 79, 80, 84, 171, 182])
    assert_close(operator.block(some), matrix[:, some])
    assert_close(operator.block(some, square=True), matrix[some][:, some])
    bands = list(operator.bands(some.flip(0), 7))
    assert [i for band, _ in bands for i in range(len(rows))[band]] == list(range(len(rows)))
    assert_close(torch.cat([entries for _, entries in bands], 1), matrix[some.flip(0)])
    columns = operator.vjp(torch.eye(len(rows), dtype=torch.float64))  # Jᵀ, in its own order.
    assert_close(columns.T @ columns, matrix)
    assert_close(operator.parameter_gram()[0], columns @ columns.T)
    assert_close(operator.normal(columns[:, :2]), columns @ matrix[:, :2])


def test_the_smallest_eigenvalue_and_the_condition_number():
    kernel, rows = case(WIDE)
    exact = torch.linalg.svdvals(rows) ** 2
    least, ratio = ntkit.min_eigenvalue(kernel), ntkit.condition_number(kernel)
    assert least.resolved and least.lower <= exact[-1] <= least.upper < 1.1 * least.lower
    assert ratio.resolved and ratio.lower <= exact[0] / exact[-1] <= ratio.upper
    layer = kernel.by_layer()["u.layers.1"]
    assert ntkit.min_eigenvalue(layer).upper == 0  # The rows of v do not depend on it.


@pytest.mark.parametrize("weights", [(1e3, 1e-2), (0.3, 700.0), (1, 1)])
def test_the_rounding_of_float32_factors_is_weighted_too(weights):
    net, xs = ntkit.MLP([2, 32, 32, 2], "sin"), points(12, 2).float().split(7)
    twin = copy.deepcopy(net).double()
    kernel = ntkit.stack(map(ntkit.Kernel, [net, lambda x: net(x)[:, 0]], xs), weights)
    functions, wide = [twin, lambda x: twin(x)[:, 0]], [x.double() for x in xs]
    rows = joint_jacobian(functions, wide, list(twin.parameters()), weights)
    gradients = kernel.vjp(torch.eye(len(rows)))
    error = (torch.cat([g.flatten(1) for g in gradients.values()], 1) - rows).norm()
    operator = as_operator(kernel, "test")
    assert error < operator.factor_error() < 100 * error
    assert error < operator.factor_rounding(float(kernel.trace())) < 4 * error
    least = ntkit.min_eigenvalue(kernel)
    assert least.lower <= torch.linalg.svdvals(rows)[-1] ** 2 <= least.upper


def test_a_weight_rounds_factors_that_were_exact():
    kernel = ntkit.Kernel(nn.Linear(3, 1), torch.eye(3))
    error = abs(float(torch.tensor(0.1)) - 0.1) * math.sqrt(6)
    assert as_operator(kernel, "test").factor_rounding(6) == 0
    assert as_operator(ntkit.stack([kernel], [0.1]), "test").factor_rounding(0.06) > error


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exact_zeros(dtype):
    net, x = ntkit.MLP([2, 16, 2], "sin", s=3.0, dtype=dtype), points(9, 2, dtype=dtype)
    both, edge = ntkit.Kernel(net, x[:4]), ntkit.Kernel(lambda x: net(x)[:, 1] - x[:, 0], x[3:])
    apart = ntkit.Kernel(lambda x: net(x)[:, 1], x[4:])
    few = ntkit.Kernel(net, x[4:], params=net.layers[1].bias)
    flat = ntkit.Kernel(lambda x: net(x)[:, 0] * x[:, 0], torch.eye(2, dtype=dtype))
    misfit = ntkit.Kernel(lambda x: x - net(x), x[3:])
    plain, mirrored = (ntkit.Kernel(lambda x, s=s: s * net(s * x), s * x[:4]) for s in (1, -1))
    for kernels, weights, cause in [
        ([both, edge], [3, 0.7], "rows 7 and 8 of the stack are the same point"),
        ([apart, ntkit.Kernel(net, x[[0, 1, 0]])], None, "rows 5 and 9 of the stack are the same"),
        ([both, misfit], None, "rows 6 and 8 of the stack are the same point"),
        ([plain, mirrored], [1, 5], "rows 0 and 8 of the stack have opposite gradients"),
        ([both, apart], [1, 0], "row 8 has a weight of zero"),
        ([both, few], None, "10 rows of the stack, among them row 8, depend on only 2 parameters"),
        ([both, flat], [1, 3], "row 9 has no gradient"),
        ([both] * 11, None, "more rows (88) than parameters (82)"),
    ]:
        found = ntkit.min_eigenvalue(kernel := ntkit.stack(kernels, weights))
        assert found.resolved and found.upper == 0 and cause in found.reason, cause
        with pytest.raises(ntkit.NTKError, match="singular"):
            ntkit.solve(kernel, torch.ones(kernel.shape[0]))
    # The same points under another function, or nearly the same points, are no exact zero.
    for other in (ntkit.Kernel(lambda x: net(2 * x), x[:4]), ntkit.Kernel(net, x[:4] + 1e-6)):
        assert ntkit.min_eigenvalue(ntkit.stack([both, other])).upper > 0
