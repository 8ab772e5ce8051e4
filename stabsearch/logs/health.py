"""The judge of a log: the rules of a long job, and the ways in which logs hide a NaN."""

import math
from collections import deque
from dataclasses import replace

from stabsearch.core.trial import Outcome
from stabsearch.judging.alarm import Alarm
from stabsearch.judging.detector import Expectation
from stabsearch.judging.overflows import Overflows
from stabsearch.logs.curve import Curve
from stabsearch.logs.events import Event, Signal
from stabsearch.logs.gaps import Gaps

# Trainer rounds to four places, so only a loss that was far above that cannot have become 0.
_CLEARLY_ABOVE_ZERO = 0.01
_MAX_NAMES = 8
_MAX_WARNINGS = 10
# So few losses without a step, before the first with one, were settings.
_MAX_SETTINGS = 5
_HIDDEN = "the loss is logged as 0, which is how Hugging Face's Trainer prints NaN"


class LogJudge:
    """Judges the events of a log as they come.

    An alarm's `step` is the first bad one. Where a log has no steps, its losses are counted.

    The first alarm stands: `see` and `finish` give it again from then on. Steps are counted on from
    one run to the next; `Runs` gives each a judge of its own.
    """

    def __init__(
        self,
        expected: Expectation | None = None,
        *,
        is_trial: bool = False,
        abort_on_nan_loss: bool = True,
        abort_on_inf_loss: bool = True,
        abort_on_divergence: bool = True,
    ) -> None:
        self.alarm: Alarm | None = None
        self.step: int | None = None
        self.losses = 0
        self.has_steps = False
        self._runs = 1
        self._expected = expected
        self._is_trial = is_trial
        self._on_nan = abort_on_nan_loss
        self._on_inf = abort_on_inf_loss
        self._on_divergence = abort_on_divergence
        # Losses of different names have different sizes, so each is a curve of its own.
        self._curves: dict[str, Curve] = {}
        self._origin = 0
        self._overflows = Overflows()
        self._gaps = Gaps()
        self._scaled = False
        self._validated = False
        self._rewinds = False
        self._recent: deque[float] = deque(maxlen=5)
        # Alarms that stand only if the log ends before something healthy clears them.
        self._pending: dict[str, Alarm] = {}
        self._warnings: list[str] = []
        # Those among them that are the job's own words.
        self.messages: set[str] = set()

    def see(self, event: Event) -> Alarm | None:
        if self.alarm:
            return self.alarm
        self._place(event)
        self._scaled |= event.loss_scale not in (None, 1.0)
        self._gaps.see(event, self.step)
        self._see_validation(event.validation_loss)
        alarm = (
            self._see_updates(event)
            or (self._see_loss(event, event.loss) if event.loss is not None else None)
            or (self._see_signal(event, event.signal) if event.signal else None)
        )
        if alarm and alarm.step is None:
            alarm = replace(alarm, step=self.step)
        if not self._rewinds or (event.signal and "training broke" in event.signal.message.lower()):
            self.alarm = alarm
        elif alarm:
            # The job's own guard acts first, and its message may come before this line or after.
            self._pending.setdefault("rewind", alarm)
            self._curves = {}
            self._overflows = Overflows()
        elif event.loss is not None and (passed := self._pending.pop("rewind", None)):
            self._warn(f"at step {passed.step}, {passed.detail}, which was left to the job's guard")
        return self.alarm

    def finish(self) -> Alarm | None:
        alarms = [self.alarm, *self._pending.values()]
        if self._on_nan:
            alarms.append(self._gaps.finish())
        if self._on_divergence:
            alarms += [curve.finish() for curve in self._curves.values()]
        alarms.append(self._overflows.finish())
        self.alarm = next(filter(None, alarms), None)
        return self.alarm

    def concerns(self, *, ended: bool) -> dict[str, str]:
        """What may be broken or may be intended, each under a key that outlasts its numbers."""
        of_gaps = self._gaps.warnings() if ended and not self.alarm else []
        found = {each: each for each in self._warnings + of_gaps}
        if self._on_divergence and not self.alarm:
            for name, curve in self._curves.items():
                found |= {f"{name} {k}": v for k, v in curve.concerns(ended=ended).items()}
        return found

    def notes(self) -> list[str]:
        """How the log was read."""
        sums = (name for name, curve in self._curves.items() if curve.is_a_sum)
        return [f"{name} was read as a running sum" for name in sums]

    def fresh(self) -> "LogJudge":
        """Return a judge with the same options, for another run of the same log."""
        judge = LogJudge(
            self._expected,
            is_trial=self._is_trial,
            abort_on_nan_loss=self._on_nan,
            abort_on_inf_loss=self._on_inf,
            abort_on_divergence=self._on_divergence,
        )
        judge._rewinds = self._rewinds
        return judge

    def ends_run(self, event: Event) -> bool:
        """Whether a new run begins with this event, and not just an epoch."""
        if not event.restarts or event.loss is None or event.is_rescaled or not self.losses:
            return False
        if event.opens_stage:
            return True
        if self.alarm and self.alarm.outcome is Outcome.NONFINITE:
            return math.isfinite(event.loss)
        if curve := self._curves.get(event.loss_name):
            return curve.is_far_from(event.loss, event.count)
        return 0 < len(self._curves) < _MAX_NAMES

    def next_run(self, event: Event) -> "LogJudge":
        """Return the judge of the run that begins with this event, which counts its own steps."""
        judge = self.fresh()
        judge._expected = None
        judge._curves = self._next_curves(event)
        if event.step is not None and event.count is not None and event.epoch is None:
            judge._origin = event.step - event.count
        judge.has_steps = event.step is not None
        return judge

    def _next_curves(self, event: Event) -> dict[str, Curve]:
        earlier = None if event.opens_stage or self.alarm else self._curves.get(event.loss_name)
        curve = Curve(event.loss_name, None, is_trial=self._is_trial, earlier=earlier)
        return {event.loss_name: curve}

    def _place(self, event: Event) -> None:
        if event.loss is not None:
            if event.step is not None and not self.has_steps and self.losses <= _MAX_SETTINGS:
                self._curves = {}
                self.losses = 0
            elif event.is_rescaled and event.loss_name in self._curves:
                self._curves[event.loss_name].rescale(1000)
            elif self.ends_run(event):
                self._begin_run(event)
            self.losses += 1
        if event.step is not None:
            self.step = event.step - self._origin
            self.has_steps = True
        elif event.loss is not None and not self.has_steps:
            self.step = self.losses

    def _begin_run(self, event: Event) -> None:
        for curve in self._curves.values() if self._on_divergence else ():
            if alarm := curve.finish():
                self._pending.setdefault("run", alarm)
            for concern in [alarm.detail] if alarm else curve.concerns(ended=True).values():
                self._warn(f"in run {self._runs}, {concern}")
        self._curves = self._next_curves(event)
        self._overflows = Overflows()
        self._expected = None
        self._runs += 1

    def _see_loss(self, event: Event, loss: float) -> Alarm | None:
        self._pending.pop("oom", None)  # the job recovered, as a search for a batch size does
        # Where steps have numbers, a loss without one is a summary, a setting or generated text.
        lacks_step = self.has_steps and event.step is None and not event.hides_nan
        if not math.isfinite(loss):
            return self._see_nonfinite(event, loss, lacks_step)
        if loss == 0 and event.hides_nan and self._zero_is_suspect(event):
            return self._see_hidden_nan(event) if self._on_nan else None
        self._pending.pop("zero", None)
        self._recent.append(abs(loss))
        if lacks_step:
            return None
        if stepless := self._pending.pop("stepless", None):
            self._warn(f"a line after step {stepless.step} has a loss that is not finite")
        name = event.loss_name
        if name not in self._curves and len(self._curves) < _MAX_NAMES:
            expected = None if self._curves else self._expected
            self._curves[name] = Curve(name, expected, is_trial=self._is_trial)
        if name not in self._curves or not self._on_divergence:
            return None
        return self._curves[name].see(self.step or 0, event)

    def _see_nonfinite(self, event: Event, loss: float, lacks_step: bool) -> Alarm | None:
        if not (self._on_nan if math.isnan(loss) else self._on_inf):
            return None
        detail = f"the loss is {'NaN' if math.isnan(loss) else 'infinite'}"
        if event.signal and event.signal.kind == "nonfinite":
            detail = event.signal.message
        alarm = Alarm(Outcome.NONFINITE, detail, self._first_bad_step())
        if not lacks_step or "stepless" in self._pending:
            return alarm
        self._pending["stepless"] = alarm
        return None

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
        """Return where a NaN began: with no scaler to absorb it, at a bad gradient just before."""
        since = self._overflows.since
        return self.step if since is None or self._scaled else since

    def _see_updates(self, event: Event) -> Alarm | None:
        alarm = None
        overflows = self._overflows
        if event.signal and event.signal.kind == "overflow":
            self._scaled = True
            if event.step is not None:
                alarm = overflows.see_update(self.step or 0, overflowed=True)
            elif event.loss_scale is not None:
                # These messages have no step, and stand between the lines that have one.
                overflows.see_update((self.step or 0) + 1, overflowed=True)
        elif event.loss is not None and self.step is not None:
            overflowed = not math.isfinite(event.grad_norm or 0)
            alarm = overflows.see_update(self.step, overflowed=overflowed)
        if event.loss_scale is not None:
            alarm = overflows.see_loss_scale(event.loss_scale) or alarm
        return alarm

    def _see_signal(self, event: Event, signal: Signal) -> Alarm | None:
        if signal.kind == "oom":
            self._pending.setdefault("oom", Alarm(Outcome.OOM, signal.message, self.step))
        elif signal.kind == "diverged":
            return Alarm(Outcome.DIVERGED, signal.message, self._overflows.since)
        elif signal.kind == "nonfinite" and self._on_nan:
            # The last step that was printed was healthy.
            after = self.step + 1 if event.step is None and self.step is not None else None
            return Alarm(Outcome.NONFINITE, signal.message, after)
        elif signal.kind == "rewinding":
            self._rewinds = True
        elif signal.kind == "rewound":
            self._curves = {}
            self._pending = {}
            self._overflows = Overflows()
        if signal.kind in ("warning", "rewound"):
            message = signal.message.removeprefix("stabsearch: ")
            self._warn(message)
            self.messages |= {message} & set(self._warnings)
        return None

    def _see_validation(self, loss: float | None) -> None:
        if loss is None:
            return
        if math.isfinite(loss):
            self._validated = True
            self._pending.pop("validation", None)
        elif self._validated and self._on_nan:
            detail = "the validation loss stopped being finite"
            self._pending.setdefault("validation", Alarm(Outcome.NONFINITE, detail, self.step))
        else:
            self._warn("a validation loss was not finite")

    def _warn(self, message: str) -> None:
        if message not in self._warnings and len(self._warnings) < _MAX_WARNINGS:
            self._warnings.append(message)
