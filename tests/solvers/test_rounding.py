"""Rounding noise is never given as an answer: a result is right, or comes with a warning."""

import warnings

import mpmath
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import ntkit
import oracle
from ntkit.compat.neural_tangents.predict import gradient_descent_mse
from oracle import assert_close, points

F32, F64 = torch.float32, torch.float64


def exact_prediction(net, x, y, x_test, ridge=0.0, steps=None, learning_rate=None):
    """Train the linearised network in 300 bits, from autograd's Jacobian."""
    with mpmath.workprec(300):
        train, test = (
            mpmath.matrix(oracle.jacobian(net, own, [*net.parameters()]).flatten(0, 1).tolist())
            for own in (x, x_test)
        )
        values, vectors = mpmath.eigsy(train * train.T)
        along = vectors.T * mpmath.matrix((y - net(x)).flatten().tolist())
        for i, value in enumerate(values):
            if value < 1e-70 * max(values):
                along[i] = 0
            elif steps is None:
                along[i] /= value + ridge
            else:
                along[i] *= (1 - (1 - 2 * learning_rate / len(values) * value) ** steps) / value
        change = train.T * (vectors * along)
        moves = [torch.tensor([*map(float, side * change)], dtype=F64) for side in (train, test)]
    return torch.cat([net(x), net(x_test)]).detach() + torch.cat(moves)[:, None]


@given(
    st.sampled_from(["line", "repeated", "nearly repeated", "smooth", "narrow", "collinear"]),
    st.integers(0, 12),
    st.sampled_from([0, 1e-14, 1e-11, 1e-8, 1e-4, 10**6, 10**12, 10**17]),
    st.integers(0, 99),
)
@example("collinear", 9, 1e-11, 84)  # The targets happen to have little of the hidden mode.
def test_a_prediction_is_right_or_told(kind, digits, setting, seed):
    x, y, x_test = points(7, 1, seed=seed), points(7, 1, seed=100), points(2, 1, seed=101)
    net = ntkit.MLP([1, 8, 1], s=0.5 if kind == "smooth" else 10, seed=seed, dtype=F64)
    if kind == "line":
        net, x, x_test = ntkit.MLP([1, 1], dtype=F64), x + 10.0**digits, x_test + 10.0**digits
    elif kind == "narrow":  # With more rows than parameters, as are the line and the next.
        net = ntkit.MLP([1, 2, 1], s=10.0 ** (1 - digits / 4), seed=seed, dtype=F64)
        x, y = points(14, 1, seed=seed), points(14, 1, seed=100)
    elif kind == "collinear":  # Only the test points tell the first two inputs apart.
        net, x_test = ntkit.MLP([3, 1], dtype=F64), points(2, 3, seed=101)
        x = torch.cat([x, x, x + 10.0**-digits * points(7, 1, seed=102)], 1)
    elif kind != "smooth":
        x[5] = x[1] + (kind != "repeated") * 10.0**-digits
    options = {"ridge": setting}
    if setting > 1:
        options = {"steps": setting, "learning_rate": 3 / float(oracle.kernel(net, x).trace())}
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        found = torch.cat(ntkit.predict(net, x, y, x_test, **options))
    assert all("rounding" in str(warning.message) for warning in heard)
    if not heard:
        assert_close(found, exact_prediction(net, x, y, x_test, **options), 1e-5)


@pytest.mark.parametrize("ridge", [0, 1e-300, 1e-12, 1e-7, 1e-3])
@pytest.mark.parametrize("kind", ["line", "repeated"])
def test_a_tiny_ridge_on_a_singular_kernel_is_right_and_needs_no_warning(kind, ridge):
    net, x = ntkit.MLP([1, 1], dtype=F64), 500 * (1 + points(12, 1))
    if kind == "repeated":
        net, x = ntkit.MLP([2, 16, 1], dtype=F64), points(6, 2).repeat(2, 1)
    y, x_test = points(12, 1, seed=1), 1.1 * x[:3]
    found = torch.cat(ntkit.predict(net, x, y, x_test, ridge=ridge))
    assert_close(found, exact_prediction(net, x, y, x_test, ridge), 1e-7)


@pytest.mark.parametrize(("offset", "scale"), [(1e5, 1), (1e9, 1), (0, 1e-12)])
def test_a_real_mode_below_the_floor_is_not_taken_for_zero(offset, scale):
    y = torch.arange(20, dtype=F64)
    with pytest.warns(UserWarning, match="rounding floor"):
        ntkit.predict(nn.Linear(1, 1).double(), offset + scale * y[:, None], y)


def test_a_matrix_alone_cannot_prove_a_zero():
    x, y = 500 * (1 + points(50, 1)), points(50, 1, seed=1)
    matrix, design = x @ x.T + 1, torch.cat([x, torch.ones_like(x)], 1)
    fit = gradient_descent_mse(matrix, y, diag_reg=1e-12, diag_reg_absolute_scale=True)
    with pytest.warns(UserWarning, match="rounding floor.*diag_reg"):
        found = fit(None, None, 0.0, matrix[:3])
    assert_close(found, design[:3] @ torch.linalg.lstsq(design, y).solution, 1e-6)
    with pytest.warns(UserWarning, match="ill-conditioned"):
        gradient_descent_mse(matrix, y, diag_reg=1e-11)(None, None, 0.0, matrix[:3])


def test_a_small_residual_does_not_hide_a_solution_that_is_noise():
    x = points(30, 1)
    kernel = ntkit.Kernel(nn.Linear(1, 1).double(), x)
    with pytest.warns(UserWarning, match="rounding moves the solution"):
        found = ntkit.solve(kernel, x[:, 0], ridge=3e-14)
    assert found.residual < 1e-6 and not found.converged
    assert ntkit.solve(kernel, x[:, 0], ridge=1e-8).converged


def one_large_mode(scale, dtype):
    """Return a kernel whose other eigenvalues are about scale², and all of them, descending."""
    features = (scale * points(300, 40)).to(dtype)
    singular = torch.linalg.svdvals(torch.cat([features, features.new_ones(300, 1)], 1).double())
    return ntkit.Kernel(nn.Linear(40, 1).to(dtype), features), singular**2


@pytest.mark.parametrize("scale", [1e-1, 1e-2, 1e-3, 2e-4])
def test_float32_eigenvalues_far_below_the_largest(scale):
    kernel, exact = one_large_mode(scale, F32)
    pairs = ntkit.top_eigenpairs(kernel, 6)
    assert pairs.converged and torch.allclose(pairs.values.double(), exact[:6], 1e-3, 0)
    assert torch.allclose(ntkit.eigenvalues(kernel).flip(0)[:41].double(), exact, 1e-3, 0)
    matrix = kernel.dense()
    with ntkit.memory_budget(1e6), pytest.warns(UserWarning, match="only float32 fits"):
        ntkit.eigenvalues(matrix)


@pytest.mark.parametrize(("scale", "dtype"), [(1e-5, F32), (1e-8, F64), (1e-11, F64)])
def test_eigenvalues_that_rounding_hides_have_not_converged(scale, dtype):
    with pytest.warns(UserWarning, match="rounding spoils.*k=1"):
        assert not ntkit.top_eigenpairs(one_large_mode(scale, dtype)[0], 3).converged


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("rows", [40, 400])
def test_true_zeros_have_converged(rows, dtype):
    net = nn.Sequential(nn.Linear(2, 9), nn.Linear(9, 1)).to(dtype)
    pairs = ntkit.top_eigenpairs(ntkit.Kernel(net, points(rows, 2)), 6)
    assert pairs.converged and (pairs.values > 0).tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize("bulk", [1.3e-6, 2e-6, 3e-6])
def test_a_float32_density_near_its_floor_stays_within_its_bars(bulk):
    values = bulk * (1 + 0.3 * points(700))
    values[0] = 1
    edges, counts, errors, _ = ntkit.spectral_density(values.float().diag())
    exact = torch.histogram(values.clamp(min=edges[0]), edges).hist
    assert ((counts - exact).abs() <= 1.5 * errors).all()


class OwnData(nn.Module):
    """Gives each of three rows a latent, or a shift of its input."""

    def __init__(self, latent=0.0, shift=0.0):
        super().__init__()
        self.net, self.z = ntkit.MLP([2, 16, 1], "tanh"), nn.Parameter(torch.zeros(3, 1))
        self.latent = latent
        self.register_buffer("shift", shift * points(3, 2).float())

    def forward(self, x):
        return self.net(x + self.shift) + self.latent * self.z


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize(
    "own", [{"latent": 1e-4}, {"latent": 1e-15}, {"shift": 1e-5}, {"shift": 1e-10}]
)
def test_a_repeated_point_with_data_of_its_own_proves_nothing(own, dtype):
    net, x = OwnData(**own).double(), torch.tensor([[0.3, 0.5], [0.3, 0.5], [1, 1]]).double()
    exact = torch.linalg.svdvals(oracle.jacobian(net, x, [*net.parameters()])[:, 0])[-1] ** 2
    estimate = ntkit.min_eigenvalue(ntkit.Kernel(net, x, dtype=dtype))
    assert estimate.lower <= exact <= estimate.upper and estimate.upper > 0


@given(st.integers(3, 40), st.sampled_from([F32, F64]), st.sampled_from([nn.GELU, nn.SiLU]))
def test_a_repeated_point_of_any_module_is_still_found(rows, dtype, activation):
    layers = nn.Linear(3, 59), activation(), nn.Linear(59, 13), activation(), nn.Linear(13, 1)
    x = points(rows, 3, dtype=dtype)
    x[-1] = x[1]
    estimate = ntkit.min_eigenvalue(ntkit.Kernel(nn.Sequential(*layers).to(dtype), x))
    assert estimate.upper == 0 and "same point" in estimate.reason


def test_a_gradient_whose_square_underflows_is_no_zero():
    x = torch.tensor([[1.0, 0], [0, 1e-170]], dtype=F64)
    assert ntkit.min_eigenvalue(ntkit.Kernel(nn.Linear(2, 1, bias=False).double(), x)).upper > 0


@given(st.integers(-30, 8), st.integers(-30, 8), st.sampled_from([F32, F64]), st.booleans())
def test_a_kernel_is_right_or_said_to_underflow(inputs, outputs, dtype, bias):
    """The inputs scale the features and the outputs the backprops, each by a power of two."""
    inputs, outputs = (2.0 ** (power * (3 if dtype == F32 else 24)) for power in (inputs, outputs))
    layer, x = nn.Linear(3, 1, bias=bias).to(dtype), points(5, 3).float().double()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        found = ntkit.ntk(lambda x: outputs * layer(x), (inputs * x).to(dtype))
    with mpmath.workprec(100):
        rows = mpmath.matrix(x.tolist()) * inputs
        exact = (rows * rows.T + int(bias)) * outputs * outputs
        error = max(map(abs, exact - mpmath.matrix(found.tolist()))) / max(exact)
    assert all("underflows" in str(warning.message) for warning in heard)
    assert heard or error < 16 * torch.finfo(dtype).eps
    assert not heard or min(inputs, outputs, inputs * outputs) ** 2 < 16 * torch.finfo(dtype).tiny


def test_underflow_names_its_remedy_and_true_zeros_stay_zeros(route):
    net, x = ntkit.MLP([2, 8, 1], "relu", bias=False), points(5, 2).float()
    with pytest.warns(UserWarning, match=r"underflows float32.*dtype=torch.float64"):
        ntkit.ntk(route(net), 1e-25 * x)
    assert ntkit.ntk(route(net), 1e-25 * x, dtype=F64).max() > 0
    assert ntkit.ntk(route(net), torch.cat([x, 1e-25 * x])).max() > 0.01  # Only some rows do.
    net.layers[0].weight.data.fill_(-1)
    assert not ntkit.ntk(route(net), x.abs()).any()
