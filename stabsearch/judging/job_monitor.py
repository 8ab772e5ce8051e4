"""The rules of a trial, and those that only a long job needs: it has progress to lose."""

from collections import deque
from dataclasses import dataclass, replace
from statistics import median

from stabsearch.core.trial import Outcome
from stabsearch.judging.policy import JUDGING
from stabsearch.judging.run_monitor import Alarm, RunMonitor, ceiling_over

_KEPT = 256


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """What healthy runs of the same job did: from `first_loss` to `final_loss` in `steps`."""

    first_loss: float
    final_loss: float
    steps: int


class JobMonitor(RunMonitor):
    """Also sees a loss that fell, then rose and stayed up, and overflows that never end.

    `may_rise` is for a loss with no duty to stay down, such as a GAN's.
    """

    def __init__(self, expected: Expectation | None = None, *, may_rise: bool = False) -> None:
        super().__init__()
        self.may_rise = may_rise
        self._opening: list[float] = []
        self._due_step: int | None = None
        self._due_loss = 0.0
        if expected:
            self._first, self._opening = expected.first_loss, [expected.first_loss] * 3
            self._due_step, self._due_loss = 2 * expected.steps, expected.final_loss
        self._steps: deque[int] = deque(maxlen=JUDGING.level_readings)
        self._first_step: int | None = None
        self._blown_since: int | None = None
        self._best: float | None = None
        # How long the loss first took to halve. It is given as long to do so again.
        self._fall_steps: int | None = None
        self._high_since: int | None = None
        self._high_readings = 0
        self._high_count = 0
        # Every `_stride`th loss since `_high_since`.
        self._high: list[float] = []
        self._stride = 1
        self._overflow_since: int | None = None
        self._overflows = 0

    def see_step(self, step: int, loss: float) -> Alarm | None:
        """`loss` is finite. Steps may be skipped, as in a log."""
        alarm = self.see_loss(loss)
        self._steps.append(step)
        if self._first_step is None:
            self._first_step = step
        if self._blown_steps == 1:
            self._blown_since = step
        if len(self._opening) < 3:
            self._opening.append(loss)
        if len(self._steps) == JUDGING.level_readings:
            self._follow(step, loss)
        if alarm:
            return self._dated(alarm)
        return self._relapse(max(JUDGING.relapse_steps, 2 * (self._fall_steps or 0)))

    def see_update(self, step: int, *, overflowed: bool) -> Alarm | None:
        """Isolated overflows are how a scaler finds its scale. An unbroken run of them is not."""
        if not overflowed:
            self._overflow_since, self._overflows = None, 0
            return None
        if self._overflow_since is None:
            self._overflow_since = step
        self._overflows += 1
        return self._stuck() if step - self._overflow_since >= JUDGING.overflow_steps else None

    def see_loss_scale(self, scale: float) -> Alarm | None:
        alarm = super().see_loss_scale(scale)
        return alarm and replace(alarm, step=self._overflow_since)

    @property
    def overflow_since(self) -> int | None:
        return self._overflow_since

    def finish(self) -> Alarm | None:
        if alarm := super().finish():
            return self._dated(alarm)
        if self._high and self._best is not None and self._high_since is not None:
            start = max(self._opening)
            if min(self._high[-5:]) > 2 * start - self._best and (alarm := self._relapse(0, 5)):
                return alarm  # as far above its start as it had been below
        return self._stuck() or self._relapse(
            max(JUDGING.final_relapse_steps, self._fall_steps or 0)
        )

    def _dated(self, alarm: Alarm) -> Alarm:
        known = [step for step in (self._blown_since, self._high_since) if step is not None]
        return replace(alarm, step=min(known, default=None))

    def _stuck(self) -> Alarm | None:
        if self._overflows < JUDGING.overflow_readings:
            return None
        detail = f"the gradients were not finite {self._overflows} times in a row"
        return Alarm(Outcome.DIVERGED, detail, self._overflow_since)

    def _follow(self, step: int, loss: float) -> None:
        window = list(self._recent)[-JUDGING.level_readings :]
        held = sorted(window)[-2]  # nearly every reading was this low, so luck did not set it
        if self._due_step is not None and step >= self._due_step:
            held = min(held, self._due_loss)
        self._best = best = held if self._best is None else min(self._best, held)
        bar, start = ceiling_over(best), sorted(self._opening)[1]
        if 0 <= best < start / 2 and not self.may_rise:
            if self._fall_steps is None:
                self._fall_steps = step - (self._first_step or 0)
            # Half of the progress is gone, and the loss has doubled or is back at its start.
            bar = min(bar, max((start + best) / 2, min(2 * best, 0.9 * start)))
        if self._high_since is None:
            if loss <= bar:
                return
            self._high_since, self._high, self._stride = step, [], 1
            self._high_readings = self._high_count = 0
        if self._high_readings % self._stride == 0:
            self._high.append(loss)
            if len(self._high) == _KEPT:
                self._high, self._stride = self._high[::2], 2 * self._stride
        self._high_readings += 1
        self._high_count += loss > bar
        came_down = self._high_readings >= JUDGING.level_readings and median(window) <= bar
        if came_down or self._high_count < JUDGING.high_share * self._high_readings:
            self._high_since = None

    def _relapse(self, patience: int, readings: int = JUDGING.level_readings) -> Alarm | None:
        since, best, high = self._high_since, self._best, self._high
        if since is None or best is None or self._high_readings < readings:
            return None
        if self._steps[-1] - since < patience:
            return None
        earlier, later = median(high[: len(high) // 2]), median(high[len(high) // 2 :])
        if later - best < JUDGING.healing_ratio * (earlier - best):
            return None  # it is on its way down again, as after a change of data
        detail = f"the loss rose from {best:.3g} to {later:.3g} and stayed up"
        if self._due_step is not None and best == self._due_loss:
            detail = f"the loss stays at {later:.3g}, where the sweep's runs reached {best:.3g}"
        return Alarm(Outcome.DIVERGED, detail, since)
