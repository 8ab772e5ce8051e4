"""Judge a loss as it comes, against its own recent level and noise.

Trials, scripts, studies, logs and the guard all use this. An alarm is for what no one intends.
What a new stage, a GAN or reinforcement learning could also do is a concern, and stops nothing.
"""

import math
from dataclasses import dataclass, field, replace
from enum import Enum
from statistics import median

from stabsearch.core.trial import Outcome
from stabsearch.judging.alarm import Alarm, ceiling_over
from stabsearch.judging.jumps import JumpRule, Verdict
from stabsearch.judging.noise import noise_of
from stabsearch.judging.policy import JUDGING, LONG_JOB
from stabsearch.judging.recoveries import Recoveries
from stabsearch.judging.rise import MEDIAN_ERROR, Rise, Risen

_RECENT, _LEVEL = 30, 20
# In a curve that has every step, the rules are applied to one reading in this many.
_EVERY = 10


class Patience(Enum):
    """How far above its start a loss must stay to have blown up, in multiples of its size.

    A trial that is stopped by mistake costs a few steps. A job costs days.
    """

    TRIAL = JUDGING.blow_up_factor
    JOB = LONG_JOB.exploded_factor


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """What healthy runs of the same job did: from `first_loss` to `final_loss` in `steps`."""

    first_loss: float
    final_loss: float
    steps: int

    @property
    def bar(self) -> float | None:
        """The level that a job should get under. None unless those runs halved their loss."""
        first = self.first_loss
        final = self.final_loss
        if not 0 <= final < first / 2:
            return None
        return max((first + final) / 2, min(2 * final, 0.9 * first))


@dataclass(kw_only=True)
class Detector:
    """`may_rise` is for a loss with no duty to stay down, such as a GAN's."""

    patience: Patience = Patience.JOB
    expected: Expectation | None = None
    may_rise: bool = False
    # False for a study's objective, which may well reach zero or fall far below it.
    is_loss: bool = True
    # False where a log has no steps, so that its first loss need not be the job's first.
    counts_steps: bool = True
    # A loss that is worse than any guess, where the kind of loss is known.
    worse_than_chance: float | None = None

    readings: int = 0
    first_step: int = 0
    last_step: int = 0
    recent: list[float] = field(default_factory=list)
    start: float = 0.0
    # The lowest level held since the last rise, its noise, and the least that is a rise from it.
    base: float = 0.0
    noise: float = 0.0
    bar: float = 0.0
    # How long the loss first took to halve. It is given twice as long to do so again.
    fall_steps: int | None = None
    rise: Rise | None = None
    risen: Risen | None = None
    # The last step and the height of the highest recent rise, other than a spike.
    swing: tuple[int, float] | None = None
    # Unbroken runs of readings, as their first step and their length.
    exploded: tuple[int, int] | None = None
    zeros: tuple[int, int] | None = None
    fell_to_zero: bool = False
    # The loss above where a sweep's runs had got to by now.
    behind: Rise | None = None
    recoveries: Recoveries = field(default_factory=Recoveries)

    def see_step(self, step: int, loss: float) -> Alarm | None:
        """Judge a finite loss. Steps may be skipped, as in a log."""
        if loss == 0 and self.is_loss:
            if self.zeros is None:
                self.fell_to_zero = self._is_well_above_zero()
            self.zeros = _extended(self.zeros, step)
            if not self.readings or self.fell_to_zero:  # it is no level to rise from
                return self._stuck_at_zero(step, ended=False)
        else:
            self.zeros = None
        if not self.readings:
            self.first_step = step
            self.last_step = step - 1
            self.start = self.expected.first_loss if self.expected else loss
        is_due = step - self.last_step > 1 or self.readings < _RECENT or self.readings % _EVERY == 0
        self._record(step, loss)
        if is_due:
            self._measure()
        is_bottomless = self.is_loss and loss < -LONG_JOB.bottomless_factor * self._size
        is_out = loss > self._ceiling or is_bottomless
        self.exploded = _extended(self.exploded, step) if is_out else None
        alarm = self._explosion(readings=3) or self._behind_the_sweep(loss)
        if is_due:
            alarm = alarm or self._judge_rise(ended=False)
            self._follow_recovery()
        return alarm

    def finish(self) -> Alarm | None:
        """Judge a job that has ended, and so gets no more time."""
        return (
            self._stuck_at_zero(self.last_step, ended=True)
            or self._explosion(readings=2)
            or self._judge_rise(ended=True)
            or self.ends_blown_up()
        )

    def ends_blown_up(self) -> Alarm | None:
        """Return an alarm for a trial that ends blown up: it has not shown that it recovers."""
        is_trial = self.patience is Patience.TRIAL
        if not (is_trial and self.recent and median(self.recent[-5:]) > self._ceiling):
            return None
        detail = f"the loss rose from {self.start:.3g} to {self.recent[-1]:.3g}"
        return Alarm(Outcome.DIVERGED, detail)

    def resume_from(self, base: float | None, high: list[tuple[int, float]]) -> None:
        """Take up a job of which only its lowest level and its readings above that are known."""
        self._measure(afresh=True)
        if base is not None:
            self._set_base(base)
        if high:
            self.noise = noise_of(self.recent[: -len(high)])
            self.rise = self._new_rise(self.base, self.bar)
            self.rise.last_calm_loss = self.base
            for step, loss in high:
                self.rise.add(step, loss)

    @property
    def suspect_since(self) -> int | None:
        """The first step of something that may yet turn out to be a break."""
        rise = self.rise
        if rise and rise.readings > 2 and rise.height > 3 * rise.noise:
            return rise.steps[0]
        run = self.exploded or (self.zeros if self.fell_to_zero else None)
        return run[0] if run else None

    def standing_rise(self, *, ended: bool = False) -> Risen | None:
        """Return the latest lasting rise, from the lowest level before it to the loss now."""
        found = self.risen
        if self.rise and self._deserves_a_warning(self.rise, ended):
            found = self._as_risen(self.rise)
        if found is None:
            return None
        base = min(found.base, (self.risen or found).base)
        level = self.rise.level if self.rise and found is not self.risen else self.level
        return replace(found, base=base, level=level)

    @property
    def level(self) -> float:
        """The loss of late: over the last 20 steps, or at the last reading of a sparse log."""
        gap = (self.last_step - self.first_step) / max(self.readings - 1, 1)
        count = max(1, round(_LEVEL / max(gap, 1)))
        return median(self.recent[-count:] or [0.0])

    def concerns(self, *, ended: bool = False) -> dict[str, str]:
        """Return the warnings that stand now, by their kind."""
        found = {}
        rise = self.standing_rise(ended=ended)
        if rise and not self.recoveries.expects_an_end(self.last_step, rise, ended=ended):
            found["rise"] = (self.risen or rise).describe()
        if self.zeros and self.zeros[1] >= LONG_JOB.few_readings:
            if self.fell_to_zero or not self.readings:
                found["zero"] = f"the loss has been exactly 0 since step {self.zeros[0]:,}"
        elif self.recent and self.recent[-1] < -JUDGING.floorless_factor * self._size:
            found["floor"] = f"the loss fell to {self.recent[-1]:.3g}, and may be unbounded below"
        return found

    @property
    def _size(self) -> float:
        return max(abs(self.start), 1.0)

    @property
    def _ceiling(self) -> float:
        return self.start + self.patience.value * self._size

    def _record(self, step: int, loss: float) -> None:
        """Add a reading, which may begin a rise or end one."""
        if self.readings and self.rise is None and loss > self.bar:
            self.rise = self._new_rise(self.base, self.bar)
        self.readings += 1
        self.last_step = step
        self.recent.append(loss)
        del self.recent[:-_RECENT]
        if self.rise is None:
            return
        self.rise.add(step, loss)
        if loss > ceiling_over(max(self.start, self.base)):
            self.recoveries.see_blow_up(step)
        if self.rise.score <= 0:
            self._note_swing(self.rise, came_back=True)
            self.rise = None

    def _new_rise(self, base: float, bar: float) -> Rise:
        calm = min(self.readings, _LEVEL)
        return Rise(
            base=base,
            noise=self.noise,
            calm_readings=calm,
            bar=bar,
            last_calm_step=self.last_step,
            last_calm_loss=median(self.recent[-3:] or [base]),
        )

    def _measure(self, *, afresh: bool = False) -> None:
        """Update the level and the noise of a calm loss. Only `afresh` lets the level go up."""
        if self.rise:
            return
        recent = self.recent
        # A job's first loss may be low by luck. A trial's second may already have blown up.
        if self.readings == 3 and not self.expected and self.patience is Patience.JOB:
            self.start = max(self.start, median(recent))
        window = recent[-min(_LEVEL, max(3, len(recent) // 2)) :]
        self.noise = noise_of(recent)
        # The upper end of what the level may be, so that no lucky stretch sets it.
        level = median(window) + 2 * MEDIAN_ERROR * self.noise / len(window) ** 0.5
        settled = self.readings > _LEVEL and not afresh
        self._set_base(min(self.base, level) if settled else level)
        if self.fall_steps is None and 0 <= self.base < self.start / 2:
            self.fall_steps = self.last_step - self.first_step
        if self.risen and max(median(window), median(recent[-5:])) <= self.risen.bar and not afresh:
            self.risen = None

    def _follow_recovery(self) -> None:
        if self.rise or self.risen:
            self.recoveries.see_rise(self.last_step, self.level, self.standing_rise(), self.start)
        else:
            self.recoveries.see_calm(self.last_step)

    def _set_base(self, base: float) -> None:
        least = max(LONG_JOB.rise_share * abs(base), LONG_JOB.fall_share * (self.start - base))
        self.base = base
        self.bar = base + least

    def _is_well_above_zero(self) -> bool:
        """Return whether 0 would be a drop. A hinge or a rounded loss nears it by small values."""
        last = self.recent[-LONG_JOB.level_readings :]
        return bool(last) and min(last) > max(median(last) / 10, abs(self.start) / 100)

    def _stuck_at_zero(self, step: int, *, ended: bool) -> Alarm | None:
        if self.zeros is None or not self.fell_to_zero or self.may_rise:
            return None
        since, count = self.zeros
        if count < (LONG_JOB.level_readings if ended else LONG_JOB.few_readings):
            return None
        if not ended and step - since < LONG_JOB.patience_steps:
            return None
        if self.readings < LONG_JOB.few_readings and self.recent[-1] < 0.1:
            return None  # a sparse log may have missed the small values
        detail = f"the loss fell from {self.recent[-1]:.3g} to exactly 0 and stayed there"
        return Alarm(Outcome.DIVERGED, detail, since)

    def _explosion(self, readings: int) -> Alarm | None:
        """Judge a loss so far out, up or down, that it does not matter how it got there."""
        if self.exploded is None or self.exploded[1] < readings:
            return None
        since, count = self.exploded
        loss = self.recent[-1]
        last = [abs(each) for each in self.recent[-min(count, JUDGING.patience) :]]
        earlier = median(last[: len(last) // 2])
        later = median(last[len(last) // 2 :])
        has_lasted = self.last_step - since >= JUDGING.patience - 1
        stays = has_lasted and later > JUDGING.recovery_ratio * earlier
        if not stays and min(last[-3:]) < JUDGING.beyond_return * self._size:
            return None
        if loss < 0:
            detail = f"the loss fell to {loss:.3g}: it is unbounded below"
            return Alarm(Outcome.DIVERGED, detail, since)
        base = self.start
        risen = self._as_risen(self.rise) if self.rise else self.risen
        if risen:
            base = risen.base
            since = risen.since
        return Alarm(Outcome.DIVERGED, f"the loss rose from {base:.3g} to {loss:.3g}", since)

    def _judge_rise(self, *, ended: bool) -> Alarm | None:
        """Return an alarm for a rise that is a break, and accept one that has lasted and is not."""
        rise = self.rise
        if rise is None or rise.score < rise.readings_needed:
            return None
        lasted = self.last_step - rise.steps[0]
        if not ended and lasted < JUDGING.patience - 1:
            return None
        level = rise.level
        rule = self._jump_rule()
        if jump := rule.find(rise):
            verdict = rule.judge(rise, jump, ended=ended)
            if verdict is Verdict.BROKEN:
                detail = f"the loss rose from {rise.base:.3g} to {level:.3g} and stayed up"
                return Alarm(Outcome.DIVERGED, detail, rise.steps[jump.left])
            if verdict is Verdict.UNDECIDED:
                return None
        elif level > (self.worse_than_chance or math.inf) and rise.fall_since(0)[0] <= 0:
            risen = self._as_risen(rise)
            detail = f"the loss rose from {risen.base:.3g} to {level:.3g}, worse than any guess"
            return Alarm(Outcome.DIVERGED, detail, risen.since)
        is_known = rise.calm_readings < LONG_JOB.level_readings or not rise.is_noise
        if lasted >= LONG_JOB.patience_steps and is_known and not ended:
            self._accept(rise)
        return None

    def _jump_rule(self) -> JumpRule:
        saw_the_start = self.first_step <= 1 and self.counts_steps
        return JumpRule(
            start=self.start,
            starts_untrained=saw_the_start or self.expected is not None,
            first_step=self.first_step,
            last_step=self.last_step,
            fall_steps=self.fall_steps or 0,
            swing=self._recent_swing(),
            may_rise=self.may_rise,
        )

    def _recent_swing(self) -> float:
        step, height = self.swing or (0, 0.0)
        gap = (self.last_step - self.first_step) / max(self.readings, 1)
        is_recent = self.last_step - step <= max(LONG_JOB.swing_steps, _LEVEL * gap)
        return height if is_recent else 0.0

    def _note_swing(self, rise: Rise, *, came_back: bool) -> None:
        if rise.readings < (2 * LONG_JOB.level_readings if came_back else 1):
            return
        peak = max(rise.losses)
        if came_back and max(rise.losses[: LONG_JOB.abrupt_steps]) == peak:
            return  # a spike
        height = max(rise.level, median(rise.losses)) - rise.base
        self.swing = self.last_step, max(height, self._recent_swing() / 2)

    def _accept(self, rise: Rise) -> None:
        """Take the rise's level as the one to judge by from here on."""
        self._note_swing(rise, came_back=False)
        if not rise.is_noise:
            risen = self._as_risen(rise)
            if self.risen and risen.since != self.risen.since and self.risen.base < risen.base:
                risen.base = self.risen.base
                risen.bar = self.risen.bar
            self.risen = risen
        self.rise = None
        self._measure(afresh=True)
        self._set_base(max(self.base, median(self.recent[-3:]) - self.noise))

    def _as_risen(self, rise: Rise) -> Risen:
        """Summarise a rise. A climb that goes on is dated from where it began."""
        earlier = self.risen
        if earlier and rise.last_calm_step <= earlier.until + LONG_JOB.jump_steps:
            return replace(earlier, level=rise.level, until=self.last_step)
        since = rise.steps[0]
        return Risen(
            base=rise.base, bar=rise.bar, level=rise.level, since=since, until=self.last_step
        )

    def _deserves_a_warning(self, rise: Rise, ended: bool) -> bool:
        if not ended:
            lasted = self.last_step - rise.steps[0] >= LONG_JOB.patience_steps
            is_sure = rise.score >= 3 and rise.calm_readings >= 5 and rise.is_clear
            return lasted and is_sure and not rise.is_noise
        if rise.score >= LONG_JOB.level_readings:
            return not rise.is_noise
        last = min(self.recent[-min(3, rise.readings) :])
        if rise.readings == 1 or rise.calm_readings < 5:
            collapsed = self._jump_rule().collapsed_above(rise.base)
            return rise.is_clear and last > min(collapsed, 2 * abs(rise.bar))
        return last > max(rise.bar, rise.base + LONG_JOB.clear_z / 2 * rise.noise)

    def _behind_the_sweep(self, loss: float) -> Alarm | None:
        """Judge a job that stays far above where a sweep's runs had got to."""
        expected = self.expected
        if not expected or self.last_step < 2 * expected.steps or self.may_rise:
            return None
        final = expected.final_loss
        bar = expected.bar
        if bar is None or self.risen or self.base <= bar:
            self.behind = None
            return None
        if self.behind is None:
            self.behind = self._new_rise(final, bar)
        behind = self.behind
        behind.add(self.last_step, loss)
        patience = max(LONG_JOB.patience_steps, 4 * expected.steps)
        if self.last_step - behind.steps[0] < patience or behind.readings % LONG_JOB.level_readings:
            return None
        if behind.fall_since(0)[0] > LONG_JOB.healing_share or behind.spread_since(0)[0] <= bar:
            return None
        detail = f"the loss stays at {behind.level:.3g}, where the sweep's runs reached {final:.3g}"
        return Alarm(Outcome.DIVERGED, detail, behind.steps[0])


def _extended(run: tuple[int, int] | None, step: int) -> tuple[int, int]:
    return (run[0], run[1] + 1) if run else (step, 1)
