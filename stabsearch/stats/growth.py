"""Forecast where a growing magnitude will reach a level.

The model is a power law with an offset, in the distance that the weights have moved:

    log(value) = a + power * log(distance + offset) + noise

A large offset makes it an exponential, and suits a job that resumes. The distance is the sum of
the rates, less what weight decay has taken back. The posterior is taken on a grid.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.stats import kendalltau

Array = NDArray[np.float64]

FEWEST_SAMPLES = 8
# A magnitude grows if chance would order its samples so well this seldom.
SIGNIFICANCE = 0.01
# Neighbouring samples wander together, so this many count as one.
SAMPLES_PER_OBSERVATION = 1.5
# The offsets are in units of the run's whole distance. A power's prior is Cauchy about 1.
_OFFSETS = np.array([-0.15, 0.0, 0.0, 0.1, 0.3, 1.0, 3.0, 10.0])
_POWERS = np.geomspace(0.02, 60.0, 200)
_POWER_PRIOR = _POWERS / (1 + (_POWERS - 1) ** 2)
# The chance that weight decay reaches the weights that grow. Gains and temperatures have none.
DECAY_APPLIES = 0.8


@dataclass(frozen=True)
class Crossing:
    """Sums of rates at which the level is reached: the posterior's 10%, 50% and 90% quantiles."""

    earliest: float
    likely: float
    latest: float


def crossing(
    sums: Sequence[float], values: Sequence[float], level: float, decay: float, *, tail: float = 0.0
) -> Crossing | None:
    """None where the magnitude is not seen to grow.

    Args:
        sums: The sum of the learning rates up to each sample.
        values: The magnitude there, above 0.
        level: The magnitude that does harm.
        decay: The share by which weight decay shrinks the weights in a step at a rate of 1.
        tail: How many deviations of the noise the worst batch lies above the usual one.
    """
    if len(values) < FEWEST_SAMPLES or not _grows(sums, values):
        return None
    logs = np.log(values)
    fatal = []
    weights = []
    for pull, prior in [(decay, DECAY_APPLIES), (0.0, 1 - DECAY_APPLIES)]:
        distances = _distance(np.asarray(sums), pull)
        for offset in _OFFSETS * distances[-1]:
            if distances[0] + offset > 0:
                reach, likelihood = _fit(np.log(distances + offset), logs, np.log(level), tail)
                fatal.append(_sum_for(reach - offset, pull))
                weights.append(prior * _POWER_PRIOR * likelihood)
    quantiles = np.quantile(
        np.maximum(np.concatenate(fatal), sums[-1]),
        [0.1, 0.5, 0.9],
        weights=np.concatenate(weights),
        method="inverted_cdf",
    )
    return Crossing(*map(float, quantiles))


def _grows(sums: Sequence[float], values: Sequence[float]) -> bool:
    return bool(kendalltau(sums, values, alternative="greater").pvalue < SIGNIFICANCE)


def _fit(inputs: Array, logs: Array, log_level: float, tail: float) -> tuple[Array, Array]:
    """For each power: the input at which the level is reached, and the likelihood."""
    residuals = logs - _POWERS[:, None] * inputs
    noise = np.maximum(residuals.std(1), 1e-3)
    likelihood = (noise / logs.std()) ** (-len(logs) / SAMPLES_PER_OBSERVATION)
    reach = (log_level - tail * noise - residuals.mean(1)) / _POWERS
    return np.exp(np.minimum(reach, 200.0)), likelihood


def _distance(sums: Array, pull: float) -> Array:
    return -np.expm1(-pull * sums) / pull if pull else sums


def _sum_for(distances: Array, pull: float) -> Array:
    """Infinite for a distance that weight decay does not let the weights reach."""
    if not pull:
        return distances
    with np.errstate(divide="ignore"):
        return -np.log(np.maximum(1 - pull * distances, 0.0)) / pull
