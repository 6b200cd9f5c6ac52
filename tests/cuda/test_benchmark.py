"""benchmarks/gpu.py on the emulator, whose times mean nothing."""

import json
import runpy
import sys

import pytest

from ntkit.bench import plain
from tools import ROOT


def test_a_failure_at_one_size_keeps_the_others_figures(emulate, monkeypatch, capsys):
    def blocked(net, x, *rest, real=plain.blocked):
        if len(x) == 3:
            raise RuntimeError("out of memory")
        return real(net, x, *rest)

    emulate(75, multiprocessors=1)
    monkeypatch.setattr(plain, "blocked", blocked)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--samples", "4", "3", "2", "--rounds=1"])
    with pytest.raises(SystemExit, match="float32 at N = 3"):
        runpy.run_path(str(ROOT / "benchmarks/gpu.py"), run_name="__main__")
    report = json.loads(capsys.readouterr().out)
    for figures in (report["float32"], report["float64"]):
        assert figures["3"] == {"error": "RuntimeError: out of memory"}
        assert set(figures["2"]["targets"]) == {"speedup_over_blocked"}
        assert {"speedup", "speedup_over_blocked"} <= set(figures["4"]["targets"])
