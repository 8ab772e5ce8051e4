"""Change a job's rate, warmup, optimizer options, clipping and cures from outside its loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from stabsearch.core.attachment import Steering
from stabsearch.hook.optimizer import Overrides
from stabsearch.instrument.cures import Cures
from stabsearch.instrument.rates import RateSwap, highest_rate, rate_of
from stabsearch.instrument.watcher import weights_of

# Before the tap wraps it.
_clip_grad_norm = torch.nn.utils.clip_grad_norm_


class Steerer:
    def __init__(self, steering: Steering) -> None:
        self.steering = steering
        self.lr_scale = steering.lr_scale
        self.overrides = Overrides(steering.options)
        self.cures = Cures(steering.cures)
        self._swap = RateSwap()
        self.put_back = self._swap.put_back
        # Each group's rate before the optimizer's hooks, and the share of it that they leave.
        self._rates: list[float] = []
        self._shares: dict[int, float] = {}

    def before_hooks(self, optimizer: Optimizer) -> None:
        """The guard lowers the rate in one, which must hold where our warmup replaces the rate."""
        if 0 < self.steering.own_warmup_steps != self.steering.warmup_steps:
            self._rates = [*map(rate_of, optimizer.param_groups)]

    def after_hooks(self, optimizer: Optimizer) -> None:
        pairs = enumerate(zip(self._rates, optimizer.param_groups, strict=False))
        self._shares = {at: rate_of(group) / rate for at, (rate, group) in pairs if rate}
        self._rates = []

    def put_in(self, optimizer: Optimizer, number: int, step: int) -> None:
        """Set the rates for one update of the job's optimizer with that number."""
        steering = self.steering
        if steering.options:
            self.overrides.apply([optimizer])
        warmup = steering.warmup_steps
        own_warmup = steering.own_warmup_steps
        is_warming = warmup != own_warmup and step <= max(warmup, own_warmup)
        if self.lr_scale == 1 and not is_warming:
            return
        ramp = min(1.0, step / warmup) if is_warming and warmup else 1.0
        ramp = steering.warmup_start + (1 - steering.warmup_start) * ramp
        # During the job's own warmup, ours takes its place.
        replaces_own = is_warming and step <= own_warmup and number < len(steering.peaks)
        peaks = steering.peaks[number] if replaces_own else []
        for position, group in enumerate(optimizer.param_groups):
            if rate := rate_of(group):
                unlowered = rate / (self._shares.get(position) or 1.0)
                lift = peaks[position] / unlowered if position < len(peaks) else 1.0
                self._swap.put_in(group, group["lr"] * self.lr_scale * ramp * lift)

    def cured_update(
        self,
        update: Callable[[], Any],
        optimizer: Optimizer,
        others: Sequence[Optimizer],
        step: int,
    ) -> Any:
        """Run one optimizer's update with the cures. A cap holds the `others` in proportion."""
        factor = self.cures.rate_factor(step, highest_rate([optimizer, *others]))
        swap = RateSwap()
        for group in optimizer.param_groups:
            if factor != 1 and rate_of(group):
                swap.put_in(group, group["lr"] * factor)
        try:
            with self.cures.around_update(optimizer, step):
                return update()
        finally:
            swap.put_back()

    def clip(self, optimizers: Sequence[Optimizer]) -> None:
        if limit := self.steering.max_grad_norm:
            # A fused optimizer is given gradients that still carry the loss scale.
            scale = getattr(optimizers[0], "grad_scale", None)
            weights = [weight for each in optimizers for weight in weights_of(each)]
            _clip_grad_norm(weights, limit if scale is None else limit * float(scale))
