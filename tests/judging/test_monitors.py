import json

import numpy as np
import pytest

from stabsearch.guard.state import restored_rules, saved_rules
from stabsearch.judging.detector import Detector, Expectation, Patience


def first_alarm(losses, monitor=None, every=1):
    monitor = monitor or Detector()
    for step, loss in list(enumerate(losses, 1))[::every]:
        if alarm := monitor.see_step(step, float(loss)):
            return alarm
    return monitor.finish()


def answer(losses, every):
    monitor = Detector()
    if first_alarm(losses, monitor, every):
        return "broken"
    return "warning" if monitor.concerns(ended=True) else "healthy"


def falling(steps, start=2.3, end=0.2, pace=40):
    return end + (start - end) * np.exp(-np.arange(steps) / pace)


def test_a_trial_may_spike_but_not_stay_blown_up():
    spike, stuck = Detector(patience=Patience.TRIAL), Detector(patience=Patience.TRIAL)
    assert not first_alarm([2.0, *(500 * 0.8**n for n in range(40))], spike)
    alarms = [stuck.see_step(step, loss) for step, loss in enumerate([2.0] + [500.0] * 20, 1)]
    assert list(map(bool, alarms)) == [False] * 20 + [True]


@pytest.mark.parametrize("every", [1, 20])
@pytest.mark.parametrize("level", [2.3, 9.0, 400.0])
def test_a_loss_that_fell_and_then_stayed_up_is_dated_from_its_rise(level, every):
    noise = np.random.default_rng(0).lognormal(0, 0.05, 2000)
    alarm = first_alarm(np.r_[falling(1000), [level] * 1000] * noise, every=every)
    assert (alarm.outcome, alarm.step) == ("diverged", 1001)


def jumps(start, lowest, level):
    return np.r_[falling(3000, start, lowest), [level] * 3000]


CURVES = {
    "never halved": (jumps(4.2, 2.5, 12), "broken"),
    "a fine-tune": (jumps(1.8, 1.1, 10.4), "broken"),
    "resumed": (jumps(3.0, 3.0, 10.8), "broken"),
    "a small loss": (jumps(0.008, 0.005, 8), "broken"),
    "back to word frequencies": (jumps(10.8, 2.8, 7.6), "broken"),
    "exactly 0": (jumps(2.3, 0.5, 0), "broken"),
    "no floor": (np.r_[falling(1000), -np.geomspace(1, 5e8, 5000)], "broken"),
    "grows without end": (np.r_[falling(1000), np.geomspace(0.2, 1e9, 5000)], "broken"),
    "two classes": (jumps(0.69, 0.4, 0.69), "warning"),
    "a slow climb": (np.r_[falling(1000, end=1.5), np.linspace(1.5, 4.6, 5000)], "warning"),
    "mixup": (jumps(2.3, 0.2, 1.6), "warning"),
    "a harder stage": (np.r_[falling(3000), falling(3000, 4, 1.2, 1000)], "warning"),
    "values that grow": (np.r_[np.geomspace(0.5, 80, 3000), [80] * 3000], "warning"),
    "plain": (falling(6000, pace=500), "healthy"),
    "restarts": (np.tile(falling(2000, pace=150), 3), "healthy"),
    "rounds to 0": (falling(6000, end=0, pace=400).round(4), "healthy"),
}


@pytest.mark.parametrize("every", [1, 10, 100, 500])
@pytest.mark.parametrize("name", CURVES)
def test_the_three_answers(name, every):
    losses, expected = CURVES[name]
    noise = np.random.default_rng(0).lognormal(0, 0.04, len(losses))
    assert answer(losses * noise, every) == expected


def test_a_sparse_log_of_a_loss_that_is_soon_rounded_to_zero_is_not_stopped():
    assert answer(falling(3000, end=0, pace=18).round(4)[99:], every=100) == "warning"


def test_a_log_that_ends_high_is_broken_unless_it_was_coming_down():
    assert first_alarm([*falling(300), *[9.0] * 6]).step == 301
    assert first_alarm([*falling(300), 9.0, 8.0, 7.0, 6.0, 5.5, 5.0]) is None


def test_a_loss_that_may_rise_is_held_only_to_not_blowing_up():
    assert first_alarm(np.r_[falling(500), [2.3] * 500], Detector(may_rise=True)) is None
    assert first_alarm(np.r_[falling(500), [90.0] * 500], Detector(may_rise=True))


SHAPES = {
    "falls": lambda r, n: falling(n, pace=r.uniform(5, 900)) * r.lognormal(0, 0.3, n),
    "diffusion": lambda r, n: falling(n, 0.3, 0.1) * r.exponential(1, n),
    "one sample a batch": lambda r, n: falling(n, end=0.5) * r.gamma(0.5, 2, n),
    "resumed": lambda r, n: 1e-4 * r.lognormal(0, 2, n),
    "negative": lambda r, n: falling(n, 3, -40) + r.normal(0, 2, n),
    "gan": lambda r, n: 1 + 0.3 * np.sin(np.arange(n) / r.uniform(9, 200)) + r.normal(0, 0.1, n),
    "critic": lambda r, n: np.sin(np.arange(n) / r.uniform(9, 200)) + r.normal(0, 0.3, n),
    "new data": lambda r, n: np.r_[falling(n // 2), falling(n // 2, pace=r.uniform(20, 200))],
    "spikes": lambda r, n: falling(n) + np.convolve(r.random(n) < 0.002, falling(60, 9, 0, 9))[:n],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_healthy_curves_raise_no_alarm(shape):
    curves = [SHAPES[shape](np.random.default_rng(seed), 3000) for seed in range(12)]
    assert [first_alarm(each, every=n) for each in curves for n in (1, 25)] == [None] * 24


def test_saved_state_is_small_and_changes_nothing():
    losses, monitor = [*falling(5000).tolist(), *[2.3] * 300], Detector()
    for step, loss in enumerate(losses[:5100], 1):
        monitor.see_step(step, loss)
    saved = json.dumps(saved_rules(monitor))
    resumed = restored_rules(json.loads(saved), None)
    assert len(saved) < 4000
    alarms = (resumed.see_step(step, loss) for step, loss in enumerate(losses[5100:], 5101))
    assert next(filter(None, alarms)) == first_alarm(losses)


def test_a_sweeps_runs_show_up_a_job_that_never_learns():
    expected = Expectation(first_loss=2.3, final_loss=0.3, steps=200)
    assert first_alarm([2.3] * 2000) is None
    assert (
        "the sweep's runs reached 0.3"
        in first_alarm([2.3] * 2000, Detector(expected=expected)).detail
    )
    assert first_alarm(falling(2000, pace=100), Detector(expected=expected)) is None


def first_warning(losses):
    monitor = Detector()
    noise = np.random.default_rng(0).lognormal(0, 0.04, len(losses))
    for step, loss in enumerate(losses * noise, 1):
        assert monitor.see_step(step, float(loss)) is None
        if monitor.concerns(ended=step == len(losses)):
            return step
    return None


def test_a_rise_that_keeps_falling_is_given_time():
    assert first_warning(np.r_[falling(500), falling(1500, 1.2, pace=150)]) is None


def test_a_rise_that_stops_falling_is_warned_of():
    assert 700 < first_warning(np.r_[falling(500), falling(1500, 1.2, 0.6, 100)]) < 1200


def test_a_log_that_ends_before_its_loss_is_back_is_warned_of():
    assert first_warning(np.r_[falling(500), falling(300, 1.2, pace=150)]) == 800


def test_a_rise_that_began_with_a_blow_up_is_given_no_more_time():
    assert first_warning(np.r_[falling(500), 90, falling(1500, 1.2, pace=150)]) <= 710


def test_a_rise_like_those_that_came_back_is_warned_of_only_if_it_outlasts_them():
    habit = np.r_[falling(500), np.tile(np.r_[falling(350, 1.2, 0.5, 100), [0.2] * 300], 2)]
    assert first_warning(np.r_[habit, [0.6] * 300]) is None
    assert len(habit) + 500 < first_warning(np.r_[habit, [0.6] * 900]) < len(habit) + 600
