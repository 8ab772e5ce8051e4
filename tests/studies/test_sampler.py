import math
import pickle
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
from optuna.distributions import FloatDistribution
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState
from studies.descent import losses, miss, objective, our_study, run

import stabsearch as ss
from stabsearch.integrations.optuna.reports import Watch

WORKER = """
import sys, optuna, stabsearch as ss
from studies.descent import objective
storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(sys.argv[1]))
parts = {"sampler": ss.StabilitySampler(seed=0), "pruner": ss.DivergencePruner()}
optuna.load_study(study_name="shared", storage=storage, **parts).optimize(objective, n_trials=12)
"""


@pytest.mark.parametrize("curvature", [0.01, 1, 50, 1e5])
def test_twenty_trials_find_the_limit_of_a_quadratic_wherever_it_lies(curvature):
    def descend(trial):
        return run(trial, losses(trial.suggest_float("lr", 1e-7, 1e3, log=True), curvature, 100))

    study = our_study()
    study.optimize(descend, n_trials=20)
    result = ss.from_study(study)
    assert miss(result, 2 / curvature) < 0.25
    assert result.region.lr_safe.item() < 2 / curvature
    assert {trial.state for trial in study.trials} == {TrialState.COMPLETE, TrialState.PRUNED}


def test_it_maps_the_other_parameters_and_draws_seeds_and_conditional_ones_at_random():
    def descend(trial):
        curvature = trial.suggest_categorical("curvature", [2, 32])
        trial.suggest_int("seed", 0, 10**6)
        if curvature == 2:
            trial.suggest_float("decay", 0, 1)
        return run(trial, losses(trial.suggest_float("rate", 0, 10), curvature))

    study = our_study()
    study.sampler = ss.StabilitySampler(seed=0, lr="rate")
    study.optimize(descend, n_trials=40)
    result = ss.from_study(study)
    assert list(result.region.params) == [{"curvature": 2}, {"curvature": 32}]
    assert list(result.region.lr_limit) == pytest.approx([1, 1 / 16], rel=0.25)
    assert len({trial.params["seed"] for trial in study.trials}) == 40
    assert any("only some trials have them" in note and "decay" in note for note in result.notes)


@pytest.mark.parametrize(
    "ask",
    [
        lambda trial: trial.suggest_categorical("lr", [0.01, 0.1, 0.2, 0.3, 1]),
        lambda trial: trial.suggest_float("lr", 0.1, 1, step=0.1),
        lambda trial: trial.suggest_float("lr", 0.15, 0.4, log=True),
    ],
    ids=["listed", "stepped", "narrow"],
)
def test_it_keeps_to_the_rates_that_are_offered(ask):
    study = our_study()
    study.optimize(lambda trial: run(trial, losses(ask(trial))), n_trials=12)
    assert 0.2 <= ss.from_study(study).region.lr_limit.item() <= 0.3


def test_an_objective_that_only_returns_nan_is_mapped_too():
    def descend(trial):
        *_, last = losses(trial.suggest_float("lr", 1e-4, 10, log=True))
        return last if last < 1e3 else math.nan

    study = our_study()
    study.optimize(descend, n_trials=20)
    assert miss(result := ss.from_study(study)) < 0.25
    assert "counts them as failures" in result.warnings[0]


@pytest.mark.parametrize("at_once", [4, 8])
def test_trials_that_run_at_once_spread_out_and_five_rounds_find_the_limit(at_once):
    study = our_study()
    for _ in range(5):
        batch = [study.ask({"lr": FloatDistribution(1e-4, 10, log=True)}) for _ in range(at_once)]
        for trial in batch:
            try:
                study.tell(trial, run(trial, losses(trial.params["lr"])))
            except optuna.TrialPruned:
                study.tell(trial, state=TrialState.PRUNED)
    assert miss(ss.from_study(study)) < 0.25


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_rates_that_are_listed_far_apart_and_choices_that_are_lists():
    def descend(trial):
        assert trial.suggest_categorical("sizes", [[8], [8, 8]]) in ([8], [8, 8])
        return run(trial, losses(trial.suggest_categorical("lr", [1e-3, 1e-2, 0.1, 1])))

    (study := our_study()).optimize(descend, n_trials=10)
    assert ss.from_study(study).region.lr_limit.between(0.1, 1).all()


@pytest.mark.slow
def test_threads_share_a_database_and_do_not_repeat_each_other(tmp_path):
    study = our_study(storage=f"sqlite:///{tmp_path / 'study.db'}")

    def descend(trial):
        return run(trial, losses(trial.suggest_float("lr", 1e-4, 10, log=True), steps=20))

    study.optimize(descend, n_trials=12, n_jobs=2)
    assert len({trial.params["lr"] for trial in study.trials}) >= 10
    assert miss(ss.from_study(study)) < 1


@pytest.mark.slow
def test_processes_share_a_journal(tmp_path):
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(tmp_path / "log")))
    study = optuna.create_study(study_name="shared", storage=storage)
    command = [sys.executable, "-c", WORKER, tmp_path / "log"]
    workers = [subprocess.Popen(command, cwd=Path(__file__).parents[1]) for _ in range(2)]
    assert [worker.wait() for worker in workers] == [0, 0]
    assert len(study.trials) == 24
    assert miss(ss.from_study(study)) < 0.25


def test_a_killed_workers_trial_does_not_hold_the_study_up_and_a_pickled_study_goes_on():
    study = our_study()
    study.ask().suggest_float("lr", 1e-4, 10, log=True)
    study.optimize(objective, n_trials=8)
    (study := pickle.loads(pickle.dumps(study))).optimize(objective, n_trials=14)
    assert miss(result := ss.from_study(study)) < 0.25
    assert any("still RUNNING" in note for note in result.notes)


def test_it_sees_every_bracket_of_hyperband():
    studies = our_study(), our_study()
    studies[0].pruner = optuna.pruners.HyperbandPruner(100, 5000)  # beyond these trials' length
    studies[1].pruner = optuna.pruners.NopPruner()
    for study in studies:
        study.optimize(objective, n_trials=12)
    assert [trial.params for trial in studies[0].trials] == [t.params for t in studies[1].trials]


def test_a_rate_of_another_name_is_pointed_out():
    with pytest.warns(UserWarning, match="no parameter is named 'lr'.*learning_rate"):
        our_study().optimize(lambda trial: trial.suggest_float("learning_rate", 0, 1), n_trials=1)


def test_an_ask_reads_only_the_curves_that_are_new_and_chooses_as_a_fresh_sampler_would(
    monkeypatch,
):
    study = our_study()
    study.optimize(objective, n_trials=12)
    twin = our_study()
    twin.add_trials(study.trials)
    fresh = twin.ask().suggest_float("lr", 1e-4, 10, log=True)
    read, see = [], Watch.see
    monkeypatch.setattr(Watch, "see", lambda *given: read.append(given) or see(*given))
    assert study.ask().suggest_float("lr", 1e-4, 10, log=True) == fresh
    assert len(read) == len(study.trials[-2].intermediate_values)
