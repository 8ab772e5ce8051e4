"""The judge of a log: the rules of a long job, and the ways in which logs hide a NaN."""

import math
from collections import deque
from dataclasses import replace

from stabsearch.core.trial import Outcome
from stabsearch.judging.job_monitor import Expectation, JobMonitor
from stabsearch.judging.run_monitor import Alarm
from stabsearch.logs.events import Event, Signal

# Trainer rounds to four places, so only a loss that was far above that cannot have become 0.
_CLEARLY_ABOVE_ZERO = 0.01
_MAX_NAMES = 8
_MAX_WARNINGS = 10
_HIDDEN = "the loss is logged as 0, which is how Hugging Face's Trainer prints NaN"


class LogJudge:
    """An alarm's `step` is the first bad one. Where a log has no steps, its losses are counted.

    The first alarm stands: `see` and `finish` give it again from then on.
    """

    def __init__(
        self,
        expected: Expectation | None = None,
        *,
        abort_on_nan_loss: bool = True,
        abort_on_inf_loss: bool = True,
        abort_on_divergence: bool = True,
    ) -> None:
        self.alarm: Alarm | None = None
        self.step: int | None = None
        self.losses = 0
        self.has_steps = False
        self.warnings: list[str] = []
        self._expected = expected
        self._on_nan, self._on_inf = abort_on_nan_loss, abort_on_inf_loss
        self._on_divergence = abort_on_divergence
        # Losses of different names have different sizes, so each has its own monitor.
        self._monitors: dict[str, JobMonitor] = {}
        self._judged: dict[str, int] = {}
        self._updates = JobMonitor()
        self._scaled = False
        self._recent: deque[float] = deque(maxlen=5)
        # Alarms that stand only if the log ends before something healthy clears them.
        self._pending: dict[str, Alarm] = {}
        self._validated = False
        self._blanks = self._longest_gap = 0
        self._blank_since: int | None = None

    def see(self, event: Event) -> Alarm | None:
        if self.alarm:
            return self.alarm
        self.losses += event.loss is not None
        if event.step is not None:
            self.step, self.has_steps = event.step, True
        elif event.loss is not None and not self.has_steps:
            self.step = self.losses
        self._scaled |= event.loss_scale not in (None, 1.0)
        self._see_gaps(event)
        alarm = (
            self._see_updates(event)
            or (self._see_loss(event, event.loss) if event.loss is not None else None)
            or (self._see_signal(event, event.signal) if event.signal else None)
        )
        if alarm:
            self.alarm = alarm if alarm.step is not None else replace(alarm, step=self.step)
        return self.alarm

    def finish(self) -> Alarm | None:
        if self._blanks >= max(3, 2 * self._longest_gap + 1) and self.losses and self._on_nan:
            detail = "the loss is empty from here on, which is how many writers save NaN"
            self._pending["blank"] = Alarm(Outcome.NONFINITE, detail, self._blank_since)
        monitors = [*(self._monitors.values() if self._on_divergence else ()), self._updates]
        alarms = [self.alarm, *self._pending.values(), *(each.finish() for each in monitors)]
        self.alarm = next(filter(None, alarms), None)
        return self.alarm

    def _see_loss(self, event: Event, loss: float) -> Alarm | None:
        self._pending.pop("oom", None)  # the job recovered, as a search for a batch size does
        if not math.isfinite(loss):
            if not (self._on_nan if math.isnan(loss) else self._on_inf):
                return None
            detail = f"the loss is {'NaN' if math.isnan(loss) else 'infinite'}"
            if event.signal and event.signal.kind == "nonfinite":
                detail = event.signal.message
            return Alarm(Outcome.NONFINITE, detail, self._first_bad_step())
        if loss == 0 and event.hides_nan and self._zero_is_suspect(event):
            return self._see_hidden_nan(event) if self._on_nan else None
        self._pending.pop("zero", None)
        self._recent.append(abs(loss))
        name, step = event.loss_name, self.step or 0
        if name not in self._monitors and len(self._monitors) < _MAX_NAMES:
            expected = None if self._monitors else self._expected
            self._monitors[name] = JobMonitor(expected, may_rise="+" in name)
        if name not in self._monitors or not self._on_divergence:
            return None
        if event.step is not None and self._judged.get(name) == step:
            return None  # one reading a step, however many ranks print it
        self._judged[name] = step
        return self._monitors[name].see_step(step, loss)

    def _zero_is_suspect(self, event: Event) -> bool:
        has_gradient = event.grad_norm is not None and 0 < event.grad_norm < math.inf
        converged = min(self._recent, default=math.inf) < _CLEARLY_ABOVE_ZERO
        return not has_gradient and not converged

    def _see_hidden_nan(self, event: Event) -> Alarm | None:
        alarm = Alarm(Outcome.NONFINITE, _HIDDEN, self._first_bad_step())
        if "zero" in self._pending or not math.isfinite(event.grad_norm or 0):
            return self._pending.get("zero", alarm)
        self._pending["zero"] = alarm
        return None

    def _first_bad_step(self) -> int | None:
        """With no scaler to absorb it, a bad gradient just before is where the damage was done."""
        since = self._updates.overflow_since
        return self.step if since is None or self._scaled else since

    def _see_updates(self, event: Event) -> Alarm | None:
        alarm = None
        if event.signal and event.signal.kind == "overflow":
            self._scaled = True
            if event.step is not None:
                alarm = self._updates.see_update(event.step, overflowed=True)
            elif event.loss_scale is not None:
                # These messages have no step, and stand between the lines that have one.
                self._updates.see_update((self.step or 0) + 1, overflowed=True)
        elif event.loss is not None and self.step is not None:
            overflowed = not math.isfinite(event.grad_norm or 0)
            alarm = self._updates.see_update(self.step, overflowed=overflowed)
        if event.loss_scale is not None:
            alarm = self._updates.see_loss_scale(event.loss_scale) or alarm
        return alarm

    def _see_signal(self, event: Event, signal: Signal) -> Alarm | None:
        if signal.kind == "oom":
            self._pending.setdefault("oom", Alarm(Outcome.OOM, signal.message, self.step))
        elif signal.kind == "diverged":
            return Alarm(Outcome.DIVERGED, signal.message, self._updates.overflow_since)
        elif signal.kind == "nonfinite" and self._on_nan:
            # The last step that was printed was healthy.
            after = self.step + 1 if event.step is None and self.step is not None else None
            return Alarm(Outcome.NONFINITE, signal.message, after)
        elif signal.kind == "warning":
            self._warn(signal.message)
        return None

    def _see_gaps(self, event: Event) -> None:
        if event.blank:
            self._blank_since = self._blank_since if self._blanks else self.step
            self._blanks += 1
        elif event.loss is not None:
            self._longest_gap, self._blanks = max(self._longest_gap, self._blanks), 0
        if event.validation_loss is None:
            return
        if math.isfinite(event.validation_loss):
            self._validated = True
            self._pending.pop("validation", None)
        elif self._validated and self._on_nan:
            detail = "the validation loss stopped being finite"
            self._pending.setdefault("validation", Alarm(Outcome.NONFINITE, detail, self.step))
        else:
            self._warn("a validation loss was not finite")

    def _warn(self, message: str) -> None:
        if message not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
            self.warnings.append(message)
