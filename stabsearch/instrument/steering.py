"""Change a job's rate, warmup, optimizer options, clipping and cures from outside its loop."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from stabsearch.core.attachment import Steering
from stabsearch.hook.optimizer import Overrides
from stabsearch.instrument.cures import Cures
from stabsearch.instrument.rates import RateSwap, rate_of, warmup_factor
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
        """Note the rates before the optimizer's hooks run.

        The guard lowers them in a hook, which must hold where our warmup replaces the job's.
        """
        own_warmup = self.steering.own_warmup_steps
        if own_warmup and own_warmup != self.steering.warmup_steps:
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
        ramp = warmup_factor(step, warmup if is_warming else 0, steering.warmup_start)
        # During the job's own warmup, ours takes its place.
        replaces_own = is_warming and step <= own_warmup and number < len(steering.peaks)
        peaks = steering.peaks[number] if replaces_own else []
        for position, group in enumerate(optimizer.param_groups):
            if rate := rate_of(group):
                unlowered = rate / (self._shares.get(position) or 1.0)
                lift = peaks[position] / unlowered if position < len(peaks) else 1.0
                self._swap.put_in(group, group["lr"] * self.lr_scale * ramp * lift)

    def clip(self, optimizers: Sequence[Optimizer]) -> None:
        if limit := self.steering.max_grad_norm:
            # A fused optimizer is given gradients that still carry the loss scale.
            scale = getattr(optimizers[0], "grad_scale", None)
            weights = [weight for each in optimizers for weight in weights_of(each)]
            _clip_grad_norm(weights, limit if scale is None else limit * float(scale))
