"""A stretch of a long job's loss that lies above the level that it had held."""

import math
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from stabsearch.judging.noise import noise_of
from stabsearch.judging.policy import LONG_JOB

_KEPT = 400
# A median's standard error, over that of a mean.
MEDIAN_ERROR = 1.25


class Jump(NamedTuple):
    """Where among a rise's `steps` the loss left its base, and where it arrived."""

    left: int
    arrived: int


@dataclass(kw_only=True)
class Rise:
    # The level that the loss left, its noise there, and how many readings those rest on.
    base: float
    noise: float
    calm_readings: int
    # A reading above this is high.
    bar: float
    # The last step before it, and the loss there, which is above `base` in a climb that goes on.
    last_calm_step: int
    last_calm_loss: float
    # A sign test: up 1 for a high reading and down 2 for any other. At 0 the rise is over.
    score: int = 0
    readings: int = 0
    # Every `stride`th reading.
    stride: int = 1
    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def add(self, step: int, loss: float) -> None:
        if self.readings % self.stride == 0:
            self.steps.append(step)
            self.losses.append(loss)
            if len(self.steps) > _KEPT:
                self.steps = self.steps[::2]
                self.losses = self.losses[::2]
                self.stride *= 2
        self.readings += 1
        self.score = min(self.score + (1 if loss > self.bar else -2), 2 * LONG_JOB.level_readings)

    @property
    def level(self) -> float:
        """Where it has got to."""
        return median(self.losses[-min(20, (len(self.losses) + 1) // 2) :])

    @property
    def height(self) -> float:
        return self.level - self.base

    @property
    def readings_needed(self) -> int:
        return LONG_JOB.few_readings if self.is_clear else LONG_JOB.level_readings

    @property
    def is_clear(self) -> bool:
        """Whether a few readings are enough to believe it."""
        return self.height > LONG_JOB.clear_z * self.noise

    @property
    def is_noise(self) -> bool:
        """Whether its height is within the error. A base of few readings may be low by luck."""
        noise = self.noise
        if self.calm_readings < LONG_JOB.level_readings:
            noise = max(noise, noise_of(self.losses))
        readings = (self.calm_readings, len(self.losses))
        error = MEDIAN_ERROR * noise * math.sqrt(sum(1 / count for count in readings))
        return self.height < 3 * error

    def jump(self) -> Jump | None:
        """Return where it jumped, or None if it was gradual."""
        padded = [self.base, *self.losses, self.losses[-1]]
        smooth = [median(padded[at : at + 3]) - self.base for at in range(len(self.losses))]
        height = self.height
        if self.last_calm_loss - self.base > max(height / 3, 3 * self.noise):
            return None
        arrived = next((at for at, each in enumerate(smooth) if each >= 0.7 * height), 0)
        left = next((at + 1 for at in reversed(range(arrived)) if smooth[at] <= 0.1 * height), 0)
        if self.steps[arrived] - self.steps[left] > LONG_JOB.jump_steps and arrived - left > 1:
            return None
        calm = self.base + max(0.1 * height, 4 * self.noise)
        left = next((at for at in range(left, arrived) if self.losses[at] > calm), arrived)
        return Jump(left, arrived)

    def fall_since(self, start: int) -> tuple[float, float]:
        """Return how far it is falling, and the standard error, as shares of its height.

        The first third is left out: a collapsed model also falls at first, to a constant guess.
        """
        losses = self.losses[start:]
        noise = noise_of(losses) or self.noise
        losses = losses[len(losses) // 3 :] if len(losses) >= 6 else losses
        half = max(1, len(losses) // 2)
        earlier = median(losses[:half])
        later = median(losses[-half:])
        height = max(earlier, later) - self.base
        if height <= 0:
            return 1.0, 0.0
        return (earlier - later) / height, MEDIAN_ERROR * noise * math.sqrt(2 / half) / height

    def is_abrupt(self, jump: Jump) -> bool:
        left, arrived = jump
        return arrived - left < 2 or self.steps[arrived] - self.steps[left] <= LONG_JOB.abrupt_steps

    def spread_since(self, start: int) -> tuple[float, float]:
        """Return its low end, and its range as a share of its height, without the outer tenths."""
        losses = sorted(self.losses[start + (len(self.losses) - start) // 3 :])
        low = losses[len(losses) // 10]
        high = losses[-1 - len(losses) // 10]
        return low, (high - low) / max(self.height, 1e-300)

    def is_flat_jump(self) -> bool:
        if self.height < LONG_JOB.clear_z / 2 * self.noise:
            return False
        jump = self.jump()
        if jump is None:
            return False
        has_lasted = self.steps[-1] - self.steps[jump.arrived] >= LONG_JOB.patience_steps // 2
        is_steady = self.spread_since(jump.arrived)[1] <= LONG_JOB.steady_share
        is_flat = self.fall_since(jump.arrived)[0] < LONG_JOB.healing_share
        return has_lasted and is_steady and is_flat


@dataclass(kw_only=True)
class Risen:
    """A rise that was given its time and did not stop the job. It is the new level."""

    base: float
    bar: float
    level: float
    since: int
    until: int

    def is_recent(self, step: int) -> bool:
        """Return whether it went on until shortly before `step`."""
        return step - self.until <= LONG_JOB.patience_steps

    def describe(self) -> str:
        return (
            f"the loss rose from {self.base:.3g} at step {self.since:,} to {self.level:.3g}, and "
            "has not come back"
        )
