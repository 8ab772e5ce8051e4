"""The rules that compare runs, each on curves that show just it."""

import pytest
from synthetic import BEST, START, curve, finished, learns, trial

from stabsearch.core.trial import Outcome
from stabsearch.judging.comparison import judge
from stabsearch.judging.quality import Quality


def beside_a_learner(lr, result, **options):
    run = trial(lr, result, **options)
    return judge([trial(0.01, learns()), run])[run]


@pytest.mark.parametrize(("lr", "outcome"), [(1e-5, Outcome.STALLED), (1.0, Outcome.COLLAPSED)])
def test_one_flat_curve_is_slow_below_a_rate_that_learns_and_dead_above_it(lr, outcome):
    assert beside_a_learner(lr, finished(curve(START, START))).outcome is outcome


def test_a_flat_curve_alone_is_not_judged():
    (judged,) = judge([trial(1.0, finished(curve(START, START)))]).values()
    assert (judged.outcome, judged.progress_judged, judged.learns) == (Outcome.STABLE, False, False)


def test_a_run_that_gives_back_its_progress_has_collapsed_at_any_rate_and_is_dated():
    judged = beside_a_learner(1e-3, finished(curve(START, 0.5, 0.5, START, START)))
    assert judged.outcome is Outcome.COLLAPSED
    assert 55 < judged.failed_step < 75


@pytest.mark.parametrize(
    ("peak", "end", "outcome"),
    [(START, 1.7, Outcome.STABLE), (90, 1.7, Outcome.COLLAPSED), (90, 0.9, Outcome.STABLE)],
)
def test_a_run_that_blew_up_must_make_half_of_the_progress(peak, end, outcome):
    assert beside_a_learner(1.0, finished(curve(START, peak, end, end, end))).outcome is outcome


def test_the_swings_of_a_run_that_blew_up_are_not_taken_for_the_datas_noise():
    wild = [START, *curve(100, 100, steps=30, noise=40), *curve(2.1, 2.1, steps=69, noise=0.3)]
    assert beside_a_learner(1.0, finished(wild)).outcome is Outcome.COLLAPSED


@pytest.mark.parametrize(("gain", "outcome"), [(0.0, Outcome.COLLAPSED), (0.9, Outcome.STABLE)])
def test_a_loss_that_fell_only_to_a_constant_guess_is_told_by_the_ablation(gain, outcome):
    runs = [
        trial(0.01, learns(input_gain=1.1)),
        trial(1.0, finished(curve(START, 1.4, 1.4, 1.4), input_gain=gain)),
    ]
    assert judge(runs)[runs[1]].outcome is outcome


def test_without_an_ablation_two_high_rates_that_level_off_alike_show_the_constant_guess():
    dead = [trial(lr, finished(curve(START, 1.4, 1.4, 1.4, seed=lr))) for lr in (1, 4)]
    good = trial(0.01, learns())
    assert judge([good, dead[0]])[dead[0]].outcome is Outcome.STABLE
    assert {judge([good, *dead])[each].outcome for each in dead} == {Outcome.COLLAPSED}


def test_a_short_run_is_not_held_to_what_a_long_one_reached():
    short = trial(0.01, finished(curve(START, 2.15)))
    long = trial(0.005, finished(curve(START, BEST, steps=1000)), steps=1000)
    assert judge([short, long])[short].outcome is Outcome.STABLE


def test_weights_that_did_not_move_have_stalled():
    assert beside_a_learner(0.01, learns(unmoved_share=0.95)).outcome is Outcome.STALLED


def test_runs_within_a_few_percent_of_the_best_are_its_equals():
    runs = [trial(0.01, finished(curve(START, end, end, noise=0.001))) for end in (0.3, 0.32, 0.5)]
    assert Quality(judge(runs)).equals_of_best(runs) == runs[:2]
