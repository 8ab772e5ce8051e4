"""What TRL's trainers settle as they are built, and so before a trial's settings reach them."""

from typing import Any

import torch

from stabsearch.core.batching import split_batch
from stabsearch.runners.factory.precision import Precision
from stabsearch.runners.factory.workload import TrialContext


def reference_model(trainer: Any) -> torch.nn.Module | None:
    """The frozen model that DPO, KTO and GRPO compare the trained one with."""
    model = getattr(trainer, "ref_model", None)
    return model if isinstance(model, torch.nn.Module) else None


def problems(trainer: Any, trial: TrialContext) -> dict[str, Any]:
    args, reference = trainer.args, reference_model(trainer)
    own = args.per_device_train_batch_size, args.gradient_accumulation_steps
    wanted = split_batch(trial.batch_size // trial.world_size, own[0] if own[1] > 1 else None)
    weights = Precision(trial.precision, trial.device).weights
    return {
        f"a batch size of {trial.batch_size}, since the generation batch was derived from another: "
        "build `per_device_train_batch_size` or `gradient_accumulation_steps` from "
        "`trial.batch_size`, or sweep your own alone": (
            getattr(args, "generation_batch_size", None) and own != wanted
        ),
        f"{trial.precision} with a `ref_model` of another type: load it in {weights}": (
            reference is not None
            and trial.precision.endswith("-true")
            and any(weight.dtype is not weights for weight in reference.parameters())
        ),
    }
