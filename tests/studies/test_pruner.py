import math
import sys

import optuna
import pytest
from optuna.pruners import MedianPruner, ThresholdPruner
from optuna.trial import TrialState
from studies.descent import objective, our_study, run

import stabsearch as ss

FALLING = [2 / (1 + step) for step in range(40)]


def pruned_after(values, pruner=None, every=1, **options):
    study = optuna.create_study(pruner=ss.DivergencePruner(pruner), **options)
    trial = study.ask()
    for count, value in enumerate(values, start=1):
        trial.report(value, count * every)
        if trial.should_prune():
            return count, study.trials[0].user_attrs.get("divergence")
    return None


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2, 1, math.nan, 1], (3, "the reported value is NaN")),
        ([-math.inf], (1, "the reported value is infinite")),
        ([2, 1, *[90] * 30], (22, "the loss rose from 1.5 to 90")),
        ([2, 1, 900, 300, 50, *FALLING], None),
        ([2.0] * 40, None),
    ],
    ids=["nan", "inf", "blow-up", "spike", "flat"],
)
def test_it_prunes_what_a_sweep_would(values, expected):
    assert pruned_after(values) == expected


def test_sparse_reports_stand_for_their_steps_and_one_spike_is_forgiven():
    assert pruned_after([2, 90, 90, 90, 90], every=50)[0] == 4
    assert pruned_after([2, 90, 1, 1, 1], every=50) is None


def test_a_score_that_soars_has_not_blown_up():
    assert pruned_after([1, *[500] * 30], direction="maximize") is None
    assert pruned_after([1, *[-500] * 30], direction="maximize")


def test_the_users_pruner_decides_the_rest():
    assert pruned_after([1, 2, 3, 4], ThresholdPruner(upper=2.5)) == (3, None)
    with pytest.raises(ss.StabsearchError, match="wraps an Optuna pruner"):
        ss.DivergencePruner("lr")


def test_a_run_that_blew_up_before_its_first_report_is_known_by_the_others():
    study = optuna.create_study(pruner=ss.DivergencePruner())

    def evaluated(trial):
        lr = trial.suggest_float("lr", 1e-6, 1)
        for step in range(50, 300, 50):
            trial.report(loss := {0.01: 20 / step, 1: 5e3, 1e-6: 5e3}[lr], step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return loss

    for lr in (0.01, 1, 1e-6):
        study.enqueue_trial({"lr": lr})
    study.optimize(evaluated, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]


def test_a_trial_pruned_for_being_slow_is_no_failure_and_the_limit_is_still_bracketed():
    study = our_study(MedianPruner())
    study.optimize(objective, n_trials=20)
    study.enqueue_trial({"lr": 1e-4})
    study.optimize(objective, n_trials=1)
    result = ss.from_study(study)
    trials, entry = result.trials, result.region.iloc[0]
    assert (study.trials[-1].state, trials.outcome.iloc[-1]) == (TrialState.PRUNED, "stalled")
    assert entry.failures == (trials.lr > 0.25).sum() > 0
    assert 0.125 < entry.lr_limit < 0.27
    assert entry.lr_safe <= trials[trials.outcome == "stable"].lr.max()


def lines_run(steps):
    """Of Python, while a healthy trial reports and asks at every step."""
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        assert pruned_after([2 / (1 + step) for step in range(steps)]) is None
    finally:
        sys.settrace(earlier)
    return lines


def test_its_work_grows_in_proportion_to_the_steps():
    assert lines_run(800) < 4.2 * lines_run(200)


def test_a_report_that_comes_out_of_order_is_read():
    trial = optuna.create_study(pruner=ss.DivergencePruner()).ask()
    for step in (0, 1, 5):
        trial.report(1.0, step)
        assert not trial.should_prune()
    trial.report(math.nan, 3)
    assert trial.should_prune()


def test_it_forgets_finished_trials():
    study = optuna.create_study(pruner=(pruner := ss.DivergencePruner()))
    study.optimize(lambda trial: run(trial, FALLING), n_trials=5)
    assert len(pruner._watches) == 1
