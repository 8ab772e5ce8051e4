"""One step of `Trainer.fit`: the module's hooks, optimizers and schedulers in Lightning's order."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from stabsearch.core.errors import StabsearchError
from stabsearch.integrations.backprop import Backprop
from stabsearch.integrations.feed import Feed, micro_batches
from stabsearch.integrations.lightning.rates import Rates
from stabsearch.integrations.lightning.trainer import MetricLog
from stabsearch.runners.factory.precision import Precision
from stabsearch.runners.factory.stepper import StepContext


class Fit:
    backprop: Backprop
    _total: torch.Tensor

    def __init__(
        self,
        module: Any,
        *,
        feed: Feed,
        rates: Rates,
        metrics: MetricLog,
        precision: Precision,
        transfer: Callable[[Any], Any],
        clips: bool,
    ) -> None:
        self._module, self._trainer = module, module.trainer
        self._feed, self._rates, self._metrics = feed, rates, metrics
        self._precision, self._transfer, self._clips = precision, transfer, clips
        parameters = inspect.signature(module.training_step).parameters.values()
        self._takes_index = len(parameters) > 1 or any(
            parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters
        )
        self._modes = [(each, each.training) for each in module.modules()]
        self._batch_index = self._steps = 0
        self._trainer.precision_plugin.fit = self

    def step(self, ctx: StepContext, batch: Any) -> dict[str, torch.Tensor]:
        module, trainer = self._module, self._trainer
        if self._modes:
            for part in module.modules():
                if "_trainer" in vars(part):  # `self.dtype`. `to` would cast a frozen base too
                    part._dtype = self._precision.weights
            # Unlike a plain workload's, a part that was loaded in evaluation mode stays there.
            for part, training in self._modes:
                part.training = training
            self._modes = []
        self.backprop = Backprop(ctx, trainer.optimizers[0])
        window = micro_batches(batch)
        # Lightning does not make up for a short window at the end of an epoch, but a curve must.
        self._share = trainer.accumulate_grad_batches / len(window)
        self._passes, self._summed = len(window), 0
        if self.backprop.trains:
            with self._rates.own():
                self._train(window)
        else:
            for each in map(self._transfer, window):
                output = self._forward(each)
                if module.automatic_optimization:
                    trainer.strategy.backward(
                        _loss_of(output) / trainer.accumulate_grad_batches, None
                    )
        if not self.backprop.losses:
            raise StabsearchError(
                "`training_step` never called `self.manual_backward(loss)`, so there is no loss "
                "to scale and watch."
            )
        return {**self._metrics.end_step(), "loss": self._loss()}

    def after_backward(self) -> None:
        if len(self.backprop.losses) >= self._passes:
            self.backprop.average()

    def _loss(self) -> torch.Tensor:
        """The same tensor until another loss is added, so that it is read only once."""
        if self._summed != len(losses := self.backprop.losses):
            self._summed, self._total = len(losses), torch.stack(losses).sum() * self._share
        return self._total

    def skip_step(self) -> None:
        """Move the schedulers on as a step would, without training."""
        trainer, per_epoch = self._trainer, self._feed.batches_per_epoch
        self._steps += 1
        trainer.global_step += 1
        following = self._batch_index + trainer.accumulate_grad_batches
        self._batch_index = min(following, per_epoch or following)
        with self._rates.own():
            self._schedule("step", self._batch_index - 1, plateau=False)
            if self._batch_index == per_epoch:
                self._schedule("epoch", trainer.current_epoch, plateau=False)
                trainer.current_epoch, self._batch_index = trainer.current_epoch + 1, 0

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Where `optimizer.step()` ends up, in automatic and manual optimisation alike."""
        if not self.backprop.trains:
            return
        autocast_off = torch.autocast(self._precision.device.type, enabled=False)
        # As a hook of the optimizer it runs on unscaled gradients, and not on a skipped update.
        hook = optimizer.register_step_pre_hook(self._before_update)
        with hook, autocast_off, self._rates.scaled():
            loss = [self._loss()] if self.backprop.losses else []
            self.backprop.update(optimizer, [*loss, *self._metrics.watched().values()])
        torch.clear_autocast_cache()  # a manual step may go on to use the new weights
        self._trainer.global_step += 1

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        trainer = self._trainer
        self._module.on_before_optimizer_step(optimizer)
        if self._clips:
            self._module.configure_gradient_clipping(
                optimizer,
                gradient_clip_val=trainer.gradient_clip_val,
                gradient_clip_algorithm=trainer.gradient_clip_algorithm,
            )

    def _train(self, window: list[Any]) -> None:
        module, trainer = self._module, self._trainer
        self._steps += 1
        if self._batch_index == 0:
            module.on_train_epoch_start()
        for position, batch in enumerate(map(self._transfer, window), start=1):
            trainer.is_last_batch = self._batch_index + 1 == self._feed.batches_per_epoch
            if module.on_train_batch_start(batch, self._batch_index) == -1:
                raise StabsearchError(
                    "`on_train_batch_start` returned -1, but a trial cannot cut an epoch short. "
                    "Shorten the data instead."
                )
            if module.automatic_optimization:
                output = self._optimise(batch, first=position == 1, last=position == len(window))
            else:
                output = self._forward(batch)
                output = {"loss": output.detach()} if torch.is_tensor(output) else output or {}
            module.on_train_batch_end(output, batch, self._batch_index)
            self._batch_index += 1
        if trainer.is_last_batch:
            self._metrics.end_epoch()
            module.on_train_epoch_end()
            self._schedule("epoch", trainer.current_epoch, plateau=True)
            trainer.current_epoch, self._batch_index = trainer.current_epoch + 1, 0
        # In manual optimisation it is the module that steps its schedulers.
        if module.automatic_optimization or not trainer.lr_scheduler_configs:
            self._rates.check_untouched()

    def _optimise(self, batch: Any, *, first: bool, last: bool) -> dict[str, Any]:
        module, trainer, index = self._module, self._trainer, self._batch_index
        (optimizer,) = trainer.optimizers
        output: dict[str, Any] = {}

        def closure() -> Any:
            returned = self._forward(batch)
            loss = _loss_of(returned) / trainer.accumulate_grad_batches
            if first:
                module.on_before_zero_grad(optimizer)
                module.optimizer_zero_grad(trainer.current_epoch, index, optimizer)
            trainer.strategy.backward(loss, optimizer)
            output.update(returned if isinstance(returned, Mapping) else {}, loss=loss.detach())
            return loss

        if not last:
            closure()
            return output
        module.optimizer_step(trainer.current_epoch, index, module.optimizers(), closure)
        self._schedule("step", index, plateau=False)
        self._schedule("step", index, plateau=True)
        if trainer.is_last_batch:
            self._schedule("epoch", trainer.current_epoch, plateau=False)
        return output

    def _forward(self, batch: Any) -> Any:
        with self._precision.autocast(), _default_dtype(self._precision.weights):
            return self._module.training_step(batch, *[self._batch_index] * self._takes_index)

    def _schedule(self, interval: str, index: int, *, plateau: bool) -> None:
        module, trainer = self._module, self._trainer
        # Past the job's end the rate is held: some schedulers raise when stepped further.
        if not module.automatic_optimization or self._steps >= trainer.max_steps:
            return
        for config in trainer.lr_scheduler_configs:
            due = config.interval == interval and (index + 1) % config.frequency == 0
            metric = trainer.callback_metrics.get(config.monitor) if plateau else None
            # Trials run no validation, so a scheduler that waits for it holds the rate.
            if due and config.reduce_on_plateau == plateau and (metric is not None) == plateau:
                with self._rates.scheduling():
                    module.lr_scheduler_step(config.scheduler, metric)


def _loss_of(returned: Any) -> torch.Tensor:
    loss = returned.get("loss") if isinstance(returned, Mapping) else returned
    if not isinstance(loss, torch.Tensor):
        raise StabsearchError(
            f"`training_step` gave {type(loss).__name__} as its loss. Return a tensor, or a dict "
            "with a 'loss', for every batch: skipping one would hide the failures that a sweep "
            "looks for."
        )
    return loss


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """With half weights, Lightning makes new tensors half too."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
