import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import ntkit
import oracle

SMALL = ["--size", "6", "--widths", "16,16"]


@pytest.fixture
def spectrum(command):
    return lambda *arguments: command("spectrum", *SMALL, *arguments)


def test_json_and_files_match_autograd(tmp_path):
    flags = [*SMALL, "--activation", "sin", "--s", "12", "--init", "lecun", "--seed", "4"]
    command = [
        sys.executable,
        "-m",
        "ntkit",
        "spectrum",
        *flags,
        "--out",
        tmp_path / "a/b",
        "--json",
    ]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)

    net = ntkit.MLP([2, 16, 16, 1], "sin", 12, "lecun", seed=4, dtype=torch.float64)
    expected = np.linalg.eigvalsh(oracle.kernel(net, ntkit.grid(6, 6, dtype=torch.float64)).numpy())
    oracle.assert_close(np.load(tmp_path / "a/b/eigenvalues.npy"), expected)
    smallest = report["lambda_min"]
    assert smallest["resolved"]
    assert smallest["lower"] < expected[0] < smallest["upper"]
    numbers = [report["n"], report["lambda_max"], smallest["value"], report["trace"]]
    assert numbers == pytest.approx([36, expected[-1], expected[0], expected.sum()], rel=1e-9)
    assert report["condition_number"]["value"] == pytest.approx(expected[-1] / expected[0])
    assert report["backend"] == f"cpu ({ntkit.backends()['cpu'].isa})"
    assert report["seconds"] > 0
    with Image.open(tmp_path / "a/b/spectrum.png") as figure:
        assert np.asarray(figure).std() > 10


@pytest.mark.slow
def test_below_the_floor_no_value_is_given(spectrum):
    report = json.loads(spectrum("--s", "0.01", "--json")[1])
    assert report["lambda_min"]["value"] is report["condition_number"]["upper"] is None
    assert not report["lambda_min"]["resolved"]
    assert report["lambda_min"]["lower"] == 0 < report["lambda_min"]["upper"]
    assert "below the rounding floor" in spectrum("--s", "0.01", "--dtype", "float32")[1]


def test_zero_by_rank(spectrum):
    _, out, _ = spectrum("--widths", "3", "--activation", "relu")
    assert "0, because there are more points (36) than parameters (13)" in out


@pytest.mark.parametrize("size", ["1", "2"])
def test_a_flat_oblong_picture_with_an_awkward_name(spectrum, tmp_path, size):
    Image.new("RGB", (9, 5), "teal").save(tmp_path / r"$\bad{$ 猫.png")
    status, out, err = spectrum(r"$\bad{$ 猫.png", "--size", size)
    assert status == 0
    assert all(label in out for label in ("λ_max", "λ_min", "condition number", "cpu (", "time"))
    assert "central square of the 9 × 5 picture" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png"], "No such file"),
        (["--size", "0"], "positive integer"),
        (["--size", "20000"], "needs 400 GB"),
        (["--top", "37"], "more than the 36 points"),
        (["--values", "37"], "--values 37 is more than the 36 points"),
        (["--memory", "lots"], "such as 500M"),
        (["--widths", "8,,8"], "such as 256,256,256"),
        (["--activation", "swish"], "activation must be one of"),
        (["--init", "xavier"], "init must be one of"),
        (["--s", "nan"], "s must be positive"),
        (["--out", "taken"], "it is a file"),
        (["--out", "taken/inside"], "cannot write to"),
        (["--wid", "8"], "unrecognized"),
    ],
)
def test_a_users_error_is_one_line_and_leaves_nothing(spectrum, tmp_path, arguments, message):
    (tmp_path / "taken").write_text("mine")
    status, out, err = spectrum(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


@pytest.mark.slow
def test_a_kernel_too_large_to_diagonalise(spectrum, tmp_path):
    flags = ["--size", "30", "--top", "3", "--dtype", "float64", "--json"]
    whole = json.loads(spectrum(*flags)[1])
    status, out, err = spectrum(*flags, "--memory", "4M")
    report = json.loads(out)
    assert (status, report["matrix_free"], whole["matrix_free"]) == (0, True, False)
    assert report["top"] == pytest.approx(whole["top"]) and len(report["top"]) == 3
    assert np.load(tmp_path / "ntkit-spectrum/eigenvalues.npy")[::-1].tolist() == report["top"]
    assert (report["n"], report["trace"]) == (900, pytest.approx(whole["trace"]))
    assert report["lambda_min"] == whole["lambda_min"] and report["lambda_min"]["value"] == 0
    assert "largest eigenvalues" in err and report["route"] == "parameters"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_curves_from_landmarks_are_those_of_the_whole_spectrum(spectrum, tmp_path, dtype):
    flags = ["--size", "32", "--widths", "40,40", "--s", "6", "--json"]
    whole = json.loads(spectrum(*flags, "--out", "whole")[1])
    report = json.loads(spectrum(*flags, "--dtype", dtype, "--values", "30", "--memory", "8M")[1])
    assert (report["route"], report["values"], report["matrix_free"]) == ("landmarks", 30, True)
    assert (whole["route"], whole["values"]) == ("dense", 1024)
    assert report["top"] == pytest.approx(whole["top"], rel=1e-5 if dtype == "float32" else 1e-12)
    ours, exact = (np.load(tmp_path / own["files"]["curves"]) for own in (report, whole))
    values, slack = exact["values"][:30], 1e-5 * (dtype == "float32")  # The weights are rounded.
    assert (ours["lower"] <= (1 + slack) * values).all()
    assert ((1 - slack) * values <= ours["upper"]).all() and (ours["upper"] < 1.011 * values).all()
    assert ours["energy"].cumsum() == pytest.approx(exact["energy"][:30].cumsum(), abs=0.01)


def test_heavy_libraries_load_only_when_used():
    script = """
import sys, ntkit.cli
assert "torch" not in sys.modules
import torch
before = set(sys.modules)
ntkit.eigenvalues(ntkit.Kernel(ntkit.MLP([1, 4, 1]), ntkit.grid(3)))
print(sorted({"scipy", "PIL", "matplotlib", "tqdm"} & (set(sys.modules) - before)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_a_kernel_that_is_all_noise_says_so(spectrum):
    _, out, _ = spectrum("--s", "1e8", "--init", "unit", "--dtype", "float32")
    assert out.count("below the rounding floor") == 2
    assert "at least 1\n" in out
