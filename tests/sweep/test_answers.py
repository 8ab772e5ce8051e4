"""An answer stays until a better one to its question replaces it, or a trial refutes it."""

import inline
import pytest
from inline import check, faults, search

import stabsearch as ss
from stabsearch.core.settings import Settings
from stabsearch.core.trial import Kind, Outcome, TrialResult
from stabsearch.store.journal import Journal

JOB = {"share": 0.1, "space": {"warmup_steps": [50]}}


@pytest.fixture
def first(tmp_path):
    result = search(faults.healthy, tmp_path, **JOB)
    assert result.status == "recommended"
    return result


def test_other_questions_leave_the_recommendation_and_its_command_repeats_it(first, tmp_path):
    written = (tmp_path / "recommended.yaml").read_text()
    for lr in (first.recommended.lr / 2, 100.0):
        checked = check(faults.healthy, tmp_path, **JOB, baseline={"lr": lr, "warmup_steps": 50})
        assert checked.earlier_recommended == first.recommended
        assert (tmp_path / "recommended.yaml").read_text() == written
    ss.Guard(sweep=tmp_path)
    wider = search(faults.healthy, tmp_path, **JOB | {"space": {"warmup_steps": [50, 100]}})
    assert (tmp_path / "recommended.yaml").exists()
    again = search(faults.healthy, tmp_path, **JOB)
    assert (again.recommended, again.forecast) == (first.recommended, first.forecast)
    assert again.cost.trials == wider.cost.trials
    assert (tmp_path / "recommended.yaml").read_text() == written


def test_a_checks_verdict_is_repeated_after_a_sweep_has_spent_the_budget(tmp_path):
    asked = {"baseline": {"lr": 100.0, "warmup_steps": 50}, **JOB}
    verdict = check(faults.healthy, tmp_path, **asked).baseline
    search(faults.healthy, tmp_path, **JOB)
    assert verdict.verdict == "no_go"
    assert check(faults.healthy, tmp_path, **asked).baseline == verdict


def test_an_extension_that_is_interrupted_leaves_it_too(first, tmp_path, monkeypatch):
    collect = inline.InlineExecutor.collect

    def until_a_new_trial(executor, timeout):
        if Journal(tmp_path, writable=False).study.trials[-1].state.name == "RUNNING":
            raise KeyboardInterrupt
        return collect(executor, timeout)

    monkeypatch.setattr(inline.InlineExecutor, "collect", until_a_new_trial)
    with pytest.raises(KeyboardInterrupt):
        search(faults.healthy, tmp_path, **JOB | {"share": 0.3})
    stored = ss.load(tmp_path)
    assert (stored.status, stored.earlier_recommended) == ("inconclusive", first.recommended)
    assert str(first.recommended.warmup_steps) in (tmp_path / "recommended.yaml").read_text()


def test_a_later_failure_at_the_recommendation_takes_it_away(first, tmp_path):
    check(faults.healthy, tmp_path, **JOB, baseline={"lr": 100.0, "warmup_steps": 50})
    journal = Journal(tmp_path, writable=True)
    spec = journal.plan.spec(Settings.from_dict(first.recommended), Kind.BASELINE, 100)
    journal.finish(journal.start(spec), TrialResult(outcome=Outcome.NONFINITE, steps=70))
    assert ss.load(tmp_path).earlier_recommended is None
    assert search(faults.healthy, tmp_path, **JOB).recommended != first.recommended


def test_later_failures_just_above_the_recommendation_take_it_away_too(first, tmp_path):
    check(faults.healthy, tmp_path, **JOB, baseline={"lr": 100.0, "warmup_steps": 50})
    journal = Journal(tmp_path, writable=True)
    above = Settings.from_dict(first.recommended).changed({"lr": 1.3 * first.recommended.lr})
    spec = journal.plan.spec(above, Kind.BASELINE, 600)
    journal.finish(journal.start(spec), TrialResult(outcome=Outcome.NONFINITE, steps=500))
    assert ss.load(tmp_path).earlier_recommended is None
