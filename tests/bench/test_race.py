import math
import sys

import pytest
import torch

from ntkit.bench import meters, race
from ntkit.bench.shapes import Shape

CPU = torch.device("cpu")


@pytest.fixture
def problem():
    return race.Problem.of(Shape((2, 16, 16, 2), 60), torch.float32, CPU)


def rows_of(problem, **rivals):
    ours = race.local_contenders(problem)[race.OURS]
    field = {race.OURS: ours} | {
        name: race.Local(lambda change=change: change(ours()), CPU, 0)
        for name, change in rivals.items()
    }
    return {row.method: row.record() for row in race.race("small", problem, field, 1)}


def test_a_wrong_rival_is_never_timed(problem):
    rows = rows_of(
        problem, scaled=lambda k: k * 1.001, nan=lambda k: k * math.nan, same=torch.clone
    )
    assert [row["status"] for row in rows.values()] == [None, race.DISAGREES, race.DISAGREES, None]
    assert [row["seconds"] is None for row in rows.values()] == [False, True, True, False]
    assert rows["scaled"]["error"] == pytest.approx(1e-3, rel=0.05)


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError, None])
def test_running_out_of_memory_is_recorded(problem, error):
    def fail(_):
        if error is None:  # As torch's CPU allocator says it.
            torch.empty(2**60, dtype=torch.uint8)
        raise error

    row = rows_of(problem, greedy=fail)["greedy"]
    assert (row["status"], row["seconds"]) == (race.OUT_OF_MEMORY, None)


def test_a_rival_that_fails_while_it_is_timed_leaves_the_others_their_figures(problem):
    spare = [None]

    def once(kernel):
        if not spare:
            raise MemoryError
        spare.pop()
        return kernel

    ours, rival = rows_of(problem, rival=once).values()
    assert ours["seconds"] > 0 and rival["error"] < 1e-5
    assert (rival["status"], rival["seconds"]) == (race.OUT_OF_MEMORY, None)


def test_a_rival_that_cannot_fit_is_not_started():
    with pytest.raises(race.Excused, match="out of memory"):
        race.Local(pytest.fail, CPU, 2**60).trial(torch.arange(1), torch.arange(1))


def test_calls_take_turns_and_may_time_themselves():
    order, times = [], iter([9.0, 1.0, 2.0])
    calls = {"a": lambda: order.append("a"), "b": lambda: order.append("b") or next(times)}
    assert meters.median_seconds(calls, 3, rest=0)["b"] == 2.0
    assert [sorted(order[i : i + 2]) for i in (0, 2, 4)] == [["a", "b"]] * 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_counts_what_a_call_frees_again():
    torch.ones(2**26).sum()  # An earlier, higher peak must not count.
    total, peak = meters.with_peak(lambda: torch.ones(2**24).sum(), CPU)
    assert total == 2**24 and 0.9 < peak / 2**26 < 1.5
