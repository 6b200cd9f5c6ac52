"""λ_min's interval, against 200-bit arithmetic and spectra that are known by construction."""

import copy
import math

import mpmath
import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import oracle
import wild_zoo
from exact import exact_smallest_eigenvalue
from ntkit.kernel.distance import frobenius_distance
from ntkit.kernel.gram import Gram
from ntkit.kernel.operator import state_of
from ntkit.solvers.cholesky import Cholesky
from oracle import points


def holds(estimate, truth):
    assert 0 <= estimate.lower <= truth <= estimate.upper
    assert estimate.resolved != math.isnan(estimate.value)
    assert not estimate.resolved or estimate.lower <= estimate.value <= estimate.upper
    return estimate.resolved


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("init", "s"),
    [
        ("siren", 30),
        ("siren", 1),
        ("siren", 0.1),
        ("siren", 0.01),
        ("he", 30),
        ("unit", 30),
        ("unit", 1000),
    ],
)
def test_networks_against_mpmath(init, s, dtype):
    for seed in range(2):
        net, x = (
            ntkit.MLP([2, 10, 10, 10, 1], s=s, init=init, seed=seed),
            points(16, 2, seed=seed).float(),
        )
        exact = exact_smallest_eigenvalue(net, x)
        for model in (net, copy.deepcopy(net).to(dtype).__call__):
            estimate = ntkit.min_eigenvalue(ntkit.Kernel(model, x, dtype=dtype))
            if not holds(estimate, exact):
                assert ("float32 factors" in estimate.reason) == (dtype == torch.float32)
            assert estimate.resolved or (init, s) != ("siren", 30)


@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-6, 1e-8, 1e-12])
def test_two_points_that_nearly_coincide(gap):
    net, x = ntkit.MLP([2, 10, 10, 1], dtype=torch.float64), points(10, 2)
    x[7] = x[2] + gap
    assert (
        holds(ntkit.min_eigenvalue(ntkit.Kernel(net, x)), exact_smallest_eigenvalue(net, x))
        or gap < 1e-6
    )


@pytest.mark.parametrize("size", [1, 2, 8, 11, 13, 16])
def test_hilbert_matrices(size):
    matrix = 1 / (1.0 + np.add.outer(np.arange(size), np.arange(size)))
    with mpmath.workprec(200):
        exact = mpmath.eigsy(mpmath.matrix(matrix.tolist()), eigvals_only=True)
    assert (
        holds(ntkit.min_eigenvalue(matrix), max(float(min(exact)), 0)) == (size < 11) or size == 11
    )
    condition = ntkit.condition_number(matrix)
    assert condition.lower <= abs(float(max(exact) / min(exact))) <= condition.upper


def with_spectrum(values):
    rotation = torch.linalg.qr(points(len(values), len(values))).Q
    matrix = rotation * values @ rotation.T
    return (matrix + matrix.T) / 2


@pytest.mark.parametrize("spread", [0, 1e-12, 1e-6, 1e-3, 1e-1])
@pytest.mark.parametrize("cluster", [2, 300, 599])
def test_a_cluster_at_the_bottom(cluster, spread):
    low = 1e-3 * (1 + spread * torch.linspace(0, 1, cluster, dtype=torch.float64))
    matrix = with_spectrum(torch.cat([low, torch.logspace(-2, 2, 600 - cluster).double()]))
    before, estimate = matrix.clone(), ntkit.min_eigenvalue(matrix)
    assert holds(estimate, 1e-3) and estimate.upper - estimate.lower < 2e-9
    assert torch.equal(matrix, before)


@pytest.mark.parametrize("tolerance", [0.5, 0.1, 0.02])
@pytest.mark.parametrize("kind", ["flat", "even", "geometric", "just below a cluster", "far below"])
def test_a_loose_interval_holds_and_takes_one_factorisation(kind, tolerance, monkeypatch):
    values = {
        "flat": torch.ones(400),
        "even": torch.linspace(1, 30, 400),
        "geometric": torch.logspace(0, 9, 400),
        "just below a cluster": torch.tensor([1] + [1.02 / (1 - tolerance)] * 399),
        "far below": torch.tensor([1.0] + [1e6] * 399),
    }[kind].double()
    shifts, factorise = [], Cholesky.factorise
    monkeypatch.setattr(Cholesky, "factorise", lambda *a: shifts.append(a[1]) or factorise(*a))
    estimate = ntkit.min_eigenvalue(with_spectrum(values), tolerance=tolerance)
    assert holds(estimate, 1) and shifts == [0]
    assert estimate.lower >= (1 - tolerance - 1e-4) * estimate.upper


@pytest.mark.parametrize("tolerance", [0.9, 1e-3, 1e-5, 1e-9, 1e-300])
def test_any_tolerance_is_met_as_far_as_rounding_allows(tolerance):
    estimate = ntkit.min_eigenvalue(
        with_spectrum(torch.linspace(1, 2, 300).double()), tolerance=tolerance
    )
    assert holds(estimate, 1) and estimate.lower >= (1 - tolerance - 1e-11) * estimate.upper


@pytest.mark.parametrize("least", [1e-14, 4e-13, 1e-12, 2e-12, 4e-12, 1e-10])
def test_a_loose_tolerance_resolves_what_the_default_does(least):
    matrix = torch.cat([least * torch.linspace(1, 9, 100), torch.ones(300)]).double().diag()
    loose, default = (ntkit.min_eigenvalue(matrix, tolerance=own) for own in (0.9, None))
    assert holds(loose, float(matrix[0, 0])) == default.resolved


@pytest.mark.parametrize("tolerance", [0, 1, -0.1, math.nan, "loose"])
def test_a_tolerance_is_a_share(tolerance):
    with pytest.raises(ntkit.NTKError, match="min_eigenvalue: tolerance"):
        ntkit.min_eigenvalue(torch.eye(2), tolerance=tolerance)


@pytest.mark.parametrize("budget", [1e9, 3e4])
def test_the_distance_between_two_jacobians_is_that_of_autograd(budget):
    nets = [ntkit.MLP([2, 9, 7, 2], s=2.0, dtype=torch.float64) for _ in range(2)]
    nets[1].layers[1].weight.data *= 1 + 1e-9 * points(7, 9)
    x = points(150, 2)
    one, other = (oracle.jacobian(net, x, list(net.parameters())) for net in nets)
    whole = state_of(ntkit.Kernel(nets[0], x)).gram
    with ntkit.memory_budget(budget):
        moved = state_of(ntkit.Kernel(nets[1], x)).gram.left
        found = frobenius_distance(whole.left, moved, whole.backend)
    assert found == pytest.approx(float((one - other).norm()), rel=1e-5, abs=0)


def test_float32_entries_hide_what_float32_factors_need_not():
    net, x = ntkit.MLP([2, 64, 64, 1]), ntkit.grid(30, 30)
    truth = ntkit.min_eigenvalue(ntkit.Kernel(net, x, dtype=torch.float64))
    from_entries = ntkit.min_eigenvalue(ntkit.ntk(net, x))
    assert not holds(from_entries, truth.value) and "float32 entries" in from_entries.reason
    assert holds(ntkit.min_eigenvalue(ntkit.Kernel(net, x)), truth.value)
    condition = ntkit.condition_number(ntkit.Kernel(net, x, dtype=torch.float64))
    values = ntkit.eigenvalues(ntkit.Kernel(net, x, dtype=torch.float64))
    assert holds(condition, float(values[-1] / values[0]))


@pytest.mark.parametrize(
    "name", ["deep sdf", "hash grid", "wire", "conv2d", "experts", "two residuals"]
)
def test_any_model(name):
    net, x = wild_zoo.MODELS[name][0](), points(4, 3)
    exact = torch.linalg.svdvals(oracle.jacobian(net, x, list(net.parameters())).flatten(0, 1))[-1]
    assert holds(ntkit.min_eigenvalue(ntkit.Kernel(net, x)), float(exact) ** 2)


class Fourier(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.register_buffer("matrix", 10 * torch.randn(2, 32))
        self.head, self.shift = nn.Linear(64, 1), shift

    def forward(self, x):
        angles = x @ self.matrix + self.shift
        return self.head(torch.cat([angles.sin(), angles.cos()], 1))


@pytest.mark.parametrize(("pixels", "shift"), [(True, 0), (False, 1e4)])
def test_rounding_that_comes_before_any_weight(pixels, shift, route):
    net, x = (
        Fourier(shift),
        torch.randint(512, (40, 2)).float() if pixels else points(40, 2).float(),
    )
    truth = ntkit.min_eigenvalue(ntkit.Kernel(net, x, dtype=torch.float64)).value
    kernel = ntkit.Kernel(route(net) if pixels else net, x)
    before = ntkit.min_eigenvalue(kernel)
    holds(before, truth)
    if not pixels:
        net.requires_grad_(False).matrix.mul_(2)
        assert ntkit.min_eigenvalue(kernel) == before and not net.head.bias.requires_grad


def test_indices_are_not_taken_for_rounded_numbers():
    table = nn.Sequential(nn.Embedding(9, 3), nn.Linear(3, 1)).double()
    for model, x in ((table, torch.arange(9)), (lambda x: table(x.long()), torch.arange(9.0))):
        estimate = ntkit.min_eigenvalue(ntkit.Kernel(model, x))
        assert estimate.resolved and estimate.upper < 1.00001 * estimate.lower


def test_a_large_kernel_below_the_floor_is_not_formed(monkeypatch):
    def small_only(gram, **options):
        formed.append(gram.shape)
        assert gram.shape == (2048, 2048)
        return dense(gram, **options)

    dense, formed = Gram.dense, []
    monkeypatch.setattr(Gram, "dense", small_only)
    estimate = ntkit.min_eigenvalue(
        ntkit.Kernel(ntkit.MLP([2, 100, 100, 1], s=1), ntkit.grid(91, 91))
    )
    assert not estimate.resolved and "rounding floor" in estimate.reason and formed


def test_it_is_of_the_model_as_it_was(route):
    net, x = ntkit.MLP([2, 16, 1]), points(8, 2)
    kernel = ntkit.Kernel(route(net), x)
    before = ntkit.min_eigenvalue(kernel)
    state = copy.deepcopy(wild_zoo.shaken(net).state_dict())
    assert ntkit.min_eigenvalue(kernel) == before
    assert all(torch.equal(value, state[key]) for key, value in net.state_dict().items())


def is_zero(kernel):
    estimate = ntkit.min_eigenvalue(kernel)
    assert (estimate.value, estimate.lower, estimate.upper, estimate.resolved) == (0, 0, 0, True)
    assert ntkit.condition_number(kernel).value == math.inf
    return estimate.reason


def test_zeros_are_stated_with_their_cause(route):
    def kernel(x, widths=(1, 16, 16, 1), outputs="matrix", **options):
        return ntkit.Kernel(route(ntkit.MLP(widths, **options)), x, outputs=outputs)

    line, x = ntkit.grid(100), torch.tensor([[0.0], [0.5], [0.5]])
    assert "more points (100) than parameters (25)" in is_zero(
        kernel(line, [1, 8, 1], activation="relu")
    )
    assert "more rows (300) than parameters (43)" in is_zero(kernel(line, [1, 8, 3]))
    assert "times outputs (68)" in is_zero(kernel(line, [1, 8, 2], "trace"))
    assert "rows 1 and 2" in is_zero(kernel(x))
    mirrored = torch.tensor([[0.3], [0.1], [-0.3]])
    assert "rows 0 and 2 of x have the same" in is_zero(kernel(mirrored, bias=False))
    assert "opposite" in is_zero(kernel(mirrored, activation="sin", bias=False))
    assert "row 0 has no gradient" in is_zero(kernel(x[:2], activation="sin", bias=False))
    assert "rows 1 and 2" in is_zero(kernel(x).dense())
    assert ntkit.min_eigenvalue(kernel(mirrored)).value > 0


def test_a_repeated_point_among_many_is_found_without_the_matrix():
    net, x = ntkit.MLP([2, 512, 400, 1]), points(30_000, 2)
    x[29_000] = x[17]
    with ntkit.memory_budget(1e9):
        assert "rows 17 and 29000" in ntkit.min_eigenvalue(ntkit.Kernel(net, x)).reason


def test_equal_points_with_data_of_their_own_are_no_zero():
    layer, own = nn.Linear(2, 1).double(), points(2, 2)
    assert ntkit.min_eigenvalue(ntkit.Kernel(lambda x: layer(x + own), torch.ones(2, 2))).value > 0
    close = ntkit.Kernel(lambda x: layer(x + 1e-10 * own), torch.ones(2, 2))
    assert ntkit.min_eigenvalue(close).upper > 0


def test_a_kernel_that_does_not_fit_still_gets_a_bound():
    kernel = ntkit.Kernel(ntkit.MLP([2, 32, 32, 1], dtype=torch.float64), ntkit.grid(20, 20))
    truth = ntkit.min_eigenvalue(kernel)
    with ntkit.memory_budget(1.2e6):
        estimate = ntkit.min_eigenvalue(kernel)
    assert not holds(estimate, truth.upper) and "memory budget" in estimate.reason


def test_what_is_no_kernel():
    for matrix, message in (
        (torch.tensor([[1.0, 2], [2, 1]]), "negative"),
        (torch.empty(0, 0), "no rows"),
        (1e-170 * torch.eye(2).double(), "Rescale"),
    ):
        with pytest.raises(ntkit.NTKError, match=message):
            ntkit.min_eigenvalue(matrix)
