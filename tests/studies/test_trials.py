import math

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
from ntkit import studies
from ntkit.studies.trials import Outcome, run_trial, search

X = ntkit.grid(60, dtype=torch.float64)
Y = torch.sin(9 * X) + (X > 0.3)
OPTIONS = {"widths": [24, 24], "seeds": 1, "s": [1, 3, 9, 27, 200], "steps": 100}


def searched(start, short, long, fitted=()):
    """Searches made-up errors at s = 1, 2, 4 and so on, and lists the trials that it asked for."""
    candidates, asked = [2**k for k in range(len(short))], []

    def trial(s, steps):
        asked.append((s, steps))
        error = {100: short, 500: long}[steps][candidates.index(s)]
        return Outcome(error, 0.0 if s in fitted else error)

    s, _ = search(candidates, start, 500, trial)
    assert len(set(asked)) == len(asked)
    return s, asked


def test_a_slow_learner_below_the_short_trials_best_gets_the_full_length():
    short, long = [0.8, 0.5, 0.3, 0.2, 0.25, 0.6], [0.5, 0.3, 0.1, 0.2, 0.25, 0.6]
    s, asked = searched(16, short, long, fitted=[8, 16])
    assert s == 4 and asked == [(16, 100), (8, 100), (4, 100), (4, 500)]


def test_the_short_trials_best_is_not_beaten_just_for_being_short():
    s, asked = searched(8, [0.8, 0.5, 0.3, 0.4], [0.5, 0.2, 0.1, 0.4])
    assert s == 4 and asked[-2:] == [(2, 500), (4, 500)]


def test_the_search_crosses_values_that_fail_to_train_and_can_go_up():
    errors = [0.3, 0.1, 1.02, math.inf, 1.0]
    assert searched(16, errors, errors)[0] == 2
    errors = [0.8, 0.6, 0.4, 0.2, 0.3, 0.5]
    s, asked = searched(2, errors, errors)
    assert s == 8 and (32, 100) not in asked


def test_a_trial_is_adams_own_run_and_stops_once_it_has_fitted():
    rest, test = torch.arange(0, 60, 4), torch.arange(2, 60, 4)
    net, twin = (ntkit.MLP([1, 32, 32, 1], s=20, dtype=torch.float64) for _ in range(2))
    result = run_trial(net, X, Y, rest, test, 400, 1e-3)
    assert result["steps"] < 400 and result["loss"] < result["error"] / 500
    optimiser = torch.optim.Adam(twin.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 400)
    for _ in range(result["steps"]):
        optimiser.zero_grad()
        nn.MSELoss()(twin(X[rest]), Y[rest]).backward()
        optimiser.step()
        schedule.step()
    assert result["error"] == pytest.approx(float((twin(X) - Y).detach()[test].square().mean()))


def test_trials_recommend_what_full_training_finds_and_resume():
    cache, shares = {}, []
    study = studies.frequency(X, Y, **OPTIONS, train=True, cache=cache, progress=shares.append)
    choice = study.summary["recommended"]["cos"]
    assert choice["trained_error"] <= 1.1 * choice["best_trained_error"]
    assert 0 < sum(run["trial_steps"] for run in study.runs) < 5 * 100
    assert shares == sorted(shares) and shares[-1] == 1

    stored = len(cache)
    again = studies.frequency(X, Y, **OPTIONS, train=True, cache=cache)
    np.testing.assert_equal(again.runs, study.runs)
    assert len(cache) == stored
    alone = studies.frequency(X, Y, **OPTIONS, trials=False).summary["recommended"]["cos"]
    assert alone["s"] == choice["kernel_s"] and "trial_error" not in alone


def test_trials_that_all_diverge_leave_the_kernels_choice():
    study = studies.frequency(X, Y, **OPTIONS | {"steps": 10}, learning_rate=1e200)
    choice = study.summary["recommended"]["cos"]
    assert choice["s"] == choice["kernel_s"] and "every trial diverged" in study.notes[0]


@pytest.mark.parametrize("schedule", [{"learning_rate": 100}, {"learning_rate": 1e-9}])
def test_trials_that_fail_on_a_learnable_signal_blame_the_schedule(schedule):
    (note,) = studies.frequency(X, Y, **OPTIONS | {"steps": 10}, **schedule).notes
    assert "no trial did much better" in note and "learning_rate" in note


def test_trials_that_fail_on_noise_do_not_blame_the_schedule():
    noise = np.random.default_rng(0).standard_normal(len(X))
    (note,) = studies.frequency(X, noise, **OPTIONS | {"steps": 10, "seeds": 3}).notes
    assert "no s predicts much better than the mean" in note
