"""A run of a rescue that is cut off shows nothing, either way."""

from functools import partial

import inline
import resumed

from stabsearch.core.trial import Kind, Outcome, TrialResult
from stabsearch.executors.trial_runner import TrialRunner


def rescue(out, monkeypatch, fault, is_cut_off):
    run = TrialRunner.run

    def or_time_out(runner, spec, on_step):
        if is_cut_off(spec):
            return TrialResult(outcome=Outcome.TIMEOUT)
        return run(runner, spec, on_step)

    monkeypatch.setattr(TrialRunner, "run", or_time_out)
    factory = partial(resumed.build, fault=fault)
    return inline.rescue(factory, out, within=150, job_steps=600, baseline={"lr": resumed.RATE})


def test_neither_the_data_nor_a_cure_is_ruled_out(tmp_path, monkeypatch):
    result = rescue(
        tmp_path, monkeypatch, "nan", lambda spec: spec.kind in (Kind.DIAGNOSIS, Kind.FIX)
    )
    assert result.baseline.verdict == "no_go"
    assert (result.diagnoses[0].ruled_out, result.baseline.no_fix) == ([], [])
    assert "cut off" in repr(result)


def test_a_job_is_not_judged_past_a_change_of_data(tmp_path, monkeypatch):
    def has_no_bar(spec):
        return spec.kind is Kind.BASELINE and spec.loss_bar is None

    result = rescue(tmp_path, monkeypatch, "harder", has_no_bar)
    assert result.baseline.verdict == "marginal"
    assert "could not be run" in result.baseline.reason


def test_a_cure_still_holds_when_its_longer_run_is_cut_off(tmp_path, monkeypatch):
    asked = []

    def is_run_again(spec):
        if spec.kind is not Kind.FIX:
            return False
        asked.append(spec.settings)
        return asked.count(spec.settings) > 1

    result = rescue(tmp_path, monkeypatch, "nan", is_run_again)
    assert len(set(asked)) < len(asked)
    assert "skip_spikes" in result.baseline.fixes[0].change.cures
