"""Whether a loss that has jumped high stays there."""

from stabsearch.judging.alarm import ceiling_over
from stabsearch.judging.policy import JUDGING, LONG_JOB
from stabsearch.judging.rise import Rise


def far_above(level: float) -> float:
    return level + abs(level) + 1.5


def stays_up(
    rise: Rise,
    arrived: int,
    held: int,
    *,
    start: float,
    fall_steps: int | None,
    may_rise: bool,
    ended: bool,
) -> bool | None:
    """True if it is flat up there, False if it is learning or only noisy, None if unknown."""
    top = max(start, rise.base)
    blown_up = rise.level > ceiling_over(top)
    if rise.level > far_above(top):
        is_urgent = blown_up and not may_rise
        patience = 0 if ended else JUDGING.patience - 1 if is_urgent else LONG_JOB.patience_steps
    elif ended:
        patience = max(LONG_JOB.final_patience_steps, fall_steps or 0)
    else:
        patience = max(LONG_JOB.patience_steps, 2 * (fall_steps or 0))
    if held < patience:
        return None
    fall, error = rise.fall_since(arrived)
    low, spread = rise.spread_since(arrived)
    # A first reading or two may have been low by luck.
    luck = 1 if rise.calm_readings >= LONG_JOB.level_readings else JUDGING.blow_up_factor
    if spread > LONG_JOB.steady_share and low < luck * ceiling_over(top):
        return None if blown_up and held < LONG_JOB.patience_steps else False
    if fall - error > LONG_JOB.healing_share:
        return None if blown_up else False
    is_flat = fall < LONG_JOB.flat_share and fall + 2 * error < LONG_JOB.healing_share
    out_of_time = ended or held >= 3 * max(patience, LONG_JOB.patience_steps)
    is_falling = fall > max(LONG_JOB.flat_share, 2 * error)
    if is_flat or (out_of_time and not is_falling):
        return True
    return False if out_of_time and not blown_up else None
