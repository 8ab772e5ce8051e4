"""Hold back the warning of a rise while there is reason to expect the loss to come back."""

from dataclasses import dataclass

from stabsearch.judging.policy import LONG_JOB
from stabsearch.judging.rise import Risen


@dataclass(kw_only=True)
class Recoveries:
    """A restart of the schedule, or a return to a hard source of data, lifts a loss for a while.

    A rise is expected to end while it keeps falling, or if the job has come back from one as high
    and as long. Neither holds for a rise that began with a blow-up.
    """

    # The lasting rises that came back: their number, their highest level and their most steps.
    count: int = 0
    highest: float = 0.0
    longest: int = 0
    # The present rise: its first step, and its level when it had first lasted.
    since: int | None = None
    level: float | None = None
    # The step and the level from which its next fall is measured.
    checked_at: int = 0
    checked_level: float | None = None
    is_falling: bool = False
    is_overdue: bool = False
    # The last step whose loss had blown up, and the last such step that came out of a calm.
    last_high_step: int | None = None
    blew_up_at: int | None = None

    def see_blow_up(self, step: int) -> None:
        """Note a blow-up out of a calm. In a heavy tail, such as a critic's, they mean nothing."""
        if self.last_high_step is None or step - self.last_high_step > LONG_JOB.patience_steps:
            self.blew_up_at = step
        self.last_high_step = step

    def see_rise(self, step: int, level: float, standing: Risen | None, start: float) -> None:
        """Follow a rise. `level` is the loss of late, and `standing` the rise if it has lasted."""
        if self.since is None:
            self.since = step
        # A model that collapses also falls at first, to a constant guess.
        if self.checked_level is None and step - self.since >= LONG_JOB.settling_steps:
            self.checked_at = step
            self.checked_level = level
        if standing is None:
            return
        if self.level is None or step - self.checked_at >= LONG_JOB.patience_steps:
            self._check_fall(step, level, standing.base, start)
        if self.level is None:
            self.level = standing.level
        self.is_overdue |= not (self.is_falling or self._has_precedent(step, standing))

    def see_calm(self, step: int) -> None:
        if self.since is not None and self.level is not None:
            self.highest = max(self.highest, self.level) if self.count else self.level
            self.longest = max(self.longest, step - self.since)
            self.count += 1
        self.since = None
        self.level = None
        self.checked_level = None
        self.is_falling = False
        self.is_overdue = False

    def expects_an_end(self, step: int, rise: Risen, *, ended: bool) -> bool:
        if self.is_overdue or self.began_with_a_blow_up(rise):
            return False
        # A job that has ended cannot come back, so only a habit of doing so speaks for it.
        return not ended or (self.count >= 2 and self._has_precedent(step, rise))

    def began_with_a_blow_up(self, rise: Risen) -> bool:
        if self.blew_up_at is None:
            return False
        return abs(self.blew_up_at - rise.since) <= LONG_JOB.abrupt_steps

    def _check_fall(self, step: int, level: float, base: float, start: float) -> None:
        earlier = level if self.checked_level is None else self.checked_level
        has_fallen = earlier - level > LONG_JOB.healing_share * abs(earlier - base)
        self.is_falling = has_fallen and level < (start + base) / 2
        self.checked_at = step
        self.checked_level = level

    def _has_precedent(self, step: int, rise: Risen) -> bool:
        if not self.count or self.since is None:
            return False
        factor = LONG_JOB.precedent_factor
        is_as_high = rise.level - rise.base <= factor * (self.highest - rise.base)
        return is_as_high and step - self.since <= factor * self.longest
