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
    for dtype in ("float32", "float64"):
        rows = {row["shape"]: row for row in report["rows"] if row["dtype"] == dtype}
        judged = {name for name, row in rows.items() if row.get("target")}
        assert rows["N = 3"]["status"] == "RuntimeError: out of memory"
        assert {name for name in judged if "N = 2" in name} == {"N = 2: speedup_over_blocked"}
        assert {"N = 4: speedup", "N = 4: speedup_over_blocked"} <= judged
