"""A `LightningModule` with its data as a workload. A trial is a real `fit`, with its settings."""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from stabsearch.core.attachment import Declared
from stabsearch.core.batching import groups_in, split_batch
from stabsearch.core.errors import StabsearchError
from stabsearch.core.trial import TrialSpec
from stabsearch.instrument.randomness import seed_everything
from stabsearch.instrument.tap import Tap
from stabsearch.integrations.framework import (
    adopt,
    import_extra,
    launch_facts,
    overridden,
    precision_of,
    refuse,
    samples_behind,
)
from stabsearch.integrations.lightning.loader import is_plain, reseed, resized
from stabsearch.integrations.lightning.rates import own_rate, peaks_of, set_rate, was_given
from stabsearch.integrations.lightning.trainer import PRECISION_NAMES, trainer_like
from stabsearch.runners.factory.workload import FrameworkWorkload, TrialContext, Workload

_NEVER = 10**9


class _AtFirstBatch(BaseException):
    """Ends a `fit` that was wanted only for what it sets up."""


def from_lightning(
    module: Any,
    trial: TrialContext,
    data: Any = None,
    *,
    trainer: Any = None,
    validation: Any = None,
    ckpt_path: str | os.PathLike[str] | None = None,
) -> Workload:
    """The workload that runs `trainer.fit(module, data)`, with the trial's settings and seed.

    Args:
        module: A `LightningModule` that the factory has built.
        trial: What the factory was given.
        data: A loader or a DataModule. Without it, the module's `train_dataloader` is used.
        trainer: Your `Trainer`, for its length, precision, clipping, accumulation and callbacks.
        validation: A loader, in place of their `val_dataloader`.
        ckpt_path: A checkpoint that `fit` resumes from, as in a rescue.
    """
    pl = _package_of(module)
    if trainer is not None and not isinstance(trainer, pl.Trainer):
        kind = f"{type(trainer).__module__}.{type(trainer).__name__}"
        raise StabsearchError(f"`trainer` must be a {pl.__name__}.Trainer, not {kind}.")
    refuse("from_lightning", _problems(pl, module, data, trainer, trial))
    loop = _FitLoop(pl, module, trial, data, trainer, validation, ckpt_path)
    return FrameworkWorkload(model=module, loop=loop, launch=loop.launch)


def _package_of(module: Any) -> Any:
    """Import the module's own Lightning, which ships under two names."""
    for base in type(module).__mro__:
        package, _, rest = base.__module__.partition(".core.")
        if base.__name__ == "LightningModule" and rest:
            return import_module(package)
    import_extra("lightning", extra="lightning")
    kind = type(module).__name__
    raise StabsearchError(f"from_lightning takes a LightningModule first, not {kind}.")


def _problems(pl: Any, module: Any, data: Any, trainer: Any, trial: TrialContext) -> dict[str, Any]:
    has_loader = overridden(module, pl.LightningModule, ["train_dataloader"])
    problems = {
        f"{type(module).__name__} has no `train_dataloader`: pass the data too, as in "
        "`ss.from_lightning(module, trial, loader_or_datamodule)`": data is None and not has_loader,
        "a data set as `data`: wrap it in a DataLoader": isinstance(data, torch.utils.data.Dataset),
    }
    if trainer is None:
        return problems
    strategy = type(trainer.strategy)
    return problems | {
        "`fast_dev_run`: leave it out of the factory": trainer.fast_dev_run,
        f"the precision {trainer.precision}: sweep the script as a command instead": (
            trainer.precision not in PRECISION_NAMES
        ),
        f"the strategy {strategy.__name__}: a trial has one device for each of its `ranks`, under "
        "DDP. Set `ranks`, or pass `devices=1` and no `strategy`": not (
            issubclass(strategy, pl.strategies.SingleDeviceStrategy)
            or (strategy is pl.strategies.DDPStrategy and trial.world_size > 1)
        ),
    }


class _FitLoop:
    def __init__(
        self,
        pl: Any,
        module: Any,
        trial: TrialContext,
        data: Any,
        like: Any,
        validation: Any,
        checkpoint: Any,
    ) -> None:
        self._pl = pl
        self._module = module
        self._trial = trial
        self._data = data
        self._like = like
        self._validation = validation
        self._checkpoint = checkpoint
        saved = torch.load(checkpoint, "meta", weights_only=False) if checkpoint else {}
        self._steps_taken: int = saved.get("global_step", 0)
        self._trainer: Any = None
        self._loader: Any = None
        self._was_given_rate = was_given(module, trial.lr)
        self.precision = precision_of(module, PRECISION_NAMES[like.precision] if like else "fp32")
        self.evaluates = False
        self.has_scheduler = False
        self.data_size: int | None = None
        # It is completed as `fit` sets up.
        self.launch: dict[str, Any] = {
            "style": "lightning",
            **launch_facts(module, trial, self.precision),
            "own_max_steps": max(like.max_steps, 0) if like else 0,
            "own_clipping": not module.automatic_optimization,
        }

    def declared(self) -> Declared:
        like = self._like
        trial = self._trial
        self._trainer = trainer_like(self._pl, like, trial, precision=None, is_trial=True)
        self._set_up(lambda loader: loader)
        trainer = self._trainer
        loader = self._loader
        steps = trainer.estimated_stepping_batches
        has_length = (
            like and (like.max_steps > 0 or (like.max_epochs or 0) > 0) and steps < math.inf
        )
        size = loader.batch_size * trainer.accumulate_grad_batches if is_plain(loader) else None
        return Declared(
            lr=None if self._was_given_rate else own_rate(self._module, trainer) or None,
            precision=self.precision,
            batch_size=size and size * trial.world_size,
            job_steps=int(steps) - self._steps_taken if has_length else None,
        )

    def samples(self) -> Workload | None:
        module = self._module
        parameters = inspect.signature(module.training_step).parameters
        if "dataloader_iter" in parameters or not module.automatic_optimization:
            return None
        if self._trainer is None:
            self._prepare(is_trial=True)
            self._set_up(self._resized)
        trainer = self._trainer
        trainer.training = True
        vars(module)["log"] = lambda *args, **kwargs: None
        index = [0] if len(parameters) > 1 else []

        def loss(model: Any, batch: Any) -> Any:
            batch = module._apply_batch_transfer_handler(
                module._on_before_batch_transfer(batch), self._trial.device
            )
            returned = module.training_step(batch, *index)
            return returned["loss"] if isinstance(returned, Mapping) else returned

        size = self._loader.batch_size if is_plain(self._loader) else None
        return samples_behind(self._loader, module, loss, size)

    def fit(self, tap: Tap, spec: TrialSpec, *, is_trial: bool) -> None:
        self._prepare(is_trial=is_trial)
        self._fit(self._resized, on_train_start=lambda: self._begin(tap, spec, is_trial=is_trial))

    def _prepare(self, *, is_trial: bool) -> None:
        module = self._module
        trial = self._trial
        precision = None if trial.precision == self.precision else trial.precision
        self._trainer = trainer_like(self._pl, self._like, trial, precision, is_trial=is_trial)
        self.launch["rate_name"] = None if self._was_given_rate else set_rate(module, trial.lr)
        configure = module.configure_optimizers

        def configure_optimizers() -> Any:
            del module.configure_optimizers
            self._take_length()
            return configure()

        module.configure_optimizers = configure_optimizers

    def _take_length(self) -> None:
        """Give the Trainer the job's length, in steps and in epochs, for schedules to read."""
        trainer = self._trainer
        steps = self._steps_taken + self._trial.job_steps
        loop = trainer.fit_loop
        loop.epoch_loop.max_steps = steps
        loop.max_epochs = -1
        loop.setup_data()
        if 0 < trainer.num_training_batches < math.inf:
            epoch = groups_in(trainer.num_training_batches, trainer.accumulate_grad_batches)
            loop.max_epochs = groups_in(steps, epoch)
            self.data_size = epoch * self._trial.batch_size
        if self._checkpoint and self._like:  # its epochs may have been of another length
            loop.max_epochs = self._like.max_epochs or -1
        if not self._module.automatic_optimization:  # then every update counts towards max_steps
            loop.epoch_loop.max_steps = -1 if loop.max_epochs > 0 else steps

    def _resized(self, loader: Any) -> Any:
        trainer = self._trainer
        trial = self._trial
        count = self._like.accumulate_grad_batches if self._like else 1
        self.launch["own_batches"] = not is_plain(loader)
        if is_plain(loader):
            micro = loader.batch_size if count > 1 else None
            size, count = split_batch(trial.batch_size // trial.world_size, micro)
            loader = resized(loader, size)
            samples = len(loader.sampler) if hasattr(loader.sampler, "__len__") else None
            if samples and not isinstance(loader.sampler, torch.utils.data.DistributedSampler):
                samples = groups_in(samples, trial.world_size)
            self.launch |= {"micro_batch_size": micro, "samples": samples}
            self.launch["drop_last"] = loader.drop_last
        trainer.accumulate_grad_batches = count
        if not self._checkpoint:  # a job that resumes keeps its own order
            reseed(loader, trial.seed)
        return loader

    def _begin(self, tap: Tap, spec: TrialSpec, *, is_trial: bool) -> None:
        """Steer whatever settings the module's own optimizers and schedulers did not take."""
        trainer = self._trainer
        trial = self._trial
        peaks = peaks_of(trainer)
        refuse("from_lightning", {"no optimizer with a learning rate to sweep": not any(peaks)})
        adopt(tap, trainer.optimizers)
        configs = trainer.lr_scheduler_configs
        is_hard_coded = not (self._was_given_rate or any(peak is trial.lr for peak in peaks))
        if is_hard_coded:
            tap.steerer.lr_scale *= trial.lr / float(max(peaks))
        if not configs:
            tap.steerer.steering = replace(
                tap.steerer.steering,
                warmup_steps=trial.warmup_steps,
                warmup_start=spec.settings.cell.warmup_start,
            )
        if is_trial and not any(each.reduce_on_plateau for each in configs):
            trainer.check_val_every_n_epoch = _NEVER
        self.evaluates = bool(trainer.enable_validation)
        self.has_scheduler = bool(configs)
        self.launch |= {"hard_coded_rate": is_hard_coded, "own_scheduler": bool(configs)}

    def _set_up(self, change_loader: Callable[[Any], Any]) -> None:
        def stop() -> None:
            raise _AtFirstBatch

        with suppress(_AtFirstBatch):
            self._fit(change_loader, on_train_batch_start=stop)

    def _fit(self, change_loader: Callable[[Any], Any], **hooks: Callable[[], None]) -> None:
        pl = self._pl
        module = self._module
        data = self._data
        methods = {name: lambda *args, hook=hook: hook() for name, hook in hooks.items()}
        self._trainer.callbacks.append(type("Trial", (pl.Callback,), methods)())
        is_datamodule = isinstance(data, pl.LightningDataModule)
        load = (data or module).train_dataloader if is_datamodule or data is None else lambda: data

        def train_dataloader() -> Any:
            self._loader = change_loader(load())
            return self._loader

        owner = data if is_datamodule else module
        loaders: dict[str, Any] = {"train_dataloader": train_dataloader}
        if self._validation is not None:
            loaders["val_dataloader"] = lambda: self._validation
        before = {name: vars(owner)[name] for name in loaders if name in vars(owner)}
        vars(owner).update(loaders)
        # The factory may have seeded everything with a number of its own.
        seed_everything(self._trial.seed)
        try:
            datamodule = data if is_datamodule else None
            self._trainer.fit(module, datamodule=datamodule, ckpt_path=self._checkpoint)
        finally:  # a DataModule may serve every trial
            for name in loaders:
                del vars(owner)[name]
            vars(owner).update(before)
