import math
import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from optuna.trial import TrialState
from ray import tune
from studies.descent import losses, miss

import stabsearch as ss
from stabsearch.executors.ray.executor import loopback_environment

RATES = {"lr": tune.loguniform(1e-4, 10)}


@pytest.fixture(scope="module")
def studies():
    # A socket's path holds about 100 bytes, and pytest's folders are long.
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, ExitStack() as stack:
        environment = os.environ | loopback_environment(Path(scratch), stack)
        environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parents[1])
        script = Path(__file__).with_name("tune_jobs.py")
        done = subprocess.run(
            [sys.executable, script, scratch], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-5000:]
        return pickle.loads(Path(scratch, "found").read_bytes())


@pytest.mark.slow
def test_the_manuals_tuner_finds_the_limit_in_twenty_trials(studies):
    study = studies["manual"]
    assert len(study.trials) == 20
    assert miss(ss.from_study(study)) < 0.25
    blown = [trial for trial in study.trials if trial.params["lr"] > 0.4]
    assert blown and all(t.state is TrialState.PRUNED and t.last_step < 30 for t in blown)
    assert [t.params for t in studies["read later"].trials] == [t.params for t in study.trials]


def test_beside_a_scheduler_nan_trials_are_pruned_and_slow_ones_are_no_failures(studies):
    study = studies["scheduled"]
    nans = [t for t in study.trials if any(map(math.isnan, t.intermediate_values.values()))]
    assert nans and {trial.state for trial in nans} == {TrialState.PRUNED}
    trials = ss.from_study(study).trials
    assert set(trials[trials.lr < 0.2].outcome) <= {"stable", "stalled"}
    assert list(trials[trials.outcome == "nonfinite"].number) == [trial.number for trial in nans]


def ready(space=RATES, **options):
    searcher = ss.StabilitySearcher(seed=0, **options)
    assert searcher.set_search_properties("loss", "min", space)
    return searcher


def play(searcher, name, stopped_at=None):
    """As Tune does: it repeats a function's last result, and holds back the one that it stops."""
    config = searcher.suggest(name)
    for step, loss in enumerate(losses(config["lr"], steps=30), start=1):
        result = {"loss": loss, "training_iteration": step}
        if step == stopped_at:
            break
        searcher.on_trial_result(name, result)
    searcher.on_trial_complete(name, result)
    return config


def test_a_restored_searcher_makes_the_same_choices(tmp_path):
    searcher = ready(RATES | {"shape": tune.choice([[1, 2], [3, 4]]), "seed": tune.randint(0, 99)})
    for number in range(6):
        play(searcher, str(number))
    searcher.save(str(tmp_path / "state"))
    (restored := ready(RATES | {"shape": tune.choice([[1, 2], [3, 4]])})).restore(
        tmp_path / "state"
    )
    for number in range(6, 10):
        assert (config := play(restored, str(number))) == play(searcher, str(number))
        assert config["shape"] in ([1, 2], [3, 4])
    (tmp_path / "state").write_text('{"format": 2}')
    with pytest.raises(ss.StabsearchError, match="Upgrade stabsearch"):
        restored.restore(tmp_path / "state")


def test_a_stop_at_full_length_completes_a_trial_and_an_earlier_one_prunes_it():
    searcher = ready({"lr": tune.loguniform(1e-4, 0.1)})
    for name, stopped_at in [("early", 5), ("full", 30), ("own", None)]:
        play(searcher, name, stopped_at)
    searcher.suggest("raises")
    searcher.on_trial_complete("raises", error=True)
    searcher.suggest("cut off")  # by a time limit, of which Tune tells the searcher nothing
    states = [trial.state.name for trial in searcher.study.trials]
    assert states == ["PRUNED", "COMPLETE", "COMPLETE", "FAIL", "PRUNED"]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"learning_rate": tune.loguniform(1e-4, 1)}, "no range named 'lr'"),
        ({"lr": 0.1}, "no range named 'lr'"),
        (RATES | {"depth": tune.grid_search([1, 2])}, "Use tune.choice"),
        (RATES | {"depth": tune.sample_from(lambda _: 1)}, "Use tune.choice"),
    ],
)
def test_a_space_that_it_cannot_search_is_refused_before_any_trial(space, message):
    with pytest.raises(ss.StabsearchError, match=message):
        ready(space)
