from dataclasses import replace

import pytest
from synthetic import (
    CELL,
    START,
    bracketing,
    crashes,
    crashes_at,
    curve,
    finished,
    goes_nan,
    learns,
    limit_at,
    sweep_of,
)

from stabsearch.core.summary import Conclusion
from stabsearch.core.trial import Kind
from stabsearch.judging.tally import assess
from stabsearch.sweep.baseline import judge_baseline
from stabsearch.sweep.confirm import confirm
from stabsearch.sweep.recommend import recommend


def attempt_of(folder, *results, **config):
    """Ten runs, of which the first give these results and the rest learn."""
    given = list(results)
    sweep, ran = sweep_of(
        folder,
        lambda spec: given.pop(0) if given else learns(seed=spec.seed),
        bracketing(0.1),
        confirm={"steps": 100},
        **config,
    )
    return assess(confirm(sweep, CELL.at(1e-3), Kind.CONFIRM), sweep.evidence.judgements, 10), ran


def test_ten_clean_runs_on_seeds_of_their_own_pass(tmp_path):
    attempt, ran = attempt_of(tmp_path)
    assert (attempt.passed, attempt.runs, len({spec.seed for spec in ran})) == (True, 10, 10)
    assert attempt.risk_upper_95 == pytest.approx(0.259, abs=1e-3)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (goes_nan(30), "1 of 4 runs failed"),
        (finished(curve(START, START)), "1 of 4 runs did not learn"),
    ],
)
def test_one_bad_run_ends_it(tmp_path, bad, reason):
    attempt, ran = attempt_of(tmp_path, *[learns(seed=n) for n in range(3)], bad)
    assert (attempt.passed, attempt.reason, len(ran)) == (False, reason, 4)


def test_asking_again_draws_no_luckier_seeds(tmp_path):
    first, _ = attempt_of(tmp_path, learns(), goes_nan(30))
    again, ran = attempt_of(tmp_path)
    assert (again, ran) == (first, []) and not again.passed


def test_a_seed_that_cannot_start_is_not_replaced_and_confirms_nothing(tmp_path):
    attempt, ran = attempt_of(tmp_path, learns(), learns(seed=1), crashes())
    assert (attempt.passed, attempt.runs, attempt.lost, len(ran)) == (False, 2, 1, 3)
    assert "KeyError" in attempt.reason


def test_a_crash_in_mid_training_is_a_failure_and_is_not_run_again(tmp_path):
    first, ran = attempt_of(tmp_path, learns(), crashes_at(70))
    assert (first.failures, first.crashed, first.failed_steps, len(ran)) == (1, 1, [70], 2)
    assert attempt_of(tmp_path) == (first, [])


@pytest.mark.parametrize(("kills", "passed"), [(2, True), (3, False)])
def test_a_run_that_is_killed_is_started_again_on_its_seed_until_it_is_the_cause(
    tmp_path, kills, passed
):
    attempt, ran = attempt_of(tmp_path, *[replace(crashes_at(70), killed=True)] * kills)
    assert (attempt.passed, ran[:3]) == (passed, [ran[0]] * 3)


@pytest.mark.parametrize(("config", "started"), [({}, 10), ({"command": ["train", "{lr}"]}, 2)])
def test_identical_runs_count_once(tmp_path, config, started):
    attempt, ran = attempt_of(tmp_path, *[learns() for _ in range(10)], **config)
    assert (attempt.runs, attempt.risk_upper_95, len(ran)) == (1, 0.95, started)


def test_a_script_that_quits_where_its_other_runs_went_on_has_failed(tmp_path):
    attempt, _ = attempt_of(tmp_path, learns(), learns(70, seed=1, ended_early=True))
    assert (attempt.passed, attempt.crashed, attempt.failed_steps) == (False, 1, [70])


def test_a_candidate_that_fails_its_confirmation_backs_off(tmp_path):
    def answer(spec):
        return goes_nan(30) if spec is ran[0] else limit_at(0.1)(spec)

    sweep, ran = sweep_of(tmp_path, answer, bracketing(0.1), confirm={"runs": 3})
    recommend(sweep, CELL, conclusion := Conclusion(), has_fallback=False)
    first, second = dict.fromkeys(spec.settings.lr for spec in ran if spec.kind is Kind.CONFIRM)
    assert conclusion.recommended["lr"] == second <= first / 2.5


def test_there_are_at_most_four_attempts(tmp_path):
    def answer(spec):
        return goes_nan(30) if spec.kind is Kind.CONFIRM else limit_at(0.1)(spec)

    sweep, ran = sweep_of(tmp_path, answer, bracketing(0.1), confirm={"runs": 3})
    recommend(sweep, CELL, conclusion := Conclusion(), has_fallback=False)
    assert (conclusion.status, conclusion.recommended) == ("inconclusive", None)
    assert len({spec.settings for spec in ran if spec.kind is Kind.CONFIRM}) == 4


@pytest.mark.parametrize(("lr", "verdict"), [(0.005, "go"), (0.08, "marginal"), (0.2, "no_go")])
def test_a_baselines_verdict_follows_its_distance_to_the_limit(tmp_path, lr, verdict):
    sweep, _ = sweep_of(tmp_path, limit_at(0.1), bracketing(0.1), confirm={"runs": 3})
    assert judge_baseline(sweep, CELL.at(lr)).verdict == verdict
