"""The guard as a callback of Hugging Face's Trainer."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from stabsearch.guard.rewinder import Rewind
from stabsearch.guard.step_judge import StepJudge, TrainingBroke

_STATE_KEY = "StabsearchGuard"


class GuardCallback(TrainerCallback):
    """Trainer filters NaN out of what it logs, so the loss is taken from the model's output."""

    def __init__(self, judge: StepJudge) -> None:
        self._judge = judge
        self._losses: list[Tensor] = []
        self._shares_of_a_step = False
        self._logged_loss: float | None = None
        self._hook: Any = None
        self._broke: TrainingBroke | None = None

    @property
    def rewinds(self) -> list[Rewind]:
        return self._judge.rewinds

    @property
    def warnings(self) -> list[str]:
        return self._judge.warnings

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._detach()
        model, optimizer = parts["model"], parts.get("optimizer")
        known = isinstance(getattr(optimizer, "optimizer", optimizer), torch.optim.Optimizer)
        scaler = getattr(optimizer, "scaler", None)
        scheduler = parts.get("lr_scheduler")
        scheduler = scheduler if hasattr(scheduler, "load_state_dict") else None
        self._judge.start_at(state.global_step)
        if saved := state.stateful_callbacks.get(_STATE_KEY):
            self._judge.load_state_dict(json.loads(saved))
        self._judge.watch(model, optimizer if known else None, scaler, scheduler)
        self._hook = model.register_forward_hook(self._take_loss, with_kwargs=True)

    def _take_loss(self, model: nn.Module, args: Any, inputs: Any, output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        loss = loss[0] if isinstance(loss, tuple) and loss else loss
        if isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad:
            self._losses.append(loss.detach().float().reshape(()))
            self._shares_of_a_step = inputs.get("num_items_in_batch") is not None

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        losses, self._losses = self._losses, []
        logged, self._logged_loss = self._logged_loss, None
        loss: Tensor | float | None = logged  # all there is, where `compute_loss` makes the loss
        if losses:
            stacked = torch.stack([each.to(losses[0].device) for each in losses])
            loss = stacked.mean()
            if self._shares_of_a_step:
                across_ranks = getattr(args, "average_tokens_across_devices", False)
                loss = stacked.sum() * (args.world_size if across_ranks else 1)
        self._broke = self._judge.see(loss)
        if self._broke:
            # Let the step be logged, but keep its weights from replacing a good checkpoint.
            control.should_log = control.should_training_stop = True
            control.should_save = control.should_evaluate = False
        elif control.should_save or control.should_evaluate:
            self._save(state)

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._logged_loss = (parts.get("logs") or {}).get("loss", self._logged_loss)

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
        broke, self._broke = self._broke, None
        if broke:
            self._detach()
            raise broke

    def _detach(self) -> None:
        if self._hook:
            self._hook.remove()
        self._judge.unhook()
        self._losses = []
