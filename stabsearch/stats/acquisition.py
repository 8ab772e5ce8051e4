"""Which trial teaches most about the limits, for the steps that it costs."""

import numpy as np
from scipy.special import ndtr

from stabsearch.stats.kernel import Floats
from stabsearch.stats.probit import inverse_mills


class Lookahead:
    """A joint belief about some cells' limits, which can count on trials that have not ended."""

    def __init__(self, mean: Floats, covariance: Floats, seed_sd: float) -> None:
        self.mean = mean
        self._covariance = covariance
        self._seed_sd = seed_sd

    @property
    def predictive_sd(self) -> Floats:
        """By cell, the standard deviation of the log rate at which the next trial would fail."""
        predictive_sd: Floats = np.sqrt(self._covariance.diagonal() + self._seed_sd**2)
        return predictive_sd

    def copy(self) -> "Lookahead":
        return Lookahead(self.mean, self._covariance.copy(), self._seed_sd)

    def risk(self, log_rates: Floats) -> Floats:
        risk: Floats = ndtr((log_rates - self.mean[:, None]) / self.predictive_sd[:, None])
        return risk

    def value(self, log_rates: Floats) -> Floats:
        """For a row of rates in each cell, the expected fall in the sum of the limits' sds."""
        z = (log_rates - self.mean[:, None]) / self.predictive_sd[:, None]
        reach = self._covariance**2 @ (1 / np.sqrt(self._covariance.diagonal()))
        value: Floats = _information(z) * (reach / self.predictive_sd**2)[:, None]
        return value

    def count_on(self, cell: int, log_rate: float) -> None:
        """Shrink the variance as this trial is expected to, so the next goes somewhere else."""
        predictive_sd = self.predictive_sd[cell]
        information = _information(np.array((log_rate - self.mean[cell]) / predictive_sd))
        column = self._covariance[cell].copy()
        self._covariance -= information / predictive_sd**2 * np.outer(column, column)


def _information(z: Floats) -> Floats:
    return inverse_mills(z) * inverse_mills(-z)
