"""How one cell's limit falls as runs get longer.

The limit at t steps is taken as `limit - slope * log2(t / trial steps)` octaves. A failure counts
by the step at which it came, and a survivor is censored at its last step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr

from stabsearch.stats.kernel import Floats

# Most workloads lose little with each doubling of the length, and a few lose a lot.
_SLOPES = np.concatenate([np.linspace(0.0, 1.0, 41), np.linspace(1.05, 5.0, 80)])
_SLOPE_DENSITY = 0.8 / 0.12 * np.exp(-_SLOPES / 0.12) + 0.2 / 0.5 * np.exp(-_SLOPES / 0.5)
_SLOPE_PRIOR = _SLOPE_DENSITY * np.gradient(_SLOPES)
# Late failures come by chance more than early ones do.
MIN_SEED_SD = 0.25


@dataclass(frozen=True)
class LongRun:
    log_rate: float
    # The step at which it failed, or else its length.
    steps: int
    failed: bool


class HorizonModel:
    def __init__(
        self, limit: float, limit_sd: float, seed_sd: float, steps: int, runs: Sequence[LongRun]
    ) -> None:
        """`limit` and `limit_sd` are what short trials of `steps` steps say about the cell."""
        offsets = np.linspace(-5, 5, 81)
        self._limits = (limit + limit_sd * offsets)[:, None]
        self._seed_sd, self._steps = max(seed_sd, MIN_SEED_SD), steps
        log_weights = -0.5 * offsets[:, None] ** 2 + np.log(_SLOPE_PRIOR)
        longest = max((run.steps for run in runs), default=steps)
        for run in runs:
            if not run.failed:
                chance = 1 - self._risks(run.log_rate, run.steps)
            elif run.steps <= steps:
                chance = self._risks(run.log_rate, steps)
            else:
                # One failure's step is noisy, so it is only trusted to within a factor of two.
                by_then = self._risks(run.log_rate, min(2 * run.steps, max(longest, 2 * steps)))
                chance = by_then - self._risks(run.log_rate, steps)
            log_weights = log_weights + np.log(chance + 1e-12)
        weights = np.exp(log_weights - log_weights.max())
        self._weights = weights / weights.sum()

    @property
    def slope(self) -> float:
        """The median of the octaves lost with each doubling of the length."""
        return float(_SLOPES[np.searchsorted(self._weights.sum(0).cumsum(), 0.5)])

    def log_rate_at(self, risk: float, steps: int) -> float:
        """The log rate at which a run of this length has this chance of failing."""

        def excess(log_rate: float) -> float:
            return float((self._weights * self._risks(log_rate, steps)).sum()) - risk

        return float(brentq(excess, self._limits.min() - 200, self._limits.max() + 20))

    def _risks(self, log_rate: float, steps: int) -> Floats:
        doublings = max(0.0, math.log2(steps / self._steps))
        risks: Floats = ndtr((log_rate - self._limits + _SLOPES * doublings) / self._seed_sd)
        return risks
