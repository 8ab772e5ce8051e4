"""Studies that were run without us."""

import json
import math
import shutil

import inline
import numpy as np
import optuna
import pytest
from manual import ROOT
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState
from studies.descent import our_study, run
from synthetic import curve

import stabsearch as ss

RATES = np.geomspace(1e-3, 10, 17).tolist()
SPACE = {
    "lr": FloatDistribution(1e-3, 10, log=True),
    "batch_size": CategoricalDistribution([8, 32]),
    "decay": FloatDistribution(0, 1),
    "epochs": IntDistribution(1, 3),
}


def study_of(rows, **options):
    """Each row has a trial's params, its reports, and its value or else its state."""
    study = optuna.create_study(**options)
    for params, reports, end in rows:
        ending = {"state": end} if isinstance(end, TrialState) else {"value": end}
        trial = optuna.create_trial(
            params=params,
            distributions={name: SPACE[name] for name in params},
            intermediate_values=dict(enumerate(reports)),
            **ending,
        )
        study.add_trial(trial)
    return study


def learning(lr, seed=0, **params):
    return {"lr": lr, **params}, (values := curve(2.3, 0.4, 0.3, 0.3, seed=seed)), values[-1]


def with_failures(failure):
    """The limit is between 0.1 and 0.18."""
    return [learning(lr, n) if lr < 0.11 else ({"lr": lr}, *failure) for n, lr in enumerate(RATES)]


@pytest.mark.parametrize(
    ("failure", "outcome"),
    [
        (([2.3, 9, math.nan], TrialState.FAIL), "nonfinite"),
        (([2.3, 9], math.inf), "nonfinite"),
        (([2.3, 9, 4e4], TrialState.PRUNED), "diverged"),
        (([2.3, 3], 1e9), "diverged"),
        ((curve(2.3, 1, 2.3, 2.3), 2.3), "collapsed"),
        ((curve(2.3, 2.3), 2.3), "collapsed"),
        (([2.3, 2.0, 2.1], 2.1), "error"),
        (([], TrialState.FAIL), "error"),
        (([], TrialState.PRUNED), "error"),
    ],
    ids=[
        "nan",
        "inf",
        "pruned",
        "penalty",
        "gave back",
        "dead",
        "broke off",
        "bare fail",
        "bare prune",
    ],
)
def test_each_way_of_recording_a_failure_gives_the_same_limit(failure, outcome):
    result = ss.from_study(study_of(with_failures(failure)))
    assert set(result.trials[result.trials.lr > 0.11].outcome) == {outcome}
    entry = result.region.iloc[0]
    assert entry.lr_safe < 0.1 <= entry.lr_limit <= 0.18
    assert ("does not record why" in " ".join(result.warnings)) == (outcome == "error")


def test_fails_at_any_rate_are_not_failures_and_the_report_says_that_it_cannot_know():
    rows = [learning(lr, n) for n, lr in enumerate(RATES)]
    rows += [({"lr": lr}, [2.3, 2.0], TrialState.FAIL) for lr in RATES[1::4]]
    result = ss.from_study(study_of(rows))
    assert (result.region.state.item(), result.region.failures.item()) == ("none_failed", 0)
    assert "4 trials, at lr 1.78e-3 to 1.78, are in state FAIL" in result.warnings[0]


def test_values_alone_give_a_limit_but_no_safe_rate_above_the_best_trial():
    values = [0.3 + abs(math.log10(lr / 0.01)) / 10 if lr < 0.11 else 2.3 for lr in RATES]
    result = ss.from_study(
        study_of([({"lr": lr}, [], v) for lr, v in zip(RATES, values, strict=True)])
    )
    assert 0.1 <= result.region.lr_limit.item() <= 0.18
    assert result.region.lr_safe.item() == 0.01
    assert "may pass as stable" in result.warnings[0]


def test_a_score_is_read_as_a_loss_negated():
    rows = [
        (p, [1 - v / 2.5 for v in r], 1 - e / 2.5)
        for p, r, e in with_failures((curve(2.3, 2.3), 2.3))
    ]
    result = ss.from_study(study_of(rows, direction="maximize"))
    assert 0.1 <= result.region.lr_limit.item() <= 0.18


def test_trials_of_unlike_lengths_all_count_and_ranges_go_to_the_nearest_value():
    rows = [
        ({**params, "epochs": 1 + n % 3, "decay": n / 17}, reports[: 34 * (1 + n % 3)], end)
        for n, (params, reports, end) in enumerate(
            with_failures(([2.3, math.nan], TrialState.FAIL))
        )
    ]
    result = ss.from_study(study_of(rows))
    assert set(result.region["params.decay"]) == {0, 0.25, 0.5, 0.75, 1}
    assert (result.region.trials.sum(), result.region.failures.sum()) == (17, 8)
    assert "nearest value of: decay" in " ".join(result.notes)
    ends = result.region[result.region["params.decay"] == 1]
    assert ends.lr_safe.isna().all()


def test_of_too_many_parameters_the_one_that_matters_is_mapped_and_the_rest_cap_the_safe_rates():
    def objective(trial):
        for name in "abcd":
            trial.suggest_categorical(name, range(5))
        limit = {"adam": 0.1, "lion": 0.001, "sgd": 1, "soap": 0.1}[
            trial.suggest_categorical("optimizer", ["adam", "lion", "sgd", "soap"])
        ]
        fails = trial.suggest_float("lr", 1e-4, 3, log=True) > limit
        return run(trial, [2.3, math.nan] if fails else curve(2.3, 0.3, 0.3, steps=30))

    study = optuna.create_study(
        sampler=optuna.samplers.RandomSampler(0), pruner=ss.DivergencePruner()
    )
    study.optimize(objective, n_trials=80)
    result = ss.from_study(study)
    limits = result.region.groupby("params.optimizer").lr_limit.median()
    assert limits["lion"] < limits["adam"] / 10
    assert (
        result.region.lr_safe.max() < result.trials[result.trials.outcome == "nonfinite"].lr.min()
    )


@pytest.mark.parametrize("other", [{"batch_size": 8}, {"batch_size": 32, "decay": 1.0}], ids=str)
def test_a_cell_in_which_every_run_is_dead_is_known_by_the_others(other):
    """Its loss falls to that of a constant guess, and so it seems to learn."""
    own = {name: {"batch_size": 32, "decay": 0.0}[name] for name in other}
    good = [({"lr": lr, **own}, curve(4.7, 3, 2.6, 2.5), 2.5) for lr in (0.003, 0.01)]
    dead = [({"lr": lr, **other}, curve(4.7, *[3.3] * 9), 3.3) for lr in (0.1, 0.3, 1)]
    assert list(ss.from_study(study_of(good + dead)).trials.outcome[2:]) == ["collapsed"] * 3


def test_a_slow_cell_is_not_taken_for_a_dead_one():
    good = [({"lr": lr, "decay": 0.0}, curve(2.3, 0.4, 0.3), 0.3) for lr in (0.003, 0.01)]
    slow = [({"lr": 0.1, "decay": 1.0}, curve(2.3, 2.2), 2.2)]
    assert ss.from_study(study_of(good + slow)).region.failures.sum() == 0


def test_the_report_is_written_and_never_over_a_sweep(tmp_path):
    study = study_of(with_failures(([math.nan], TrialState.FAIL)), study_name="<b>mine</b>")
    before = study.trials
    for _ in range(2):
        result = ss.from_study(study, out=tmp_path / "report")
    assert study.trials == before
    assert json.loads((result.folder / "report.json").read_text()) == result.to_dict()
    assert (result.source, result.status, result.cost.share_of_job) == (
        "study",
        "inconclusive",
        None,
    )
    page = (result.folder / "report.html").read_text()
    assert (
        "&lt;b&gt;mine" in page and "Half of the trials fail" in page and "for a job of" not in page
    )
    shutil.copytree(ROOT / "tests/compat/release_0_1/sweep", tmp_path / "sweep")
    with pytest.raises(ss.StabsearchError, match="holds a sweep"):
        ss.from_study(study, out=tmp_path / "sweep")


def test_a_sweeps_own_study_reads_as_its_folder_does():
    folder = ROOT / "tests/compat/release_0_1/sweep"
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(folder / "study.log")))
    study = optuna.load_study(study_name="stabsearch", storage=storage)
    assert ss.from_study(study).to_dict() == ss.load(folder).to_dict() | {"name": "stabsearch"}


def test_what_is_no_study_of_rates_is_refused_with_the_fix():
    logarithmic = optuna.create_study()
    logarithmic.optimize(lambda trial: trial.suggest_float("lr", -5, -1), n_trials=1)
    for study, options, message in [
        ("runs/first", {}, "use ss.load"),
        (optuna.create_study(), {}, "no finished trial"),
        (logarithmic, {"lr": "rate"}, "no parameter named 'rate'"),
        (logarithmic, {}, "not its logarithm"),
    ]:
        with pytest.raises(ss.StabsearchError, match=message):
            ss.from_study(study, **options)


@pytest.mark.slow
def test_a_real_models_map_agrees_with_a_sweeps(tmp_path):
    from stabsearch.demo.reader import build

    def train(trial):
        lr = trial.suggest_float("lr", 1e-4, 10, log=True)
        warmup = trial.suggest_categorical("warmup_steps", [0, 20])
        result = inline.trial_of(build, lr=lr, warmup_steps=warmup, seed=trial.number, steps=40)
        return run(trial, [*result.losses, *[math.nan] * (result.outcome == "nonfinite")])

    study = our_study()
    study.optimize(train, n_trials=24)
    config = {"space": {"warmup_steps": [0, 20]}, "budget": {"trials": 24}, "confirm": False}
    swept, sampled = inline.search(build, tmp_path, **config), ss.from_study(study)
    assert np.abs(np.log2(sampled.region.lr_limit / swept.region.lr_limit)).max() < 1
