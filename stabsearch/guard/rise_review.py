"""Tell a task that got harder from a model that got worse, by comparing the model with itself.

New data or a new loss term lifts the loss and leaves the model as it was. Damage shows in the
model or in its training: the output varies less with the input, the weights leap or shrink, or
the rate has climbed.
"""

from dataclasses import dataclass, field
from statistics import median

from stabsearch.core.trial import Outcome
from stabsearch.judging.alarm import Alarm
from stabsearch.judging.detector import Detector
from stabsearch.judging.policy import JUDGING, LONG_JOB
from stabsearch.judging.rise import Rise, Risen

_KEPT, _POOLED = 32, 3


@dataclass(frozen=True, kw_only=True)
class Look:
    """The job at one step. `variation` is the output's standard deviation across the batch."""

    step: int
    loss: float
    variation: float
    weight_norm: float
    rate: float


@dataclass(kw_only=True)
class Findings:
    """The evidence that a rise is damage. None of it is withdrawn while the rise is reviewed."""

    # What training did to the model, in words, and whether that was a rate that climbed.
    cause: str | None = None
    rate_climbed: bool = False
    # Whether the output lost too much of its variation, and the loss too much of its fall.
    has_narrowed: bool = False
    is_large: bool = False

    def __bool__(self) -> bool:
        return self.cause is not None or self.has_narrowed or self.is_large


@dataclass(kw_only=True)
class RiseReview:
    looks: list[Look] = field(default_factory=list)
    # The highest rate at which the loss has fallen.
    held_rate: float = 0.0
    # The look at the loss's last large gain. Later, a model mostly grows surer of what it knows.
    learnt: Look | None = None
    # The rise under review: its first step, and the output's variation before it.
    since: int | None = None
    variation_before: float = 0.0
    # The job has gone on to learn at its new level. Until then, a further rise is part of this one.
    is_settled: bool = False
    # The loss rose from the job's first steps while the output grew, as a generator's does.
    grows_with_output: bool = False
    findings: Findings = field(default_factory=Findings)
    # The last look at which the loss had jumped and was not learning, as it would on new data.
    flat_jump_at: int | None = None
    # The look from which the model has been near a constant guess, and has not been learning.
    stuck: Look | None = None

    @property
    def sliding_since(self) -> int | None:
        """Where a rise began that the job has not learnt from since, however long ago."""
        return None if self.is_settled else self.since

    def warning(self, step: int, detector: Detector, of_loss: str | None) -> str | None:
        """Return what to say of a rise. `of_loss` is the warning that the loss alone would give."""
        rise = self._review(step, detector)
        if rise is None:
            return of_loss
        if self.findings.cause:
            return f"{of_loss or rise.describe()}: {self.findings.cause}"
        if of_loss and self.findings.has_narrowed:
            return f"{of_loss}: the output varies less with the input than it did"
        return None if self._is_sound(step, rise, detector) else of_loss

    def _is_sound(self, step: int, rise: Risen, detector: Detector) -> bool:
        """Return whether the model was seen before the rise and of late, and shows no damage."""
        is_seen = bool(self.looks) and step - self.looks[-1].step <= LONG_JOB.patience_steps
        if not (is_seen and self.variation_before > 0):
            return False
        if self.findings or detector.recoveries.began_with_a_blow_up(rise):
            return False
        is_flat_jump = self.flat_jump_at is not None and self.flat_jump_at > rise.since
        return self.grows_with_output or not is_flat_jump

    def see(self, look: Look, detector: Detector) -> None:
        if detector.suspect_since is None:
            self._settle(look, detector)
            self._note_progress(look, detector)
        elif detector.rise:
            self.flat_jump_at = look.step if _never_fell(detector.rise) else None
        self.looks.append(look)
        del self.looks[:-_KEPT]
        rise = self._review(look.step, detector)
        if rise is None or not self._is_near_a_constant_guess(rise, detector):
            self.stuck = None
        elif self.stuck is None or self._has_fallen(self.stuck, rise):
            self.stuck = look

    def _review(self, step: int, detector: Detector) -> Risen | None:
        """Bring the findings up to date, and return the rise that they are of."""
        rise = detector.standing_rise()
        if rise is None:
            self._close()
            return None
        if self.since is None or (self.is_settled and rise.is_recent(step)):
            self.since = rise.since
            self.is_settled = False
            earlier = [look for look in self.looks if look.step < rise.since]
            self.variation_before = _variation(earlier)
        if self.variation_before > 0 and rise.is_recent(step):
            is_early = self.since - detector.first_step <= LONG_JOB.early_steps
            self.grows_with_output |= is_early and self._has_grown(rise)
            if self.findings.cause is None:
                self._find_cause(step)
            self.findings.has_narrowed |= self._kept < LONG_JOB.sound_share
            self.findings.is_large |= self._is_large(rise, detector)
        return rise

    def collapse(self, step: int, detector: Detector) -> Alarm | None:
        """Return an alarm if the model has come to a constant guess, at any pace, and stays."""
        patience = max(LONG_JOB.patience_steps, 2 * (detector.fall_steps or 0))
        rise = detector.standing_rise()
        if rise is None or self.stuck is None or step - self.stuck.step < patience:
            return None
        return self._alarm(rise)

    def decline(self, detector: Detector) -> Alarm | None:
        """Return an alarm, enough to go back for, if training is taking it to a constant guess."""
        rise = detector.standing_rise()
        if rise is None or self.findings.cause is None or detector.may_rise:
            return None
        if not _has_lost_much(rise, detector):
            return None
        return self._alarm(rise) if self._kept < LONG_JOB.declined_share else None

    def wants_looks(self, step: int, detector: Detector) -> bool:
        """Whether a rise is under review, so that the model should be looked at often."""
        risen = detector.risen
        return bool(self.findings) or (risen is not None and risen.is_recent(step))

    def forget_after(self, step: int) -> None:
        """Drop what was seen after `step`, to which the job has gone back."""
        self.looks = [look for look in self.looks if look.step <= step]
        self.flat_jump_at = None
        self._close()

    def _close(self) -> None:
        self.since = None
        self.stuck = None
        self.is_settled = False
        self.findings = Findings()

    def _settle(self, look: Look, detector: Detector) -> None:
        """Clear a rise that the job has learnt from, so that later harm is not dated from it."""
        risen = detector.risen
        if risen is None or self.stuck or risen.is_recent(look.step):
            return
        if self.findings and not detector.recoveries.is_overdue:
            return  # its warning may yet come
        least_fall = max(LONG_JOB.healing_share * (risen.level - risen.base), detector.noise)
        if look.loss < min(risen.level - least_fall, (detector.start + risen.base) / 2):
            self.is_settled = True
            self.findings = Findings()

    @property
    def _kept(self) -> float:
        """The share of the output's variation that is left."""
        if not self.looks or not self.variation_before:
            return 1.0
        return _variation(self.looks) / self.variation_before

    def _note_progress(self, look: Look, detector: Detector) -> None:
        if self.sliding_since is not None:
            return
        looks = [each for each in self.looks if each.step >= (self.since or 0)]
        if all(look.loss < each.loss for each in looks):
            self.held_rate = max(self.held_rate, look.rate)
        least_gain = LONG_JOB.rise_share * abs(detector.start - look.loss)
        if self.learnt is None or self.learnt.loss - look.loss > least_gain:
            self.learnt = look

    def _find_cause(self, step: int) -> None:
        recent = [look for look in self.looks if step - look.step <= LONG_JOB.weight_steps]
        if not recent:
            return
        rate = max(look.rate for look in recent)
        if rate > LONG_JOB.climbed_factor * self.held_rate > 0:
            self.findings.rate_climbed = True
            climb = f"from {self.held_rate:.3g} to {rate:.3g}"
            self.findings.cause = f"the learning rate climbed {climb}"
            return
        now = recent[-1].weight_norm
        for then in (look.weight_norm for look in recent):
            if max(then, now) > LONG_JOB.weight_factor * min(then, now) > 0:
                self.findings.cause = f"the weights' norm went from {then:.3g} to {now:.3g}"
                return

    def _has_grown(self, rise: Risen) -> bool:
        earlier = [look.variation for look in self.looks if look.step < rise.since]
        return bool(earlier) and _variation(self.looks) > LONG_JOB.grown_factor * max(earlier)

    def _is_large(self, rise: Risen, detector: Detector) -> bool:
        if self.grows_with_output:
            return rise.level > JUDGING.blow_up_factor * max(abs(detector.start), abs(rise.base))
        return _has_lost_much(rise, detector)

    def _is_near_a_constant_guess(self, rise: Risen, detector: Detector) -> bool:
        if not _has_lost_much(rise, detector):
            return False
        if self.findings.cause is not None:
            # At a high rate, noise in the weights keeps the output varying a little.
            return self._kept < LONG_JOB.noisy_guess_share
        needed = min(self.variation_before, self.learnt.variation if self.learnt else 0.0)
        return _variation(self.looks) < LONG_JOB.narrow_share * needed

    def _has_fallen(self, earlier: Look, rise: Risen) -> bool:
        fall = earlier.loss - self.looks[-1].loss
        return fall > LONG_JOB.healing_share * (earlier.loss - rise.base)

    def _alarm(self, rise: Risen) -> Alarm:
        detail = (
            f"the loss rose from {rise.base:.3g} to {rise.level:.3g}, and the model is sliding to "
            f"a constant guess: its output varies {self._kept:.0%} as much as it did"
        )
        if self.findings.cause:
            detail += f", and {self.findings.cause}"
        return Alarm(Outcome.DIVERGED, detail, self.since)


def _has_lost_much(rise: Risen, detector: Detector) -> bool:
    return rise.level - rise.base > LONG_JOB.costly_share * (detector.start - rise.base)


def _never_fell(rise: Rise) -> bool:
    first = median(rise.losses[: 2 * LONG_JOB.level_readings])
    return rise.is_flat_jump() and first - rise.level < LONG_JOB.costly_share * (first - rise.base)


def _variation(looks: list[Look]) -> float:
    return median(look.variation for look in looks[-_POOLED:]) if looks else 0.0
