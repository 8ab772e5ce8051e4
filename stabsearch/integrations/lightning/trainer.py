"""A Trainer like the user's, on the trial's devices and in its precision.

Those are settled as a Trainer is built, so the user's own cannot be given others.
"""

import os
from importlib import import_module
from typing import Any

import torch

from stabsearch.runners.factory.workload import TrialContext

# Lightning's names, and ours.
PRECISION_NAMES = {
    "32-true": "fp32",
    "bf16-mixed": "bf16-mixed",
    "16-mixed": "fp16-mixed",
    "bf16-true": "bf16-true",
    "16-true": "fp16-true",
}
_KEPT = (
    "max_steps",
    "max_epochs",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_train_batches",
    "limit_val_batches",
    "overfit_batches",
    "reload_dataloaders_every_n_epochs",
    "check_val_every_n_epoch",
    "log_every_n_steps",
    "default_root_dir",
)
_KEPT_IN_A_JOB = ("val_check_interval", "num_sanity_val_steps")
# Lightning's callbacks that only save, show, log or stop. A trial leaves them out.
_ONLOOKERS = (
    "Checkpoint",
    "DeviceStatsMonitor",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelSummary",
    "ProgressBar",
    "ThroughputMonitor",
    "Timer",
)


def trainer_like(
    pl: Any, like: Any, trial: TrialContext, precision: str | None, *, is_trial: bool
) -> Any:
    """Build a Trainer after `like`, the user's if any. A `precision` of None keeps its own."""
    kept = _KEPT if is_trial else _KEPT + _KEPT_IN_A_JOB
    options: dict[str, Any] = {n: getattr(like, n) for n in kept} if like else {"max_epochs": -1}
    callbacks = list(like.callbacks) if like else []
    loggers = like.loggers if like else []
    if is_trial:
        onlookers = tuple(filter(None, (getattr(pl.callbacks, name, None) for name in _ONLOOKERS)))
        callbacks = [each for each in callbacks if not isinstance(each, onlookers)]
        callbacks = [e for e in callbacks if not type(e).__module__.startswith("stabsearch.")]
        loggers = [pl.loggers.logger.DummyLogger()]
        options["num_sanity_val_steps"] = 0

    def has(kind: type) -> bool:
        return any(isinstance(each, kind) for each in callbacks)

    # The plain environment, so that a SLURM allocation is not taken for a distributed job.
    plugins = [import_module(f"{pl.__name__}.plugins.environments").LightningEnvironment()]
    theirs = {ours: name for name, ours in PRECISION_NAMES.items()}
    own = like.precision if like else "32-true"
    name = theirs.get(precision, "32-true") if precision else own
    if name == "16-mixed" and trial.device.type == "cpu":  # a stand-in for what a GPU would do
        plugins.append(pl.plugins.MixedPrecision(name, "cpu", torch.amp.GradScaler("cpu")))
    else:
        options["precision"] = name
    return pl.Trainer(
        **options,
        **_devices(pl, like, trial),
        plugins=plugins,
        callbacks=callbacks,
        logger=loggers or False,
        enable_checkpointing=has(pl.callbacks.Checkpoint),
        enable_progress_bar=has(pl.callbacks.ProgressBar),
        enable_model_summary=has(pl.callbacks.ModelSummary),
    )


def _devices(pl: Any, like: Any, trial: TrialContext) -> dict[str, Any]:
    device = trial.device
    if trial.world_size == 1:
        return {
            "accelerator": device.type,
            "devices": [device.index or 0] if device.type == "cuda" else 1,
        }
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    os.environ["NODE_RANK"] = str(trial.rank // local)
    os.environ["PL_GLOBAL_SEED"] = str(trial.seed)  # for the DistributedSampler that it adds
    own_options = getattr(like.strategy, "_ddp_kwargs", {}) if like else {}
    return {
        "accelerator": device.type,
        "devices": local,
        "num_nodes": trial.world_size // local,
        "strategy": pl.strategies.DDPStrategy(**{"find_unused_parameters": True} | own_options),
        "sync_batchnorm": bool(like and like.strategy._layer_sync and device.type == "cuda"),
        "use_distributed_sampler": not like or like._accelerator_connector.use_distributed_sampler,
    }
