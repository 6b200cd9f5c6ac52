import importlib
import json
import math
import re
import sys

import pytest
import torch

from ntkit.bench.report import OURS, Report, Row, table
from tools import ROOT

MACHINE = {"device": "a chip", "threads": 2, "backend": "torch"}


def cells(rows):
    return [re.split(r"  +", line) for line in table(rows).splitlines()]


@pytest.mark.parametrize(
    ("figure", "at_most", "missed"),
    [
        *((2, False, True), (3, False, False), (math.nan, False, True)),
        *((4, True, True), (3, True, False), (math.nan, True, True)),
    ],
)
def test_a_target_is_met_or_missed(figure, at_most, missed):
    row = Row("small", "float32", "MLP", figure=figure, target=3, at_most=at_most)
    assert row.record()["missed"] is missed
    assert cells([row])[0] == ["shape", "dtype", "method", "figure", "target"]
    assert cells([row])[1][3:] == [f"{figure:.2f}" + " (missed)" * missed, "≥≤"[at_most] + " 3"]


def test_times_are_shown_over_ours():
    rows = [
        Row("small", "float32", OURS, 0.5, 2000, 0.0, 0.9),
        Row("small", "float32", "slow", 2.0, 0, 1e-7, 0.25),
        Row("small", "float32", "greedy", status="out of memory"),
    ]
    assert [line[3:] for line in cells(rows)] == [
        ["seconds", "/ ntkit", "peak", "error", "of GEMM"],
        ["0.5", "1.00", "2.0 kB", "0e+00", "0.90"],
        ["2", "4.00", "0 bytes", "1e-07", "0.25"],
        ["-", "-", "-", "-", "out of memory"],
    ]
    assert table([]) == ""


def test_a_report_needs_no_file():
    report = Report(None, MACHINE, note=1)
    report.add([Row("small", "float32", OURS, details={"bytes": 8})])
    assert report.header == "a chip, 2 threads, torch"
    assert report.record()["note"] == 1 and report.record()["rows"][0]["bytes"] == 8


def test_an_interrupted_benchmark_keeps_its_rows(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    run, file = importlib.import_module("run"), tmp_path / "figures.json"

    def small(dtype):
        yield from run.judged("small", dtype, 1, {"MLP": 2.0, "function": 0.5}, {"rival": 1.0})
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "small", small)
    monkeypatch.setattr(sys, "argv", ["run.py", "--only", "small", "--json", str(file)])
    with pytest.raises(KeyboardInterrupt):
        run.main()
    report = json.loads(file.read_text())
    assert report["machine"]["threads"] == torch.get_num_threads()
    assert [(row["method"], row["missed"], row["raw"]) for row in report["rows"]] == [
        ("MLP", False, {"rival": 1.0}),
        ("function", True, {"rival": 1.0}),
    ]
