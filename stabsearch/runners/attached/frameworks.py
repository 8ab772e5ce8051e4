"""What a Hugging Face or Lightning Trainer can be asked while it runs. Neither is imported."""

import functools
import math
import sys
import traceback
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from torch.utils.data import Subset

_TRAINING = ("train", "_inner_training_loop")


class HuggingFace:
    name = "the Trainer"

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    @property
    def steps_left(self) -> int | None:
        """The steps that remain, with the one that is under way."""
        return int(self.trainer.state.max_steps - self.trainer.state.global_step)

    @property
    def evaluates(self) -> bool:
        return self.trainer.eval_dataset is not None

    def held_out_loss(self, batches: int) -> float | None:
        """Evaluate on about as many samples as that many training steps have."""
        trainer = self.trainer
        args = trainer.args
        data = trainer.eval_dataset
        data = next(iter(data.values())) if isinstance(data, dict) else data
        wanted = batches * args.train_batch_size * args.gradient_accumulation_steps
        if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
            # Spread out, since held-out data is often sorted by its label.
            chosen = range(0, len(data), max(1, len(data) // (wanted * args.world_size)))
            data = data.select(chosen) if hasattr(data, "select") else Subset(data, chosen)
        trainer.eval_dataset = data
        trainer.compute_metrics = None
        trainer.callback_handler.callbacks = []
        args.predict_with_generate = args.dataloader_persistent_workers = False
        return _loss_among(trainer.evaluate())


class Lightning:
    name = "Lightning"

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    @property
    def steps_left(self) -> int | None:
        trainer = self.trainer
        steps = trainer.estimated_stepping_batches
        if not 0 < steps < math.inf or trainer.max_epochs is None:
            return None
        return int(steps - trainer.fit_loop.epoch_loop._batches_that_stepped)

    @property
    def evaluates(self) -> bool:
        return bool(self.trainer.enable_validation)

    def held_out_loss(self, batches: int) -> float | None:
        trainer = self.trainer
        loop = trainer.fit_loop.epoch_loop.val_loop
        trainer.callbacks = []
        trainer.validating = True
        loop.setup_data()
        wanted = batches * trainer.accumulate_grad_batches
        loop._max_batches = [min(wanted, each) for each in loop._max_batches]
        module = trainer.lightning_module
        returned = list[Any]()
        step = module.validation_step

        @functools.wraps(step)
        def validation_step(*args: Any, **kwargs: Any) -> Any:
            output = step(*args, **kwargs)
            if getattr(output, "ndim", None) == 0:
                returned.append(float(output))
            return output

        module.validation_step = validation_step
        logged = _loss_among({name: value for each in loop.run() for name, value in each.items()})
        # What it returns may be its predictions, so a loss by name comes first.
        return fmean(returned) if logged is None and returned else logged


Framework = HuggingFace | Lightning


def running_framework() -> Framework | None:
    """The Trainer among this call's callers."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "")
        if package == "transformers.trainer" and frame.f_code.co_name in _TRAINING:
            return HuggingFace(frame.f_locals["self"])
        if package.endswith(".trainer.trainer") and frame.f_code.co_name == "_fit_impl":
            return Lightning(frame.f_locals["self"])
    return None


def _loss_among(metrics: Mapping[str, Any]) -> float | None:
    names = sorted((name for name in metrics if "loss" in name.lower()), key=len)
    return float(metrics[names[0]]) if names else None
