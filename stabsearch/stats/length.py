"""How one cell's limit moves as runs get longer, and as their warmup does.

With each doubling of the length it falls by a slope, and with each doubling of the warmup it rises
by another. A failure counts by the step at which it came, and a survivor is censored at its last.
The posterior is a weighted sample of the prior.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri, stdtrit
from scipy.stats import qmc

from stabsearch.stats.kernel import Floats

# Octaves lost with a doubling of the length: little for most workloads, and a lot for a few.
# These are mixtures of exponentials, as means with their weights.
LENGTH_SLOPES = {0.12: 0.88, 0.5: 0.12}
WARMUP_SLOPES = {0.08: 0.88, 0.5: 0.12}
# At a slope of 1, a run fails once its learning rates add up to a fixed sum. A steeper one takes a
# change in mid-run, so it has only this share of its weight.
STEEP_WEIGHT = 0.05
# Below this many steps the limit falls faster, since even a doomed run takes a while to die.
EARLY_STEPS, EARLY_SLOPE = 200, 0.15
# Beyond the longest run, each doubling keeps a share of the last one's slope, from this up to 1.
LEAST_PERSISTENCE = 0.65
# There the limit also falls by this much a doubling, for failures too slow for any run to have
# met, and wanders by this sd for the root of one.
LATE_SLOPE, DRIFT_SD = 0.03, 0.28
# Late failures come by chance more than early ones do.
MIN_SEED_SD = 0.25
# The degrees of freedom of the Student's t that the limit at an unseen size follows.
UNSEEN_DEGREES = 4
_SAMPLES = 2**14


@dataclass(frozen=True)
class Span:
    """A run's steps at or near the peak of its schedule, and the steps of its warmup."""

    steps: float
    warmup: int = 0


@dataclass(frozen=True)
class LongRun:
    log_rate: float
    # Up to its failure, or else to its end.
    span: Span
    failed: bool
    # Whether its first steps are a trial's, so that to fail later it must have outlived one.
    follows_trial: bool = True
    # Of a run in another cell: that cell's limit in a trial, and its sd. It tells of slopes alone.
    start: tuple[float, float] | None = None


@cache
def _uniform_sample() -> Floats:
    """Evenly spread, and the same each time."""
    points: Floats = qmc.Sobol(6, scramble=False).random(_SAMPLES).T + 0.5 / _SAMPLES
    return points


def _exponentials(weights_by_mean: dict[float, float], quantiles: Floats) -> Floats:
    slopes = np.linspace(0, 5, 1001)
    below = sum(weight * -np.expm1(-slopes / mean) for mean, weight in weights_by_mean.items())
    return np.asarray(np.interp(quantiles, below / np.max(below), slopes))


class HorizonModel:
    def __init__(
        self,
        limit: float,
        limit_sd: float,
        seed_sd: float,
        trial: Span,
        runs: Sequence[LongRun],
        *,
        unseen: bool = False,
    ) -> None:
        """`limit` and `limit_sd` are what the short trials say about the cell.

        Those of an `unseen` size are extrapolated, and may be far out: its own runs must prevail.
        """
        start, length, warmup, early, persistence, drift = _uniform_sample()
        self._start = limit + limit_sd * (
            stdtrit(UNSEEN_DEGREES, start) if unseen else ndtri(start)
        )
        self._drift = ndtri(drift)
        self._slopes = _exponentials(LENGTH_SLOPES, length)
        self._warmup_slopes = _exponentials(WARMUP_SLOPES, warmup)
        self._early_slopes = -EARLY_SLOPE * np.log(early)
        # A slope near 1 is the sign of damage that adds up, and that does not level off.
        persistence = np.maximum(persistence, np.minimum(self._slopes, 0.999) ** 2)
        self._persistence = LEAST_PERSISTENCE + (1 - LEAST_PERSISTENCE) * persistence
        self._seed_sd = max(seed_sd, MIN_SEED_SD)
        self._trial = trial
        self._longest = max([trial.steps, *(run.span.steps for run in runs)])
        steep = np.maximum(self._slopes, self._warmup_slopes) > 1
        prior = steep * math.log(STEEP_WEIGHT)
        log_weights = sum((np.log(self._chance_of(run) + 1e-12) for run in runs), prior)
        weights = np.exp(log_weights - log_weights.max())
        self._weights = weights / weights.sum()

    @property
    def slope(self) -> float:
        """The median of the octaves lost with each doubling of the length."""
        return self._quantile(self._slopes, 0.5)

    def limit(self, span: Span, quantile: float = 0.5) -> float:
        return self._quantile(self._limits(span), quantile)

    def risk(self, log_rate: float, span: Span) -> float:
        return float(self._weights @ self._risks(log_rate, span))

    def log_rate_at(self, risk: float, span: Span) -> float:
        """The log rate at which such a run has this chance of failing."""
        limits = self._limits(span)

        def excess(log_rate: float) -> float:
            return float(self._weights @ ndtr((log_rate - limits) / self._seed_sd)) - risk

        return float(brentq(excess, limits.min() - 20, limits.max() + 20, xtol=1e-4))

    def _chance_of(self, run: LongRun) -> Floats:
        def risks(span: Span) -> Floats:
            return self._risks(run.log_rate, span, run.start)

        if not run.failed:
            return 1 - risks(run.span)
        if not run.follows_trial or run.span.steps <= self._trial.steps:
            return risks(run.span)
        # One failure's step is noisy, so it is only trusted to within a factor of two.
        by = replace(run.span, steps=min(2 * run.span.steps, self._longest))
        return risks(by) - risks(replace(run.span, steps=self._trial.steps))

    def _limits(self, span: Span) -> Floats:
        first = self._trial.steps
        seen, early = (_doublings(first, min(span.steps, n)) for n in (self._longest, EARLY_STEPS))
        beyond = _doublings(self._longest, span.steps)
        kept = self._persistence * (1 - self._persistence**beyond) / (1 - self._persistence)
        limits: Floats = (
            self._start
            - self._slopes * (seen + kept)
            - LATE_SLOPE * beyond
            - self._early_slopes * early
            + self._warmup_slopes * _doublings(2 + self._trial.warmup, 2 + span.warmup)
            + DRIFT_SD * math.sqrt(beyond) * self._drift
        )
        return limits

    def _risks(
        self, log_rate: float, span: Span, start: tuple[float, float] | None = None
    ) -> Floats:
        limits = self._limits(span)
        spread = self._seed_sd
        if start:
            limits = limits - self._start + start[0]
            spread = math.hypot(spread, start[1])
        risks: Floats = ndtr((log_rate - limits) / spread)
        return risks

    def _quantile(self, values: Floats, quantile: float) -> float:
        return float(np.quantile(values, quantile, weights=self._weights, method="inverted_cdf"))


def _doublings(start: float, end: float) -> float:
    return math.log2(max(end, start) / start)
