import json
import shelve

import numpy as np
import pytest
import torch

import ntkit
import oracle
from ntkit import studies
from ntkit.plots.paper import paper_figure
from ntkit.studies import _paper, published


@pytest.fixture
def miniature(monkeypatch):
    """Shrinks every point's data and network, so that plain autograd can check all of them."""

    def shrunk(part):
        for point in published.points_of(part):
            layers = tuple(width // 50 + 2 for width in point.layers)
            yield point._replace(n=point.n // 200 + 1, layers=layers)

    monkeypatch.setattr(_paper, "points_of", shrunk)
    return [point for part in published.PARTS for point in shrunk(part)]


def network(point, seed):
    widths = [*point.layers, 1]
    return ntkit.MLP(widths, point.activation, point.s, "he", False, seed, torch.float64)


def lipschitz_by_autograd(point, seed):
    net, act = network(point, seed), getattr(torch, point.activation)

    def third_layer(h):
        for layer in net.layers[:3]:
            h = act(point.s * layer(h))
        return h

    jacobians = torch.func.vmap(torch.func.jacrev(third_layer))(_paper.draw(point, seed))
    return float(torch.linalg.matrix_norm(jacobians.detach(), 2).max())


def test_every_run_matches_autograd_and_is_drawn(miniature):
    study = studies.paper(seeds=1, seed=4)
    for point, run in zip(miniature, study.runs, strict=True):
        if point.part == "lipschitz":
            wanted = lipschitz_by_autograd(point, 4)
        else:
            kernel = oracle.kernel(network(point, 4), _paper.draw(point, 4))
            wanted = float(torch.linalg.eigvalsh(kernel)[0])
        assert run["value"] == pytest.approx(wanted) and run["published"] == point.published
    assert json.loads(json.dumps(study.summary))["points"][0]["published"] == 36412

    panels = paper_figure(study, None).axes
    drawn = {float(y) for axes in panels for line in axes.lines for y in line.get_ydata()}
    assert len(panels) == 6 and {point.published for point in miniature} <= drawn


def test_the_summary_has_each_points_spread_and_the_published_slopes(miniature):
    study = studies.paper(parts=["15N", "8N"])
    values = [run["value"] for run in study.runs[:: len(study.summary["points"])]]
    point = study.summary["points"][0]
    assert (point["least"], point["most"]) == (min(values), max(values)) and len(set(values)) == 3
    assert point["ratio"] == pytest.approx(np.mean(values) / 36412)
    slopes = [series["published_exponent"]["value"] for series in study.summary["series"]]
    assert slopes == pytest.approx([0.64, 0.64, 0.80, 0.44, 0.44, 0.63], abs=0.005)


def test_a_finished_run_is_not_measured_again(miniature, monkeypatch, tmp_path):
    shares = []
    with shelve.open(str(tmp_path / "runs")) as cache:
        first = studies.paper(parts="8N", seeds=1, cache=cache, progress=shares.append)
        assert len(cache) == len(first.runs) == 15 and shares == sorted(shares) and shares[-1] == 1
        monkeypatch.setattr(_paper, "_measure", pytest.fail)
        again = studies.paper(parts=["8N", "15N"], max_width=6000, seeds=1, cache=cache)
    assert again.runs == [run for run in first.runs if run["width"] <= 6000]
    assert "max_width leaves no point of 15N." in again.notes


@pytest.mark.parametrize(
    ("data", "mean", "square"),
    [
        ("gaussian", 0, 1),
        ("sphere", 0, 1),
        ("cube", 0, 1 / 3),
        ("positive cube", 1 / 2, 1 / 3),
        ("unit-variance cube", 0, 1),
        ("unit sphere", 0, 1 / 400),
    ],
)
def test_each_reading_of_the_data_has_its_moments(data, mean, square):
    x = _paper.draw(next(p for p in published.points_of("data") if p.data == data), 0)
    assert x.shape == (500, 400) and float(x.mean()) == pytest.approx(mean, abs=0.01)
    assert float(x.square().mean()) == pytest.approx(square, rel=0.02)
    assert (float(x.norm(dim=1).std()) < 1e-12) == data.endswith("sphere")


def test_a_real_point_is_the_run_that_scaling_makes():
    (run,) = studies.paper(parts="relu", max_width=3200, seeds=1).runs[:1]
    (same,) = studies.scaling(samples=400, activations="relu", seeds=1).runs
    assert run["value"] == pytest.approx(same["lambda_min"])
    # The published mean of 50 trials has a standard deviation of about 8%.
    assert run["value"] == pytest.approx(run["published"], rel=0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": "9N"}, "each of parts must be one of '8N'"),
        ({"parts": []}, "each of parts must be one of"),
        ({"parts": 1}, "not 1"),
        ({"parts": "8N", "max_width": 100}, "the narrowest point of these parts has 4,000 units"),
        ({"max_width": 0}, "max_width must be at least 1"),
        ({"seeds": 0}, "seeds must be"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ntkit.NTKError, match=message):
        studies.paper(**options)


@pytest.mark.parametrize(("part", "source"), [("relu", "2012.11654"), ("8N", "2402.04783")])
def test_the_figure_credits_the_paper_that_its_points_are_from(miniature, part, source):
    figure = paper_figure(studies.paper(parts=part, seeds=1), None)
    assert source in figure.texts[0].get_text()
