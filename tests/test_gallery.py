"""Runs each example of docs/gallery.md, and checks what its picture shows."""

import re
import runpy

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from PIL import Image

import oracle
from tools import ROOT

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "docs/examples"
SECTIONS = (ROOT / "docs/gallery.md").read_text("utf-8").split("\n## ")[1:]


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Runs a script as a user would, and gives its variables."""

    def run(name):
        names = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        with Image.open(f"{name}.png") as drawn, Image.open(EXAMPLES / f"{name}.png") as shown:
            assert drawn.size == shown.size
        return names

    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    yield run
    pyplot.close("all")


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0])
def test_each_section_quotes_its_script_and_has_a_small_picture(section):
    (name,) = re.findall(r"\(examples/(\w+)\.png\)", section)
    (quoted,) = re.findall(r"```text\n(.*?)```", section, re.DOTALL)
    lines = (EXAMPLES / f"{name}.py").read_text("utf-8").splitlines()
    assert set(quoted.splitlines()) <= {line.strip() for line in lines}
    assert (EXAMPLES / f"{name}.png").stat().st_size < 100_000
    assert f"test_{name}" in globals()


def test_siren_spectrum(example):
    names = example("siren_spectrum")
    before, after = names["before"], names["after"]
    assert (after.lower[500:] > 100 * before.upper[500:]).all()
    assert after.effective_rank().lower > 3 * before.effective_rank().upper
    assert after.energy[:3].sum() > 0.7 > 0.55 > before.energy[:3].sum()


def test_image_decay(example):
    names = example("image_decay")
    low, high = names["spectra"].values()
    assert len(names["x"]) == 256 * 256
    for found in (low, high):
        assert found.route == "landmarks" and len(found.values) == 100
        assert (found.upper < 1.05 * found.lower).all() and found.energy.sum() > 0.8

    def reaching_four_fifths(found):
        return (found.values / found.values[0])[found.energy.cumsum(0) > 0.8][0]

    assert reaching_four_fifths(high) > 100 * reaching_four_fifths(low)


def test_pinn_weights(example):
    names = example("pinn_weights")
    (plain, plain_errors), (weighted, errors) = names["runs"].values()

    def imbalance(K):
        boundary, residual = K.diagonal().tensor_split([len(names["edge"])])
        return float(residual.mean() / boundary.mean())

    assert imbalance(plain) > 100 and imbalance(weighted) == pytest.approx(1, rel=1e-4)
    assert errors[400] < 0.02 and errors[400] < plain_errors[400] / 10


def test_gauss_newton(example):
    errors = example("gauss_newton")["errors"]
    newton, adam = errors["Gauss-Newton"], errors["Adam"]
    assert (np.diff(np.maximum(newton, 1e-14)) <= 0).all()
    assert newton[4] < 1e-3 and newton[-1] < 1e-12 and 1e-5 < adam[-1] < 0.01


def test_from_tutorial(example):
    names = example("from_tutorial")
    assert names["contracted"].dtype == torch.float64 and names["contracted"].abs().max() > 1
    oracle.assert_close(names["direct"], names["contracted"], 1e-14)
    oracle.assert_close(names["imported"], names["contracted"], 1e-14)
