"""A fix is one that we would launch."""

import pytest
from inline import check, search
from synthetic import CELL, bracketing, goes_nan, learns, limit_at, sweep_of

from stabsearch.cli.starter import workload as starter
from stabsearch.core.summary import Conclusion
from stabsearch.sweep import pipeline
from stabsearch.sweep.baseline import judge_baseline
from stabsearch.sweep.fixes import find_fixes


def fixed(folder, answer, lr):
    sweep, _ = sweep_of(folder, answer, bracketing(0.1), confirm={"runs": 3}, baseline={"lr": lr})
    return find_fixes(sweep, CELL.at(lr), Conclusion(baseline=judge_baseline(sweep, CELL.at(lr))))


@pytest.mark.parametrize(("most", "fixes"), [(10.0, [{"warmup_steps": 100}]), (0.25, [])])
def test_a_warmup_that_only_just_cures_is_a_partial_fix(tmp_path, most, fixes):
    def answer(spec):
        return limit_at(min(most, 0.1 + 0.01 * spec.settings.cell.warmup_steps))(spec)

    verdict = fixed(tmp_path, answer, 0.19)
    assert [fix.change for fix in verdict.partial_fixes] == [{"warmup_steps": 25}]
    assert [fix.change for fix in verdict.fixes if "lr" not in fix.change] == fixes


def test_a_change_that_only_fresh_seeds_pass_is_no_fix(tmp_path):
    cursed = []

    def answer(spec):
        cursed[:] = cursed or [spec.seed]
        return goes_nan(30) if spec.seed in cursed else learns(spec.steps, spec.seed)

    verdict = fixed(tmp_path, answer, 0.01)
    assert (verdict.failures, verdict.fixes, verdict.partial_fixes) == (1, [], [])
    assert {"lr", "max_grad_norm", "warmup_steps"} <= set(verdict.no_fix)


@pytest.mark.parametrize("slope", [0.0, 0.3])
def test_a_rate_fix_keeps_its_margin_where_the_limit_falls(tmp_path, slope):
    (fix,) = fixed(tmp_path, limit_at(0.1, slope), 1.0).fixes
    assert 0 < fix.change["lr"] < 0.1 * 10**-slope / 1.8
    assert fix.retried == 3


@pytest.mark.slow
def test_the_rate_fix_for_a_long_job_lies_below_the_limit_that_is_printed(tmp_path):
    result = check(starter.build, tmp_path, baseline={"lr": 1}, job_steps=100_000)
    verdict = result.baseline
    (lr,) = [fix.change.lr for fix in verdict.fixes if "lr" in fix.change]
    assert lr <= verdict.horizon.lr_safe_job <= verdict.horizon.lr_limit_job / 2
    limit = result.region.lr_limit[0]
    assert verdict.horizon.lr_limit == limit == result.diagnoses[0].evidence["lr_limit"]


@pytest.mark.slow
def test_an_interrupt_during_the_fixes_keeps_the_recommendation(tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "find_fixes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        search(starter.build, tmp_path, baseline={"lr": 30}, budget={"trials": 10})
    assert (tmp_path / "recommended.yaml").exists()
    assert "interrupted before every stage" in (tmp_path / "report.html").read_text()
