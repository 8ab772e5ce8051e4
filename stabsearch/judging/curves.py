"""Robust readings of one loss curve."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stabsearch.core.trial import TrialResult
from stabsearch.judging.alarm import ceiling_over
from stabsearch.judging.noise import noise_of
from stabsearch.judging.policy import JUDGING

# Curves with this prefix are the separate losses of a custom step, one for each optimizer.
PART_PREFIX = "backward/"


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The few numbers by which a finished run is compared with others."""

    first: float
    # The loss's level over its first, middle and last `window` steps.
    early: float
    middle: float
    final: float
    window: int
    # The standard error of `final`, and the step-to-step noise at the start.
    error: float
    start_noise: float
    # The lowest level that the loss held, and the last step nearer to that than to `final`.
    lowest: float
    good_until: int
    # Whether the loss was blown up for a whole window, before it came back to `final`.
    blew_up: bool
    # The highest single loss.
    peak: float
    # Whether the run has several losses, and one of them did not fall: a GAN.
    adversarial: bool
    # The curve's own `final` and `error`, which `paired.py` may replace with sharper ones.
    curve_final: float
    curve_error: float
    paired: bool = False
    held_out: float | None = None

    @property
    def final_name(self) -> str:
        """What `final` is called, so that it is not taken for the curve's own last level."""
        return "loss on fixed batches" if self.paired else "loss"

    @property
    def was_jolted(self) -> bool:
        """It spiked, or it fell and then stopped. A run that is merely slow does neither."""
        fall = self.first - self.final
        late = self.middle - self.final
        fell = fall > margin_of_error(self.error * self.window**0.5)
        levelled = fell and late < max(JUDGING.plateau_fall * fall, 2 * self.error)
        return levelled or self.peak > self.first + margin_of_error(*[self.start_noise] * 2)

    @property
    def is_too_noisy(self) -> bool:
        """Whether noise hides which way the loss went."""
        # One batch's loss has long tails, and an early spike is no start to fall from.
        from_first = 3 * margin_of_error(self.start_noise, self.error)
        from_early = margin_of_error(self.start_noise / self.window**0.5, self.error)
        fell = min(self.early, self.first) - self.final > from_early
        rose = self.final - max(self.early, self.first) > from_early
        return not (self.adversarial or fell or rose or abs(self.first - self.final) >= from_first)


def level(values: NDArray[np.float64]) -> float:
    """The mean of the middle of the values: one spike does not move it."""
    cut = len(values) // 5
    return float(np.sort(values)[cut : len(values) - cut].mean())


def noise(values: NDArray[np.float64]) -> float:
    return noise_of(values.tolist(), fewest=3)


def margin_of_error(*errors: float) -> float:
    """What a difference must exceed to be believed, given the standard errors of its terms."""
    return JUDGING.significant_z * math.hypot(*errors)


def window_for(steps: int) -> int:
    return max(1, min(10, steps // 3), steps // 10)


def read(result: TrialResult) -> Reading:
    losses = np.array(result.losses)
    window = window_for(len(losses))
    ends = range(len(losses), window - 1, -max(1, window // 2))
    cut = window // 5
    stretches = np.sort(losses[np.array(ends)[:, None] - np.arange(1, window + 1)])
    levels = stretches[:, cut : window - cut].mean(1).tolist()
    early = level(losses[:window])
    halfway = (min(levels) + levels[0]) / 2
    good_until = next(end for end, each in zip(ends, levels, strict=True) if each <= halfway)
    # Two optimizers may share one loss.
    curves = {tuple(each) for name, each in result.curves.items() if name.startswith(PART_PREFIX)}
    parts = [np.array(curve, dtype=float) for curve in curves]
    # A script's parts are not kept, so their sum stands in for them.
    parts = [losses] if result.competing_losses else parts if len(parts) > 1 else []
    error = 1.1 * noise(losses[-3 * window :]) / window**0.5
    return Reading(
        first=float(losses[0]),
        early=early,
        middle=levels[len(levels) // 2],
        final=levels[0],
        window=window,
        error=error,
        held_out=result.held_out_loss,
        curve_final=levels[0],
        curve_error=error,
        start_noise=noise(losses[: 2 * window]),
        lowest=min(levels),
        peak=float(losses.max()),
        good_until=round(good_until * result.steps / len(losses)),  # a script may log sparsely
        blew_up=max(early, *levels) > ceiling_over(float(losses[0])),
        adversarial=any(not _fell_by_half(part[np.isfinite(part)], window) for part in parts),
    )


def _fell_by_half(values: NDArray[np.float64], window: int) -> bool:
    """A critic's loss starts near zero and swings about it, which is no such fall."""
    return len(values) > 0 and 0 <= level(values[-window:]) < values[0] / 2
