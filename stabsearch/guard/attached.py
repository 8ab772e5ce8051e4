"""The rewinding guard inside a script's own process, for `launch` and `watch --rewind`."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from stabsearch.core.attachment import JOB_BROKE, JOB_GUARDED, JOB_HAS_REWARD, JOB_ORDER, Steering
from stabsearch.guard import ranks
from stabsearch.instrument import patches
from stabsearch.instrument.discovery import Modules, schedulers_of
from stabsearch.instrument.tap import NO_OPTIMIZER, Listener, Tap

# At these steps every rank asks whether the job has printed a reward.
_REWARD_STEPS = (10, 30, 100, 300, 1000)


def start(folder: str, imports: object) -> None:
    order = json.loads(Path(folder, JOB_ORDER).read_text())
    tap = Tap(Steering(**order["steering"]))
    tap.listener = GuardedJob(tap, Path(folder), order["guard"])
    patches.activate(tap)


class GuardedJob(Listener):
    def __init__(self, tap: Tap, folder: Path | None, options: dict[str, Any]) -> None:
        """`folder` is where the command that started the job learns how it is guarded."""
        self._tap = tap
        self._folder = folder
        self._options = options
        self._judge: Any = None
        self.on_step: Callable[[int, float], object] | None = None
        # Where the model is known, no other of this process is taken for a part of the job.
        self.model: torch.nn.Module | None = None
        # An optimizer has been built since the guard last looked, as for a second stage.
        self._is_outdated = True
        # A loss that is trained for a reward says nothing by rising.
        self.has_reward = False

    def optimizer_built(self) -> None:
        self._is_outdated = True

    def after_backward(self) -> None:
        if self._is_outdated and (optimizers := self._tap.optimizers):
            self._is_outdated = False
            try:
                self._watch(optimizers)
            except Exception as error:
                self._give_up(error)

    def _watch(self, optimizers: list[Optimizer]) -> None:
        # Not at the top: the script's own `ss.Guard` may be what first imports torch.
        from stabsearch.guard.guard import Guard
        from stabsearch.guard.step_judge import is_guarded

        self.close()
        modules = Modules()
        if modules.has_deepspeed:
            self.cannot_attach("it uses DeepSpeed")
            return
        if not is_guarded(optimizers):  # by a guard of the script's own
            models = [self.model] if self.model else modules.trained_by(optimizers)
            self._judge = Guard._unattached(self._options | {"rewind": bool(models)})
            schedulers = schedulers_of(optimizers)
            averages = modules.copies_of(models)
            self._judge.watch(models, optimizers, self._tap.scaler, schedulers, averages)
        if self._folder:
            (self._folder / JOB_GUARDED).touch()

    def after_step(self) -> None:
        judge = self._judge
        tap = self._tap
        if judge is None:
            return
        loss = _total_loss(tap)
        try:
            if self._folder and tap.steps in _REWARD_STEPS:
                is_marked = (self._folder / JOB_HAS_REWARD).exists()
                self.has_reward = ranks.on_any(is_marked, judge.device)
            if self.has_reward or len(tap.losses) > 1:
                judge.allow_rise()
            broke = judge.see(loss)
        except Exception as error:
            self._give_up(error)
            return
        if judge.rewinds:
            tap.steps_undone = sum(each.steps_lost for each in judge.rewinds)
        if broke:
            if self._folder:
                (self._folder / JOB_BROKE).write_text(str(broke))
            raise broke
        is_sound = not (judge.rewinds and judge.rewinds[-1].step == judge.steps)
        if self.on_step and is_sound and loss is not None:
            self.on_step(tap.steps, float(loss))

    def close(self) -> None:
        if self._judge:
            self._judge.retire()
        self._judge = None

    def cannot_attach(self, reason: str) -> None:
        """Leave the job to be watched by its log, or end it if its settings were to change."""
        is_steered = self._tap.steerer.steering != Steering()
        if reason == NO_OPTIMIZER and is_steered:
            return  # the sweep saw the rate take effect, so this is not the training
        patches.activate(None)
        if is_steered:
            raise SystemExit(f"stabsearch: the tested settings cannot be applied: {reason}.")
        self._stop_guarding(reason)

    def _give_up(self, error: Exception) -> None:
        """Stop guarding: a failure of ours is no reason to end someone's job."""
        self._stop_guarding(f"{type(error).__name__}: {error}")

    def _stop_guarding(self, reason: str) -> None:
        self.close()
        if self._folder:
            (self._folder / JOB_GUARDED).unlink(missing_ok=True)
        os.write(2, f"stabsearch: the job cannot be rewound, only stopped: {reason}.\n".encode())


def _total_loss(tap: Tap) -> torch.Tensor | None:
    """Return the sum of the step's losses, without the loss scale."""
    losses = [loss for part in tap.losses.values() for loss in part]
    if tap.is_skipped or not losses:
        return None
    if len(losses) == 1 and not tap.scaler:
        return losses[0]
    parts = [each.to(losses[0].device, torch.float32) for each in losses]
    return torch.stack(parts).sum() / tap.loss_scale
