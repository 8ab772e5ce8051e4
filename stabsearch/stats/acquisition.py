"""Which trial teaches most about the limits, for the steps that it costs."""

import numpy as np
from scipy.special import ndtr

from stabsearch.stats.kernel import Floats
from stabsearch.stats.probit import inverse_mills


class Lookahead:
    """A joint belief about some cells' limits, which can count on trials that have not ended."""

    def __init__(self, mean: Floats, covariance: Floats, width: float, targets: Floats) -> None:
        """`targets` weighs each cell in the error that is to shrink."""
        self.mean, self._covariance = mean, covariance
        self._width, self._targets = width, targets

    @property
    def spread(self) -> Floats:
        """By cell, the deviation of the log rate at which the next trial would fail."""
        spread: Floats = np.sqrt(self._covariance.diagonal() + self._width**2)
        return spread

    def copy(self) -> "Lookahead":
        return Lookahead(self.mean, self._covariance.copy(), self._width, self._targets)

    def risk(self, log_rates: Floats) -> Floats:
        risk: Floats = ndtr((log_rates - self.mean[:, None]) / self.spread[:, None])
        return risk

    def value(self, log_rates: Floats) -> Floats:
        """For a row of rates in each cell, the expected fall in the sum of the deviations."""
        z = (log_rates - self.mean[:, None]) / self.spread[:, None]
        reach = self._covariance**2 @ (self._targets / np.sqrt(self._covariance.diagonal()))
        value: Floats = _information(z) * (reach / self.spread**2)[:, None]
        return value

    def count_on(self, cell: int, log_rate: float) -> None:
        """Shrink the variance as this trial is expected to, so the next goes somewhere else."""
        spread = self.spread[cell]
        information = _information(np.array((log_rate - self.mean[cell]) / spread))
        column = self._covariance[cell].copy()
        self._covariance -= information / spread**2 * np.outer(column, column)


def _information(z: Floats) -> Floats:
    return inverse_mills(z) * inverse_mills(-z)
