"""Spikes of the gradient or the learning rate, which rewind a job and never stop it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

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


@dataclass
class GradientSpike:
    """One batch whose gradient swamps the optimizer's state. Adam then stalls for a long time."""

    # The largest norm of each kind of state, the highest loss, and the steps that these are of.
    peaks: dict[str, float] = field(default_factory=dict)
    highest: float | None = None
    steps: int = 0
    # Its step and the level before it, and the losses from it on.
    _spike: tuple[int, float, list[float]] | None = None

    def forget(self) -> None:
        self._spike = None

    def see(
        self,
        step: int,
        loss: float,
        detector: Detector,
        optimizers: Sequence[Optimizer],
        device: torch.device | None,
    ) -> Alarm | None:
        self.steps += 1
        if self._spike:
            return self._judge_next_loss(loss, *self._spike)
        base = detector.base
        highest = detector.start if self.highest is None else self.highest
        usual = max(highest - base, abs(base))
        if self.steps <= _EARLY[-1]:  # the first steps have not yet shown what is usual
            usual *= 10
        is_high = detector.rise is not None and loss - base > 3 * usual
        if is_high and ranks.on_any(self._is_swamped(optimizers), device):
            self._spike = step, base, [loss]
            return None
        self.highest = max(loss, highest)
        if self.steps % (4 * LONG_JOB.gradient_steps) == 0 or self.steps in _EARLY:
            for key, norm in _state_norms(optimizers).items():
                if math.isfinite(norm):
                    self.peaks[key] = max(norm, self.peaks.get(key, 0.0))
        return None

    def _judge_next_loss(
        self, loss: float, step: int, base: float, losses: list[float]
    ) -> Alarm | None:
        """Tell a spike, which drops at once or rebounds, from a new stage, which comes down."""
        losses.append(loss)
        spike, second, *later = (each - base for each in losses)
        if second < spike / 10 or max(later, default=0) > 1.5 * second:
            self.forget()
            detail = f"one batch had a loss of {losses[0]:.3g}, and its gradient swamped the others"
            return Alarm(Outcome.DIVERGED, detail, step)
        if len(losses) == 5:
            self.forget()
        return None

    def _is_swamped(self, optimizers: Sequence[Optimizer]) -> bool:
        return any(
            norm > LONG_JOB.jolt_factor * (self.peaks.get(key) or math.inf)
            for key, norm in _state_norms(optimizers).items()
        )


def _state_norms(optimizers: Sequence[Optimizer]) -> dict[str, float]:
    """Return the norm of each kind of state. Plain SGD has none, and its gradients stand in."""
    kinds = defaultdict(list)
    for number, optimizer in enumerate(optimizers):
        for weight in weights_of(optimizer):
            for key, value in (optimizer.state.get(weight) or {"grad": weight.grad}).items():
                if isinstance(value, Tensor) and key != "step":
                    kinds[f"{number}/{key}"].append(value)
    return {key: float(joint_norm(tensors)) for key, tensors in kinds.items()}


def harmed_above(detector: Detector) -> float:
    """Return the loss above which a spike has cost enough to go back for."""
    base = detector.base
    return base + max((detector.start - base) / 4, abs(base) / 4, 3 * detector.noise)


class RateSpike:
    """A learning rate that leaps far above any that the job has held, and takes the loss along."""

    def __init__(self, held: Iterable[float] = ()) -> None:
        # For each group of weights.
        self.held = list(held)
        self.leapt_to: list[float] = []
        self.since: int | None = None
        self._factor = 1.0
        self._updates = 0

    def allow(self, peaks: list[float]) -> None:
        """Take rates up to these for no leap."""
        self.held = [max(pair) for pair in zip_longest(peaks, self.held, fillvalue=0.0)]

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

    def see(self, detector: Detector, *, at_once: bool) -> Alarm | None:
        rise = detector.rise
        if self.since is None or rise is None:
            return None
        if rise.score < LONG_JOB.level_readings and not at_once:
            return None
        if rise.level < harmed_above(detector):
            return None
        detail = (
            f"the learning rate leapt to {self._factor:.3g} times the highest that had held, and "
            f"the loss rose from {rise.base:.3g} to {rise.level:.3g}"
        )
        return Alarm(Outcome.DIVERGED, detail, self.since)
