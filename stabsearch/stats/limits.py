"""The posterior of every cell's limit, in octaves (log2 of the rate)."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import softmax

from stabsearch.stats import probit
from stabsearch.stats.kernel import CellPrior, Floats, Indices

CENTRE_SD = 2.2
# How widely seeds disagree, and how much cells differ, each with its prior weight. The posterior
# averages over every combination.
SEED_SDS = {0.08: 0.08, 0.18: 0.2, 0.32: 0.37, 0.55: 0.28, 1.0: 0.07}
SEED_SD_QUANTILE = 0.9
AMPLITUDES = {0.45: 0.3, 1.0: 0.5, 2.0: 0.2}
# Octaves that a seed's limit falls for each deviation by which its first loss is high. On some
# workloads the initialisation decides much, and allowing for it leaves less noise.
START_EFFECTS = {0.0: 0.6, 0.4: 0.4}
# A group of cells may break the pattern by this much. The narrower the group, the more such
# groups there are, and the more evidence it takes: log odds by the number of its conditions.
BREAK_SD = 4.0
BREAK_LOG_ODDS = {1: -2.5, 2: -4.5}
LONE_BREAK_LOG_ODDS = -5.5
MAX_BREAKS = 6
# Beyond this many tried cells, the combination is chosen on a part of them, and used alone.
MAX_CELLS_AVERAGED = 100


@dataclass(frozen=True)
class Observation:
    cell: int
    log_rate: float
    failed: bool
    # The normal score of its first loss among all the trials.
    start: float = 0.0


class LimitModel:
    def __init__(
        self, prior: CellPrior, centre: float, observations: Sequence[Observation]
    ) -> None:
        self._prior = prior
        self._mean = centre + prior.trend
        starts = START_EFFECTS if any(each.start for each in observations) else {0.0: 1.0}
        choices = np.array(
            list(itertools.product(SEED_SDS.items(), AMPLITUDES.items(), starts.items()))
        )
        self._seed_sds, self._amplitudes, self._start_effects = choices[:, :, 0].T
        self._log_prior = np.log(choices[:, :, 1]).sum(1)
        self._breaks = np.zeros((0, len(self._mean)))
        busiest = np.argsort(
            -np.bincount([each.cell for each in observations] or [0]), kind="stable"
        )
        if len({each.cell for each in observations}) > MAX_CELLS_AVERAGED:
            part = set(busiest[:MAX_CELLS_AVERAGED].tolist())
            self._fit([each for each in observations if each.cell in part])
            best = [int(self._shares.argmax())]
            self._seed_sds, self._amplitudes = self._seed_sds[best], self._amplitudes[best]
            self._start_effects = self._start_effects[best]
            self._log_prior = np.zeros(1)
        self._fit(observations)
        while len(self._breaks) < MAX_BREAKS and (group := self._likeliest_break()) is not None:
            self._breaks = np.vstack([self._breaks, group])
            self._fit(observations)

    @property
    def seed_sd(self) -> float:
        """The standard deviation, between seeds, of the log rate at which a trial fails."""
        return float(np.sqrt(self._shares @ (self._seed_sds**2 + self._start_effects**2)))

    @cached_property
    def seed_sd_high(self) -> float:
        """The most that `seed_sd` is likely to be: a few trials cannot tell it from its half."""
        seed_sds, which = np.unique(
            np.hypot(self._seed_sds, self._start_effects), return_inverse=True
        )
        shares = np.bincount(which, self._shares)
        return float(
            np.exp(np.interp(SEED_SD_QUANTILE, shares.cumsum() - shares / 2, np.log(seed_sds)))
        )

    @cached_property
    def marginals(self) -> tuple[Floats, Floats]:
        """The mean and the standard deviation of every cell's limit."""
        chunks = np.array_split(np.arange(len(self._mean)), 1 + len(self._mean) // 2000)
        means, variances = zip(*map(self._marginals, chunks), strict=True)
        return np.concatenate(means), np.sqrt(np.concatenate(variances))

    def joint(self, cells: Indices) -> tuple[Floats, Floats]:
        """The mean and the covariance of some cells' limits."""
        cross = self._covariances(cells, self._tried)
        means = np.einsum("hij,hj->hi", cross, self._fitted.weights)
        explained = cross @ self._fitted.precision @ cross.transpose(0, 2, 1)
        mean = self._shares @ means
        between = (means - mean).T * self._shares @ (means - mean)
        within = np.tensordot(self._shares, self._covariances(cells, cells) - explained, 1)
        return self._mean[cells] + mean, within + between

    def _marginals(self, cells: Indices) -> tuple[Floats, Floats]:
        cross = self._covariances(cells, self._tried)
        means = np.einsum("hij,hj->hi", cross, self._fitted.weights)
        own = np.outer(self._amplitudes**2, self._prior.variance(cells))
        own += CENTRE_SD**2 + BREAK_SD**2 * self._breaks[:, cells].sum(0)
        variances = own - (cross @ self._fitted.precision * cross).sum(-1)
        mean = self._shares @ means
        return self._mean[cells] + mean, self._shares @ (variances + (means - mean) ** 2)

    def _covariances(self, left: Indices, right: Indices) -> Floats:
        shared = CENTRE_SD**2 + BREAK_SD**2 * self._breaks[:, left].T @ self._breaks[:, right]
        scaled: Floats = self._amplitudes[:, None, None] ** 2 * self._prior.covariance(left, right)
        return scaled + shared

    def _fit(self, observations: Sequence[Observation]) -> None:
        cells = np.array([each.cell for each in observations], dtype=np.intp)
        self._tried, position = np.unique(cells, return_inverse=True)
        if observations:
            x = np.array([each.log_rate for each in observations]) - self._mean[cells]
            x = x + np.outer(self._start_effects, [each.start for each in observations])
            failed = np.array([each.failed for each in observations], dtype=float)
            priors = self._covariances(self._tried, self._tried)
            self._fitted = probit.fit(priors, self._seed_sds, position, x, failed)
        else:
            count = len(self._seed_sds)
            self._fitted = probit.Fit(
                np.zeros((count, 0)), np.zeros((count, 0, 0)), np.zeros(count)
            )
        self._shares: Floats = softmax(self._log_prior + self._fitted.log_evidence)

    def _likeliest_break(self) -> Floats | None:
        """The group whose own free offset would most raise the evidence, if any is worth it."""
        best = None
        best_score = 0.0
        groups = self._prior.groups(self._tried)
        if not groups:
            return None
        inside = np.zeros((len(groups), len(self._tried)))
        for row, (_, members) in enumerate(groups):
            inside[row, members] = 1.0
        gradient = self._fitted.weights @ inside.T
        curvature = 1 + BREAK_SD**2 * (inside @ self._fitted.precision * inside).sum(-1)
        gains = 0.5 * ((BREAK_SD * gradient) ** 2 / curvature - np.log(curvature))
        with np.errstate(divide="ignore"):
            scores = np.logaddexp.reduce(gains + np.log(self._shares)[:, None], axis=0)
        for (conditions, _), gain in zip(groups, scores, strict=True):
            score = gain + BREAK_LOG_ODDS.get(len(conditions), LONE_BREAK_LOG_ODDS)
            if score > best_score:
                best = conditions
                best_score = score
        return None if best is None else self._prior.members(best)
