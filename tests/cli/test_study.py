import csv
import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ntkit
from ntkit.cli.study import STUDIES
from ntkit.io import images
from ntkit.studies import _scaling
from tools import ROOT

SMALL = {
    "paper": "--parts lipschitz --max-width 64 --seeds 1",
    "scaling": "--samples 4 8,16 --input-dim 20 --widths 8 --seeds 2",
    "assumptions": "--samples 6 --ratio 2,4,8 --data sphere --widths 8 --seeds 2 --no-bias",
    "memorization": "--samples 5,90 --widths 6 --steps 5 --seeds 1 --activation sin",
    "frequency": "--size 8 --widths 16 --s 1,10 --train --steps 5 --seeds 2",
    "drift": "--size 4 --widths 16 --steps 9 --checkpoints 3 --seeds 1",
}


def runs(name):
    with Path(f"out/{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_each_study_writes_its_files(command, name):
    status, out, err = command("study", name, *SMALL[name].split(), "--out", "out", "--json")
    report = json.loads(out, parse_constant=pytest.fail)
    assert status == 0 and "100%" in err
    assert report == json.loads(Path(f"out/{name}.json").read_text())
    assert report["versions"]["ntkit"] == ntkit.__version__
    assert sorted({int(row["seed"]) for row in runs(name)}) == report["seeds"]
    with Image.open(report["files"]["figure"]) as figure:
        assert np.asarray(figure).std() > 10
    assert Path(report["files"]["figure_pdf"]).read_bytes().startswith(b"%PDF")

    first = runs(name)
    _, out, err = command("study", name, *SMALL[name].split(), "--out", "out")
    assert runs(name) == first and "read back" in err and "wrote out" in out

    if name == "scaling":
        own = [row for row in first if row["activation"] == "cos"]
        x, y = (np.log([float(row[key]) for row in own]) for key in ("width", "lambda_min"))
        fit = report["exponents"]["cos"]
        assert fit["lower"] < fit["value"] == pytest.approx(np.polyfit(x, y, 1)[0])
    if name == "memorization":
        stored = torch.load(report["files"]["network"], weights_only=True)
        wide = ntkit.MLP([8, 12, 1], "sin", dtype=torch.float64)
        wide.load_state_dict(stored["state_dict"])
        assert torch.allclose(wide(stored["x"]), stored["y"], atol=1e-4)


@pytest.mark.slow
def test_an_interrupted_sweep_resumes(command, monkeypatch):
    flags, measure, calls = ["study", "scaling", *SMALL["scaling"].split()], _scaling._measure, []

    def counted(run):
        calls.append(run)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return measure(run)

    monkeypatch.setattr(_scaling, "_measure", counted)
    with pytest.raises(KeyboardInterrupt):
        command(*flags, "--out", "out")
    journal = Path("out/.scaling.resume")
    assert list(Path("out").iterdir()) == [journal]
    journal.write_bytes(journal.read_bytes()[:-9])  # The fifth run was cut short.
    assert "4 finished runs" in command(*flags, "--out", "out")[2] and len(calls) == 6 + 8
    command(*flags, "--out", "whole")
    assert Path("whole/scaling.csv").read_bytes() == Path("out/scaling.csv").read_bytes()


class LumaWithoutFma:
    """A run's key covers the picture's last bits, which vary with the BLAS kernel that makes it
    grey. This rounds as the AVX2 machine that wrote the stored journals did."""

    __array_ufunc__, weights = None, images._LUMA

    def __rmatmul__(self, pixels):
        return sum(pixels[..., i] * weight for i, weight in enumerate(self.weights))


@pytest.mark.parametrize(
    ("words", "count"),
    [
        ("scaling --samples 4,8,16 --input-dim 20 --widths 8 --seeds 2", 12),
        ("assumptions --samples 6 --ratio 2,4 --data sphere --widths 8 --seeds 1", 4),
        ("memorization --samples 5 --widths 6 --steps 5 --seeds 1 --activation sin", 1),
        ("frequency --size 8 --widths 16 --s 1,10 --train --steps 5 --seeds 2", 4),
        ("frequency --size 8 --widths 16 --s 1,3,10 --seeds 2", 6),
        ("drift --size 4 --widths 16 --steps 9 --checkpoints 3 --seeds 1", 2),
    ],
)
def test_an_earlier_releases_journal_resumes_whole(command, monkeypatch, words, count):
    """Commit 92ab391 wrote these journals, when it ran these commands."""
    name, journal = words.split()[0], Path(f"out/.{words.split()[0]}.resume")
    monkeypatch.setattr("ntkit.cli.study_run.write_figure", lambda *_: None)  # It takes seconds.
    monkeypatch.setattr(images, "_LUMA", LumaWithoutFma())
    journal.parent.mkdir()
    journal.write_bytes((ROOT / f"tests/studies/journals_92ab391/{name}.resume").read_bytes())
    status, _, err = command("study", *words.split(), "--device", "cpu", "--out", "out")
    assert status == 0 and f"{count} finished runs" in err
    resumed, updated = runs(name), journal.read_bytes()
    command("study", *words.split(), "--device", "cpu", "--out", "out")
    assert journal.read_bytes() == updated and runs(name) == resumed
    if name == "scaling":  # Its rows gain a column that the old ones lack.
        assert all(float(row["predicted_lambda_min"]) > 0 for row in resumed)


def test_a_figure_with_nothing_to_draw(command):
    flags = "--data grid --no-bias --samples 4,9 --activation cos --widths 4 --seeds 1 --json"
    report = json.loads(command("study", "scaling", *flags.split())[1])
    assert report["exponents"]["cos"]["value"] is None and "zero" in report["notes"][0]


@pytest.mark.parametrize("name", STUDIES)
def test_the_help_gives_the_functions_defaults(name):
    parameters = inspect.signature(getattr(ntkit.studies, name)).parameters
    for flag, said in STUDIES[name][1].items():
        default = parameters[flag.replace("-", "_").replace("activation", "activations")].default
        if isinstance(default, bool):
            assert said == ("yes" if default else "no")
        elif default is not None:
            assert said == ",".join(map(str, default if isinstance(default, tuple) else [default]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("paper --parts 8N,9N", "each of parts must be one of"),
        ("paper t.csv", "unrecognized arguments"),
        ("scaling --samples 0", "positive integers"),
        ("scaling --data cube", "data must be one of"),
        ("scaling --wide-layer 5", "from 1 to 2"),
        ("scaling --columns x", "need an INPUT"),
        ("scaling --weights t.csv", "needs --model"),
        ("scaling t.csv --data grid", "not both"),
        ("scaling --out t.csv", "it is a file"),
        ("frequency t.csv", "with --target"),
        ("frequency --target z", "are for a table"),
        ("frequency a.mp3", "save it as WAV"),
        ("drift --steps 0", "steps must be at least 1"),
        ("drift drift.csv --target 2 --out .", "is the input"),
    ],
)
def test_a_users_error_is_one_line_and_leaves_nothing(command, tmp_path, arguments, message):
    for name in ("t.csv", "drift.csv"):
        Path(name).write_text("1,2\n3,4\n")
    status, out, err = command("study", *arguments.split())
    assert (status, out) == (2, "") and message in err.splitlines()[-1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["drift.csv", "t.csv"]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "taken"), [("", "at 512 × 384"), ("--size 8", "at 8 × 6")])
def test_points_are_drawn_from_a_large_picture(command, flags, taken):
    Image.new("L", (4000, 3000)).save("photo.png")
    words = f"study scaling photo.png --samples 4,8 --widths 4 --seeds 1 --json {flags}"
    status, out, _ = command(*words.split())
    assert status == 0 and json.loads(out)["settings"]["taken"].endswith(taken)
