"""Read one rank's step: its gradient norm, its loss scale, and what is not finite."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stabsearch.guard.arguments import AbortOn, Number, as_number
from stabsearch.instrument.tensors import joint_norm
from stabsearch.instrument.watcher import TensorWatcher, first_nonfinite, weights_of


class Reading(NamedTuple):
    loss: float | None
    grad_norm: float | None
    loss_scale: float | None
    overflowed: bool
    # What is not finite, if it is of a kind that stops the job.
    fault: str | None


class StepReader:
    def __init__(
        self, on: AbortOn, watcher: TensorWatcher, scaler: Any, *, needs_norm: bool
    ) -> None:
        """`needs_norm` asks for the norm of every update's gradients, which costs a pass."""
        self._on = on
        self.watcher = watcher
        self._scaler = scaler
        # A bad gradient that was applied otherwise shows in the weights.
        self._needs_norm = needs_norm or (on.bad_gradients and not on.bad_parameters)
        self._last_scale = self._loss_scale()
        self._updated = False
        self._update_norms: list[Tensor] = []

    @property
    def device(self) -> torch.device | None:
        return next((each.device for each in self.watcher.weights.values()), None)

    def see_update(self, optimizer: Optimizer) -> None:
        """Note an update. By the end of the step, its gradients may have been cleared."""
        # Under a scaler, a fused optimizer is stepped even when it must skip the update.
        self._updated = getattr(optimizer, "found_inf", None) is None
        if self._needs_norm:
            gradients = (weight.grad for weight in weights_of(optimizer))
            self._update_norms.append(joint_norm(each for each in gradients if each is not None))

    def read(self, loss: float | None, given_norm: Number | None) -> Reading:
        grad_norm = self._grad_norm(given_norm)
        scale = self._loss_scale()
        scale_fell = (scale or 0) < (self._last_scale or 0)
        overflowed = scale_fell or not math.isfinite(grad_norm or 0)
        fault = self._fault(loss or 0.0, grad_norm or 0.0, is_scaled=scale is not None)
        self._last_scale = scale
        self._updated = False
        return Reading(loss, grad_norm, scale, overflowed, fault)

    def read_restored(self) -> str | None:
        """Take up a job that was just rewound, and name any tensor that is still not finite."""
        self._last_scale = self._loss_scale()
        if not self._on.bad_parameters:
            return None
        self.watcher.refresh()
        return self._first_spoilt()

    def _loss_scale(self) -> float | None:
        if self._scaler is None or not self._scaler.is_enabled():
            return None
        return float(self._scaler.get_scale())

    def _grad_norm(self, given: Number | None) -> float | None:
        norms = self._update_norms
        self._update_norms = []
        if given is not None:
            return as_number(given)
        if norms:
            return math.hypot(*map(float, norms))
        if self._updated or not self._on.bad_gradients:
            return None
        gradients = self.watcher.gradients()
        return float(joint_norm(gradients.values())) if gradients else None

    def _fault(self, loss: float, grad_norm: float, *, is_scaled: bool) -> str | None:
        on = self._on
        if on.nan_loss and math.isnan(loss):
            return "the loss is NaN"
        if on.inf_loss and math.isinf(loss):
            return "the loss is infinite"
        # A scaler absorbs bad gradients, and a loss that is let through explains them.
        blames_gradients = on.bad_gradients and not is_scaled and math.isfinite(loss)
        suspect = blames_gradients and not math.isfinite(grad_norm)
        spoilt = self._first_spoilt() if on.bad_parameters or suspect else None
        # A bad gradient whose update was skipped has done no harm.
        applied = self._updated or not self.watcher.weights
        if blames_gradients and (spoilt or (suspect and applied)):
            gradients = self.watcher.gradients()
            if name := first_nonfinite(gradients):
                return f"the gradient of {name} is not finite"
            if suspect and (not gradients or math.isnan(grad_norm)):
                return "the gradients are not finite"
        return f"{spoilt} is not finite" if spoilt and on.bad_parameters else None

    def _first_spoilt(self) -> str | None:
        watcher = self.watcher
        if math.isfinite(watcher.checksum()):
            return None
        return first_nonfinite(watcher.weights | watcher.frozen | watcher.buffers())
