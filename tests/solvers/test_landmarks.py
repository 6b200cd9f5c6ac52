"""The landmarks themselves: `select`, the two bounds that rest on them, and the solvers that start
from them."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import oracle
from ntkit.solvers import head_start, operators, remainder, selection
from ntkit.solvers.enclosure import Enclosure, entropy
from ntkit.solvers.landmarks import Landmarks
from ntkit.solvers.nystrom import Nystrom
from ntkit.solvers.routes import Question
from ntkit.solvers.stages import Stages
from oracle import assert_close, points

NET = ntkit.MLP([2, 32, 32, 1], "sin", s=8.0, dtype=torch.float64)


def greedy(matrix, count):
    rows = []
    for _ in range(count):
        rows.append(row := int(matrix.diagonal().argmax()))
        matrix = matrix - matrix[:, [row]] * matrix[[row]] / matrix[row, row]
    return rows


def unexplained(matrix, rows):
    columns = matrix[:, rows]
    return matrix - columns @ torch.linalg.solve(columns[rows], columns.T)


@pytest.mark.parametrize("outputs", [1, 3])
def test_select_is_pivoted_cholesky(outputs):
    net, x = ntkit.MLP([2, 16, 16, outputs], "sin", s=5.0, dtype=torch.float64), points(70, 2)
    matrix = oracle.kernel(net, x)
    for given in (ntkit.Kernel(net, x), ntkit.Kernel(net, x.numpy()), matrix, matrix.numpy()):
        assert ntkit.select(given, 30).tolist() == greedy(matrix, 30)
    assert ntkit.select(matrix, 0).shape == (0,) and ntkit.select(matrix, 1).dtype == torch.int64


@pytest.mark.parametrize("as_matrix", [False, True])
def test_select_among_candidates_is_nearly_as_good(as_matrix, monkeypatch):
    monkeypatch.setattr(selection, "_POOL", 0)
    x = 0.5 * points(1200, 2)
    x[[7, 900]] = torch.tensor([[3.0, 3.0], [-3.0, 2.0]]).double()
    kernel, matrix = ntkit.Kernel(NET, x), ntkit.ntk(NET, x)
    rows = ntkit.select(matrix if as_matrix else kernel, 100, seed=1)
    ours, best, drawn = (
        unexplained(matrix, chosen).trace() for chosen in (rows, greedy(matrix, 100), range(100))
    )
    assert len(rows.unique()) == 100 and {7, 900} <= set(rows.tolist())
    assert ours < 2 * best and ours < drawn / 10


def test_select_beyond_the_rank_and_beyond_the_budget():
    kernel = ntkit.Kernel(NET, points(10, 2).repeat(6, 1))
    rows = ntkit.select(kernel, 60)
    assert sorted(rows.tolist()) == list(range(60)) and len((rows[:10] % 10).unique()) == 10
    assert len(ntkit.select(torch.zeros(5, 5), 5).unique()) == 5
    kernel = ntkit.Kernel(NET, points(300, 2))
    with ntkit.memory_budget(2e5), pytest.raises(MemoryError, match=r"room for \d+ rows"):
        ntkit.select(kernel, 200)


def prepared(net, x, count):
    question = Question.of(operators.as_operator(ntkit.Kernel(net, x), "test"), 0)
    landmarks = Landmarks(question.operator, question.diagonal, count, 0)
    landmarks.grow(count)
    return question, landmarks


@pytest.mark.slow
@pytest.mark.parametrize("s", [0.5, 2.0, 8.0])
@pytest.mark.parametrize("allowed", [0.0, 1e-6, math.inf])
def test_the_allowance_for_the_pass_holds_however_little_is_solved_first(s, allowed):
    net, x = ntkit.MLP([2, 32, 32, 1], "sin", s=s, dtype=torch.float64), points(400, 2)
    question, landmarks = prepared(net, x, 120)
    rows = oracle.jacobian(net, x, [*net.parameters()])[:, 0]
    expected = torch.linalg.svdvals(rows @ landmarks.solve(rows[landmarks.rows]).T) ** 2
    found = Nystrom.of(question, landmarks, allowed, Stages(None))
    for computed, value in zip(found.values, expected, strict=True):
        low, high = found.rounding.bounds(computed)
        assert low <= value <= high
    assert found.missing >= question.trace - expected.sum()
    assert found.rounding.in_sums <= 10 * allowed + 1e-12 * question.trace


@pytest.mark.parametrize("weighted", [False, True])
def test_the_ratio_is_bounded_closely_and_fails_no_more_often_than_stated(weighted, monkeypatch):
    x = points(300, 2)
    (question, landmarks), matrix = prepared(NET, x, 60), oracle.kernel(NET, x)
    nystrom, left = (
        Nystrom.of(question, landmarks, 0, Stages(None)),
        unexplained(matrix, landmarks.rows),
    )
    values, vectors = torch.linalg.eigh(matrix - left)
    level = float(nystrom.values[9]) * weighted
    room = remainder.Room(level, 1e-4 * float(nystrom.values[9]))
    scaled = vectors / torch.from_numpy(room.along(values.clamp(min=0).numpy())).sqrt()
    true = float(torch.linalg.eigvalsh(scaled.T @ left @ scaled)[-1])
    least, most = remainder.ratio(nystrom, room, question.trace, 1e-6, True)
    assert true > 1 and least <= true * (1 + 1e-6) and true <= most <= 1.3 * true

    monkeypatch.setattr(remainder, "_MOST_STEPS", 2)
    bounds = [remainder.ratio(nystrom, room, question.trace, 0.4, True).most for _ in range(100)]
    assert 5 <= sum(bound < true for bound in bounds) <= 50


@pytest.mark.parametrize("seed", range(20))
def test_sums_over_any_spectrum_within_the_bounds(seed):
    random = np.random.default_rng(seed)
    true = np.sort(random.lognormal(0, 2, 30))[::-1]
    lower, upper = (np.sort(true * random.uniform(*ends, 30))[::-1] for ends in ((0.5, 1), (1, 2)))
    trace = true.sum() * 0.999, true.sum() * 1.001
    known = Enclosure(lower[:12], lower[:12], upper[:12], upper[12], 30, trace)
    for (low, high), value in (
        (known.entropy(), entropy(true / true.sum())),
        (known.log_gain(0.1), np.log(true + 0.1).sum()),
        (known.norm(), np.linalg.norm(true)),
        (known.counts_above(np.array([1.0])), (true >= 1).sum()),
    ):
        assert low <= value <= high


@pytest.fixture
def products(monkeypatch):
    """Small kernels take landmarks and are never formed. It lists the vectors in each product."""
    counts, kind = [], type(operators.as_operator(ntkit.Kernel(NET, points(1, 2)), "test"))
    times = kind.times
    monkeypatch.setattr(
        kind, "times", lambda *given: counts.append(given[1].shape[1]) or times(*given)
    )
    monkeypatch.setattr(kind, "fits", lambda *_: False)
    monkeypatch.setattr(head_start, "_QUICK", 0)
    monkeypatch.setattr(head_start, "affordable", lambda *_: 200)
    return counts


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float64, 1e-8)])
def test_top_eigenpairs_start_from_the_landmarks(dtype, tolerance, products, monkeypatch):
    net, x, heard = ntkit.MLP([2, 32, 32, 1], "sin", s=8.0, dtype=dtype), points(600, 2), []
    kernel, matrix = ntkit.Kernel(net, x), ntkit.ntk(NET, x)
    pairs = ntkit.top_eigenpairs(kernel, 8, progress=heard.append)
    vectors, used = pairs.vectors.double(), sum(products)
    residuals = (matrix @ vectors - vectors * pairs.values).norm(dim=0)
    assert pairs.converged and (residuals <= 1.05 * tolerance * pairs.values).all()
    assert_close(pairs.values, torch.linalg.eigvalsh(matrix).flip(0)[:8], tolerance)
    assert heard == sorted(heard) and len(heard) > 3
    monkeypatch.setattr(head_start, "_QUICK", math.inf)
    ntkit.top_eigenpairs(kernel, 8)
    assert used < (sum(products) - used) / 2


@pytest.mark.usefixtures("products")
def test_an_eigenvalue_that_the_landmarks_miss_is_still_found():
    """Greedy pivots take the long rows, which are orthogonal. The short ones are all alike."""
    x = torch.zeros(900, 301, dtype=torch.float64)
    x[:300, :300], x[300:, 300] = torch.linspace(10, 9, 300).diag(), 0.5
    pairs = ntkit.top_eigenpairs(ntkit.Kernel(nn.Linear(301, 1, bias=False).double(), x), 2)
    assert pairs.values.tolist() == pytest.approx([150, 100])


@pytest.mark.usefixtures("products")
def test_the_density_takes_what_the_landmarks_resolve(monkeypatch):
    x, heard = points(700, 2), []
    kernel, values = ntkit.Kernel(NET, x), torch.linalg.eigvalsh(ntkit.ntk(NET, x))
    edges, counts, errors, _ = ntkit.spectral_density(kernel, steps=12, progress=heard.append)
    exact = torch.histogram(values.clamp(min=edges[0]), edges).hist
    assert ((counts - exact).abs() <= errors + 1e-9).all() and counts.sum() == pytest.approx(700)
    assert errors[-6:].sum() <= 2 and exact[-6:].sum() > 20 and heard == sorted(heard)
    monkeypatch.setattr(head_start, "_QUICK", math.inf)
    assert ntkit.spectral_density(kernel, steps=12).errors[-10:].sum() > 3 * errors[-10:].sum()


def test_the_density_is_exact_on_the_parameters_side():
    net, x = ntkit.MLP([2, 8, 8, 1], "sin", dtype=torch.float64), points(900, 2)
    with ntkit.memory_budget(2e6):
        edges, counts, errors, converged = ntkit.spectral_density(ntkit.Kernel(net, x))
    values = torch.linalg.eigvalsh(ntkit.ntk(net, x)).clamp(min=edges[1] * 0.99)
    assert torch.equal(counts[2:], torch.histogram(values, edges).hist[2:])
    assert converged and not errors.any() and counts.sum() == 900
