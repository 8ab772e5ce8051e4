"""The rules that compare runs, each on curves that show just it."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic import BEST, START, curve, finished, learns, trial

from stabsearch.core.trial import Outcome
from stabsearch.judging.comparison import judge
from stabsearch.judging.curves import read
from stabsearch.judging.quality import Quality


def beside_a_learner(lr, result, **options):
    run = trial(lr, result, **options)
    return judge([trial(0.01, learns()), run])[run]


@pytest.mark.parametrize(("lr", "outcome"), [(1e-5, Outcome.STALLED), (1.0, Outcome.COLLAPSED)])
def test_one_flat_curve_is_slow_below_a_rate_that_learns_and_dead_above_it(lr, outcome):
    assert beside_a_learner(lr, finished(curve(START, START))).outcome is outcome


def test_a_run_whose_loss_rose_is_not_called_healthy():
    judged = beside_a_learner(1e-5, finished(curve(START, 3.0, 3.0)))
    assert judged.outcome is Outcome.STALLED and judged.detail.startswith("the loss rose")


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


@pytest.mark.parametrize(("job_steps", "outcome"), [(1200, Outcome.STABLE), (300, Outcome.STALLED)])
def test_a_slow_run_is_on_its_way_if_its_job_goes_as_far_as_a_run_that_learnt(job_steps, outcome):
    """A fine-tune's loss hardly moves at first. The learner is longer, and is not the best run."""
    slow = trial(5e-5, finished(curve(START, 2.27)), job_steps=job_steps)
    best = trial(2e-3, learns(), job_steps=job_steps)
    late = finished(curve(START, 2.2, 0.9, 0.5, steps=200))
    learner = trial(3e-4, late, steps=200, job_steps=job_steps)
    assert judge([slow, best, learner])[slow].outcome is outcome


def test_weights_that_did_not_move_have_stalled():
    assert beside_a_learner(0.01, learns(unmoved_share=0.95)).outcome is Outcome.STALLED


def test_runs_within_a_few_percent_of_the_best_are_its_equals():
    runs = [trial(0.01, finished(curve(START, end, end, noise=0.001))) for end in (0.3, 0.32, 0.5)]
    assert Quality(judge(runs)).equals_of_best(runs) == runs[:2]


@pytest.mark.parametrize(("change", "outcome"), [(-0.25, Outcome.STABLE), (0.4, Outcome.COLLAPSED)])
def test_fixed_batches_show_a_rise_that_the_curve_hides(change, outcome):
    def fine_tune(lr, change, seed):
        before = np.array(curve(5, 5, steps=8, noise=0.7, seed=seed))
        after = before + curve(change, change, steps=8, noise=0.1, seed=seed + 1)
        losses = curve(5, 5 + change, steps=25, noise=0.7, seed=seed)
        return trial(lr, finished(losses, losses_before=[*before], losses_after=[*after]), steps=25)

    gentle, run = fine_tune(1e-4, -0.3, 0), fine_tune(1e-3, change, 2)
    assert judge([gentle, run])[run].outcome is outcome


def test_a_scripts_run_at_a_tiny_rate_on_the_same_batches_does_that_too():
    def same_seed(lr, change):
        losses = np.add(curve(5, 5, steps=40, noise=0.7), np.linspace(0, change, 40))
        return trial(lr, finished(losses.tolist()), steps=40)

    tiny, gentle, run = same_seed(1e-6, 0), same_seed(1e-4, -0.3), same_seed(1e-3, 0.4)
    assert judge([gentle, run])[run].outcome is Outcome.STABLE
    assert judge([tiny, gentle, run])[run].outcome is Outcome.COLLAPSED


@pytest.mark.parametrize(
    ("summed", "outcome"), [(False, Outcome.COLLAPSED), (True, Outcome.STABLE)]
)
def test_a_script_that_doubles_its_loss_is_wrecked_unless_its_losses_compete(summed, outcome):
    calm = trial(1e-4, finished(curve(5, 5, noise=0.7), competing_losses=summed))
    run = trial(0.02, finished(curve(5, *[10] * 9, noise=0.7, seed=1), competing_losses=summed))
    assert judge([calm, run])[run].outcome is outcome


def test_a_plateau_that_barely_rises_with_the_rate_is_a_constant_guess_and_a_noise_floor_is_not():
    def outcomes(*levels):
        runs = [
            trial(lr, finished(curve(4.6, *[end] * 9, seed=seed)))
            for seed, (lr, end) in enumerate(zip((0.1, 0.4), levels, strict=True))
        ]
        judged = judge([trial(0.002, finished(curve(4.6, 3.3, 3.0, 2.8))), *runs])
        return {(judged[run].outcome, bool(judged[run].outdone_by)) for run in runs}

    assert outcomes(3.38, 3.48) == {(Outcome.COLLAPSED, False)}
    assert outcomes(3.0, 3.5) == {(Outcome.STABLE, True)}


@pytest.mark.parametrize(
    ("lr", "end", "degraded"), [(0.1, 0.7, True), (0.1, 0.35, False), (0.001, 0.7, False)]
)
def test_degraded_is_clearly_worse_than_a_lower_rate(lr, end, degraded):
    judged = beside_a_learner(lr, finished(curve(START, end, end, end)))
    assert (judged.outcome, bool(judged.outdone_by)) == (Outcome.STABLE, degraded)


def test_a_script_that_died_before_its_first_loss_has_no_quality():
    runs = [trial(0.01, learns()), trial(0.1, replace(finished([]), outcome=Outcome.ERROR))]
    assert Quality(judge(runs)).equals_of_best(runs) == runs[:1]


def test_repeats_show_a_setting_to_be_degraded_where_one_noisy_run_cannot():
    def ending_at(lr, end, seed, noise):
        return trial(lr, finished(curve(START, *[end] * 9, noise=noise, seed=seed)))

    gentle, runs = ending_at(0.01, 0.5, 0, 0.05), [ending_at(0.1, 0.8, n, 0.3) for n in range(10)]
    alone = [judge([gentle, run])[run].outdone_by for run in runs]
    assert None in alone
    assert {judge([gentle, *runs])[run].outdone_by for run in runs} == {gentle}


@pytest.mark.parametrize(
    ("parts", "adversarial"),
    [
        ([(2, 1.5), (2, 1.5)], False),
        ([(2, 0.5), (1, 0.2)], False),
        ([(0.01, -1), (0.02, -0.5)], True),
    ],
)
def test_losses_compete_only_if_they_differ_and_one_does_not_halve(parts, adversarial):
    result = learns()
    result.curves |= {f"backward/{n}": curve(*part, noise=0) for n, part in enumerate(parts)}
    assert read(result).adversarial is adversarial


@pytest.mark.parametrize(
    ("level", "lowest_lr", "peak", "outcome", "on_plateau"),
    [
        (5.1, 0.015, 20, Outcome.COLLAPSED, False),
        (5.1, 0.015, 6.2, Outcome.STABLE, True),
        (5.1, 0.5, 20, Outcome.STABLE, False),
        (0.5, 0.015, 20, Outcome.STABLE, False),
    ],
    ids=["spiked", "calm", "rates are close", "all have learnt"],
)
def test_where_all_rates_end_alike_near_the_start_a_run_that_spiked_is_dead(
    level, lowest_lr, peak, outcome, on_plateau
):
    gentle = [trial(n * lowest_lr, finished(curve(6.2, *[level] * 4, seed=n))) for n in (1, 2, 3)]
    harsh = trial(3.0, finished(curve(6.2, peak, *[level + 0.03] * 18, seed=1)))
    judged = judge([*gentle, harsh])[harsh]
    assert (judged.outcome, judged.on_plateau) == (outcome, on_plateau)
