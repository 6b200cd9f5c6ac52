import json

import pytest
from PIL import Image

from ntkit.bench import plain

SMALL = ("--samples", "40", "--rounds", "1", "--device", "cpu")


@pytest.mark.slow
def test_it_reports_every_method(command, tmp_path):
    status, out, _ = command("bench", "--shapes", "deep,matrix", *SMALL, "--json")
    report = json.loads(out)
    assert status == 0 and report == json.loads((tmp_path / report["files"]["report"]).read_text())
    assert len({(row["shape"], row["dtype"], row["method"]) for row in report["rows"]}) == 12
    assert set(report) == {"machine", "shapes", "rows", "files"}
    for row in report["rows"]:
        assert list(row) == [
            *("shape", "dtype", "method", "seconds", "peak_bytes", "error", "share_of_gemm"),
            *("status", "operations", "bytes", "gemm_rate"),
        ]
        assert row["status"] is None and row["error"] < (1e-4 if "32" in row["dtype"] else 1e-13)
        rate = row["operations"] / row["seconds"]
        assert row["share_of_gemm"] == pytest.approx(rate / row["gemm_rate"])
    with Image.open(tmp_path / report["files"]["figure"]) as figure:
        assert figure.width > 1000


def test_a_disagreement_fails_the_command(command, monkeypatch):
    blocked = plain.blocked
    monkeypatch.setattr(plain, "blocked", lambda *arguments: blocked(*arguments) * 1.01)
    status, out, _ = command("bench", "--shapes", "main-256", "--dtype", "float32", *SMALL)
    assert status == 1
    assert ["disagrees" in line for line in out.splitlines()[2:5]] == [False, True, False]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("--shapes", "huge"), "some of main-256"), (("--samples", "9000000"), "Lower --samples")],
)
def test_bad_flags(command, flags, cause):
    status, _, error = command("bench", *flags)
    assert status == 2 and cause in error
