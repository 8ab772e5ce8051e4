"""Notice an unbroken run of overflows. Isolated ones are how a scaler finds its scale."""

from dataclasses import dataclass, replace

from stabsearch.core.trial import Outcome
from stabsearch.judging.alarm import Alarm, collapsed_scale
from stabsearch.judging.policy import LONG_JOB


@dataclass
class Overflows:
    since: int | None = None
    count: int = 0

    def see_update(self, step: int, *, overflowed: bool) -> Alarm | None:
        if not overflowed:
            self.since = None
            self.count = 0
            return None
        if self.since is None:
            self.since = step
        self.count += 1
        return self.finish() if step - self.since >= LONG_JOB.overflow_steps else None

    def see_loss_scale(self, scale: float) -> Alarm | None:
        alarm = collapsed_scale(scale)
        return alarm and replace(alarm, step=self.since)

    def finish(self) -> Alarm | None:
        if self.count < LONG_JOB.overflow_readings:
            return None
        detail = f"the gradients were not finite {self.count} times in a row"
        return Alarm(Outcome.DIVERGED, detail, self.since)
