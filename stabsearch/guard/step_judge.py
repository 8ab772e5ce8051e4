"""Attach the guard to a job, and take each step from its reading to a verdict or a rewind.

This is what stands behind `Guard`, the frameworks' callbacks and `watch --rewind`.
"""

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TRIAL_RUNNING
from stabsearch.guard import ranks, state, trial_file
from stabsearch.guard.arguments import (
    AbortOn,
    Number,
    RewindOptions,
    as_number,
    schedulers_in,
    several,
)
from stabsearch.guard.history import Rewind
from stabsearch.guard.model_monitor import ModelMonitor
from stabsearch.guard.rewinder import Rewinder
from stabsearch.guard.rules import REVIEW_EVERY, Rules, log
from stabsearch.guard.step_reader import StepReader
from stabsearch.instrument.hooks import is_capturing
from stabsearch.instrument.watcher import TensorWatcher
from stabsearch.judging.detector import Detector
from stabsearch.store.expectation import read_expectation

# The steps between searches for layers that were unfrozen or replaced.
_REFRESH_EVERY = 100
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
        self._hooks: list[Any] = []
        path = os.environ.get(trial_file.VARIABLE)
        self._trial_file = trial_file.TrialFile(path) if path else None
        # A trial has other settings than those that the thresholds came from.
        self._expected = read_expectation(sweep) if sweep and not path else None
        self._rules = Rules(on, self._expected)
        # A sweep is there to see the breaks.
        in_sweep = path or TRIAL_RUNNING.is_set()
        self._rewinder = Rewinder(rewind, self._rules) if rewind and not in_sweep else None

    @property
    def steps(self) -> int:
        return self._rules.steps

    @property
    def device(self) -> torch.device | None:
        return self._reader.device

    @property
    def warnings(self) -> list[str]:
        return self._rules.warnings

    @property
    def rewinds(self) -> list[Rewind]:
        return self._rewinder.history.rewinds if self._rewinder else []

    def start_at(self, steps: int) -> None:
        """Forget all that was seen, for a job that has already taken `steps`."""
        self._adopt(state.GuardState(steps=steps, detector=Detector(expected=self._expected)))

    def state_dict(self) -> dict[str, Any]:
        rules = self._rules
        return state.saved(
            state.GuardState(
                steps=rules.steps,
                detector=rules.detector,
                overflows=rules.overflows,
                review=rules.review,
                warnings=rules.warnings,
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
        self._rules.adopt(found)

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
        watcher = TensorWatcher(modules, optimizers, frozen_too=True)
        self._reader = StepReader(self._on, watcher, scaler, needs_norm=bool(self._trial_file))
        if self._on.divergence:
            self._rules.model = ModelMonitor(self._models, watcher)
        # Wrappers, such as accelerate's, hold the real optimizer.
        self._optimizers = [getattr(each, "optimizer", each) for each in optimizers]
        if self._rewinder:
            self._rewinder.watch(modules, self._optimizers, schedulers, scaler, self._reader)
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
            self._hooks += self._rewinder.hook()
        _HOOKED.add(self)

    def unhook(self) -> None:
        _HOOKED.discard(self)
        while self._hooks:
            self._hooks.pop().remove()
        if self._rules.model:
            self._rules.model.unhook()
        if self._rewinder:
            self._rewinder.rates.put_back()

    def retire(self) -> None:
        """Leave the job alone, unless this judge is given another step."""
        self.unhook()
        self._is_retired = True
        if self._rewinder:
            self._rewinder.snapshots.release()

    def finish(self) -> None:
        """Give the last warnings of a job that has ended well, and delete its snapshots."""
        self.unhook()
        self._rules.warn_of_concerns(ended=True)
        if self._rewinder:
            self._rewinder.snapshots.finish()

    def allow_rise(self) -> None:
        """Let the loss rise: it has no duty to stay down, as a GAN's has not."""
        self._rules.detector.may_rise = True

    def see(
        self, losses: Number | Mapping[str, Number] | None, given_norm: Number | None = None
    ) -> TrainingBroke | None:
        """Judge the step just taken, and return the error to raise if the job cannot go on."""
        rules = self._rules
        own_loss = self._total(losses)
        if self._is_retired:
            self._hook()
        rules.steps += 1
        step = rules.steps
        if step == 1 or step % _REFRESH_EVERY == 0:
            self._reader.watcher.refresh()
        device = self._reader.device
        if device is None and isinstance(losses, Tensor):
            device = losses.device
        reading = self._reader.read(own_loss, given_norm)
        was_calm = self._rewinder is None or rules.is_calm()
        loss, alarm = rules.judge(reading, device)
        if self._trial_file and ranks.is_first():
            self._trial_file.write(step, loss, reading, alarm)
        if self._rewinder:
            alarm = self._rewinder.end_step(loss, alarm, was_calm=was_calm)
        if alarm is None:
            if step % REVIEW_EVERY == 0:
                rules.warn_of_concerns()
            return None
        if rules.model:
            rules.model.unhook()
        ranks.wait_for_all(device)
        return TrainingBroke(alarm.detail, step, alarm.outcome.value, alarm.step or step)

    def _after_update(self, optimizer: Optimizer, *arguments: object) -> None:
        if is_capturing():
            return
        for part in (self._reader, self._rules.model, self._trial_file):
            if part:
                part.see_update(optimizer)

    def _total(self, losses: Number | Mapping[str, Number] | None) -> float | None:
        if losses is None:
            return None
        if isinstance(losses, Tensor) or not isinstance(losses, Mapping):
            return as_number(losses)
        if "loss" in losses:
            return as_number(losses["loss"])
        self.allow_rise()
        return sum(as_number(each) for each in losses.values())
