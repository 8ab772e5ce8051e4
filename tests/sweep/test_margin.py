from dataclasses import replace
from unittest import mock

import pytest
from synthetic import (
    CELL,
    bracketing,
    crashes,
    curve,
    evidence_of,
    finished,
    goes_nan,
    learns,
    limit_at,
    plan_of,
    sweep_of,
    trial,
)

from stabsearch.config.defaults import make_plan
from stabsearch.config.schema import validate
from stabsearch.core.facts import Facts
from stabsearch.core.summary import Conclusion
from stabsearch.core.trial import Kind
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.job_limits import margin_of
from stabsearch.mapping.outlook import Outlook
from stabsearch.mapping.region import region_of
from stabsearch.mapping.space import Space
from stabsearch.sweep import pipeline
from stabsearch.sweep.confirm import confirming_length
from stabsearch.sweep.limit_runs import place_limit


def horizon_of(evidence, cell):
    return Outlook(evidence, cell).horizon()


def measure_horizon(sweep, cell, lr):
    place_limit(sweep, cell, lr)
    return horizon_of(sweep.evidence, cell)


def test_the_safe_rate_is_at_most_half_of_the_jobs_limit():
    horizon = horizon_of(evidence_of(bracketing(0.1), job_steps=100), CELL)
    assert horizon.lr_limit == horizon.lr_limit_job == pytest.approx(0.1, rel=0.1)
    assert 2 <= margin_of(horizon, horizon.lr_safe_job) < 3.5
    assert not horizon.extrapolated


def test_a_longer_job_gets_a_lower_limit_and_is_marked_as_extrapolated():
    trials = [*bracketing(0.1), trial(0.03, learns(1000), steps=1000)]
    short, long = (horizon_of(evidence_of(trials, job_steps=n), CELL) for n in (1000, 100_000))
    assert long.lr_limit_job < short.lr_limit_job and long.lr_safe_job < short.lr_safe_job
    assert (short.extrapolated, long.extrapolated, long.tested_steps) == (False, True, 1000)


def test_late_failures_lower_the_jobs_limit_and_leave_a_trials_alone():
    late = [trial(lr, goes_nan(step), steps=1000) for lr, step in [(0.04, 300), (0.02, 800)]]
    horizon = horizon_of(evidence_of([*bracketing(0.1), *late]), CELL)
    assert horizon.lr_limit == pytest.approx(0.1, rel=0.15)
    assert horizon.lr_limit_job < 0.02


def test_with_no_failure_no_limit_is_given():
    horizon = horizon_of(evidence_of([trial(0.01, learns())]), CELL)
    assert (horizon.lr_limit_job, margin_of(horizon, 0.01)) == (None, None)


@pytest.mark.parametrize("slope", [0.0, 0.5, 1.0])
def test_longer_runs_keep_the_safe_rate_below_a_limit_that_falls(tmp_path, slope):
    sweep, _ = sweep_of(tmp_path, limit_at(0.1, slope), bracketing(0.1))
    truth = 0.1 * 10**-slope
    pipeline.answer(sweep, conclusion := Conclusion())
    assert truth / 16 < conclusion.forecast.lr_safe < truth


def test_a_rate_that_is_safe_for_any_likely_slope_costs_no_longer_run(tmp_path):
    sweep, ran = sweep_of(tmp_path, limit_at(0.1), bracketing(0.1))
    assert measure_horizon(sweep, CELL, 1e-4).long_runs == len(ran) == 0


def test_no_limit_lies_above_a_failure_that_came_by_its_length():
    lucky = [trial(0.09, learns(seed=seed)) for seed in range(20, 40)]
    horizon = horizon_of(evidence_of([*bracketing(0.1), *lucky, trial(0.03, goes_nan(60))]), CELL)
    assert horizon.lr_limit > 0.09  # twenty runs of its length outvote the one
    assert horizon.lr_safe_job <= horizon.lr_limit_job / 2 <= 0.03 / 2


def test_a_trials_limit_is_the_maps_whatever_longer_runs_show():
    evidence = evidence_of([*bracketing(0.1), trial(0.06, goes_nan(700), steps=1000)])
    assert horizon_of(evidence, CELL).lr_limit == region_of(evidence)[CELL].lr_limit


def test_only_steps_that_ran_are_credited():
    short = [trial(0.03, learns(300, seed, ended_early=True), steps=1000) for seed in range(3)]
    lost = trial(0.03, crashes(), steps=1000)
    horizon = horizon_of(evidence_of([*bracketing(0.1), *short, lost]), CELL)
    assert (horizon.tested_steps, horizon.extrapolated) == (300, True)


def test_trials_that_may_be_dead_do_not_make_a_later_collapse_look_like_a_steep_fall():
    """The runs of a post-norm transformer, whose dead trials end near its living ones."""

    def run(lr, steps, final, gain, kind=Kind.SEARCH):
        result = finished(curve(4.75, *[final] * 4, steps=steps, noise=0.15), input_gain=gain)
        made = trial(lr, result, steps=steps, job_steps=20_000)
        return replace(made, spec=replace(made.spec, kind=kind))

    short = [(0.00188, 3.26, 0.18), (0.015, 3.26, 0.41), (0.0669, 3.3, 0.0), (0.268, 3.33, 0.0)]
    long = [(0.0011, 3.06, 0.51), (0.003, 2.97, 0.67), (0.008, 2.97, 0.7), (0.03, 3.47, 0.0)]
    trials = [run(lr, 80, *rest) for lr, *rest in short]
    trials += [run(lr, 290, *rest, Kind.LONGER) for lr, *rest in long]
    evidence = evidence_of(trials, job_steps=20_000, trial_steps=80)
    assert [each.lr for each in evidence.failures] == [0.03]
    assert 5e-4 < Outlook(evidence, CELL).lr_safe < 0.015


def test_a_confirmation_that_the_time_cannot_take_past_the_warmup_is_shortened():
    config = {"job_steps": 10**7, "budget": {"time": "20s"}}
    plan = make_plan(validate(config, "test"), "test", check=False).with_lengths()
    sweep = mock.Mock(plan=plan, facts=Facts(step_seconds=1e-3))
    sweep.evidence.beyond_a_guess = []
    cell = max(plan.cells, key=lambda each: each.warmup_steps)
    assert plan.confirm_length(cell) > 20_000 > 3 * confirming_length(sweep, cell)


def test_a_fine_tunes_short_runs_rank_its_rates_where_only_one_long_run_shows_learning():
    held_out = {2e-5: 4.17, 5e-4: 4.12, 3e-3: 4.27}
    trials = [
        trial(lr, finished(curve(4.2, 4.2, noise=0.2), held_out_losses=[loss]))
        for lr, loss in held_out.items()
    ]
    trials.append(trial(1e-3, finished(curve(4.2, 3.0, steps=650, noise=0.2)), steps=650))
    evidence = Evidence(Space(plan_of(), Facts(pretrained=True)), trials)
    assert evidence.beyond_a_guess == trials[-1:]
    best = Outlook(evidence, CELL).best_rates.for_job
    assert 2e-5 < 2**best.mean < 3e-3


def test_a_decay_lifts_a_fine_tunes_best_rate_less_and_less_surely():
    finals = {1e-4: 1.8, 3e-4: 1.4, 1e-3: 1.45, 3e-3: 1.8}
    trials = [
        trial(lr, finished(curve(2.3, loss, loss), held_out_losses=[loss]))
        for lr, loss in finals.items()
    ]

    def best(**facts):
        evidence = Evidence(Space(plan_of(), Facts(normalised=True, **facts)), trials)
        return Outlook(evidence, CELL).best_rates.for_job

    constant = best(pretrained=True)
    fine_tune = best(pretrained=True, schedule=[1.0, 0.0])
    new = best(schedule=[1.0, 0.0])
    assert constant.mean + 0.4 < fine_tune.mean < new.mean - 0.4
    assert fine_tune.sd > new.sd + 0.1
