"""The top, the density and linear systems, each by its dense and its matrix-free way."""

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import oracle
from ntkit.kernel.gram import Gram
from ntkit.memory import chosen_budget
from ntkit.solvers import conjugate_gradients
from ntkit.solvers.cholesky import Cholesky
from oracle import assert_close, points

TOO_SMALL = 4e6  # For a float64 matrix of 700 rows or more.


@pytest.fixture(params=[1e9, TOO_SMALL], ids=["dense", "matrix-free"])
def budget(request, monkeypatch):
    def never_whole(gram, *arguments, **options):
        """Only the reference in `problem` may be formed, under a budget of its own."""
        assert min(gram.shape) < 700 or chosen_budget() > TOO_SMALL, "it was formed"
        return dense(gram, *arguments, **options)

    if request.param == TOO_SMALL:
        dense = Gram.dense
        monkeypatch.setattr(Gram, "dense", never_whole)
    with ntkit.memory_budget(request.param):
        yield


def problem(dtype=torch.float64, outputs="matrix", count=1):
    net = ntkit.MLP([2, 32, 32, count], "sin", s=10.0, dtype=dtype)
    x = points(720 // (count if outputs == "matrix" else 1), 2)
    with ntkit.memory_budget(1e9):
        options = {"outputs": outputs, "dtype": torch.float64, "factor_dtype": dtype}
        return ntkit.Kernel(net, x, outputs=outputs), ntkit.ntk(net, x, **options)


KINDS = [{}, {"dtype": torch.float32}, {"count": 3}, {"count": 2, "outputs": "trace"}]


@pytest.mark.usefixtures("budget")
@pytest.mark.parametrize("kind", KINDS)
def test_top_eigenpairs(kind):
    (kernel, matrix), state = problem(**kind), torch.get_rng_state()
    pairs, tolerance = ntkit.top_eigenpairs(kernel, 7), 1e-3 if "dtype" in kind else 1e-8
    vectors = pairs.vectors.double()
    residuals = (matrix @ vectors - vectors * pairs.values).norm(dim=0)
    assert pairs.converged and (residuals <= 1.05 * tolerance * pairs.values).all()
    assert_close(pairs.residuals / pairs.values[0], residuals / pairs.values[0] + 0, 0.2)
    assert torch.allclose(
        pairs.values.double(), torch.linalg.eigvalsh(matrix).flip(0)[:7], tolerance
    )
    assert_close(vectors.T @ vectors, torch.eye(7).double(), 1e-6)
    assert torch.equal(ntkit.top_eigenpairs(kernel, 7).vectors, pairs.vectors)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.usefixtures("budget")
def test_every_copy_of_a_repeated_eigenvalue_and_zeros_beyond_the_rank():
    x = points(120, 1)
    values = ntkit.top_eigenpairs(ntkit.Kernel(nn.Linear(1, 6).double(), x), 14).values
    distinct = torch.linalg.eigvalsh(x @ x.T + 1).flip(0)[:2]
    assert_close(values, torch.cat([distinct.repeat_interleave(6), torch.zeros(2)]), 1e-10)
    assert values[-1] >= 0


@pytest.mark.parametrize("seed", range(6))
def test_repeats_in_a_slowly_falling_spectrum(seed):
    values = (1 / torch.arange(10, 110).double()).repeat_interleave([2, 4, 8][seed % 3])
    values = torch.cat([values, values / 20])
    found = ntkit.top_eigenpairs(values.diag().float().numpy(), 16, seed=seed)
    assert isinstance(found.values, np.ndarray)
    assert_close(found.values, values[:16], 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_an_eigenvalue_just_above_a_flat_spectrum(seed):
    values = 1 + 3e-4 * torch.rand(2000)
    values[0] = 1.02
    assert float(ntkit.top_eigenpairs(values.diag(), 1, seed=seed).values) == pytest.approx(
        1.02, 1e-3
    )


def test_a_solution_that_underflows_has_not_converged():
    with pytest.warns(UserWarning, match="not converged"):
        assert not ntkit.solve(1e20 * torch.eye(2), 1e-30 * torch.ones(2)).converged


def test_giving_up_is_reported():
    with pytest.warns(UserWarning, match="not converged"):
        pairs = ntkit.top_eigenpairs(problem()[0], 5, max_products=8)
    assert not pairs.converged and pairs.residuals.max() > 1e-6
    assert ntkit.top_eigenpairs(torch.eye(3), 3).values.tolist() == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS[:3])
def test_the_density_lies_within_its_error_bars(kind, seed):
    kernel, matrix = problem(**kind)
    with ntkit.memory_budget(TOO_SMALL):
        edges, counts, errors, converged = ntkit.spectral_density(kernel, seed=np.int64(seed))
    values = torch.linalg.eigvalsh(matrix)
    exact = torch.from_numpy(np.histogram(values.clamp(min=edges[0]), edges)[0])
    assert exact.sum() == 720 == pytest.approx(float(counts.sum()))
    assert_close(edges.log().diff(), edges.log().diff().mean().expand(32), 1e-9)
    assert ((counts - exact).abs() <= 1.5 * errors).all() and (
        (counts - exact).abs() > errors
    ).sum() <= 2
    assert (
        errors[-6:].sum() < errors[:6].sum() / 10 and not converged
    )  # The top is seen, and the bottom is not.


def test_the_density_of_an_easy_spectrum_converges_and_a_small_one_is_exact():
    values = torch.logspace(0, 1.5, 1000).double()
    with ntkit.memory_budget(1.5e7):
        density = ntkit.spectral_density(values.diag(), bins=8, steps=250, probes=2)
    assert density.converged and density.counts[-1] > 500
    _, matrix = problem()
    density = ntkit.spectral_density(matrix[:90, :90])
    clipped = torch.linalg.eigvalsh(matrix[:90, :90]).clamp(min=density.edges[0])
    assert density.counts.tolist() == np.histogram(clipped, density.edges)[0].tolist()
    assert density.converged and not density.errors.any()


@pytest.mark.usefixtures("budget")
@pytest.mark.parametrize("kind", KINDS)
def test_solve(kind):
    kernel, matrix = problem(**kind)
    y = points(720, 3) * torch.tensor([1e-20, 1, 0])
    found = ntkit.solve(kernel, y, ridge=0.1)
    shifted = matrix + 0.1 * torch.eye(720).double()
    residuals = (shifted @ found.solution.double() - y).norm(dim=0) / y.norm(dim=0)
    assert found.converged and found.residual == pytest.approx(float(residuals[:2].max()), abs=1e-9)
    assert found.solution.dtype == kernel.dtype and not found.solution[:, 2].any()
    single = ntkit.solve(kernel, y[:, 1].numpy(), ridge=0.1).solution
    assert_close(single, torch.linalg.solve(shifted, y[:, 1]), 1e-3)


@pytest.mark.parametrize("shape", [(6, 6), (6, 2, 3), (36,), (36, 1), (36, 6)])
def test_solve_takes_targets_by_sample_or_by_row(shape):
    net, x, y = ntkit.MLP([2, 9, 6], dtype=torch.float64), points(6, 2), points(*shape)
    kernel, matrix = ntkit.Kernel(net, x), oracle.kernel(net, x) + torch.eye(36)
    expected = torch.linalg.solve(matrix, y.view(36, -1)).reshape(shape)
    assert_close(ntkit.solve(kernel, y, ridge=1).solution, expected, 1e-10)
    with pytest.raises(ntkit.NTKError, match=r"\(6, 6\) by sample and output"):
        ntkit.solve(kernel, points(4, 9), ridge=1)


def test_the_preconditioner_earns_its_keep(monkeypatch):
    (kernel, _), y = problem(), points(720)
    with ntkit.memory_budget(TOO_SMALL):
        assert ntkit.solve(kernel, y, ridge=0.1, max_iterations=25).converged
        monkeypatch.setattr(conjugate_gradients, "_MOST_COLUMNS", 0)
        with pytest.warns(UserWarning, match="not converged"):
            assert not ntkit.solve(kernel, y, ridge=0.1, max_iterations=25).converged


def test_a_singular_system_is_named_and_gets_no_jitter():
    kernel = ntkit.Kernel(ntkit.MLP([1, 16, 1]), torch.tensor([[0.0], [0.5], [0.5]]))
    for given in (kernel, kernel.dense()):
        with pytest.raises(ntkit.NTKError, match=r"singular, because rows 1 and 2.*ridge"):
            ntkit.solve(given, torch.ones(3))
    smooth = ntkit.Kernel(ntkit.MLP([1, 200, 1], "tanh", dtype=torch.float64), ntkit.grid(60))
    with pytest.raises(ntkit.NTKError, match=r"not positive definite.*ridge"):
        ntkit.solve(smooth, torch.ones(60))


@pytest.mark.parametrize("size", [1, 255, 256, 257, 600])
def test_one_matrix_serves_many_factorisations(size):
    root, v = points(size, size + 5), points(size, 2)
    matrix = root @ root.T
    cholesky, least = Cholesky(matrix.clone()), float(torch.linalg.eigvalsh(matrix)[0])
    for shift in (0, 1.001 * least, -3.0, 0.999 * least):
        assert cholesky.factorise(shift) == (shift < least)
        if shift < least:
            assert_close(
                cholesky.solve(v),
                torch.linalg.solve(matrix - shift * torch.eye(size).double(), v),
                1e-6,
            )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: ntkit.top_eigenpairs(k, 0), "k must be from 1 to 3"),
        (lambda k: ntkit.top_eigenpairs(k, 4), "k must be from 1 to 3"),
        (lambda k: ntkit.top_eigenpairs(k, 1.0), "k must be a whole number"),
        (lambda k: ntkit.top_eigenpairs(k, 1, tolerance=0), "tolerance must be"),
        (lambda k: ntkit.spectral_density(k, probes=1), "probes must be at least 2"),
        (lambda k: ntkit.spectral_density(-k), "positive semidefinite"),
        (lambda k: ntkit.solve(k, torch.ones(2)), r"must be \(3,\) or \(3, k\)"),
        (lambda k: ntkit.solve(k, torch.ones(3) / 0), "y has infinity"),
        (lambda k: ntkit.solve(k, torch.ones(3), ridge=-1), "ridge must be"),
        (lambda k: ntkit.solve(k.flip(0).tril(), torch.ones(3)), "not symmetric"),
        (lambda k: ntkit.Kernel(nn.Linear(3, 1), k, group=2), "process group"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(ntkit.NTKError, match=message):
        call(torch.eye(3))
