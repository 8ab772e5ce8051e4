import random

from stabsearch.judging.relapse import Relapse


def watched(levels, spikes=()):
    noise, relapse = random.Random(0), Relapse()
    for step, level in enumerate(levels, 1):
        loss = 100.0 if step in spikes else level + noise.gauss(0, 0.03)
        if alarm := relapse.see_step(step, loss):
            return alarm, relapse
    return None, relapse


def test_a_loss_that_has_fallen_was_not_high_before():
    alarm, relapse = watched([2.0] * 150 + [0.8] * 100)
    assert (alarm, relapse.onset) == (None, None)


def test_a_small_rise_is_a_break_only_together_with_a_spike():
    level, risen = [2.0] * 300, [2.0] * 150 + [2.22] * 150
    assert watched(level, spikes={160, 200, 240})[0] is None
    assert watched(risen)[0] is None
    alarm, relapse = watched(risen, spikes={200})
    assert alarm
    assert 150 < relapse.onset <= 200
