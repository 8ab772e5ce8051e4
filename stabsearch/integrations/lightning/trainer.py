"""The `self.trainer` that a LightningModule sees in a trial: a real one that never fits."""

import functools
from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from stabsearch.integrations.lightning.strategy import strategy_for
from stabsearch.judging.curves import PART_PREFIX
from stabsearch.runners.factory.workload import TrialContext

# A Trainer reads these from its own loops. Here they are plain attributes that the trial sets.
_PROGRESS = {
    "global_step": 0,
    "current_epoch": 0,
    "is_last_batch": False,
    "num_training_batches": float("inf"),
    "estimated_stepping_batches": 0,
    "train_dataloader": None,
}
_RESERVED = ("loss", "grad_norm", "output_spread")
# Each is a curve in the store, and some modules log a number for every layer.
MAX_WATCHED = 16


@functools.cache
def _classes(pl: Any) -> tuple[Any, Any]:
    """Made for the package in use: `lightning.pytorch` and `pytorch_lightning` share no class."""

    class Routed(pl.plugins.Precision):  # type: ignore[misc]
        """Hands backward passes and updates to the trial, which owns the precision."""

        fit: Any

        def backward(self, tensor: Any, *args: Any, **kwargs: Any) -> None:
            with torch.autocast(tensor.device.type, enabled=False):
                super().backward(self.fit.backprop.scaled(tensor), *args, **kwargs)

        def post_backward(self, tensor: Any, module: Any) -> Any:
            self.fit.after_backward()
            return super().post_backward(tensor, module)

        def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any]) -> Any:
            result = closure()
            self.fit.update(optimizer)
            return result

    return type("Trainer", (pl.Trainer,), dict(_PROGRESS)), Routed


def attach_trainer(pl: Any, module: Any, trial: TrialContext, like: Any) -> Any:
    """`like` is the user's own Trainer, if any. Its loggers and callbacks are left behind."""
    trainer_class, routed = _classes(pl)
    environments = import_module(f"{pl.__name__}.plugins.environments")
    plugin = routed()
    plugin.precision = {"fp32": "32-true", "tf32": "32-true"}.get(
        trial.precision, trial.precision.removeprefix("fp")
    )
    trainer = trainer_class(
        accelerator="cuda" if trial.device.type == "cuda" else "cpu",
        strategy=strategy_for(pl, trial),
        sync_batchnorm=bool(like and getattr(like.strategy, "_layer_sync", None)),
        devices=[trial.device.index or 0] if trial.device.type == "cuda" else 1,
        # The plain environment, so that a SLURM allocation is not taken for a distributed job.
        plugins=[plugin, environments.LightningEnvironment()],
        logger=pl.loggers.logger.DummyLogger(),
        max_steps=trial.job_steps,
        max_epochs=(like and like.max_epochs) or -1,
        gradient_clip_val=like and like.gradient_clip_val,
        gradient_clip_algorithm=like and like.gradient_clip_algorithm,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.estimated_stepping_batches = trial.job_steps
    trainer.state.fn = pl.trainer.states.TrainerFn.FITTING
    trainer.training = True
    trainer.strategy.connect(module)
    module.trainer = trainer
    return trainer


class MetricLog:
    """Stands in for `self.log`. Logged numbers are watched, and a scheduler may monitor them."""

    def __init__(self, pl: Any, module: Any) -> None:
        self._metrics: dict[str, torch.Tensor] = module.trainer.callback_metrics
        self._step: dict[str, torch.Tensor] = {}
        self._epoch: defaultdict[str, list[torch.Tensor]] = defaultdict(list)

        # A plain function, which a deep copy of the module does not follow.
        def log(name: str, value: Any, *args: Any, on_epoch: bool = False, **kwargs: Any) -> None:
            self._record(name, value, on_epoch)

        for each in module.modules():
            if isinstance(each, pl.LightningModule):
                each.log = log

    def take(self) -> dict[str, torch.Tensor]:
        """What has been logged since the last call."""
        logged, self._step = self._step, {}
        return logged

    def watched(self) -> dict[str, torch.Tensor]:
        names = [n for n in self._step if n not in _RESERVED and not n.startswith(PART_PREFIX)]
        return {name: self._step[name] for name in names[:MAX_WATCHED]}

    def end_step(self) -> dict[str, torch.Tensor]:
        watched, self._step = self.watched(), {}
        return watched

    def end_epoch(self) -> None:
        for name, values in self._epoch.items():
            self._metrics[name] = self._metrics[f"{name}_epoch"] = torch.stack(values).mean()
        self._epoch.clear()

    def _record(self, name: str, value: Any, on_epoch: bool) -> None:
        if isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1):
            number = torch.as_tensor(value).detach().float().reshape(())
            self._step[name] = self._metrics[name] = self._metrics[f"{name}_step"] = number
            if on_epoch:
                self._epoch[name].append(number)
