"""`spectrum` on each route, against the singular values of autograd's Jacobian in float64."""

import copy
import math
import pickle
import sys
from functools import cache

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import ntkit
import oracle
import wild_zoo
from ntkit.solvers import lapack, streamed
from ntkit.solvers import spectrum as module
from ntkit.solvers.tridiagonal import decompose
from oracle import assert_close, points
from tools import ROOT, run, torchrun

F32, F64 = torch.float32, torch.float64
ROWS = 324


def mlp(widths=(2, 32, 32, 1), activation="sin", dtype=F64, **options):
    options.setdefault("s", 6.0 if activation == "sin" else None)
    return ntkit.MLP(list(widths), activation, dtype=dtype, **options)


def clustered():
    """Four tight clusters, and three points far from all."""
    x = points(4, 2, seed=3).repeat(ROWS // 4, 1) + 0.03 * points(ROWS, 2)
    x[[5, 200, 320]] = 4 * points(3, 2, seed=4)
    return x


class Copies(nn.Module):
    """Each output has its own copy of one network, so every eigenvalue comes three times."""

    def __init__(self):
        super().__init__()
        self.nets = nn.ModuleList(mlp((2, 14, 14, 1), s=3.0) for _ in range(3))

    def forward(self, x):
        return torch.cat([net(x) for net in self.nets], 1)


KINDS = {
    "grid": lambda: (mlp(), ntkit.grid(18, 18, dtype=F64)),
    "float32": lambda: (mlp(dtype=F32), ntkit.grid(18, 18)),
    "noisy float32": lambda: (mlp(dtype=F32, s=2.0, init="he"), points(ROWS, 2, dtype=F32)),
    "scattered": lambda: (mlp((3, 32, 32, 1), s=10.0), points(ROWS, 3)),
    "clustered": lambda: (mlp(), clustered()),
    "outputs": lambda: (mlp((2, 32, 32, 3), s=3.0), points(ROWS // 3, 2)),
    "trace": lambda: (mlp((2, 20, 20, 2)), points(ROWS, 2)),
    "relu": lambda: (mlp(activation="relu", init="he"), points(ROWS, 2)),
    "fast decay": lambda: (mlp(activation="tanh"), points(ROWS, 2)),
    "repeated values": lambda: (Copies(), points(ROWS // 3, 2)),
    "repeated points": lambda: (mlp(), points(9, 2).repeat(ROWS // 9, 1)),
    "few parameters": lambda: (mlp((2, 12, 12, 1)), points(ROWS, 2)),
    "few, float32": lambda: (mlp((2, 8, 8, 2), dtype=F32), points(ROWS // 2, 2, dtype=F32)),
}


@cache
def problem(kind):
    """Return the kernel, all its eigenvalues, its eigenvectors, and targets."""
    net, x = KINDS[kind]()
    outputs, wide = "trace" if kind == "trace" else "matrix", copy.deepcopy(net).double()
    rows = oracle.jacobian(wide, x.double(), [*wide.parameters()])
    vectors, roots, _ = torch.linalg.svd(rows.reshape(ROWS, -1), full_matrices=False)
    y = vectors[:, :4].sum(1) + 0.1 * points(ROWS)
    return ntkit.Kernel(net, x, outputs=outputs), roots**2, vectors, y


@pytest.fixture
def landmarks(monkeypatch):
    """No exact route fits."""
    monkeypatch.setattr(module, "exact_plan", lambda question: (math.inf, math.inf, False))


def holds(estimate, value):
    assert estimate.lower <= value <= estimate.upper
    assert estimate.resolved != math.isnan(estimate.value)
    assert not estimate.resolved or estimate.lower <= estimate.value <= estimate.upper


def check(found, kind, tolerance):
    """Compare all that a spectrum has. `tolerance` is for what has no bounds."""
    _, true, vectors, y = problem(kind)
    k, count, noise = len(found.values), found.vectors.shape[1], 1e-28 * true[0]
    assert (found.lower <= true[:k]).all() and (true[:k] <= found.upper + noise).all()
    assert (found.lower <= found.values).all() and (found.values <= found.upper).all()
    assert all((array.diff() <= 0).all() for array in (found.values, found.lower, found.upper))
    assert found.remainder + found.values.sum() == pytest.approx(float(true.sum()), 1e-5)

    own = found.vectors.double()
    assert_close(own.T @ own, torch.eye(count), 1e-6)
    errors = (vectors * true) @ (vectors.T @ own) - own * found.values[:count]
    assert (errors.norm(dim=0) <= tolerance * found.values[:count]).all()
    assert_close(found.energy[:count], (y @ own) ** 2 / (y @ y), 1e-4)
    energy = (y @ vectors) ** 2 / (y @ y)
    assert found.energy[:6].sum() == pytest.approx(float(energy[:6].sum()), tolerance)

    shares = true[true > 0] / true.sum()
    holds(found.effective_rank(), math.exp(-(shares * shares.log()).sum()))
    holds(found.alignment(), true @ energy / true.norm())
    assert found.effective_rank().resolved and found.alignment().resolved
    for ridge in (1e-6, 1.0):
        zeros = (ROWS - len(true)) * math.log(ridge)
        holds(found.logdet(ridge), (true + ridge).log().sum() + zeros)
    assert found.logdet(float(true[0])).resolved


@pytest.mark.parametrize("kind", KINDS)
def test_the_exact_routes(kind):
    kernel, true, _, y = problem(kind)
    found, narrow = ntkit.spectrum(kernel, targets=y, vectors=4), 1e-3 if "32" in kind else 1e-8
    assert (found.route, found.risk) == ("parameters" if "few" in kind else "dense", 0)
    assert len(found.values) == len(true) and found.remainder == 0
    assert found.upper[3] <= (1 + narrow) * found.lower[3]
    check(found, kind, narrow)


@pytest.mark.usefixtures("landmarks")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_the_landmark_route(kind, seed):
    kernel, true, _, y = problem(kind)
    k, tolerance, state = (8, 20)[seed], (0.05, 0.01)[seed], torch.get_rng_state()
    found = ntkit.spectrum(kernel, k, targets=y, vectors=4, seed=seed, tolerance=tolerance)
    seen = true[:k] > 1e-7 * true[0]
    assert found.route == "landmarks" and torch.equal(torch.get_rng_state(), state)
    assert (found.upper <= (1 + tolerance) * found.lower)[seen].all()
    check(found, kind, tolerance)


@pytest.mark.usefixtures("landmarks")
@pytest.mark.parametrize("kind", ["grid", "float32", "scattered", "outputs", "relu"])
@pytest.mark.parametrize("most", [20, 45])
def test_too_few_landmarks_warn_and_the_bounds_hold(kind, most):
    kernel, true, *_ = problem(kind)
    with pytest.warns(UserWarning, match=f"with {most} landmarks.*raise max_landmarks"):
        found = ntkit.spectrum(kernel, 20, max_landmarks=most)
    assert (found.lower <= true[:20]).all() and (true[:20] <= found.upper).all()
    assert found.values[-1] < 0.995 * true[19] and found.upper[0] < 1.5 * found.lower[0]


@pytest.mark.usefixtures("landmarks")
def test_a_prediction_that_fails_costs_a_second_pass_and_nothing_else(monkeypatch):
    passes, of = [], streamed.Nystrom.of
    monkeypatch.setattr(streamed, "guessed_value", lambda *_: 1e9)
    monkeypatch.setattr(streamed.Nystrom, "of", lambda *given: passes.append(0) or of(*given))
    kernel, _, _, y = problem("scattered")
    found = ntkit.spectrum(kernel, 20, targets=y, vectors=2)
    assert len(passes) > 1 and (found.upper <= 1.01 * found.lower).all()
    check(found, "scattered", 0.01)


@pytest.mark.parametrize("name", ["hash grid", "experts", "deep sdf"])
def test_other_models_in_chunks(name):
    torch.manual_seed(0)
    net, x = wild_zoo.MODELS[name][0](), points(500, 3)
    x = x[x[:, 0].argsort()]
    true = torch.linalg.eigvalsh(ntkit.ntk(net, x, outputs="trace")).flip(0)[:3]
    with ntkit.memory_budget(1e6):
        kernel = ntkit.Kernel(net, x, outputs="trace")
    with ntkit.memory_budget(2e6):
        found = ntkit.spectrum(kernel, 3, tolerance=1.0)
    assert (found.lower <= true).all() and (true <= found.upper).all()


def test_the_route_follows_cost_and_memory():
    x = points(3000, 2)
    wide, narrow = (ntkit.Kernel(mlp((2, n, n, 1)), x) for n in (64, 12))
    assert ntkit.spectrum(wide, 5).route == "landmarks"
    assert ntkit.spectrum(narrow, 5).route == "parameters"
    with ntkit.memory_budget(5e6):
        with pytest.raises(MemoryError, match=r"all 3,000 .* need 79 MB.* 5.0 MB. Pass k"):
            ntkit.spectrum(wide)
        with pytest.raises(MemoryError, match=r"room for \d+ landmarks, and k=900"):
            ntkit.spectrum(wide, 900)
        with pytest.warns(UserWarning, match="raise the memory budget"):
            ntkit.spectrum(wide, 150)
    with ntkit.memory_budget(1e5), pytest.raises(MemoryError, match="pass a Kernel"):
        ntkit.spectrum(torch.eye(300), 2)


def test_an_exact_route_takes_over_from_landmarks_that_do_not_settle(monkeypatch):
    tried, route = [], module.streamed
    monkeypatch.setattr(module, "_QUICK", 0)
    monkeypatch.setattr(module, "affordable", lambda *_: 80)
    monkeypatch.setattr(module, "streamed", lambda *given: tried.append(0) or route(*given))
    assert ntkit.spectrum(problem("scattered")[0], 4, tolerance=1e-6).route == "dense" and tried


def test_values_and_vectors_beyond_the_rank():
    x = points(200, 2)
    kernel = ntkit.Kernel(nn.Linear(2, 1).double(), x)
    found = ntkit.spectrum(kernel, 6, vectors=6, targets=x[:, 0])
    assert (found.lower[:3] > 0).all() and not found.upper[3:].any()
    assert_close(found.vectors.T @ found.vectors, torch.eye(6))
    assert_close(kernel @ found.vectors, found.vectors * found.values)
    assert found.energy.sum() == pytest.approx(1) and found.logdet(0).value == -math.inf


@pytest.mark.parametrize("forced", [False, True])
def test_a_zero_kernel(forced, request):
    if forced:
        request.getfixturevalue("landmarks")
    kernel = ntkit.Kernel(nn.Linear(3, 1, bias=False), torch.zeros(150, 3))
    found = ntkit.spectrum(kernel, 2, vectors=2, targets=torch.ones(150))
    assert not found.upper.any() and not found.energy.any() and found.vectors.shape == (150, 2)
    assert found.effective_rank().value == 0 and not found.alignment().resolved
    assert found.logdet(2.0).value == pytest.approx(150 * math.log(2))
    found.plot(Figure().subplots(1, 2))


def test_matrices_arrays_and_stored_kernels():
    kernel, true, _, y = problem("grid")
    matrix = kernel.dense()
    for given in (matrix.numpy(), matrix.float(), pickle.loads(pickle.dumps(kernel))):
        found = pickle.loads(pickle.dumps(ntkit.spectrum(given, 9, targets=y.numpy(), vectors=1)))
        kind = np.ndarray if isinstance(given, np.ndarray) else torch.Tensor
        assert {type(found.values), type(found.vectors), type(found.energy)} == {kind}
        assert found.vectors.dtype == given.dtype
        assert all(a <= b <= c for a, b, c in zip(found.lower, true, found.upper, strict=False))
    assert torch.equal(matrix, kernel.dense())
    holds(
        ntkit.spectrum(matrix[:9, :9] + torch.eye(9)).logdet(0),
        (matrix[:9, :9] + torch.eye(9)).logdet(),
    )
    assert "rounding hides" in ntkit.spectrum(problem("fast decay")[0]).logdet(0).reason


def test_the_shapes_of_targets():
    kernel, _, _, y = problem("outputs")
    flat = ntkit.spectrum(kernel, 5, targets=y)
    assert_close(ntkit.spectrum(kernel, 5, targets=1e200 * y.view(-1, 3)).energy, flat.energy)
    both, matrix = torch.stack([y, points(ROWS)], 1), kernel.dense()
    found = ntkit.spectrum(kernel, 5, targets=both, vectors=5)
    assert_close(found.energy, (found.vectors.T @ both).square().sum(1) / both.square().sum())
    ideal = both @ both.T
    holds(found.alignment(), (matrix * ideal).sum() / matrix.norm() / ideal.norm())


@pytest.mark.parametrize("count", [0, 1, 7, 60, 200])
def test_the_tridiagonal_solver_on_repeated_values(count):
    values = torch.logspace(3, -9, 40, dtype=F64).repeat_interleave(5)
    basis, y = torch.linalg.qr(points(200, 200))[0], points(200, 2, seed=1)
    matrix = (basis * values) @ basis.T
    found = decompose((matrix + matrix.T) / 2, count, y, None)
    assert_close(found.values, values)
    assert_close(found.vectors.T @ found.vectors, torch.eye(count))
    assert_close(matrix @ found.vectors, found.vectors * values[:count])
    assert_close(found.squares[:count], (found.vectors.T @ y).square().sum(1))
    expected = (basis.T @ y).square().view(40, 10).sum(1)
    assert_close(found.squares.view(40, 5).sum(1)[:20], expected[:20], 1e-8)
    assert found.squares.sum() == pytest.approx(float(expected.sum()))


@pytest.mark.parametrize("rows", [205, 400])
def test_all_vectors_of_a_few_values_that_repeat_many_times(rows):
    """LAPACK's dstemr does not converge on some of these."""
    for seed in range(4):
        basis = torch.linalg.qr(points(rows, rows // 2, seed=seed))[0]
        root = points(5, 5, seed=seed)
        for matrix in (basis @ basis.T, torch.kron(root @ root.T, torch.eye(rows // 5))):
            found = ntkit.spectrum(matrix, vectors=rows)
            assert_close((found.vectors * found.values) @ found.vectors.T, matrix)


def test_the_tridiagonal_solver_on_a_tiny_diagonal_and_any_layout():
    matrix = (points(140, 140) + points(140, 140).T).fill_diagonal_(1e-310)
    expected, spaced = torch.linalg.eigvalsh(matrix), matrix.repeat_interleave(2, 1)[:, ::2]
    assert_close(ntkit.eigenvalues(matrix), expected)
    assert_close(ntkit.top_eigenpairs(matrix, 3).values, expected.flip(0)[:3])
    for layout in (spaced, matrix.clone().T):
        assert_close(decompose(layout, 0, matrix[:, :0], None).values, expected.flip(0))


def test_lapack_is_not_handed_what_it_would_misread():
    values = np.arange(4.0)
    lapack.call("dscal", np.int64(2), np.float64(3), values, 2)
    assert values.tolist() == [0, 1, 6, 3]
    for array in (values.astype(np.float32), values[::2]):
        with pytest.raises(TypeError, match="contiguous float64"):
            lapack.call("dscal", 2, 3.0, array, 1)
    with pytest.raises(ValueError, match="longer"):
        lapack.call("dscal", 2, 3.0, values)
    with pytest.raises(ntkit.NTKError, match="dpotrf"):
        lapack.iterate("dpotrf", "L", 1, -np.ones(1), 1)


@pytest.mark.parametrize("entries", [1, 1000])
def test_rounding_that_is_the_same_in_every_row(entries):
    """The error of 0.1 in float32 has rank one, and random probes often see too little of that."""
    table = nn.Embedding(entries, 1) if entries > 1 else nn.Linear(1, 1)
    for rows in range(20, 50):
        x = torch.zeros(rows, 1, dtype=torch.int64 if entries > 1 else F32)
        found = ntkit.spectrum(ntkit.Kernel(lambda x: 0.1 * table(x), x), 1)
        assert found.lower[0] <= rows / 100 <= found.upper[0] <= (1 + 1e-5) * found.lower[0]


@pytest.mark.parametrize("route", ["dense", "parameters", "landmarks"])
def test_progress_rises_and_ctrl_c_stops(route, request):
    if route == "landmarks":
        request.getfixturevalue("landmarks")
    kernel, heard = problem("few parameters" if route == "parameters" else "grid")[0], []
    found = ntkit.spectrum(kernel, 9, progress=heard.append)
    assert found.route == route and heard == sorted(heard) and heard[-1] == 1
    assert len({round(done, 1) for done in heard}) >= 4

    def stop(done):
        if done > 0.3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ntkit.spectrum(kernel, 9, progress=stop)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(ntkit.spectrum(kernel, 9).upper, found.upper)


@pytest.mark.slow
def test_on_two_ranks():
    done = torchrun(ROOT / "tests/solvers/spectrum_on_two_ranks.py")
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("is done") == 2


PEAKS = """
import warnings, torch, ntkit
from ntkit.bench.meters import with_peak
torch.set_num_threads(1)
warnings.simplefilter("ignore")
wide, narrow = (ntkit.MLP([2, n, n, 1], "sin") for n in (48, 34))
for net, side, k, vectors in (wide, 41, None, 8), (narrow, 45, None, 8), (wide, 70, 300, 2):
    with ntkit.memory_budget(30e6):
        x = ntkit.grid(side, side)
        kernel = ntkit.Kernel(net, x)
        for _ in range(2):  # Libraries take buffers of their own on first use.
            call = lambda: ntkit.spectrum(kernel, k, targets=x[:, 0], vectors=vectors)
            found, peak = with_peak(call, x.device)
    print(f"{found.route}:{peak}")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_peaks_stay_within_the_budget():
    peaks = dict(line.split(":") for line in run(sys.executable, "-c", PEAKS))
    assert list(peaks) == ["dense", "parameters", "landmarks"]
    assert {route: peak for route, peak in peaks.items() if int(peak) >= 1.25 * 30e6} == {}


def test_the_plot():
    kernel, _, _, y = problem("fast decay")
    found, (decay, energy) = ntkit.spectrum(kernel, targets=y), Figure().subplots(1, 2)
    assert found.plot((decay, energy), label="tanh") is decay
    shown = decay.lines[0].get_ydata()
    assert np.array_equal(shown[found.lower > 0], found.values[found.lower > 0])
    assert np.isnan(shown[-1]) and decay.lines[0].get_label() == "tanh"
    assert decay.collections[0].get_paths()[0].vertices[:, 1].max() == found.upper[0]
    assert energy.lines[0].get_ydata()[3] == pytest.approx(float(found.energy[:4].sum()))
    decay.figure.canvas.draw()


def test_the_plot_makes_its_own_figure():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    for targets, count in ((None, 1), (torch.ones(3), 2)):
        figure = ntkit.spectrum(torch.eye(3), targets=targets).plot().figure
        pyplot.close(figure)
        assert len(figure.axes) == count


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: ntkit.spectrum(k, 0), "k must be from 1 to 3"),
        (lambda k: ntkit.spectrum(k, 1.5), "k must be a whole number"),
        (lambda k: ntkit.spectrum(k, 2, vectors=3), "vectors must be from 0 to 2"),
        (lambda k: ntkit.spectrum(k, 2, max_landmarks=1), "max_landmarks must be at least 2"),
        (lambda k: ntkit.spectrum(k, tolerance=0), "tolerance must be"),
        (lambda k: ntkit.spectrum(k, seed=-1), "seed must be"),
        (lambda k: ntkit.spectrum(k, progress=3), "progress must be"),
        (lambda k: ntkit.spectrum(k, targets=torch.ones(1, 3)), r"shape \(1, 3\).*reshape"),
        (lambda k: ntkit.spectrum(k, targets=torch.zeros(3)), "all zero"),
        (lambda k: ntkit.spectrum(k, targets=[1, math.nan, 1]), "NaN in row 1"),
        (lambda k: ntkit.spectrum(-k), "eigenvalue -1.*no kernel"),
        (lambda k: ntkit.spectrum(nn.Linear(3, 1), k), r"not a model.*Kernel\(model, x\)"),
        (lambda k: ntkit.spectrum(k[:0, :0]), "no rows"),
        (lambda k: ntkit.spectrum(k).alignment(), "needs the targets"),
        (lambda k: ntkit.spectrum(k).logdet(-1), "ridge must be"),
        (lambda k: ntkit.spectrum(k).plot("left"), "must be a Matplotlib Axes"),
        (lambda k: ntkit.spectrum(k).plot(Figure().subplots(2)), "pass targets"),
        (lambda k: ntkit.select(k, 4), "count must be from 0 to 3"),
        (lambda k: ntkit.select(-k, 1), "no kernel"),
        (lambda k: ntkit.select(2 - k, 3), "no kernel"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ntkit.NTKError, match=message):
        call(torch.eye(3))
