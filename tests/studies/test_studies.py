import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import oracle
from ntkit import studies
from ntkit.networks.activations import ACTIVATIONS
from ntkit.studies.exponents import fit_exponent
from ntkit.studies.fourier import Waves
from ntkit.studies.lines import fit_line
from oracle import points

X = ntkit.grid(60, dtype=torch.float64)
Y = torch.sin(9 * X)


def network(widths, activation="cos", s=None, init="he", bias=True, seed=0):
    return ntkit.MLP(widths, activation, s, init, bias, seed, torch.float64)


def factors(net, x):
    """Each layer's input and the output's gradient by its result, from plain autograd."""
    features, zs = [x], []
    for layer in net.layers:
        zs.append(layer(features[-1]))
        features.append(ACTIVATIONS[net.activation].value(net.s * zs[-1]))
    return [f.detach() for f in features[:-1]], torch.autograd.grad(zs[-1].sum(), zs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("wide_layer", [1, 2])
def test_scaling_and_assumptions_match_autograd(activation, wide_layer):
    x = points(6, 7)
    settings = {"samples": 6, "ratio": [2, 4], "widths": [5], "wide_layer": wide_layer, "s": 1.5}
    settings |= {"activations": activation, "seeds": 1, "seed": 3}
    run = studies.scaling(x, **settings).runs[1]
    net = network([7, *([24, 5] if wide_layer == 1 else [5, 24]), 1], activation, 1.5, seed=3)
    kernel, (features, backprops) = oracle.kernel(net, x), factors(net, x)
    lower = sum(
        torch.linalg.eigvalsh(f @ f.T)[0] * g.square().sum(1).min()
        for f, g in zip(features, backprops, strict=True)
    )
    expected = [lower, torch.linalg.eigvalsh(kernel)[0], kernel.diagonal().min()]
    measured = [run["lower_bound"], run["lambda_min"], run["upper_bound"]]
    assert measured == pytest.approx([float(value) for value in expected], rel=1e-6)
    assert measured == sorted(measured) and (run["n"], run["width"], run["seed"]) == (6, 24, 3)

    rows = studies.assumptions(x, **settings).runs[4:]
    for k, row in enumerate(rows):

        def up_to_k(h, k=k):
            for layer in net.layers[:k]:
                h = layer(h)
                h = h if layer is net.layers[-1] else ACTIVATIONS[activation].value(1.5 * h)
            return h

        norms = [
            torch.linalg.matrix_norm(torch.autograd.functional.jacobian(up_to_k, p), 2) for p in x
        ]
        assert row["lipschitz"] == pytest.approx(float(max(norms)))
    for row, f, g in zip(rows[:-1], features, backprops, strict=True):
        least = float(torch.linalg.svdvals(f)[-1])
        assert row["sigma_min"] == pytest.approx(least) or (
            math.isnan(row["sigma_min"]) and least < 1e-14
        )
        assert row["row_norm_max"] == pytest.approx(float(g.square().sum(1).max()))


def test_unresolved_runs_and_zeros_are_left_out_and_named():
    study = studies.scaling(
        "grid", samples=[4, 9, 100], bias=False, activations="cos", seeds=1, widths=[9]
    )
    assert math.isnan(study.summary["exponents"]["cos"]["value"])
    assert "3 of 3 runs are left out, which leaves no exponent: λ_min is zero" in study.notes[0]
    study = studies.scaling("grid", samples=[3, 4, 60], input_dim=1, activations="tanh", seeds=1)
    assert study.settings["bias"] and [row["resolved"] for row in study.runs] == [True, True, False]
    assert (
        study.summary["exponents"]["tanh"]["left_out"] == 1 and "rounding floor" in study.notes[0]
    )


def test_the_interval_holds_the_exponent_as_often_as_it_claims():
    generator, hits = np.random.default_rng(0), 0
    for _ in range(300):
        rows = [
            {"width": w, "v": w**1.5 * math.exp(generator.normal(0, 0.3))} for w in [1, 2, 4, 8] * 3
        ]
        fit = fit_exponent(rows, "v")
        hits += fit["lower"] < 1.5 < fit["upper"]
        assert fit["upper"] - fit["lower"] < 3
    assert hits >= 280
    bent = [{"width": w, "v": w**2 + 100} for w in [1, 10, 100] * 50]
    assert fit_exponent(bent, "v")["upper"] - fit_exponent(bent, "v")["lower"] > 1


def test_the_line_finds_an_offset_that_bends_the_power_law():
    def rows(law):
        return [{"width": w, "v": law(w) * k} for w in (10, 100, 1000) for k in (0.5, 2, 0)]

    fit = fit_line(rows(lambda w: 300 + 2 * w), "v")
    assert (fit["offset"], fit["slope"]) == pytest.approx((300, 2))
    assert fit["exponent_at_widest"] == pytest.approx(2000 / 2300)
    assert fit["misfit"] < 1e-12 < 0.1 < fit["power_law_misfit"]
    fit = fit_line(rows(lambda w: w**1.5), "v")
    assert fit["power_law_misfit"] < 1e-12 < 0.1 < fit["misfit"]
    assert math.isnan(fit_line(rows(float)[:6], "v")["misfit"])
    assert math.isnan(fit_line(rows(float)[:3], "v")["slope"])


@pytest.mark.parametrize("wide_layer", [1, 2])
def test_scaling_predicts_what_wide_networks_give(wide_layer):
    x, options = points(3, 30), {"samples": 3, "ratio": 200, "widths": [1000], "s": 2, "seeds": 3}
    study = studies.scaling(x, **options, wide_layer=wide_layer)
    hidden = [600, 1000] if wide_layer == 1 else [1000, 600]
    mean = ntkit.expected_ntk(x, widths=[30, *hidden, 1], s=2, init="he")
    least = float(torch.linalg.eigvalsh(mean)[0])
    assert study.runs[0]["predicted_lambda_min"] == pytest.approx(least)
    for ratios in study.summary["predictions"].values():
        assert ratios["least"] < ratios["median"] == pytest.approx(1, abs=0.1)
    study = studies.scaling(x, samples=3, widths=[], seeds=1, activations="tanh")
    assert math.isnan(study.summary["predictions"]["tanh"]["median"])


def test_relu_keeps_its_own_s_beside_others():
    small = {"samples": 2, "input_dim": 3, "widths": [], "seeds": 1, "s": 5}
    assert studies.scaling(**small).settings["s"] == {"cos": 5, "relu": 1}
    assert studies.scaling(**small, activations="relu").settings["s"] == {"relu": 5}


class Fourier(nn.Module):
    def __init__(self, input_dim, width=6, s=1.0):
        super().__init__()
        self.frequencies = s * torch.randn(input_dim, 8)  # Neither a parameter nor a buffer.
        self.head = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Dropout(), nn.Linear(width, 1))

    def forward(self, x):
        return self.head((x @ self.frequencies).sin())[:, 0], x


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"widths": [6, 5]}, {"widths": [9], "bias": False}, {"model": Fourier}]
)
def test_the_double_width_network_memorises_until_the_parameters_run_out(options):
    study = studies.memorization(
        samples=[4, 20, 150], input_dim=4, steps=300, seeds=1, activations="sin", **options
    )
    wide, x, y, _, residual = study.fit
    assert len(x) == 20 and float((wide(x).detach() - y).norm() / y.norm()) == residual < 1e-4
    if "widths" in options:
        assert [layer.out_features for layer in wide.layers[:-1]] == [
            2 * w for w in options["widths"]
        ]
    few, fitted, many = study.runs
    assert fitted["residual_at_1e-04"] / fitted["residual_at_1e-05"] == pytest.approx(10, rel=0.1)
    assert few["trained_loss"] < 0.05 < many["trained_loss"]
    # Least squares in P of 150 dimensions.
    expected = math.sqrt(1 - study.summary["parameters"] / 150)
    assert many["lambda_min"] == 0 and many["residual"] == pytest.approx(expected, abs=0.1)


def test_frequency_predicts_what_kernel_regression_gives_and_follows_the_signal():
    options = {"widths": [32, 32], "seeds": 1, "s": [1, 6, 40, 300]}
    slow, fast = (studies.frequency(X, torch.sin(k * X), **options, trials=False) for k in (2, 35))
    assert (
        slow.summary["recommended"]["cos"]["s"] <= 6
        and fast.summary["recommended"]["cos"]["s"] == 40
    )

    y, order = torch.sin(35 * X), np.random.default_rng(0).permutation(60)
    y, run = (y - y.mean()) / y.std(correction=0), fast.runs[2]
    net, test, rest = network([1, 32, 32, 1], s=40, init="siren"), order[:15], order[15:]
    predicted = ntkit.predict(net, X[rest], y[rest], X[test], ridge=run["ridge"]).test
    assert run["predicted_error"] == pytest.approx(
        float((predicted - y[test]).square().mean()), rel=1e-4
    )
    values = torch.linalg.eigvalsh(oracle.kernel(net, X[rest]))
    assert run["condition_number"] == pytest.approx(float(values[-1] / values[0]), rel=1e-4)

    trained = studies.frequency(X, Y, **{**options, "s": [8, 300]}, train=True, steps=200)
    choice = trained.summary["recommended"]["cos"]
    assert choice["s"] == choice["best_trained_s"] == 8 and choice["trained_error"] < 0.1


def test_the_response_peaks_at_a_kernels_own_frequency():
    head, waves = nn.Linear(2, 1, bias=False).double(), Waves.on(X)
    phase = 5 * math.pi  # Five cycles from −1 to 1.
    kernel = ntkit.Kernel(lambda x: head(torch.cat([(phase * x).cos(), (phase * x).sin()], 1)), X)
    for amounts in (waves.response(kernel), waves.power((phase * X + 1).sin())):
        assert waves.cycles[np.argmax(amounts)] == 5 and amounts[-1] < 1e-6 * max(amounts)


def test_drift_follows_real_training():
    study = studies.drift(X[::6], Y[::6], widths=[12], activations="sin", steps=20, seeds=1)
    net, last = network([1, 12, 1], "sin", init="siren"), study.runs[-1]
    x, y, start = X[::6], Y[::6], copy.deepcopy(net)
    optimiser = torch.optim.SGD(net.parameters(), last["learning_rate"])
    for _ in range(20):
        optimiser.zero_grad()
        nn.MSELoss()(net(x), y).backward()
        optimiser.step()
    before, after = oracle.kernel(start, x), oracle.kernel(net, x)
    linear = ntkit.predict(start, x, y, steps=20, learning_rate=last["learning_rate"]).train
    expected = {
        "kernel_change": (after - before).norm() / before.norm(),
        "lambda_min": torch.linalg.eigvalsh(after)[0],
        "lambda_max": torch.linalg.eigvalsh(after)[-1],
        "loss": (net(x).detach() - y).square().mean(),
        "predicted_loss": (linear - y).square().mean(),
    }
    assert {key: last[key] for key in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}
    )


def test_a_linear_model_does_not_drift_and_is_left_alone():
    line = nn.Linear(1, 1)
    weight = line.weight.detach().clone()
    with torch.inference_mode():
        runs = studies.drift(X, Y, model=line, steps=30, seeds=1).runs
    assert all(row["kernel_change"] == 0 for row in runs) and torch.equal(line.weight, weight)
    assert [row["loss"] for row in runs] == pytest.approx([row["predicted_loss"] for row in runs])
    assert "diverged" in studies.drift(X, Y, model=line, learning_rate=9, seeds=1).notes[0]


def test_a_users_factory_is_swept_by_width_and_s():
    state = torch.get_rng_state()
    options = {"model": Fourier, "samples": 5, "ratio": [2, 8], "input_dim": 3, "seeds": 1}
    for row in studies.scaling(**options).runs:
        assert 0 < row["lower_bound"] < row["lambda_min"] < row["upper_bound"]
    assert [row["units"] for row in studies.assumptions(**options).runs] == [
        8,
        10,
        None,
        8,
        40,
        None,
    ]
    runs = studies.frequency(X, Y, model=Fourier, s=[0.1, 9], seeds=1).runs
    assert runs[1]["predicted_error"] < runs[0]["predicted_error"] / 10
    assert torch.equal(torch.get_rng_state(), state)


class Awkward(nn.Module):
    """Its output starts at zero, and it holds tensors in the ways that `to` and `deepcopy` miss."""

    def __init__(self, input_dim, gain=3):
        super().__init__()
        self.first = nn.utils.weight_norm(nn.Linear(input_dim, 5))
        self.last = nn.Linear(5, 1, bias=False, dtype=torch.cfloat)
        self.mixes, self.gain = {"a": [torch.eye(input_dim)]}, gain
        nn.init.zeros_(self.last.weight)

    def forward(self, x):
        self.kept = self.first(x @ self.mixes["a"][0])
        return self.last(torch.exp(1j * self.gain * self.kept)).real.squeeze()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_awkward_model_and_a_change_that_its_output_hides():
    cache, options = {}, {"samples": 4, "steps": 1, "seeds": 1}
    for gain in (3, 4):
        model = lambda input_dim, gain=gain: Awkward(input_dim, gain)  # noqa: E731
        assert studies.memorization(model=model, cache=cache, **options).fit.residual < 1e-6
    assert len(cache) == 2


def test_a_cache_serves_only_the_same_run():
    cache, options = {}, {"widths": [4], "steps": 2, "seeds": 1, "activations": "cos"}
    first = studies.drift(X[:3], Y[:3], **options, cache=cache)
    next(iter(cache.values()))[0]["loss"] = "kept"
    assert studies.drift(X[:3], Y[:3], **options, cache=cache).runs[0]["loss"] == "kept"
    assert first.runs[0]["loss"] != "kept"
    for count, change in enumerate(
        ({"steps": 3}, {"s": 2}, {"init": "he"}, {"learning_rate": 1e-9}), 2
    ):
        studies.drift(X[:3], Y[:3], **options | change, cache=cache)
        assert len(cache) == count
    studies.drift(X[:3], -Y[:3], **options, cache=cache)
    assert len(cache) == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: studies.scaling(samples=[4, 8], ratio=[1, 2]), "sweep one thing"),
        (lambda: studies.scaling(wide_layer=3), "wide_layer must be from 1 to 2"),
        (lambda: studies.scaling(X, samples=61), "only 60 points"),
        (lambda: studies.scaling("grid", input_dim=400), "needs 2\\^400"),
        (lambda: studies.scaling(samples=10**7), "needs .* TB"),
        (lambda: studies.scaling(samples=[]), "empty"),
        (lambda: studies.scaling(activations=["cos", "swish"]), "activation must be one of"),
        (lambda: studies.scaling(model=nn.Linear(1, 1)), "def make\\(width\\)"),
        (lambda: studies.scaling(device="nowhere"), "cannot work"),
        (lambda: studies.frequency(X, torch.ones(60)), "constant"),
        (lambda: studies.frequency(X, Y, model=lambda s: nn.Linear(1, 1)), "s makes no difference"),
        (lambda: studies.scaling(ratio=1e308), "needs"),
        (lambda: studies.frequency(X, Y[1:]), "60 rows and y has 59"),
        (lambda: studies.frequency(X, Y, held_out=1), "below 1"),
        (lambda: studies.drift(X, Y, model=nn.Linear(1, 3)), "3 outputs"),
        (lambda: studies.drift(X, Y, model=nn.Linear(2, 1)), "fails on float64 points of shape"),
        (lambda: studies.memorization(model=lambda: 3), "must return an nn.Module"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ntkit.NTKError, match=message):
        call()
