"""The learning rate with the lowest loss, from a ladder of runs. Rates are in octaves."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtr, softmax
from scipy.stats import norm

from stabsearch.stats.kernel import Floats

# The loss is a parabola about the best rate, this many times as steep above it as below.
ASYMMETRY = 1.5
# Only runs within this many octaves of the lowest loss are fitted.
REACH = 3.2
# The best rate is expected this far below the limit.
DEPTH = 2.8


@dataclass(frozen=True)
class Scatter:
    """How runs stray from the parabola."""

    # By one of these, in the loss that an octave from the best costs; and by this share of their
    # own height, since further out it is no parabola.
    noise: tuple[float, ...]
    misfit: float
    # The best rate is about this many octaves from a run that failed, or further.
    clearance: float
    # How far it may be from where it is expected.
    prior_sd: float


SHORT_RUNS = Scatter(noise=(0.3, 0.7, 1.6), misfit=0.35, clearance=1.0, prior_sd=2.5)
SAME_BATCHES = Scatter(noise=(0.1, 0.3, 0.8), misfit=0.25, clearance=1.0, prior_sd=2.5)
# A team's grid is seldom far from the best rate.
FINISHED_JOBS = Scatter(noise=(0.05, 0.2, 0.8), misfit=0.15, clearance=0.5, prior_sd=1.0)


def expected_regret(log_rates: Floats, mean: float, sd: float) -> Floats:
    """The loss above the best rate's, in units of what an octave below the best costs."""
    z = (log_rates - mean) / sd
    above = (z**2 + 1) * ndtr(z) + z * norm.pdf(z)
    return np.asarray(sd**2 * (z**2 + 1 + (ASYMMETRY - 1) * above))


def locate(
    log_rates: Sequence[float],
    losses: Sequence[float],
    error: float,
    expected: float,
    scatter: Scatter = SHORT_RUNS,
    steepness: float | None = None,
) -> tuple[float, float]:
    """The best rate's mean and sd. A failure's loss is infinite, and `error` is a loss's own.

    `steepness` is the loss that an octave from the best costs, where other ladders show it.
    """
    x, y = np.array(log_rates), np.array(losses)
    lowest = x[y.argmin()]
    grid = lowest + np.linspace(-6, 6, 121)
    log_density = -0.5 * ((grid - expected) / scatter.prior_sd) ** 2
    near = np.isfinite(y) & (np.abs(x - lowest) <= REACH)
    # The rest show only on which side of them it lies.
    for other in x[~near & (x != lowest)]:
        log_density += log_ndtr(
            2 * (np.sign(other - lowest) * (other - grid) / scatter.clearance - 1)
        )
    if np.ptp(y[near]) > 0:
        choices = np.ptp(y[near]) * np.geomspace(0.01, 3, 24)
        if steepness:
            choices = steepness * np.geomspace(1 / 3, 3, 24)
        log_density += _log_likelihood(grid, x[near], y[near], error, scatter, choices)
    weights = softmax(log_density)
    mean = float(weights @ grid)
    return mean, math.sqrt(weights @ (grid - mean) ** 2)


def pooled_steepness(ladders: Iterable[tuple[Sequence[float], Sequence[float]]]) -> float | None:
    """The median over the ladders, each as log rates and losses, whose lowest loss lies inside."""
    found = []
    for x, y in (map(np.array, ladder) for ladder in ladders):
        lowest = x[y.argmin()]
        near = np.isfinite(y) & (np.abs(x - lowest) <= REACH)
        if near.any() and x[near].min() < lowest < x[near].max():
            found.append(np.polyfit(x[near], y[near], 2)[0])
    return float(np.median(bowls)) if (bowls := [each for each in found if each > 0]) else None


def _log_likelihood(
    grid: Floats, x: Floats, y: Floats, error: float, scatter: Scatter, choices: Floats
) -> Floats:
    """The parabola's steepness and the noise are summed over, and its floor is integrated out."""
    offsets = x - grid[:, None]
    shape = offsets**2 * np.where(offsets > 0, ASYMMETRY, 1.0)
    noise = np.array(scatter.noise)[:, None, None]
    terms = []
    for steepness in choices:  # one at a time, since a table may have thousands of runs
        variance = (steepness * (noise + scatter.misfit * shape)) ** 2 + error**2
        residual = y - steepness * shape
        precision = (1 / variance).sum(-1)
        floor = (residual / variance).sum(-1) / precision
        misfit = ((residual - floor[..., None]) ** 2 / variance + np.log(variance)).sum(-1)
        terms.append(-0.5 * (misfit + np.log(precision)))
    return np.asarray(logsumexp(terms, axis=(0, 1)))
