"""Record and judge the steps of a loop that is not ours, and end it as a trial ends."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stabsearch.core.experiment import ABLATION_BATCHES
from stabsearch.core.trial import Kind, Outcome, TrialSpec
from stabsearch.core.worker_reports import Phase
from stabsearch.instrument import ranks
from stabsearch.instrument.endings import note_alarm, note_nonfinite
from stabsearch.instrument.hooks import anything_is_compiled
from stabsearch.instrument.movement import Movement
from stabsearch.instrument.readings import Readings
from stabsearch.instrument.tap import Tap
from stabsearch.instrument.tensors import is_finite, joint_norm
from stabsearch.instrument.traits import parameter_count
from stabsearch.instrument.updates import UpdateNotes
from stabsearch.instrument.watcher import TensorWatcher, first_nonfinite, first_with_nan, weights_of
from stabsearch.judging.alarm import Alarm, collapsed_scale
from stabsearch.judging.curves import PART_PREFIX
from stabsearch.judging.trial_judge import TrialJudge
from stabsearch.runners.attached.ablation import Ablation
from stabsearch.runners.attached.evaluation import FinalEvaluation
from stabsearch.runners.attached.probes import probe_for
from stabsearch.runners.attached.run import Channel, Run
from stabsearch.runners.attached.scope import StepScope

# After the first steps, the weights are read this often. A bad one also spoils the next loss.
WEIGHTS_EVERY = 16
# On a CPU the gradients' norm costs a fortieth of a small step, so a calm run has it this often.
CPU_NORM_EVERY = 4
_NORM = "grad_norm"


def is_measured(spec: TrialSpec) -> bool:
    """Whether a run that ends well is ablated and evaluated."""
    return spec.kind not in (Kind.PREFLIGHT, Kind.SEEDS)


class TrialRun(Run):
    def __init__(self, tap: Tap, spec: TrialSpec, channel: Channel) -> None:
        super().__init__(tap, spec, channel)
        self._probe = probe_for(self)
        self._scope = StepScope()
        self.changes.callback(self._scope.close)
        self._judge = TrialJudge(spec, self.result)
        self._notes = UpdateNotes(spec, self.result)
        self._movement: Movement | None = None
        self._is_ablating = False
        self._has_ended = False
        self._weights: list[Tensor] = []
        self._norm: Tensor | None = None
        # The first gradient that was not finite, before any clipping spread it.
        self._bad_gradient: tuple[str, Tensor] | None = None
        self._values: dict[str, float] = {}
        self._rate: dict[str, float] = {}

    @cached_property
    def _watcher(self) -> TensorWatcher:
        return TensorWatcher([self.model], self.tap.optimizers, frozen_too=False)

    @property
    def _step(self) -> int:
        """The step that is under way."""
        return self.tap.steps + 1

    def optimizer_built(self) -> None:
        super().optimizer_built()
        self._weights = []
        if not (self.tap.steps or self._scope.is_armed):
            self._prepare_step()

    def _prepare_step(self) -> None:
        step = self._step
        self._probe.before_step(step)
        if self.looks_at(step):
            self._scope.open_at_next_pass(self.around_step, eager=bool(self.spec.experiment))

    def looks_at(self, step: int) -> bool:
        """Whether the step is to run inside `around_step`."""
        return self._probe.wants(step) or self._ablates(step)

    @cached_property
    def _ablation(self) -> Ablation:
        return Ablation(self, self._probe.head)

    def _ablates(self, step: int) -> bool:
        steps_left = self.spec.steps - step + 1
        if not (is_measured(self.spec) and step > 1 and steps_left <= ABLATION_BATCHES + 1):
            return False
        is_free = not (anything_is_compiled() or self._probe.traces(step))
        return is_free and steps_left <= self._ablation.steps_wanted

    @contextmanager
    def around_step(self, inputs: Any) -> Iterator[None]:
        """Run a step under the probes that are due, given its first pass's inputs."""
        step = self._step
        self._is_ablating = self._ablates(step)
        with ExitStack() as stack:
            if self._probe.wants(step):
                stack.enter_context(self._probe.around(step, inputs))
            if self._is_ablating:
                stack.enter_context(self._ablation.around(inputs))
            yield

    def before_backward(self, loss: Tensor) -> None:
        self._probe.see_loss(loss)
        if self._is_ablating:
            self._ablation.see_loss(loss)

    def after_backward(self) -> None:
        """Measure the gradients. Any pass may be the last, and the update sees them clipped."""
        super().after_backward()
        if not self._weights:
            self._weights = [weight for each in self.tap.optimizers for weight in weights_of(each)]
        if not self._weights or (self._weights[0].is_cpu and self._is_routine()):
            self._norm = None
            return
        gradients = [gradient for each in self._weights if (gradient := each.grad) is not None]
        norm = joint_norm(gradients)
        self._norm = norm
        is_read = norm.is_cpu or self._probe.traces(self._step)
        if is_read and not self._bad_gradient and not math.isfinite(norm):
            self._bad_gradient = self._first_bad_gradient()

    def _is_routine(self) -> bool:
        """Whether a step's gradients can go unread. Bad ones still show in the next loss."""
        step = self._step
        is_watched = self.spec.experiment or self.spec.is_rescue
        if step <= WEIGHTS_EVERY or step % CPU_NORM_EVERY == 0 or is_watched:
            return False
        return self._judge.detector.rise is None and self.tap.scaler is None

    def _first_bad_gradient(self) -> tuple[str, Tensor] | None:
        named = {name: w.grad for name, w in self.parameters.items() if w.grad is not None}
        name = first_nonfinite(named)
        return (name, named[name]) if name else None

    def before_update(self, optimizer: Optimizer) -> None:
        if self._movement is None:
            self._movement = Movement(self.tap.optimizers)
            self._probe.before_first_update()
        number = self.tap.number_of(optimizer)
        if self.tap.is_skipped or number not in self.tap.losses:
            return
        self._rate = self._notes.rate_of(self.tap.optimizers)
        losses = self.tap.losses[number]
        readings = Readings()
        for loss in losses:
            readings.add(f"{PART_PREFIX}{number}", loss, 1 / self.tap.loss_scale)
        if self._norm is not None:
            readings.add(_NORM, self._norm, 1 / self.tap.loss_scale)
        # Where the ranks are ours, all must come to the same verdict.
        parts = ranks.gather(readings.read())
        values = {name: sum(part[name] for part in parts) / len(parts) for name in parts[0]}
        self._values |= values
        if not math.isfinite(values[f"{PART_PREFIX}{number}"]):
            self._check_weights(has_updated=False)
            self._fail("loss", "the loss", next((e for e in losses if not is_finite(e)), None))
        # A scaler absorbs bad gradients, and a script may mend them itself.
        is_suspect = not (math.isfinite(values.get(_NORM, 0.0)) or self.tap.scaler)
        if is_suspect and (still_bad := self._first_bad_gradient()):
            self._check_weights(has_updated=False)
            self._fail("backward", *(self._bad_gradient or still_bad))
        if math.isfinite(values.get(_NORM, 0.0)):
            self._notes.before_update(self.tap.optimizers, self._step)
        if self._is_ablating:
            self._ablation.before_update()

    def after_step(self) -> None:
        tap = self.tap
        result = self.result
        self.time_step()
        step = tap.steps
        result.steps = step
        alarm = self._record(step)
        is_last = step >= self.spec.steps
        is_due = step < WEIGHTS_EVERY or not step % WEIGHTS_EVERY or self._probe.traces(step)
        if is_due or is_last:
            self._check_weights(has_updated=True)
        self._scope.close()
        alarm = alarm or ranks.first(self._probe.alarm)[0]
        if is_last and not alarm:
            alarm = self._judge.finish()
        if alarm:
            note_alarm(result, alarm)
            self._end(self._bad_gradient[1] if self._bad_gradient else None)
        self._bad_gradient = None
        if is_last:
            self._end(None)
        else:
            self._prepare_step()

    def _record(self, step: int) -> Alarm | None:
        values = self._values
        self._values = {}
        parts = {name: value for name, value in values.items() if name != _NORM}
        result = self.result
        if self.tap.is_skipped:
            result.leave_out(step)
        if self.tap.is_skipped or not parts:
            return None
        loss = sum(parts.values())
        recorded = {"loss": loss} | self._rate
        if _NORM in values:
            recorded[_NORM] = float(f"{values[_NORM]:.7g}")
        if len(parts) > 1:
            self._judge.detector.may_rise = True
            recorded |= parts
        result.record_step(step, recorded)
        result.skipped_updates += self.tap.overflowed
        return self._judge.see_step(step, loss) or collapsed_scale(self.tap.loss_scale)

    def _check_weights(self, *, has_updated: bool) -> None:
        """End the run if a weight or a buffer is not finite.

        Buffers count only after an update, since this step's own forward pass may have spoilt one.
        """
        if not self.tap.steps:
            if name := first_with_nan(self.parameters):
                self._fail("init", name, self.parameters[name])
            return
        watcher = self._watcher
        if all(ranks.gather(math.isfinite(watcher.checksum()))):
            return
        tensors = watcher.weights | (watcher.buffers() if has_updated else {})
        if name := ranks.first(first_nonfinite(tensors))[0]:
            phase: Phase = "update" if name in watcher.weights else "buffer"
            self._fail(phase, name, tensors[name], step=self.tap.steps)

    def _fail(self, phase: Phase, where: str, culprit: Tensor | None, step: int = 0) -> None:
        note_nonfinite(self.result, phase, where)
        self.result.steps = step or self._step
        self._end(culprit)

    def _end(self, culprit: Tensor | None) -> None:
        self._sum_up(culprit)
        self._has_ended = True
        if self.result.outcome is Outcome.STABLE and is_measured(self.spec):
            steps = self._ablation.steps_wanted if anything_is_compiled() else 0
            FinalEvaluation(self, self._ablation, steps).begin()
        else:
            self.deliver()
            self.channel.stop()

    def _sum_up(self, culprit: Tensor | None) -> None:
        result = self.result
        self._scope.close()
        if self.durations:
            result.step_seconds = self.step_seconds
        result.parameters = parameter_count(self.parameters.values())
        if result.outcome is Outcome.STABLE and self._movement:
            self._movement.record(result)
        self._probe.ended(culprit)

    def wind_up(self, error: BaseException | None) -> None:
        if self._has_ended:
            self.report.has_exited = False
            self._ablation.sum_up()
            return
        super().wind_up(error)
        self._sum_up(None)
