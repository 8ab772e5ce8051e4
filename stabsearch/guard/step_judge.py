"""The judge of a running job's steps, behind `Guard` and the frameworks' callbacks."""

import json
import math
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TRIAL_RUNNING, Outcome
from stabsearch.guard import ranks, state
from stabsearch.guard.arguments import Number, RewindOptions, as_number, schedulers_in, several
from stabsearch.guard.faults import AbortOn, find_fault, first_spoiled
from stabsearch.guard.model_monitor import ModelMonitor
from stabsearch.guard.rewinder import Rewind, Rewinder, log
from stabsearch.instrument.hooks import is_capturing
from stabsearch.instrument.tensors import joint_norm
from stabsearch.instrument.watcher import TensorWatcher, weights_of
from stabsearch.judging.alarm import Alarm
from stabsearch.judging.detector import Detector
from stabsearch.judging.overflows import Overflows
from stabsearch.store.expectation import read_expectation

TRIAL_FILE = "STABSEARCH_TRIAL_FILE"
_REFRESH_EVERY, _WARN_EVERY, _MAX_WARNINGS = 100, 10, 100
_HOOKED: "weakref.WeakSet[StepJudge]" = weakref.WeakSet()


class TrainingBroke(RuntimeError):
    """`step` is where the guard fired. A finite divergence began earlier, at `first_bad_step`."""

    def __init__(self, reason: str, step: int, outcome: str, first_bad_step: int) -> None:
        super().__init__(reason, step, outcome, first_bad_step)  # so that it pickles
        self.reason = reason
        self.step = step
        self.outcome = outcome
        self.first_bad_step = first_bad_step

    def __str__(self) -> str:
        text = f"Training broke at step {self.step}: {self.reason}."
        if self.first_bad_step < self.step:
            text += f" It began at step {self.first_bad_step}."
        return text


def is_guarded(optimizers: Sequence[Optimizer]) -> bool:
    return any(not set(optimizers).isdisjoint(each._optimizers) for each in _HOOKED)


class StepJudge:
    def __init__(
        self,
        on: AbortOn,
        sweep: str | Path | None,
        rewind: RewindOptions | None,
        averages: Sequence[nn.Module],
    ) -> None:
        self._on = on
        self._averages = averages
        self._is_retired = False
        self._trial_file = os.environ.get(TRIAL_FILE)
        # A trial has other settings than those that the thresholds came from.
        self._expected = read_expectation(sweep) if sweep and not self._trial_file else None
        # A sweep is there to see the breaks.
        in_sweep = self._trial_file or TRIAL_RUNNING.is_set()
        self._rewinder = Rewinder(rewind) if rewind and not in_sweep else None
        self.warnings: list[str] = []
        self._hooks: list[Any] = []
        self._model_monitor: ModelMonitor | None = None
        self.start_at(0)

    @property
    def rewinds(self) -> list[Rewind]:
        return self._rewinder.rewinds if self._rewinder else []

    def start_at(self, steps: int) -> None:
        """Forget all that was seen, for a job that has already taken `steps`."""
        self._adopt(state.GuardState(steps=steps, monitor=Detector(expected=self._expected)))

    def state_dict(self) -> dict[str, Any]:
        return state.saved(
            state.GuardState(
                steps=self.steps,
                monitor=self._monitor,
                overflows=self._overflows,
                review=self._review,
                warnings=self.warnings,
                rewinding=self._rewinder.state_dict() if self._rewinder else None,
            )
        )

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        try:
            self._adopt(state.restored(saved, self._expected))
        except (LookupError, TypeError, ValueError):
            raise StabsearchError(
                "This is not a state that Guard.state_dict() saved. Leave it out, and the guard "
                "starts afresh."
            ) from None

    def _adopt(self, found: state.GuardState) -> None:
        if self._rewinder:
            self._rewinder.load_state_dict(found.rewinding)
        elif found.lowers_the_rate:
            log.warning("stabsearch: warning: without rewind=True, the rate is no longer lowered.")
        self.steps = found.steps
        self._monitor = found.monitor
        self._overflows = found.overflows
        self._review = found.review
        self.warnings[:] = found.warnings
        self._warned = set(self._concerns_of_loss())
        if self._model_monitor:  # what it saw was of other weights
            self._model_monitor.forget()

    def watch(
        self,
        model: Any,
        optimizer: Any,
        scaler: Any,
        scheduler: Any = None,
        averages: Sequence[nn.Module] = (),
    ) -> None:
        """Attach to a job, in place of any guard that it had. `averages` are a framework's own."""
        optimizers = several(optimizer, Optimizer, "optimizer")
        self._models = several(model, nn.Module, "model")
        schedulers = schedulers_in(scheduler)
        modules = list(dict.fromkeys([*self._models, *self._averages, *averages]))
        self.unhook()
        self._watcher = TensorWatcher(modules, optimizers, frozen_too=True)
        if self._on.divergence:
            self._model_monitor = ModelMonitor(self._models, self._watcher)
        self._scaler = scaler
        self._scale = self._loss_scale()
        self._updated = False
        self._update_norms: list[Tensor] = []
        self._lr: float | None = None
        # Wrappers, such as accelerate's, hold the real optimizer.
        self._optimizers = [getattr(each, "optimizer", each) for each in optimizers]
        if self._rewinder:
            self._rewinder.watch(modules, self._optimizers, schedulers, scaler, self)
        for other in list(_HOOKED):
            if self._replaces(other):
                other.retire()
        self._hook()

    def _replaces(self, other: "StepJudge") -> bool:
        if self._optimizers:
            return not set(self._optimizers).isdisjoint(other._optimizers)
        return not set(self._models).isdisjoint(other._models)

    def _hook(self) -> None:
        self._is_retired = False
        self._hooks = [e.register_step_post_hook(self._after_update) for e in self._optimizers]
        if self._rewinder:
            self._rewinder.hook()
        _HOOKED.add(self)

    def unhook(self) -> None:
        _HOOKED.discard(self)
        while self._hooks:
            self._hooks.pop().remove()
        for part in (self._model_monitor, self._rewinder):
            if part:
                part.unhook()

    def retire(self) -> None:
        """Leave the job alone, unless this judge is given another step."""
        self.unhook()
        self._is_retired = True
        if self._rewinder:
            self._rewinder.release()

    def finish(self) -> None:
        """The job has ended well."""
        self.unhook()
        self._warn_of_concerns(ended=True)
        if self._rewinder:
            self._rewinder.finish()

    @property
    def risen_since(self) -> int | None:
        return self._monitor.risen.since if self._monitor.risen else None

    @property
    def sliding_since(self) -> int | None:
        return None if self._review.is_settled else self._review.since

    def rules(self) -> dict[str, Any]:
        return state.saved_rules(self._monitor)

    def allow_rise(self) -> None:
        """For a loss with no duty to stay down, such as a GAN's."""
        self._monitor.may_rise = True

    def see(
        self, losses: Number | Mapping[str, Number] | None, given_norm: Number | None = None
    ) -> TrainingBroke | None:
        loss = self._total(losses)
        if self._is_retired:
            self._hook()
        self.steps += 1
        if self.steps == 1 or self.steps % _REFRESH_EVERY == 0:
            self._watcher.refresh()
        grad_norm = self._grad_norm(given_norm)
        held = next(iter(self._watcher.weights.values()), losses)
        device = held.device if isinstance(held, Tensor) else None
        was_calm = self._rewinder is None or self._is_calm()
        loss, alarm = self._agreed_alarm(loss, grad_norm, device)
        if self._trial_file and ranks.is_first():
            self._report(self._trial_file, loss, grad_norm, alarm)
        if self._rewinder:
            alarm = self._rewind(self._rewinder, loss, alarm, was_calm)
        if alarm is None:
            if self.steps % _WARN_EVERY == 0:
                self._warn_of_concerns()
            return None
        if self._model_monitor:
            self._model_monitor.unhook()
        ranks.wait_for_all(device)
        began = alarm.step or self.steps
        return TrainingBroke(alarm.detail, self.steps, alarm.outcome.value, began)

    def _agreed_alarm(
        self, loss: float | None, grad_norm: float | None, device: torch.device | None
    ) -> tuple[float | None, Alarm | None]:
        """The loss over all ranks, and the verdict on it, by one all-reduce."""
        scale = self._loss_scale()
        last_scale = self._scale
        self._scale = scale
        overflowed = not math.isfinite(grad_norm or 0) or (scale or 0) < (last_scale or 0)
        fault = find_fault(
            self._on,
            self._watcher,
            loss or 0.0,
            grad_norm or 0.0,
            scaled=scale is not None,
            updated=self._updated,
        )
        self._updated = False
        own = [loss or 0.0, fault is not None, overflowed, 1.0 if scale is None else scale]
        own += self._model_monitor.read() if self._model_monitor else []
        mean_loss, faults, overflows, mean_scale, *of_model = ranks.mean(own, device)
        shared = None if loss is None else mean_loss
        if faults:
            own_loss = fault if not math.isfinite(loss or 0) else None
            reason = ranks.first_reason(own_loss, device) or ranks.first_reason(fault, device)
            return shared, Alarm(Outcome.NONFINITE, reason or "")
        stuck = self._overflows.see_update(self.steps, overflowed=overflows > 0)
        alarm = self._overflows.see_loss_scale(mean_scale) or stuck
        if alarm and self._on.bad_gradients:
            return shared, alarm
        alarm = None
        if shared is not None and math.isfinite(shared) and self._on.divergence:
            alarm = self._monitor.see_step(self.steps, shared)
        if self._model_monitor:
            alarm = (
                self._model_monitor.judge(self.steps, of_model, self._monitor, self._review)
                or alarm
            )
        return shared, alarm

    def _is_calm(self) -> bool:
        model = self._model_monitor
        monitor = self._monitor
        if monitor.may_rise:
            return self._overflows.since is None and monitor.exploded is None
        is_dying = model is not None and model.is_dying(self.steps)
        return not is_dying and self._overflows.since is None and monitor.suspect_since is None

    def _rewind(
        self, rewinder: Rewinder, loss: float | None, alarm: Alarm | None, was_calm: bool
    ) -> Alarm | None:
        """The alarm that stands because the guard gives up."""
        step = self.steps
        is_fatal = alarm is not None
        rewinder.end_step()
        if not is_fatal and (harm := rewinder.lasting_harm(step)):
            return harm
        if not is_fatal and self._model_monitor and loss is not None and math.isfinite(loss):
            alarm = rewinder.see(step, loss, self._monitor)
            if alarm:
                was_calm = True
            elif step % _WARN_EVERY == 0:
                alarm = self._model_monitor.damage(step, self._monitor)
                alarm = alarm or self._review.decline(self._monitor)
        held_rate = None
        if alarm and alarm.step is not None and alarm.step == self.sliding_since:
            was_calm = False
            held_rate = self._review.held_rate if self._review.rate_climbed else None
        if alarm and alarm.step is None and not was_calm:  # a NaN is often the end of a blow-up
            alarm = replace(alarm, step=self._monitor.suspect_since or self._overflows.since)
        found = alarm and rewinder.go_back(
            step, alarm, is_sudden=was_calm, is_fatal=is_fatal, held_rate=held_rate
        )
        if alarm and is_fatal and isinstance(found, str):
            return replace(alarm, detail=f"{alarm.detail}, and {found}")
        if not isinstance(found, dict):
            rewinder.after_step(step, self._is_calm)
            return None
        may_rise = self._monitor.may_rise
        self._monitor = state.restored_rules(found, self._expected)
        self._monitor.may_rise = may_rise
        self._monitor.rise = None
        self._monitor.last_step, self._overflows = self.steps, Overflows()
        self._scale = self._loss_scale()
        self._review.forget_after(rewinder.rewinds[-1].to_step)
        if self._model_monitor:
            self._model_monitor.forget()
        return self._unmended(alarm)

    def _unmended(self, alarm: Alarm | None) -> Alarm | None:
        """Return the alarm if a weight or a buffer is still not finite after its rewind."""
        if alarm is None or not self._on.bad_parameters:
            return None
        self._watcher.refresh()
        device = next((each.device for each in self._watcher.weights.values()), None)
        if name := ranks.first_reason(first_spoiled(self._watcher), device):
            return replace(alarm, detail=f"{alarm.detail}, and no snapshot has a finite {name}")
        return None

    def warn(self, concern: str) -> None:
        self.warnings.append(concern)
        del self.warnings[:-_MAX_WARNINGS]
        if ranks.is_first():
            log.warning("stabsearch: warning at step %d: %s.", self.steps, concern)

    def _warn_of_concerns(self, *, ended: bool = False) -> None:
        """Once for each concern, and again only if it went away in between."""
        concerns = self._concerns_of_loss(ended=ended)
        concerns |= self._model_monitor.concerns(self.steps) if self._model_monitor else {}
        for kind in sorted(concerns.keys() - self._warned):
            self.warn(concerns[kind])
        self._warned = set(concerns)

    def _concerns_of_loss(self, *, ended: bool = False) -> dict[str, str]:
        concerns = self._monitor.concerns(ended=ended)
        rise = self._review.warning(self.steps, self._monitor, concerns.pop("rise", None))
        return concerns | {"rise": rise} if rise else concerns

    def _after_update(self, optimizer: Optimizer, *arguments: object) -> None:
        if is_capturing():
            return
        # Under a scaler, a fused optimizer is stepped even when it must skip the update.
        self._updated = getattr(optimizer, "found_inf", None) is None
        if self._model_monitor:
            self._model_monitor.see_update(optimizer)
        if self._trial_file:
            rates = (group.get("lr") for group in optimizer.param_groups)  # Adafactor's may be None
            self._lr = max((float(rate) for rate in rates if rate is not None), default=self._lr)
        if self._trial_file or (self._on.bad_gradients and not self._on.bad_parameters):
            # By the time of `step`, the gradients may have been cleared.
            held = (weight.grad for weight in weights_of(optimizer))
            self._update_norms.append(joint_norm(grad for grad in held if grad is not None))

    def _loss_scale(self) -> float | None:
        enabled = self._scaler is not None and self._scaler.is_enabled()
        return float(self._scaler.get_scale()) if enabled else None

    def _total(self, losses: Number | Mapping[str, Number] | None) -> float | None:
        if isinstance(losses, Tensor) or not isinstance(losses, Mapping):
            return None if losses is None else as_number(losses)
        if "loss" in losses:
            return as_number(losses["loss"])
        self.allow_rise()
        return sum(as_number(each) for each in losses.values())

    def _grad_norm(self, given: Number | None) -> float | None:
        norms = self._update_norms
        self._update_norms = []
        if given is not None:
            return as_number(given)
        if norms:
            return math.hypot(*map(float, norms))
        # A bad gradient that was applied shows in the weights, which saves a second pass.
        gradients = (
            self._watcher.gradients() if self._on.bad_gradients and not self._updated else {}
        )
        return float(joint_norm(gradients.values())) if gradients else None

    def _report(
        self, path: str, loss: float | None, grad_norm: float | None, alarm: Alarm | None
    ) -> None:
        values = {"loss": loss, "grad_norm": grad_norm, "lr": self._lr, "loss_scale": self._scale}
        record: dict[str, Any] = {"step": self.steps}
        record |= {name: value for name, value in values.items() if value is not None}
        if alarm:
            record |= {"broke": alarm.detail, "outcome": alarm.outcome.value}
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
