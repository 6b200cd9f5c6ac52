import copy
import math

import numpy as np
import pytest
import torch

import ntkit
import oracle
from exact import exact_smallest_eigenvalue
from ntkit.solvers import eigh
from ntkit.solvers.floor import Rounding
from ntkit.studies.spectrum import study
from oracle import assert_close, points


def image_spectrum(net, picture):
    x = ntkit.grid(*picture.shape, dtype=net.layers[0].weight.dtype)
    return study(net, x, picture.ravel(), lambda _: None, top=8, values=len(x))


def image_smallest(net, side):
    return image_spectrum(net, np.eye(side))[1]().smallest


def test_eigenvalues_of_a_kernel_and_of_its_matrix():
    net, x = ntkit.MLP([2, 16, 2], dtype=torch.float64), points(12, 2)
    expected = torch.linalg.svdvals(oracle.jacobian(net, x, [*net.parameters()]).flatten(0, 1))
    dense = ntkit.ntk(net, x)
    for given, kind in (
        (ntkit.Kernel(net, x), torch.Tensor),
        (ntkit.Kernel(net, x.numpy()), np.ndarray),
        (dense, torch.Tensor),
        (dense.numpy(), np.ndarray),
    ):
        values = ntkit.eigenvalues(given)
        assert type(values) is kind
        assert_close(values, expected.flip(0) ** 2)
    assert torch.equal(dense, ntkit.ntk(net, x))
    assert ntkit.eigenvalues(np.array([[2, 1], [1, 2]])).tolist() == [1, 3]
    assert ntkit.eigenvalues(torch.empty(0, 0)).shape == (0,)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (torch.ones(2, 3), "square"),
        (torch.ones(2), "square"),
        (torch.tensor([[1, 2], [3, 1]]), r"not symmetric: \[0, 1\] is 2 and \[1, 0\] is 3"),
        (torch.tensor([[1, 0], [0, math.nan]]), "NaN in row 1"),
    ],
)
def test_bad_matrices(matrix, message):
    with pytest.raises(ntkit.NTKError, match=message):
        ntkit.eigenvalues(matrix)


@pytest.mark.parametrize(
    ("init", "s", "dtype", "resolved"),
    [
        ("siren", 30, torch.float64, True),
        ("siren", 30, torch.float32, True),
        ("siren", 1, torch.float64, True),
        ("siren", 1, torch.float32, False),
        ("siren", 0.01, torch.float64, False),
        ("he", 30, torch.float64, True),
        ("he", 30, torch.float32, True),
        ("unit", 30, torch.float64, True),
        ("unit", 30, torch.float32, False),
    ],
)
def test_the_interval_holds_the_true_smallest_eigenvalue(init, s, dtype, resolved):
    net = ntkit.MLP([2, 12, 12, 12, 1], s=s, init=init, dtype=dtype)
    estimate = image_smallest(net, 5)
    exact = exact_smallest_eigenvalue(net, ntkit.grid(5, 5, dtype=dtype))
    assert 0 <= estimate.lower <= exact <= estimate.upper
    assert estimate.resolved == resolved != math.isnan(estimate.value)


@pytest.mark.parametrize("init", ["siren", "he", "unit"])
def test_a_wide_float32_interval_holds_the_float64_value(init):
    net = ntkit.MLP([2, 256, 256, 256, 1], init=init)
    single, double = (image_smallest(n, 17) for n in (net, copy.deepcopy(net).double()))
    assert single.lower <= double.value <= single.upper


def test_the_floor_is_where_half_the_value_is_certain():
    rounding = Rounding(in_sums=3.0, in_factors=0.5)
    assert rounding.bounds(rounding.floor)[0] == pytest.approx(rounding.floor / 2)


def test_energy_and_modes_follow_the_eigenvectors():
    net = ntkit.MLP([2, 32, 32, 1], dtype=torch.float64)
    _, vectors = np.linalg.eigh(oracle.kernel(net, ntkit.grid(6, 6, dtype=torch.float64)).numpy())
    picture = points(6, 6).numpy() + 5
    spectrum, _ = image_spectrum(net, picture)
    centred = picture.ravel() - picture.mean()
    assert_close(spectrum.energy[::-1].copy(), (centred @ vectors) ** 2 / (centred @ centred), 1e-9)
    assert abs(spectrum.modes[1].ravel() @ vectors[:, -2]) == pytest.approx(1)
    assert image_spectrum(net, np.ones((6, 6)))[0].energy is None


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_matrix_too_large_for_divide_and_conquer(overwrite, monkeypatch):
    matrix = ntkit.ntk(ntkit.MLP([2, 9, 1], dtype=torch.float64), ntkit.grid(3, 3))
    monkeypatch.setattr(eigh, "_MOST_DIVIDED_ROWS", 8)
    monkeypatch.setattr(torch.linalg, "eigh", lambda _: pytest.fail("its workspace overflows"))
    values, vectors = eigh.eigh(given := matrix.tril(), overwrite)
    assert torch.allclose(vectors * values @ vectors.T, matrix)
    assert overwrite or torch.equal(given, matrix.tril())
