"""How a learning rate, in octaves, moves with a job's length, its model's size and its batch.

It is a Gaussian process over their logs: a plane, and random walks about it. The prior is a
mixture, so that the points themselves decide between a flat slope and a steep one, and between a
line and a curve.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from stabsearch.stats.kernel import Floats

# Slopes are in octaves a doubling, as means and sds. That of the size is flat under muP.
SIZE_SLOPES = {(-0.75, 0.45): 0.7, (0.0, 0.15): 0.3}
BATCH_SLOPE = (0.4, 0.3)
# How far the rate wanders for the root of a doubling of the length or the batch.
DRIFT_SD = 0.16
# The same for the size, and how far its slope does: on a line, nearly, and not at all.
BENDS = {(0.08, 0.08): 0.6, (0.2, 0.2): 0.3, (0.7, 0.5): 0.1}
# How the slope of the length changes with a doubling of the batch, and of the size.
LENGTH_BY_BATCH, LENGTH_BY_SIZE = (0.06, 0.08), (0.0, 0.03)


@dataclass(frozen=True)
class Job:
    steps: float
    size: float = 1.0
    batch_size: float = 1.0


@dataclass(frozen=True)
class Estimate:
    job: Job
    mean: float
    sd: float


@dataclass(frozen=True)
class Prior:
    length_slope: tuple[float, float] = (0.0, 0.0)
    # The doublings of the size in one of the width: 2 where the size counts parameters.
    size_power: float = 1.0


class Trend:
    def __init__(self, estimates: Sequence[Estimate], prior: Prior) -> None:
        self.estimates = list(estimates)
        self.prior = prior
        logs = np.log2([list(vars(each.job).values()) for each in estimates])
        # The slopes are those at the largest job, from which a forecast sets out.
        self._origin = logs.max(0)
        self._seen = self._coordinates([each.job for each in estimates])
        sized = bool(np.ptp(logs[:, 1]))
        self._parts = list(itertools.product(SIZE_SLOPES, BENDS))
        values, noise = np.array([[each.mean, each.sd**2] for each in estimates]).T
        self._fits = []
        scores = []
        for slope, bend in self._parts:
            covariance = self._covariance(self._seen, self._seen, slope, bend) + np.diag(noise)
            residual = values - self._mean(self._seen, slope)
            inverse = np.linalg.inv(covariance)
            self._fits.append((inverse, inverse @ residual))
            misfit = residual @ inverse @ residual + np.linalg.slogdet(covariance)[1]
            scores.append(math.log(SIZE_SLOPES[slope] * BENDS[bend]) - sized * misfit / 2)
        self._weights = softmax(scores)

    def at(self, job: Job) -> Estimate:
        where = self._coordinates([job])
        means = []
        variances = []
        for (slope, bend), (inverse, weights) in zip(self._parts, self._fits, strict=True):
            cross = self._covariance(where, self._seen, slope, bend)[0]
            means.append(self._mean(where, slope)[0] + cross @ weights)
            own = self._covariance(where, where, slope, bend)[0, 0]
            variances.append(own - cross @ inverse @ cross)
        mean = float(self._weights @ means)
        variance = self._weights @ (np.array(variances) + (np.array(means) - mean) ** 2)
        return Estimate(job, mean, math.sqrt(max(variance, 0.0)))

    def shifted(self, octaves: float) -> "Trend":
        return Trend([replace(e, mean=e.mean + octaves) for e in self.estimates], self.prior)

    def size_slope(self, job: Job) -> float:
        """Over the doubling that ends at that job."""
        return self.at(job).mean - self.at(replace(job, size=job.size / 2)).mean

    @property
    def is_bent(self) -> bool:
        """Whether the points more likely than not lie on no line."""
        return float(self._weights @ [bend == max(BENDS) for _, bend in self._parts]) > 0.5

    def backtest(self) -> tuple[Estimate, Estimate] | None:
        """The largest size's longest job: as the smaller sizes predict it, and as it was seen."""
        largest = max(self.estimates, key=lambda each: (each.job.size, each.job.steps))
        others = [each for each in self.estimates if each.job.size < largest.job.size]
        if len({each.job.size for each in others}) < 2:
            return None
        return Trend(others, self.prior).at(largest.job), largest

    def _coordinates(self, jobs: Sequence[Job]) -> Floats:
        doublings = np.log2([list(vars(job).values()) for job in jobs]) - self._origin
        return np.asarray(doublings / [1, self.prior.size_power, 1])

    def _slopes(self, size_slope: tuple[float, float]) -> Floats:
        own = [self.prior.length_slope, size_slope, BATCH_SLOPE, LENGTH_BY_BATCH, LENGTH_BY_SIZE]
        return np.array(own).T

    def _mean(self, where: Floats, size_slope: tuple[float, float]) -> Floats:
        return np.asarray(_terms(where) @ self._slopes(size_slope)[0])

    def _covariance(
        self, one: Floats, other: Floats, size_slope: tuple[float, float], bend: tuple[float, float]
    ) -> Floats:
        plane = 1e4 + _terms(one) * self._slopes(size_slope)[1] ** 2 @ _terms(other).T
        a = one[:, None]
        b = other[None]
        near = np.minimum(np.abs(a), np.abs(b)) * (a * b > 0)
        walks = near @ np.array([DRIFT_SD, bend[0], DRIFT_SD]) ** 2
        turns = (near**2 * (3 * np.maximum(np.abs(a), np.abs(b)) - near) / 6)[..., 1]
        return np.asarray(plane + walks + bend[1] ** 2 * turns)


def _terms(where: Floats) -> Floats:
    length, size, batch = where.T
    return np.stack([length, size, batch, length * batch, length * size], 1)
