"""`make gpu-check`, rehearsed."""

import importlib.util
import json
import sys

import pytest

from ntkit.backend.cuda import gpu
from tools import ROOT, lacking, run

pytestmark = pytest.mark.slow


@pytest.fixture
def check():
    spec = importlib.util.spec_from_file_location("gpu_check", ROOT / "benchmarks/gpu_check.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_the_whole_command_on_the_emulator(tmp_path, check):
    try:
        gpu.extension()
    except gpu.Unusable:
        lacking("nvcc")
    out = tmp_path / "report.json"
    run("make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--rehearse --out {out}", cwd=ROOT)
    report = json.loads(out.read_text())
    assert report["passed"] and report["rehearsal"] and report["card"] == "emulator"
    assert report["kernel_sources_sha256"] == check.sources_hash()
    assert list(report["steps"]) == [step.name for step in check.plan(tmp_path, rehearse=False)]
    # That is the new offline build, and not the one that these tests run on.
    assert report["steps"]["doctor"]["result"]["cuda_build"].endswith("for sm_90 and PTX")
    listed = report["steps"]["benchmark"]["result"]["rows"]
    rows = {(row["shape"], row["dtype"], row["method"]): row for row in listed}
    for figure in ("speedup", "speedup_over_blocked", "useful_tflops"):
        assert rows[f"N = 40: {figure}", "float64", "ntkit"]["missed"]
    assert 0 < rows["N = 40: error_over_plain", "float32", "ntkit"]["figure"] < 2
    for method in ("f64-m8n8k4", "plain", "blocked 40"):
        assert rows["N = 40", "float64", method]["seconds"] > 0


def test_a_step_that_fails_or_hangs_costs_only_itself(tmp_path, check, monkeypatch):
    def step(name, code, seconds=60):
        return check.Step(name, seconds, [sys.executable, "-c", code])

    steps = [
        step("fails", "raise SystemExit('why')"),
        step("hangs", "import time; time.sleep(600)", 0.3),
        check.Step("missing", 60, [str(tmp_path / "missing")]),
        step("passes", "pass"),
    ]
    out = tmp_path / "report.json"
    assert not check.run_all(steps, {}, {}, out)
    done = json.loads(out.read_text())["steps"]
    assert [one["outcome"] for one in done.values()] == ["failed", "timed out", "failed", "passed"]
    assert done["fails"]["output"] == "why\n"

    monkeypatch.setattr(check, "DEADLINE", 0.3)
    assert not check.run_all([steps[1]._replace(seconds=600), steps[3]], {}, {}, out)
    done = json.loads(out.read_text())["steps"]
    assert [one["outcome"] for one in done.values()] == ["timed out", "not run: out of time"]
