"""Spikes of the gradient or the learning rate, which rewind a job and never stop it."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from stabsearch.core.trial import Outcome
from stabsearch.guard import ranks
from stabsearch.instrument.tensors import joint_norm
from stabsearch.instrument.watcher import weights_of
from stabsearch.judging.alarm import Alarm
from stabsearch.judging.detector import Detector
from stabsearch.judging.policy import LONG_JOB

# The early steps at which the optimizer's state is measured, to learn what is usual.
_EARLY = (1, 4, 10, 30, 50)


class GradientSpike:
    """One batch whose gradient swamps the optimizer's state. Adam then stalls for a long time."""

    def __init__(self) -> None:
        # The largest norm of each kind of state, the highest loss, and the steps that these are of.
        self.peaks: dict[str, float] = {}
        self.highest: float | None = None
        self.steps = 0
        # Its step and the level before it, and the losses from it on.
        self._spike: tuple[int, float, list[float]] | None = None

    def watch(self, optimizers: Sequence[Optimizer], device: torch.device | None) -> None:
        self._optimizers = optimizers
        self._device = device

    def forget(self) -> None:
        self._spike = None

    def see(self, step: int, loss: float, monitor: Detector) -> Alarm | None:
        self.steps += 1
        if self._spike:
            return self._judge_next_loss(loss, *self._spike)
        base = monitor.base
        rise = monitor.rise
        highest = monitor.start if self.highest is None else self.highest
        # The first steps have not yet shown what is usual.
        usual = max(highest - base, abs(base)) * (1 if self.steps > _EARLY[-1] else 10)
        if rise and loss - base > 3 * usual and ranks.mean([self._is_swamped()], self._device)[0]:
            self._spike = step, base, [loss]
            return None
        self.highest = max(loss, highest)
        if self.steps % (4 * LONG_JOB.gradient_steps) == 0 or self.steps in _EARLY:
            for key, norm in self._norms().items():
                if math.isfinite(norm):
                    self.peaks[key] = max(norm, self.peaks.get(key, 0.0))
        return None

    def _judge_next_loss(
        self, loss: float, step: int, base: float, losses: list[float]
    ) -> Alarm | None:
        """On a new stage the loss comes down step by step. Here it drops at once, or rebounds."""
        losses.append(loss)
        spike, second, *later = (each - base for each in losses)
        if second < spike / 10 or max(later, default=0) > 1.5 * second:
            detail = f"one batch had a loss of {losses[0]:.3g}, and its gradient swamped the others"
            return Alarm(Outcome.DIVERGED, detail, step)
        if len(losses) == 5:
            self._spike = None
        return None

    def _is_swamped(self) -> bool:
        return any(
            norm > LONG_JOB.jolt_factor * (self.peaks.get(key) or math.inf)
            for key, norm in self._norms().items()
        )

    def _norms(self) -> dict[str, float]:
        """Of each kind of state. Plain SGD has none, and its gradients stand in."""
        kinds = defaultdict(list)
        for number, optimizer in enumerate(self._optimizers):
            for weight in weights_of(optimizer):
                for key, value in (optimizer.state.get(weight) or {"grad": weight.grad}).items():
                    if isinstance(value, Tensor) and key != "step":
                        kinds[f"{number}/{key}"].append(value)
        return {key: float(joint_norm(tensors)) for key, tensors in kinds.items()}


def harmed_above(monitor: Detector) -> float:
    """The loss above which a spike has cost enough to go back for."""
    base = monitor.base
    return base + max((monitor.start - base) / 4, abs(base) / 4, 3 * monitor.noise)


class RateSpike:
    """A learning rate that leaps far above any that the job has held, and takes the loss along."""

    def __init__(self) -> None:
        # For each group of weights.
        self.held: list[float] = []
        self.leapt_to: list[float] = []
        self.since: int | None = None
        self._factor = 1.0
        self._updates = 0

    def see_rates(self, step: int, rates: list[float]) -> None:
        self._updates += 1
        if self.since is not None and step - self.since > LONG_JOB.jump_steps:
            self.since = None
        if len(rates) != len(self.held):
            self.held = rates
        elif self.since is None and rates != self.held:
            pairs = list(zip(rates, self.held, strict=True))
            factor = max((rate / held for rate, held in pairs if held > 0), default=0.0)
            # A warmup's first steps multiply the rate too.
            if factor > LONG_JOB.surge_factor and self._updates > LONG_JOB.gradient_steps:
                self.since = step
                self._factor = factor
                self.leapt_to = rates
            else:
                self.held = [max(pair) for pair in pairs]

    def see(self, monitor: Detector, *, at_once: bool) -> Alarm | None:
        rise = monitor.rise
        if self.since is None or rise is None:
            return None
        if rise.score < LONG_JOB.level_readings and not at_once:
            return None
        if rise.level < harmed_above(monitor):
            return None
        detail = (
            f"the learning rate leapt to {self._factor:.3g} times the highest that had held, and "
            f"the loss rose from {rise.base:.3g} to {rise.level:.3g}"
        )
        return Alarm(Outcome.DIVERGED, detail, self.since)
