"""Expectation propagation for a probit with a Gaussian prior, for several priors at once.

A trial at log rate x in a cell with limit f fails with probability Phi((x - f) / width).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from stabsearch.stats.kernel import Floats, Indices

MAX_ROUNDS = 60
DAMPING = 0.6
TOLERANCE = 0.004


@dataclass(frozen=True)
class Fit:
    """With k the prior covariance to the tried cells, a limit has the posterior mean
    `k @ weights` and loses `k @ precision @ k` of its variance. The first axis is the prior's.
    """

    weights: Floats
    precision: Floats
    log_evidence: Floats


def inverse_mills(z: Floats) -> Floats:
    ratio: Floats = np.exp(-0.5 * z**2 - 0.5 * np.log(2 * np.pi) - log_ndtr(z))
    return ratio


def fit(priors: Floats, widths: Floats, cell: Indices, x: Floats, failed: Floats) -> Fit:
    """`priors` are covariances of zero-mean limits; `cell`, `x` and `failed` describe trials.

    `x` has a row for each prior.
    """
    count, size = priors.shape[:2]
    sign, noise = 1 - 2 * failed, widths[:, None] ** 2
    slots = (np.arange(count)[:, None] * size + cell).ravel()

    def by_cell(values: Floats) -> Floats:
        sums = np.bincount(slots, values.ravel(), count * size)
        return np.asarray(sums, dtype=float).reshape(count, size)

    # Each trial's likelihood is stood in for by exp(shift * f - tightness * f^2 / 2).
    tightness = np.full(x.shape, 0.3)
    shift = tightness * (x + 0.5 * sign)
    previous = np.full((2, count, size), np.inf)
    for round_number in range(MAX_ROUNDS + 1):
        root, pull = np.sqrt(by_cell(tightness)), by_cell(shift)
        outer = root[:, :, None] * root[:, None, :]
        balanced = np.eye(size) + outer * priors
        precision = outer * np.linalg.inv(balanced)
        gain = priors @ precision
        variance = np.einsum("hii->hi", priors) - np.einsum("hij,hij->hi", gain, priors)
        weights = pull - np.einsum("hji,hj->hi", gain, pull)
        mean = np.einsum("hij,hj->hi", priors, weights)
        # The cavity: what all the other trials say about this trial's cell.
        cavity_variance = 1 / np.maximum(1 / variance[:, cell] - tightness, 1e-4)
        cavity_mean = cavity_variance * (mean[:, cell] / variance[:, cell] - shift)
        spread = np.sqrt(cavity_variance + noise)
        z = sign * (cavity_mean - x) / spread
        moments = np.array([mean, np.sqrt(variance)])
        if np.abs(moments - previous).max() < TOLERANCE or round_number == MAX_ROUNDS:
            break
        previous = moments
        ratio = inverse_mills(z)
        bend = np.clip(ratio * (z + ratio), 0.0, 1.0) / spread**2
        new_tightness = bend / (1 - cavity_variance * bend)
        new_shift = (sign * ratio / spread + cavity_mean * bend) / (1 - cavity_variance * bend)
        damping = DAMPING if round_number < 20 else DAMPING / 3  # sharp probits can oscillate
        tightness += damping * (new_tightness - tightness)
        shift += damping * (new_shift - shift)
    widened = 1 + tightness * cavity_variance
    exponent = 2 * cavity_mean * shift + shift**2 * cavity_variance - tightness * cavity_mean**2
    sites = log_ndtr(z) + 0.5 * np.log(widened) - exponent / (2 * widened)
    evidence = sites.sum(1) - 0.5 * np.linalg.slogdet(balanced)[1] + 0.5 * (pull * mean).sum(1)
    return Fit(weights, precision, evidence)
