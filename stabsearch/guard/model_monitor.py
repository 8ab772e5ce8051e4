"""What the model shows beside its loss: gradients that vanish, an output that no longer varies."""

import math
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from stabsearch.core.trial import Outcome
from stabsearch.guard.output_probe import OutputProbe
from stabsearch.guard.rise_review import Look, RiseReview
from stabsearch.guard.vanishing import FirstGradients, Vanished
from stabsearch.instrument.hooks import anything_is_compiled
from stabsearch.instrument.rates import highest_rate
from stabsearch.instrument.tensors import joint_norm
from stabsearch.instrument.watcher import TensorWatcher
from stabsearch.judging.alarm import Alarm
from stabsearch.judging.detector import Detector
from stabsearch.judging.policy import JUDGING, LONG_JOB

# Hooks stay on the model from one step to the next, so round steps, which save it, are avoided.
_FIRST_LOOKS, _OFFSET = (3, 53, 503), 13
# The steps between readings: while there is a sign of harm, and while there is none.
_PERIOD = LONG_JOB.gradient_steps
_CALM_PERIOD = 4 * _PERIOD
_NOTHING = [0.0] * 9


class ModelMonitor:
    """`read` gives this rank's numbers, and `judge` takes their means over the ranks."""

    def __init__(self, models: Sequence[nn.Module], watcher: TensorWatcher) -> None:
        self._watcher = watcher
        self._probe = OutputProbe(models[0]) if len(models) == 1 else None
        self._first_gradients = FirstGradients()
        self._vanished: Vanished | None = None
        self._steps = 0
        self._widest = 0.0
        # The weights that were trained at the first look. Any unfrozen later would swell the norm.
        self._weighed: list[str] = []
        self._rate = 0.0
        self._is_listening = False
        # A routine look only shows the review what the model is like, and hooks one layer.
        self._is_routine = False
        self.forget()

    def forget(self) -> None:
        """Drop the signs of harm, since the weights have been replaced."""
        self._wants_gradients = True
        self._has_risen = False
        self._narrow_looks = 0
        self._idle_until = 0
        self._vanished_since: int | None = None
        self._constant_since: int | None = None
        self.unhook()

    def unhook(self) -> None:
        self._is_listening = False
        if self._probe:
            self._probe.take()

    def see_update(self, optimizer: Optimizer) -> None:
        """Read the gradients, and the rate that was used, while they are still in place."""
        if self._wants_gradients:
            self._measure_gradients()
        if self._is_listening:
            self._rate = max(self._rate, highest_rate([optimizer]))

    def _measure_gradients(self) -> None:
        gradients = self._watcher.gradients()
        found = self._first_gradients.compare(gradients, has_risen=self._has_risen)
        self._vanished = found or self._vanished

    def read(self) -> list[float]:
        """Return the numbers of the gradients, the output and a look, each after a flag."""
        if self._steps < self._idle_until:
            return _NOTHING
        if self._wants_gradients and self._vanished is None:
            self._measure_gradients()
        vanished = self._vanished
        self._vanished = None
        output = self._probe.take() if self._probe else None
        of_gradients = [1.0, *vanished] if vanished else [0.0] * 3
        of_output = [1.0, output.spread] if output and not self._is_routine else [0.0] * 2
        of_look = [0.0] * 4
        if output and output.variation is not None:
            of_look = [1.0, output.variation, self._weight_norm(), self._rate]
        self._is_listening = False
        self._rate = 0.0
        return of_gradients + of_output + of_look

    def judge(
        self, step: int, means: list[float], detector: Detector, review: RiseReview
    ) -> Alarm | None:
        measured, zero, tiny, probed, spread, looked, *of_look = means
        self._steps += 1
        if self._steps < self._idle_until:
            return None
        self._has_risen = detector.suspect_since is not None or detector.risen is not None
        if measured:
            self._see_gradients(step, Vanished(zero / measured, tiny / measured), detector)
        if probed:
            self._see_spread(step, spread / probed)
        collapse = None
        if looked and self._keeps_a_look(step) and detector.recent:
            collapse = _show(review, step, [each / looked for each in of_look], detector)
        self._plan_next_step(step, detector, review)
        if detector.may_rise:
            return None
        return self._alarm(step, detector) or collapse

    def _see_gradients(self, step: int, vanished: Vanished, detector: Detector) -> None:
        loss = detector.recent[-1] if detector.recent and not detector.zeros else 0.0
        if self._has_risen:
            share = vanished.tiny
        elif abs(loss) > abs(detector.start) / 100:
            share = vanished.zero
        else:  # a loss that has reached its floor has no gradient either
            share = 0.0
        if share < LONG_JOB.vanished_share:
            self._vanished_since = None
        elif self._vanished_since is None:
            self._vanished_since = step

    def _see_spread(self, step: int, spread: float) -> None:
        self._widest = max(self._widest, spread)
        is_narrow = spread < LONG_JOB.narrow_share * self._widest
        self._narrow_looks = self._narrow_looks + 1 if is_narrow else 0
        if not (self._was_alive and spread < LONG_JOB.dead_spread):
            self._constant_since = None
        elif self._constant_since is None:
            self._constant_since = step

    def _keeps_a_look(self, step: int) -> bool:
        """Thin the looks at a constant output, which come at every step and crowd out the rest."""
        return self._constant_since in (None, step) or self._is_at(_OFFSET + 1)

    def _plan_next_step(self, step: int, detector: Detector, review: RiseReview) -> None:
        """Decide whether the next step's gradients and output are read."""
        is_suspect = self._has_risen or self._vanished_since is not None
        period = _PERIOD if is_suspect else _CALM_PERIOD
        self._wants_gradients = (self._steps + 1) % period == 0
        self._is_routine = not self._is_worth_a_look(detector)
        is_due = not self._is_routine or self._is_due_a_routine_look(step, detector, review)
        if self._probe and is_due and not anything_is_compiled():
            self._probe.listen(only_head=self._is_routine)
            self._is_listening = True
        elif not self._wants_gradients and self._constant_since is None:
            self._idle_until = self._steps + self._steps_to_next_look()

    def damage(self, step: int, detector: Detector) -> Alarm | None:
        """Return an alarm, enough to go back for, if the loss rose and the gradients vanished."""
        if detector.may_rise or not (self._has_risen and self._stays_vanished(step)):
            return None
        return self._dated("the loss rose and most gradients vanished", step, detector)

    def is_dying(self, step: int) -> bool:
        if self._constant_since is not None:
            return True
        # Gradients that stay vanished under a live output are a warning, and may be meant.
        since = self._vanished_since
        return since is not None and step - since < LONG_JOB.patience_steps

    def concerns(self, step: int) -> dict[str, str]:
        found = {}
        if self._stays_vanished(step):
            since = self._vanished_since
            found["gradients"] = f"most gradients have vanished since step {since:,}"
        if self._stays_constant(step):
            found["output"] = f"the output has not varied since step {self._constant_since:,}"
        return found

    def _is_at(self, offset: int, period: int = _PERIOD) -> bool:
        return self._steps % period == offset

    def _steps_to_next_look(self) -> int:
        offsets = (_FIRST_LOOKS[0], _OFFSET, _PERIOD - 1)
        return min((offset - self._steps - 1) % _PERIOD + 1 for offset in offsets)

    def _is_worth_a_look(self, detector: Detector) -> bool:
        if not self._was_alive:
            return self._steps in _FIRST_LOOKS
        if self._constant_since is not None and not detector.may_rise:
            return True
        return self._is_at(_OFFSET) and bool(self._signs(detector))

    def _is_due_a_routine_look(self, step: int, detector: Detector, review: RiseReview) -> bool:
        is_often = review.wants_looks(step, detector) or self._steps <= _CALM_PERIOD
        return self._was_alive and self._is_at(_OFFSET, _PERIOD if is_often else _CALM_PERIOD)

    def _weight_norm(self) -> float:
        weights = self._watcher.weights
        self._weighed = self._weighed or list(weights)
        return float(
            joint_norm(weights[name].detach() for name in self._weighed if name in weights)
        )

    @property
    def _was_alive(self) -> bool:
        return self._widest > JUDGING.live_spread

    def _alarm(self, step: int, detector: Detector) -> Alarm | None:
        if self._stays_constant(step):
            return self._dated("the output became the same for every input", step, detector)
        is_due = self._narrow_looks >= 3 and self._is_at(_OFFSET + 1)
        rise = detector.rise
        if is_due and rise and rise.is_flat_jump():
            detail = f"the loss rose from {rise.base:.3g} to {rise.level:.3g}, and the output"
            return self._dated(f"{detail} now barely depends on the input", step, detector)
        # Where the output cannot be read, the gradients decide.
        return None if self._was_alive else self.damage(step, detector)

    def _dated(self, detail: str, step: int, detector: Detector) -> Alarm:
        signs = self._signs(detector)
        if detector.risen and detector.risen.is_recent(step):
            signs.append(detector.risen.since)
        return Alarm(Outcome.DIVERGED, detail, min(signs))

    def _signs(self, detector: Detector) -> list[int]:
        """Return the first step of each sign of harm that stands."""
        steps = (self._constant_since, self._vanished_since, detector.suspect_since)
        return [each for each in steps if each is not None]

    def _stays_vanished(self, step: int) -> bool:
        since = self._vanished_since
        return since is not None and step - since >= LONG_JOB.patience_steps // 2

    def _stays_constant(self, step: int) -> bool:
        since = self._constant_since
        return since is not None and step - since >= LONG_JOB.dead_steps


def _show(review: RiseReview, step: int, values: list[float], detector: Detector) -> Alarm | None:
    """Give the review a look at the model, and return its verdict."""
    if not all(map(math.isfinite, values)):
        return None
    variation, norm, rate = values
    look = Look(step=step, loss=detector.level, variation=variation, weight_norm=norm, rate=rate)
    review.see(look, detector)
    return review.collapse(step, detector)
