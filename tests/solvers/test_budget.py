"""The solvers' measured peak memory, against the budget."""

import sys
from pathlib import Path

import pytest
import torch

import ntkit
from ntkit.memory import return_freed_memory
from oracle import assert_close, points
from tools import ROOT, run

BUDGET = 30e6
NET = ntkit.MLP([2, 48, 48, 1], "sin", dtype=torch.float64)


def grown_by(call):
    """Return the bytes by which the call raises the resident peak."""

    def read(key):
        return 1024 * int(Path("/proc/self/status").read_text().split(key)[1].split()[0])

    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS:")
    call()
    return read("VmHWM:") - before


def predict(rows, tests=5, **options):
    return ntkit.predict(NET, points(rows, 2), points(rows), points(tests, 2, seed=1), **options)


def solve(rows, columns):
    return ntkit.solve(ntkit.Kernel(NET, points(rows, 2)), points(rows, columns), ridge=100.0)


def narrow_kernel(width, rows):
    return ntkit.Kernel(ntkit.MLP([2, width, width, 1], dtype=torch.float64), points(rows, 2))


CALLS = {
    "the largest prediction": lambda: predict(860, ridge=1e-3),
    "many test points": lambda: predict(500, 30_000, ridge=1.0),
    "many times": lambda: predict(300, steps=list(range(1000)), learning_rate=1e-4),
    "the largest factorisation": lambda: solve(1750, 1),
    "many systems": lambda: solve(1500, 100),
    "a prediction by iteration": lambda: predict(2400, 5000, ridge=100.0),
    "the parameters' eigenvalues": lambda: ntkit.eigenvalues(narrow_kernel(32, 5000)),
    "the parameters' factorisation": lambda: ntkit.solve(
        narrow_kernel(35, 5000), points(5000), ridge=1.0
    ),
    "the parameters' modes": lambda: ntkit.predict(
        ntkit.MLP([2, 24, 24, 1]), points(9000, 2), points(9000), points(9000, 2), ridge=1.0
    ),
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_peaks_stay_within_the_budget():
    """They are measured in a new process, as the heap that other tests leave behind adds noise."""
    script = f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    peaks = dict(zip(CALLS, run(sys.executable, "-c", script, cwd=ROOT / "tests"), strict=True))
    assert {name: peak for name, peak in peaks.items() if int(peak) >= 1.25 * BUDGET} == {}


def print_peaks():
    torch.set_num_threads(1)
    with ntkit.memory_budget(BUDGET):
        for call in CALLS.values():
            call()  # Libraries take buffers of their own on first use.
            print(grown_by(call))


def test_what_cannot_fit_is_refused_with_its_size_and_a_way_out():
    x = points(2000, 2)
    with ntkit.memory_budget(BUDGET):
        with pytest.raises(MemoryError, match=r"take 128 MB.*budget is 30 MB.*steps=None"):
            predict(2000, steps=3, learning_rate=1e-3)
        with pytest.raises(
            MemoryError, match=r"needs 64 MB, and the memory budget is 30 MB.*spectrum"
        ):
            ntkit.eigenvalues(ntkit.Kernel(NET, x))


def test_a_tight_budget_changes_no_result():
    options = {"steps": [0, 1, 5, 70], "learning_rate": 1e-3}
    expected = *predict(40, 90, **options), solve(60, 9).solution
    with ntkit.memory_budget(2e5):
        found = *predict(40, 90, **options), solve(60, 9).solution
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, 1e-10)


if __name__ == "__main__":
    print_peaks()
