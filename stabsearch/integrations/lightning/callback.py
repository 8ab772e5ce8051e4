"""The guard as a callback of Lightning's Trainer."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim.swa_utils import AveragedModel

from stabsearch.guard.history import Rewind
from stabsearch.guard.step_judge import StepJudge

# The two packages hold the same code, but neither takes the other's callbacks.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class GuardCallback(Callback):
    def __init__(self, judge: StepJudge) -> None:
        self._judge = judge
        self._saved: dict[str, Any] | None = None
        self._loss: Tensor | None = None
        self._global_step = 0

    @property
    def rewinds(self) -> list[Rewind]:
        return self._judge.rewinds

    @property
    def warnings(self) -> list[str]:
        return self._judge.warnings

    @property
    def state_key(self) -> str:
        return "StabsearchGuard"

    def state_dict(self) -> dict[str, Any]:
        return self._judge.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        saved = self._saved
        self._saved = None
        self._global_step = trainer.global_step
        self._loss = None
        self._judge.start_at(trainer.global_step)
        if saved:
            self._judge.load_state_dict(saved)
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        # `WeightAveraging` and its like keep their average in the callback.
        kept = [value for each in trainer.callbacks for value in vars(each).values()]
        averages = [value for value in kept if isinstance(value, AveragedModel | type(pl_module))]
        self._judge.watch(pl_module, trainer.optimizers, scaler, schedulers, averages)
        if len(trainer.optimizers) > 1:
            self._judge.allow_rise()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            # Lightning has already divided it by the number of batches in a step.
            self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()
        if trainer.global_step == self._global_step:
            return
        loss = self._loss
        self._loss = None
        self._global_step = trainer.global_step
        if broke := self._judge.see(loss):
            # Lightning would save the broken weights before it came to its loggers.
            metrics = {
                name: float(value)
                for name, value in trainer.callback_metrics.items()
                if value.numel() == 1
            }
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step - 1)
                logger.save()
            trainer.strategy.barrier()
            raise broke

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._judge.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._judge.unhook()
