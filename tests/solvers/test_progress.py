"""Every solver reports its progress, and can be stopped between two reports."""

import pytest
import torch

import ntkit
from oracle import points

X, Y = points(600, 2), points(600, seed=1)
WIDE, NARROW = (ntkit.MLP([2, w, w, 1], "sin", dtype=torch.float64) for w in (32, 8))


def within(budget, call):
    def limited(**options):
        with ntkit.memory_budget(budget):
            return call(**options)

    return limited


def of(solver, net, *arguments, **settings):
    return lambda **options: solver(ntkit.Kernel(net, X), *arguments, **settings, **options)


def predict(net, **settings):
    return lambda **options: ntkit.predict(net, X, Y, X[:5], **settings, **options)


CALLS = {
    "eigenvalues": of(ntkit.eigenvalues, WIDE),
    "eigenvalues by parameters": of(ntkit.eigenvalues, NARROW),
    "min_eigenvalue": of(ntkit.min_eigenvalue, WIDE),
    "min_eigenvalue loosely": of(ntkit.min_eigenvalue, WIDE, tolerance=0.1),
    "condition_number": of(ntkit.condition_number, WIDE),
    "solve": of(ntkit.solve, WIDE, Y, ridge=1.0),
    "solve by parameters": of(ntkit.solve, NARROW, Y, ridge=1.0),
    "solve by iteration": within(2.5e6, of(ntkit.solve, WIDE, Y, ridge=10.0)),
    "predict": predict(WIDE, ridge=1.0),
    "predict by parameters": predict(NARROW, steps=[1, 5], learning_rate=1e-4),
    "predict by iteration": within(3e6, predict(WIDE, ridge=10.0)),
}


@pytest.mark.parametrize("name", CALLS)
def test_progress_rises_to_one_and_an_interrupt_gets_through(name, capsys):
    heard = []
    CALLS[name](progress=heard.append)
    assert heard == sorted(heard) and heard[0] >= 0 and heard[-1] == 1 and len(set(heard)) > 2

    def interrupt(done):
        if 0 < done < 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        CALLS[name](progress=interrupt)
    with pytest.raises(ntkit.NTKError, match=f"{name.split()[0]}: progress must be"):
        CALLS[name](progress="yes")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("name", ["eigenvalues", "min_eigenvalue", "solve", "predict"])
def test_there_is_one_bar_or_none_on_a_terminal(name, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("ntkit.progress._QUIET_SECONDS", 0)
    CALLS[name](progress=False)
    assert capsys.readouterr().err == ""
    CALLS[name](progress=True)
    shown = capsys.readouterr().err
    assert f"{name} 100%" in shown and "ntk " not in shown
