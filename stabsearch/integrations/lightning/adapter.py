"""A `LightningModule` with its data as a workload."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from stabsearch.core.batching import groups_in, split_batch
from stabsearch.core.errors import StabsearchError
from stabsearch.instrument import ranks
from stabsearch.instrument.randomness import seed_everything
from stabsearch.integrations.feed import Feed
from stabsearch.integrations.framework import (
    acting_callbacks,
    import_extra,
    launch_facts,
    overridden,
    refuse,
)
from stabsearch.integrations.lightning.fit import Fit
from stabsearch.integrations.lightning.loader import find_loader, is_plain, reseed, resized, split
from stabsearch.integrations.lightning.rates import Rates, set_rate, was_given
from stabsearch.integrations.lightning.trainer import MetricLog, attach_trainer
from stabsearch.integrations.lightning.validation import held_out
from stabsearch.runners.factory.precision import Precision
from stabsearch.runners.factory.workload import FrameworkWorkload, TrialContext, Workload

_GRADIENT_HOOKS = ("on_before_optimizer_step", "configure_gradient_clipping")
_TRAINING_HOOKS = (
    "setup",
    "on_fit_start",
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_train_epoch_end",
)
# Lightning's callbacks that leave the training itself alone.
_PASSIVE_CALLBACKS = (
    "Checkpoint",
    "DeviceStatsMonitor",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelSummary",
    "ProgressBar",
    "ThroughputMonitor",
    "Timer",
)


class _SteppedByFit:
    """Tells the loop that the module's schedulers own the rate, and are stepped elsewhere."""

    def __init__(self, fit: Fit) -> None:
        self.skip_step = fit.skip_step

    def step(self) -> None:
        pass


def from_lightning(
    module: Any,
    trial: TrialContext,
    data: Any = None,
    *,
    trainer: Any = None,
    validation: Any = None,
) -> Workload:
    """The workload that `trainer.fit(module, data)` would run, with the trial's settings and seed.

    `data` is a loader or a DataModule; without it the module's `train_dataloader` is used.
    `validation` is a loader, in place of their `val_dataloader`. `trainer` gives the clipping and
    accumulation. docs/frameworks.md lists what is kept and what is refused.
    """
    pl = _package_of(module)
    if trainer is not None and not isinstance(trainer, pl.Trainer):
        kind = f"{type(trainer).__module__}.{type(trainer).__name__}"
        raise StabsearchError(f"`trainer` must be a {pl.__name__}.Trainer, not {kind}.")
    refuse("from_lightning", _problems(pl, module, trainer, trial))
    given = was_given(module, trial.lr)
    rate_name = None if given else set_rate(module, trial.lr)
    attached = attach_trainer(pl, module, trial, trainer)
    metrics = MetricLog(pl, module)
    owners = [data, module] if isinstance(data, pl.LightningDataModule) else [module]
    _set_up(module, owners, trial)
    loader, launch = _load(pl, module, data, trial, trainer)
    hook = _data_hook(pl, owners)

    def prepare(batch: Any) -> Any:
        return hook("on_before_batch_transfer")(batch, 0)

    def transfer(batch: Any) -> Any:
        moved = hook("transfer_batch_to_device")(batch, trial.device, 0)
        return hook("on_after_batch_transfer")(moved, 0)

    # Without Lightning's sampler, the loader is the user's to split.
    is_whole = trainer is None or trainer._accelerator_connector.use_distributed_sampler
    feed = Feed(
        loader,
        attached.accumulate_grad_batches,
        prepare,
        plain=is_plain(loader) and (is_whole or trial.world_size == 1),
        split=lambda: split(pl, loader, trial) if is_whole else loader,
    )
    if feed.batches_per_epoch and feed.steps_per_epoch:
        attached.num_training_batches = feed.batches_per_epoch
        attached.fit_loop.max_epochs = groups_in(trial.job_steps, feed.steps_per_epoch)
    schedulers = _build_optimizers(pl, module)
    rates = Rates(attached.optimizers, schedulers, trial.lr, given)
    # Plain clipping by norm is left to the loop, where a sweep's `max_grad_norm` can replace it.
    clips = module.automatic_optimization and bool(
        attached.gradient_clip_algorithm == "value"
        or overridden(module, pl.LightningModule, _GRADIENT_HOOKS)
    )
    fit = Fit(
        module,
        feed=feed,
        rates=rates,
        metrics=metrics,
        precision=Precision(trial.precision, trial.device),
        transfer=transfer,
        clips=clips,
    )
    # The factory or a hook may have seeded everything with a number of its own.
    seed_everything(trial.seed)
    return FrameworkWorkload(
        model=module,
        **feed.fields(),
        moves_batches=any(
            overridden(each, pl.core.hooks.DataHooks, ["transfer_batch_to_device"])
            for each in owners
        ),
        step=fit.step,
        optimizer=list(attached.optimizers),
        scheduler=_SteppedByFit(fit) if schedulers else None,
        max_grad_norm=None if clips else attached.gradient_clip_val or None,
        steps_per_epoch=feed.steps_per_epoch,
        **held_out(pl, owners, validation, metrics, lambda batch: transfer(prepare(batch))),
        launch={
            **launch,
            "style": "lightning",
            **launch_facts(module, trial),
            "own_max_steps": max(trainer.max_steps, 0) if trainer else 0,
            "hard_coded_rate": rates.hard_coded,
            "rate_name": rate_name,
            "own_scheduler": bool(schedulers),
            "plateau": any(each.reduce_on_plateau for each in attached.lr_scheduler_configs),
            "own_clipping": clips or not module.automatic_optimization,
        },
    )


def _package_of(module: Any) -> Any:
    """Lightning ships under two names, and a module belongs to one of them."""
    for base in type(module).__mro__:
        package, _, rest = base.__module__.partition(".core.")
        if base.__name__ == "LightningModule" and rest:
            return import_module(package)
    import_extra("lightning", extra="lightning")
    kind = type(module).__name__
    raise StabsearchError(f"from_lightning takes a LightningModule first, not {kind}.")


def _problems(pl: Any, module: Any, trainer: Any, trial: TrialContext) -> dict[str, Any]:
    own = module.configure_callbacks() or []
    callbacks = [*(own if isinstance(own, list | tuple) else [own])]
    callbacks += trainer.callbacks if trainer else []
    passive = tuple(
        filter(None, (getattr(pl.callbacks, name, None) for name in _PASSIVE_CALLBACKS))
    )
    acting = [callback for callback in callbacks if not isinstance(callback, passive)]
    needed = ["training_step", "configure_optimizers"]
    present = overridden(module, pl.LightningModule, needed)
    problems = {
        **{f"a module without `{name}`: add one": name not in present for name in needed},
        "`training_step(dataloader_iter)`: take one batch at a time": (
            "dataloader_iter" in inspect.signature(module.training_step).parameters
        ),
        **acting_callbacks(acting, pl.Callback, _TRAINING_HOOKS),
    }
    if trainer is None:
        return problems
    limit, strategy = trainer.limit_train_batches, type(trainer.strategy).__name__
    flags = {
        "fast_dev_run": trainer.fast_dev_run,
        "overfit_batches": trainer.overfit_batches,
        "limit_train_batches": not (isinstance(limit, float) and limit == 1),
        "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
    }
    return {
        **problems,
        **{f"`{name}`: leave it out of the factory": on for name, on in flags.items()},
        f"the strategy {strategy}: a trial has one device for each of its `ranks`, and averages "
        "gradients as DDP does. Set `ranks`, or pass `devices=1` and no `strategy`": not (
            isinstance(trainer.strategy, pl.strategies.SingleDeviceStrategy)
            or (type(trainer.strategy) is pl.strategies.DDPStrategy and trial.world_size > 1)
        ),
        "`gradient_clip_val` or `accumulate_grad_batches` with manual optimisation, which "
        "Lightning refuses too: do it in `training_step`": not module.automatic_optimization
        and (trainer.gradient_clip_val or trainer.accumulate_grad_batches > 1),
    }


def _set_up(module: Any, owners: list[Any], trial: TrialContext) -> None:
    trainer = module.trainer
    if len(owners) > 1:
        trainer.datamodule, owners[0].trainer = owners[0], trainer
    with ranks.together():  # which is also the wait for the one that downloads
        for owner in owners:
            if (trainer.local_rank if owner.prepare_data_per_node else trial.rank) == 0:
                owner.prepare_data()
    for owner in owners:
        owner.setup(stage="fit")
    module.configure_model()
    if trial.world_size > 1 and trial.device.type == "cuda" and trainer.strategy._layer_sync:
        trainer.strategy._layer_sync.apply(module)
    module.to(trial.device)


def _load(pl: Any, module: Any, data: Any, trial: TrialContext, like: Any) -> tuple[Any, Any]:
    """The loader, with the trial's batch size where it can take one, and its part of `launch`."""
    trainer, loader = module.trainer, find_loader(pl, module, data)
    count = like.accumulate_grad_batches if like else 1
    launch: dict[str, Any] = {"own_batches": not is_plain(loader)}
    if is_plain(loader):
        micro = loader.batch_size if count > 1 else None
        size, count = split_batch(trial.batch_size // trial.world_size, micro)
        loader = resized(loader, size)
        samples = len(loader.sampler) if hasattr(loader.sampler, "__len__") else None
        if samples and not isinstance(loader.sampler, DistributedSampler):
            samples = groups_in(samples, trial.world_size)
        launch |= {"micro_batch_size": micro, "samples": samples, "drop_last": loader.drop_last}
    reseed(loader, trial.seed)
    trainer.accumulate_grad_batches, trainer.train_dataloader = count, loader
    return loader, launch


def _data_hook(pl: Any, owners: list[Any]) -> Callable[[str], Any]:
    """Finds a hook on the DataModule if that overrides it, and else on the module."""

    def find(name: str) -> Any:
        mine = overridden(owners[0], pl.core.hooks.DataHooks, [name])
        return getattr(owners[0] if mine else owners[-1], name)

    return find


def _build_optimizers(pl: Any, module: Any) -> list[Any]:
    """Lightning itself reads what `configure_optimizers` returns. Gives the schedulers."""
    trainer = module.trainer
    trainer.strategy.setup_optimizers(trainer)
    refuse(
        "from_lightning",
        {
            "`configure_optimizers` returning None: there is no learning rate to sweep": not any(
                optimizer.param_groups for optimizer in trainer.optimizers
            ),
            "LBFGS, which evaluates the loss many times in a step: sweep the script as a "
            "`command`": any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers),
        },
    )
    module.on_fit_start()
    module.on_train_start()
    return [config.scheduler for config in trainer.lr_scheduler_configs]
