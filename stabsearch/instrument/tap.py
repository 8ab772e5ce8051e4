"""Turn a training loop that is not ours into step events, and steer its updates.

`patches.py` sends torch's backward passes, updates and loss scalers here.

A step ends once every optimizer that takes part has updated. At first those are all that have been
built. If one updates twice before the others have, those that did update are the ones from then on.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stabsearch.core.attachment import Steering
from stabsearch.instrument.discovery import Modules, as_one
from stabsearch.instrument.hooks import is_capturing
from stabsearch.instrument.passes import before_next_training_pass
from stabsearch.instrument.sources import call_closure
from stabsearch.instrument.steering import Steerer
from stabsearch.instrument.tensors import joint_norm
from stabsearch.instrument.watcher import weights_of

# After this many backward passes no update is expected: with an optimizer, and without one.
MOST_PASSES = 2048
MOST_PASSES_UNBUILT = 16
NO_OPTIMIZER = "its weights are not updated by a torch.optim.Optimizer"


class Listener:
    """Hears a tap's events. This one does nothing."""

    def optimizer_built(self) -> None: ...

    def before_backward(self, loss: Tensor) -> None: ...

    def after_backward(self) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None:
        """Called once the gradients are complete, while the groups hold the job's own rates."""

    def after_step(self) -> None: ...

    def cannot_attach(self, reason: str) -> None: ...


class Tap:
    def __init__(self, steering: Steering) -> None:
        self.listener = Listener()
        self.steerer = Steerer(steering)
        # The steps that have ended, and those of them that a rewind has undone.
        self.steps = 0
        self.steps_undone = 0
        # This step's losses, by the number of the optimizer that was updated after them.
        self.losses: dict[int, list[Tensor]] = {}
        # The job's loss scaler, once it has scaled a loss; and the scale of this step's losses.
        self.scaler: Any = None
        self.loss_scale = 1.0
        self.overflowed = False
        self.skips_updates = False
        # Whether a cure leaves this step out.
        self.is_skipped = False
        # The job's model, where it need not be searched for.
        self.model: nn.Module | None = None
        self._awaits_model = self.steerer.cures.needs_model
        self._waiting = ExitStack()
        # Each optimizer's gradient norm after the latest backward pass, if a cure needs it.
        self._norms: dict[int, Tensor] = {}
        # While it is set, no backward pass is run, and each weight is given this gradient instead.
        self.stand_in_gradients: list[tuple[Tensor, Tensor]] | None = None
        self._built: list[weakref.ref[Optimizer]] = []
        self._taking_part: set[int] | None = None
        self._updated: set[int] = set()
        self._unclaimed: list[Tensor] = []
        self._passes = 0
        self._is_in_backward = False
        self._is_updating = False
        self._is_steering = False
        self._repeats_closure = False
        self._awaits_scaler = False

    @property
    def optimizers(self) -> list[Optimizer]:
        """The job's optimizers in the order of their building, but for any that another wraps."""
        alive = [each for each in (built() for built in self._built) if each is not None]
        if len(alive) == 1:
            return alive
        wrapped = {id(value) for each in alive for value in vars(each).values()}
        return [each for each in alive if id(each) not in wrapped or self._has_updated(each)]

    def number_of(self, optimizer: Optimizer) -> int:
        for number, built in enumerate(self._built):
            if built() is optimizer:
                return number
        self._built.append(weakref.ref(optimizer))
        return len(self._built) - 1

    def adopt(self, optimizer: Optimizer) -> None:
        self.number_of(optimizer)
        if self._awaits_model:
            self._awaits_model = False
            self._waiting.enter_context(before_next_training_pass(self._attach_cures))
        self.listener.optimizer_built()

    def close(self) -> None:
        self._waiting.close()
        self.steerer.cures.close()

    def _attach_cures(self, inputs: Any) -> None:
        """Give the cures the model. By its first training pass, a job has loaded its checkpoint."""
        found = [self.model] if self.model else Modules().trained_by(self.optimizers)
        self.steerer.cures.attach(as_one(found))

    def backward(self, run: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._is_in_backward:  # a re-entrant checkpoint runs one inside another
            run(tensors, *args, **kwargs)
            return
        given = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        losses = [each for each in given if isinstance(each, Tensor) and each.numel() == 1]
        self._count_pass()
        if not self._repeats_closure:
            for loss in losses:
                self._unclaimed.append(loss.detach().reshape(()) if loss.dim() else loss.detach())
                self.listener.before_backward(loss)
        if self.stand_in_gradients is None:
            self._is_in_backward = True
            try:
                run(tensors, *args, **kwargs)
            finally:
                self._is_in_backward = False
        else:
            for weight, gradient in self.stand_in_gradients:
                weight.grad = gradient
        if self.steerer.cures.skips_spikes:
            self._norms = {self.number_of(each): _gradient_norm(each) for each in self.optimizers}
        self.listener.after_backward()

    def around_update(self, run: Callable[[], Any], optimizer: Optimizer) -> Any:
        """Run an optimizer's step with its hooks, and end the job's step if it is complete."""
        if self._is_updating:  # one optimizer's step may call another's
            return run()
        if is_capturing():
            self.listener.cannot_attach("its update is recorded in a CUDA graph")
        number = self.number_of(optimizer)
        self._end_step_if_repeated(number)
        self.steerer.before_hooks(optimizer)
        self._is_updating = True
        try:
            returned = run()
        finally:
            self._is_updating = False
        self._updated.add(number)
        self._end_step_if_complete()
        return returned

    def update(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kw: Any) -> Any:
        """Steer an update. This is inside the optimizer's hooks, so they see the job's rates."""
        if self._is_steering:
            return step(optimizer, *args, **kw)
        self._is_steering = True
        self.steerer.after_hooks(optimizer)
        try:
            closure = args[0] if args else kw.get("closure")
            if callable(closure):
                return self._update_with(closure, step, optimizer, args[1:], kw)
            self._prepare(optimizer)
            if self.skips_updates or self.is_skipped:
                return None
            return self._apply(partial(step, optimizer, *args, **kw), optimizer)
        finally:
            self.steerer.put_back()
            self._is_steering = False
            self._repeats_closure = False

    def _update_with(
        self,
        closure: Callable[[], Any],
        step: Callable[..., Any],
        optimizer: Optimizer,
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any:
        """Run the closure and then update: it holds the backward pass, and may set the rate."""
        waiting = [call_closure(closure)]
        self._prepare(optimizer)
        if self.skips_updates or self.is_skipped:
            return waiting[0]
        self._repeats_closure = True
        others = {name: value for name, value in kwargs.items() if name != "closure"}

        def known_closure() -> Any:
            return waiting.pop() if waiting else closure()

        return self._apply(partial(step, optimizer, known_closure, *args, **others), optimizer)

    def _apply(self, update: Callable[[], Any], optimizer: Optimizer) -> Any:
        if not self.steerer.cures:
            return update()
        return self.steerer.cures.update(update, optimizer, self.optimizers, self._step)

    @property
    def _step(self) -> int:
        """The step that is under way, without those that a rewind has undone."""
        return self.steps - self.steps_undone + 1

    def scaled(self, scaler: Any) -> None:
        if scaler.is_enabled():
            self.scaler = scaler

    def around_scaled_update(self, run: Callable[[], Any], optimizer: Any) -> Any:
        """Run a scaler's step, which may skip the update. The job's step ends at its next scale."""
        optimizer = getattr(optimizer, "optimizer", optimizer)
        number = self.number_of(optimizer)
        self._end_step_if_repeated(number)
        self._awaits_scaler = True
        self.loss_scale = self.scaler.get_scale()
        returned = run()
        if number not in self._updated:
            self._claim_losses(number)
            self._decide_on_skipping(optimizer, number)
            self.listener.before_update(optimizer)
            self._updated.add(number)
        return returned

    def scale_updated(self) -> None:
        self._awaits_scaler = False
        self.overflowed |= self.scaler.get_scale() < self.loss_scale
        self._end_step_if_complete()

    def _has_updated(self, optimizer: Optimizer) -> bool:
        return self.number_of(optimizer) in (self._taking_part or self._updated)

    def _count_pass(self) -> None:
        self._passes += 1
        if self._passes > (MOST_PASSES if self._built else MOST_PASSES_UNBUILT):
            self._passes = 0
            self._unclaimed = []
            if not self.steps:  # later ones are not for training, as those of a saliency map
                self.listener.cannot_attach(NO_OPTIMIZER)

    def _claim_losses(self, number: int) -> bool:
        """Give an optimizer the losses since the last update. Returns whether there were any."""
        losses = self._unclaimed
        self._unclaimed = []
        if losses:
            self.losses[number] = losses
        self._passes = 0
        return bool(losses)

    def _decide_on_skipping(self, optimizer: Optimizer, number: int) -> None:
        cures = self.steerer.cures
        if not cures.may_skip or self.skips_updates:
            return
        loss = sum(map(float, self.losses.get(number, ())))
        norm = float(self._norms.get(number, 0.0)) / self.loss_scale
        if not self.is_skipped:
            has_scaler = self.scaler is not None
            self.is_skipped = cures.skips(self.steps + 1, number, loss, norm, has_scaler=has_scaler)
        if self.is_skipped:
            optimizer.zero_grad()

    def _prepare(self, optimizer: Optimizer) -> None:
        number = self.number_of(optimizer)
        has_new_gradients = self._claim_losses(number)
        self._decide_on_skipping(optimizer, number)
        self.listener.before_update(optimizer)
        if self.skips_updates or self.is_skipped:
            return
        if self.steerer.steering.max_grad_norm and (has_new_gradients or self.scaler):
            # A scaler has unscaled this optimizer's gradients alone.
            others = [] if self.scaler else self.optimizers
            waiting = (each for each in others if self.number_of(each) not in self._updated)
            self.steerer.clip(list(dict.fromkeys([optimizer, *waiting])))
        self.steerer.put_in(optimizer, number, self._step)

    def _end_step_if_repeated(self, number: int) -> None:
        if number in self._updated:
            self._taking_part = set(self._updated)
            self._end_step()

    def _end_step_if_complete(self) -> None:
        if self._awaits_scaler or not self._updated:
            return
        taking_part = self._taking_part or set(map(self.number_of, self.optimizers))
        if self._updated >= taking_part:
            self._taking_part = taking_part
            self._end_step()

    def _end_step(self) -> None:
        self.steps += 1
        self._updated = set()
        if self.steerer.cures:
            self.steerer.cures.end_step(was_skipped=self.is_skipped)
        try:
            self.listener.after_step()
        finally:
            self.losses = {}
            self.overflowed = False
            self.is_skipped = False


def _gradient_norm(optimizer: Optimizer) -> Tensor:
    return joint_norm(each.grad for each in weights_of(optimizer) if each.grad is not None)
