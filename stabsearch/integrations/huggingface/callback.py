"""The guard as a callback of Hugging Face's Trainer."""

import json
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from stabsearch.core.errors import StabsearchError
from stabsearch.guard.history import Rewind
from stabsearch.guard.step_judge import StepJudge, TrainingBroke
from stabsearch.runners.attached.frameworks import running_framework

_STATE_KEY = "StabsearchGuard"


class GuardCallback(TrainerCallback):
    """Trainer filters NaN out of what it logs, so the loss is taken from its backward passes."""

    def __init__(self, judge: StepJudge) -> None:
        self._judge = judge
        self._losses: list[Tensor] = []
        self._accelerator: Any = None
        self._broke: TrainingBroke | None = None

    @property
    def rewinds(self) -> list[Rewind]:
        return self._judge.rewinds

    @property
    def warnings(self) -> list[str]:
        return self._judge.warnings

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._detach()
        model = parts["model"]
        optimizer = parts.get("optimizer")
        known = isinstance(getattr(optimizer, "optimizer", optimizer), torch.optim.Optimizer)
        scaler = getattr(optimizer, "scaler", None)
        scheduler = parts.get("lr_scheduler")
        scheduler = scheduler if hasattr(scheduler, "load_state_dict") else None
        self._judge.start_at(state.global_step)
        if saved := state.stateful_callbacks.get(_STATE_KEY):
            self._judge.load_state_dict(json.loads(saved))
        self._judge.watch(model, optimizer if known else None, scaler, scheduler)
        framework = running_framework()
        if framework is None:
            raise StabsearchError(
                "The guard's callback must be run by `transformers.Trainer.train`."
            )
        self._accelerator = framework.trainer.accelerator
        backward = self._accelerator.backward

        def noting(loss: Tensor, **options: Any) -> None:
            self._losses.append(loss.detach().float().mean())
            backward(loss, **options)

        self._accelerator.backward = noting

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        losses = self._losses
        self._losses = []
        loss = torch.stack([each.to(losses[0].device) for each in losses]).sum() if losses else None
        self._broke = self._judge.see(loss)
        if self._broke:
            # Let the step be logged, but keep its weights from replacing a good checkpoint.
            control.should_log = control.should_training_stop = True
            control.should_save = control.should_evaluate = False
        elif control.should_save or control.should_evaluate:
            self._save(state)

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._raise_if_broken()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._raise_if_broken()
        self._save(state)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._raise_if_broken()
        self._detach()
        self._judge.finish()

    def _save(self, state: Any) -> None:
        state.stateful_callbacks[_STATE_KEY] = json.dumps(self._judge.state_dict())  # one line

    def _raise_if_broken(self) -> None:
        broke = self._broke
        self._broke = None
        if broke:
            self._detach()
            raise broke

    def _detach(self) -> None:
        if self._accelerator:
            vars(self._accelerator).pop("backward", None)
        self._accelerator = None
        self._judge.unhook()
        self._losses = []
