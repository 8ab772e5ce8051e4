"""Notice a loss that leaves its healthy level and stays away, in a job that is known to break.

A rescue is told that a break is coming. So it needs none of the guard's patience with a rise.
"""

import math
from collections.abc import Sequence
from statistics import median

from stabsearch.core.trial import Outcome
from stabsearch.judging.alarm import Alarm
from stabsearch.judging.noise import noise_of

# A loss is high while the median of this many is, and has broken once that lasts as many again.
WINDOW = 20
# The healthy level is read from this many losses.
CALM_LOSSES = 50
# A rise is this many deviations of the noise, and this share of the level. A loss under 1 must
# also rise by that share of 1, or by this many times itself.
NOISES, RISE_SHARE, SMALL_LOSS_RISE = 4.0, 0.15, 3.0
# A single loss at this many times a rise is a spike. For a while after one, half a rise is enough.
FAR_ABOVE = 3.0


def bar_over(healthy: Sequence[float]) -> float:
    """Return the level above which a loss is no longer like these."""
    level = median(healthy)
    size = max(abs(level), min(1.0, SMALL_LOSS_RISE * abs(level) / RISE_SHARE))
    return level + max(NOISES * noise_of(healthy), RISE_SHARE * size)


class Relapse:
    def __init__(self, bar: float = math.inf) -> None:
        """`bar` is that of the checkpoint's loss. It is lowered as the run improves."""
        self._bar = bar
        self._level: float | None = None
        self._losses: list[float] = []
        # Each step, and whether its loss was high by the bar of its time.
        self._was_high: list[tuple[int, bool]] = []
        self._high_readings = 0

    @property
    def bar(self) -> float:
        if self._level is None:
            return self._bar
        rise = self._bar - self._level
        has_spiked = max(self._losses[-CALM_LOSSES:]) > self._level + FAR_ABOVE * rise
        return self._level + rise / 2 if has_spiked else self._bar

    def see_step(self, step: int, loss: float) -> Alarm | None:
        self._losses.append(loss)
        self._was_high.append((step, loss > self.bar))
        if len(self._losses) < WINDOW:
            return None
        if median(self._losses[-WINDOW:]) > self.bar:
            self._high_readings += 1
            return self.finish() if self._high_readings >= WINDOW else None
        self._high_readings = 0
        if len(self._losses) >= CALM_LOSSES and len(self._losses) % (WINDOW // 2) == 0:
            calm = self._losses[-CALM_LOSSES:]
            self._bar = min(self._bar, bar_over(calm))
            self._level = min(median(calm), math.inf if self._level is None else self._level)
        return None

    def finish(self) -> Alarm | None:
        """Return an alarm for a run that ends high: it has not shown that it recovers."""
        if not self._high_readings:
            return None
        level = median(self._losses[-WINDOW:])
        detail = f"the loss rose to {level:.3g}, where a healthy one stays under {self.bar:.3g}"
        return Alarm(Outcome.DIVERGED, detail, self.onset)

    @property
    def onset(self) -> int | None:
        """The first step of the last stretch in which most losses were high, if it reaches now."""
        lead = 0
        most = 0
        onset = None
        for step, was_high in reversed(self._was_high):
            lead += 1 if was_high else -1
            if lead > most:
                most = lead
                onset = step
        return onset
