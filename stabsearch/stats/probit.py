"""Expectation propagation for a probit with a Gaussian prior, for several priors at once.

A trial at log rate x in a cell with limit f fails with probability Phi((x - f) / seed_sd).
The algorithm and its names are from Rasmussen and Williams, Gaussian Processes for Machine
Learning, section 3.6.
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


def fit(priors: Floats, seed_sds: Floats, cell: Indices, x: Floats, failed: Floats) -> Fit:
    """`priors` are covariances of zero-mean limits; `cell`, `x` and `failed` describe trials.

    `x` has a row for each prior.
    """
    count, size = priors.shape[:2]
    sign = 1 - 2 * failed
    noise = seed_sds[:, None] ** 2
    slots = (np.arange(count)[:, None] * size + cell).ravel()

    def by_cell(values: Floats) -> Floats:
        sums = np.bincount(slots, values.ravel(), count * size)
        return np.asarray(sums, dtype=float).reshape(count, size)

    # Each trial's likelihood is stood in for by a Gaussian site, kept in its natural parameters:
    # its precision, and its precision times its mean.
    site_precision = np.full(x.shape, 0.3)
    site_natural_mean = site_precision * (x + 0.5 * sign)
    previous = np.full((2, count, size), np.inf)
    for round_number in range(MAX_ROUNDS + 1):
        root = np.sqrt(by_cell(site_precision))
        natural_mean = by_cell(site_natural_mean)
        outer = root[:, :, None] * root[:, None, :]
        balanced = np.eye(size) + outer * priors
        precision = outer * np.linalg.inv(balanced)
        gain = priors @ precision
        variance = np.einsum("hii->hi", priors) - np.einsum("hij,hij->hi", gain, priors)
        weights = natural_mean - np.einsum("hji,hj->hi", gain, natural_mean)
        mean = np.einsum("hij,hj->hi", priors, weights)
        # The cavity: what all the other trials say about this trial's cell.
        cavity_variance = 1 / np.maximum(1 / variance[:, cell] - site_precision, 1e-4)
        cavity_mean = cavity_variance * (mean[:, cell] / variance[:, cell] - site_natural_mean)
        predictive_sd = np.sqrt(cavity_variance + noise)
        z = sign * (cavity_mean - x) / predictive_sd
        moments = np.array([mean, np.sqrt(variance)])
        if np.abs(moments - previous).max() < TOLERANCE or round_number == MAX_ROUNDS:
            break
        previous = moments
        ratio = inverse_mills(z)
        curvature = np.clip(ratio * (z + ratio), 0.0, 1.0) / predictive_sd**2
        new_precision = curvature / (1 - cavity_variance * curvature)
        new_natural_mean = (sign * ratio / predictive_sd + cavity_mean * curvature) / (
            1 - cavity_variance * curvature
        )
        damping = DAMPING if round_number < 20 else DAMPING / 3  # sharp probits can oscillate
        site_precision += damping * (new_precision - site_precision)
        site_natural_mean += damping * (new_natural_mean - site_natural_mean)
    widened = 1 + site_precision * cavity_variance
    exponent = (
        2 * cavity_mean * site_natural_mean
        + site_natural_mean**2 * cavity_variance
        - site_precision * cavity_mean**2
    )
    sites = log_ndtr(z) + 0.5 * np.log(widened) - exponent / (2 * widened)
    evidence = (
        sites.sum(1) - 0.5 * np.linalg.slogdet(balanced)[1] + 0.5 * (natural_mean * mean).sum(1)
    )
    return Fit(weights, precision, evidence)
