"""Find the steps whose data is unlike the rest, from a run in which the weights stand still."""

from statistics import median

from stabsearch.core.stretches import joined
from stabsearch.core.trial import TrialResult
from stabsearch.judging.relapse import FAR_ABOVE, WINDOW, bar_over
from stabsearch.judging.rewards import has_surrogate_loss

# The control skips a step whose gradient is not finite, or is this many times the usual.
ODD_GRADIENT = 10.0
# A spike counts by itself. Lesser losses count in this number together.
FEWEST_TOGETHER = 4
# Odd steps this near each other are one stretch.
WIDEST_GAP = 3


def odd_stretches(control: TrialResult, planned_steps: int, onset: int) -> list[range]:
    """Find the stretches of odd steps. Those before the break's `onset` show what is usual."""
    points = [(step, loss) for step, loss in control.points("loss") if loss is not None]
    plain = set(control.skipped_steps)
    if control.failed:
        plain.update(range(control.steps, planned_steps + 1))
    high: set[int] = set()
    if points and not has_surrogate_loss(control):
        before = [loss for step, loss in points if step < onset]
        usual = before if len(before) >= WINDOW // 2 else [loss for _, loss in points]
        level = median(usual)
        bar = bar_over(usual)
        high = {step for step, loss in points if loss > bar}
        plain.update(step for step, loss in points if loss > level + FAR_ABOVE * (bar - level))
    return [
        stretch
        for stretch in joined(plain | high, WIDEST_GAP)
        if plain.intersection(stretch) or len(high.intersection(stretch)) >= FEWEST_TOGETHER
    ]
