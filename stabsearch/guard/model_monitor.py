"""What the model shows beside its loss: gradients that vanish, an output that no longer varies."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stabsearch.core.trial import Outcome
from stabsearch.guard.output_probe import OutputProbe
from stabsearch.guard.rise_review import Look, RiseReview
from stabsearch.instrument.hooks import anything_is_compiled
from stabsearch.instrument.rates import rate_of
from stabsearch.instrument.tensors import is_checkable, joint_norm, local_values
from stabsearch.instrument.watcher import TensorWatcher
from stabsearch.judging.alarm import Alarm
from stabsearch.judging.detector import Detector
from stabsearch.judging.policy import JUDGING, LONG_JOB

# Hooks stay on the model from one step to the next, so round steps, which save it, are avoided.
_FIRST_LOOKS, _OFFSET = (3, 53, 503), 13
_NOTHING = [0.0] * 9


class ModelMonitor:
    """`read` gives this rank's numbers, and `judge` takes their means over the ranks."""

    def __init__(self, models: Sequence[nn.Module], watcher: TensorWatcher) -> None:
        self._watcher = watcher
        self._probe = OutputProbe(models[0]) if len(models) == 1 else None
        # Each gradient's first norm, and how many of its values were not zero.
        self._first: dict[str, tuple[float, float]] = {}
        self._shares: tuple[float, float] | None = None
        self._steps = 0
        self._widest = 0.0
        # The weights that were trained at the first look. Any unfrozen later would swell the norm.
        self._weighed: list[str] = []
        self._rate = 0.0
        self._is_listening = self._is_routine = False
        self.forget()

    def forget(self) -> None:
        self.wants_gradients = True
        self._has_risen = False
        self._narrow_looks = self._idle_until = 0
        self.vanished_since: int | None = None
        self.constant_since: int | None = None
        self.unhook()

    def unhook(self) -> None:
        self._is_listening = False
        if self._probe:
            self._probe.take()

    def see_update(self, optimizer: Optimizer) -> None:
        """Called while the gradients, and the rate that was used, are still in place."""
        if self.wants_gradients:
            self._measure_gradients()
        if self._is_listening:
            self._rate = max([self._rate, *map(rate_of, optimizer.param_groups)])

    def _measure_gradients(self) -> None:
        """The shares of the weights whose gradient is now exactly zero, and nearly so."""
        gradients = self._watcher.gradients().items()
        values = {name: local_values(each) for name, each in gradients if is_checkable(each)}
        if not (values := {name: each for name, each in values.items() if each.numel()}):
            return
        norms = _floats(torch._foreach_norm(list(values.values())))
        is_new = self._has_risen or not values.keys() <= self._first.keys()
        live = _floats([each.count_nonzero() for each in values.values()]) if is_new else norms
        zero = tiny = total = 0
        now = first = 0.0
        for (name, each), norm, count in zip(values.items(), norms, live, strict=True):
            if 0 < norm < math.inf:
                self._first.setdefault(name, (norm, count))
            if name in self._first:
                first_norm, first_count = self._first[name]
                total += each.numel()
                zero += each.numel() * (norm == 0)
                tiny += each.numel() * (norm < LONG_JOB.vanished_ratio * first_norm)
                now = now + count
                first = first + first_count
        if self._has_risen and now < LONG_JOB.live_share * first:
            tiny = total  # units have died in every layer
        self._shares = (zero / total, tiny / total) if total else None

    def read(self) -> list[float]:
        """Return the numbers of the gradients, the output and a look, each after a flag."""
        if self._steps < self._idle_until:
            return _NOTHING
        if self.wants_gradients and self._shares is None:
            self._measure_gradients()
        shares = self._shares
        self._shares = None
        output = self._probe.take() if self._probe else None
        of_gradients = [1.0, *shares] if shares else [0.0] * 3
        of_output = [1.0, output.spread] if output and not self._is_routine else [0.0] * 2
        of_look = [0.0] * 4
        if output and output.variation is not None:
            of_look = [1.0, output.variation, self._weight_norm(), self._rate]
        self._is_listening = False
        self._rate = 0.0
        return of_gradients + of_output + of_look

    def judge(
        self, step: int, means: list[float], monitor: Detector, review: RiseReview
    ) -> Alarm | None:
        measured, zero, tiny, probed, spread, looked, *of_look = means
        self._steps += 1
        if self._steps < self._idle_until:
            return None
        has_risen = self._has_risen = monitor.suspect_since is not None or monitor.risen is not None
        if measured:
            # A loss that has reached its floor has no gradient either.
            loss = monitor.recent[-1] if monitor.recent and not monitor.zeros else 0.0
            share = zero if abs(loss) > abs(monitor.start) / 100 else 0.0
            if has_risen:
                share = tiny
            vanished = share >= LONG_JOB.vanished_share * measured
            self.vanished_since = (self.vanished_since or step) if vanished else None
        if probed:
            spread /= probed
            self._widest = max(self._widest, spread)
            is_narrow = spread < LONG_JOB.narrow_share * self._widest
            self._narrow_looks = self._narrow_looks + 1 if is_narrow else 0
            constant = self._was_alive and spread < LONG_JOB.dead_spread
            self.constant_since = (self.constant_since or step) if constant else None
        collapse = None
        # An output that is constant is read at every step, which would crowd out the earlier looks.
        is_spaced = (
            self.constant_since in (None, step)
            or self._steps % LONG_JOB.gradient_steps == _OFFSET + 1
        )
        if looked and is_spaced and monitor.recent and all(map(math.isfinite, of_look)):
            variation, norm, rate = (each / looked for each in of_look)
            look = Look(
                step=step, loss=monitor.level, variation=variation, weight_norm=norm, rate=rate
            )
            review.see(look, monitor)
            collapse = review.collapse(step, monitor)
        is_suspect = has_risen or self.vanished_since is not None
        self.wants_gradients = (self._steps + 1) % (
            LONG_JOB.gradient_steps * (1 if is_suspect else 4)
        ) == 0
        self._is_routine = not self._is_worth_a_look(monitor)
        is_due = not self._is_routine or self._is_due_a_routine_look(step, monitor, review)
        if self._probe and is_due and not anything_is_compiled():
            self._probe.listen(only_head=self._is_routine)
            self._is_listening = True
        elif not self.wants_gradients and self.constant_since is None:
            self._idle_until = self._steps + self._steps_to_next_look()
        return None if monitor.may_rise else self._alarm(step, monitor) or collapse

    def damage(self, step: int, monitor: Detector) -> Alarm | None:
        """Too little to stop a job for, and enough to rewind it."""
        has_lasted = self._has_lasted(self.vanished_since, step, LONG_JOB.patience_steps // 2)
        if monitor.may_rise or not (has_lasted and self._has_risen):
            return None
        return self._dated("the loss rose and most gradients vanished", step, monitor)

    def is_dying(self, step: int) -> bool:
        """Gradients that stay vanished under a live output are a warning, and may be meant."""
        is_recent = step - (self.vanished_since or 0) < LONG_JOB.patience_steps
        return self.constant_since is not None or (self.vanished_since is not None and is_recent)

    def concerns(self, step: int) -> dict[str, str]:
        found = {}
        if self._has_lasted(self.vanished_since, step, LONG_JOB.patience_steps // 2):
            found["gradients"] = f"most gradients have vanished since step {self.vanished_since:,}"
        if self._has_lasted(self.constant_since, step, LONG_JOB.dead_steps):
            found["output"] = f"the output has not varied since step {self.constant_since:,}"
        return found

    def _steps_to_next_look(self) -> int:
        period = LONG_JOB.gradient_steps
        return min(
            (due - self._steps - 1) % period + 1 for due in (_FIRST_LOOKS[0], _OFFSET, period - 1)
        )

    def _is_worth_a_look(self, monitor: Detector) -> bool:
        if not self._was_alive:
            return self._steps in _FIRST_LOOKS
        if self.constant_since is not None and not monitor.may_rise:
            return True
        signs = (monitor.suspect_since, self.vanished_since, self.constant_since)
        return self._steps % LONG_JOB.gradient_steps == _OFFSET and signs != (None,) * 3

    def _is_due_a_routine_look(self, step: int, monitor: Detector, review: RiseReview) -> bool:
        """These only show the review what the model is like, and hook one layer."""
        period = LONG_JOB.gradient_steps
        if not review.wants_looks(step, monitor) and self._steps > 4 * period:
            period *= 4
        return self._was_alive and self._steps % period == _OFFSET

    def _weight_norm(self) -> float:
        weights = self._watcher.weights
        self._weighed = self._weighed or list(weights)
        return float(
            joint_norm(weights[name].detach() for name in self._weighed if name in weights)
        )

    @property
    def _was_alive(self) -> bool:
        return self._widest > JUDGING.live_spread

    def _alarm(self, step: int, monitor: Detector) -> Alarm | None:
        if self._has_lasted(self.constant_since, step, LONG_JOB.dead_steps):
            return self._dated("the output became the same for every input", step, monitor)
        is_due = self._narrow_looks >= 3 and self._steps % LONG_JOB.gradient_steps == _OFFSET + 1
        if is_due and (rise := monitor.rise) and rise.is_flat_jump():
            detail = f"the loss rose from {rise.base:.3g} to {rise.level:.3g}, and the output"
            return self._dated(f"{detail} now barely depends on the input", step, monitor)
        return None if self._was_alive else self.damage(step, monitor)  # the output cannot be read

    def _dated(self, detail: str, step: int, monitor: Detector) -> Alarm:
        signs = [self.constant_since, self.vanished_since, monitor.suspect_since]
        if monitor.risen and step - monitor.risen.until <= LONG_JOB.patience_steps:
            signs.append(monitor.risen.since)
        return Alarm(Outcome.DIVERGED, detail, min(filter(None, signs)))

    @staticmethod
    def _has_lasted(since: int | None, step: int, steps: int) -> bool:
        return since is not None and step - since >= steps


def _floats(scalars: Sequence[Tensor]) -> list[float]:
    return torch.stack([each.to(scalars[0].device, torch.float32) for each in scalars]).tolist()
