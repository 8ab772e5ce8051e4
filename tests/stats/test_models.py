import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import ndtr
from synthetic import CELL

from stabsearch.core.settings import Cell
from stabsearch.stats import probit
from stabsearch.stats.kernel import CellPrior
from stabsearch.stats.length import HorizonModel, LongRun, Span
from stabsearch.stats.limits import LimitModel, Observation
from stabsearch.stats.risk import risk_upper_95

CELLS = [
    Cell(warmup_steps=warmup, precision=precision, batch_size=size)
    for warmup, precision, size in itertools.product((0, 10, 40), ("fp32", "fp16-mixed"), (8, 64))
]


@pytest.mark.parametrize("seed", range(5))
def test_the_approximation_agrees_with_exact_integration(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(1, 1, 12)
    failed = x + rng.normal(0, 0.4, 12) > 1
    fit = probit.fit(
        np.full((1, 1, 1), 4.0), np.array([0.4]), np.zeros(12, int), x[None], failed * 1.0
    )
    limits = np.linspace(-10, 10, 4001)
    density = np.exp(-(limits**2) / 8) / np.sqrt(8 * np.pi)
    density *= ndtr(np.where(failed, 1, -1) * (x - limits[:, None]) / 0.4).prod(1)
    mean = np.average(limits, weights=density)
    limit_sd = np.average((limits - mean) ** 2, weights=density) ** 0.5
    assert 4 * fit.weights[0, 0] == pytest.approx(mean, abs=0.02)
    assert (4 - 16 * fit.precision[0, 0, 0]) ** 0.5 == pytest.approx(limit_sd, rel=0.05)
    assert fit.log_evidence[0] == pytest.approx(np.log(density.sum() * 0.005), abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_a_precision_that_breaks_the_pattern_is_found_and_drags_no_other(seed):
    rng = np.random.default_rng(seed)
    truth = np.array([-5.0 - 6 * (cell.precision == "fp16-mixed") for cell in CELLS])
    observations = [
        Observation(cell, x, x + rng.normal(0, 0.25) > truth[cell])
        for cell in range(len(CELLS))
        for x in truth[cell] + rng.normal(0, 0.5, 8)
    ]
    mean, limit_sd = LimitModel(CellPrior(CELLS), -6.0, observations).marginals
    assert np.abs(mean - truth).max() < 0.5
    assert limit_sd.max() < 0.35


def test_late_failures_lower_the_long_limit_and_survivors_do_not():
    def long_limit(runs):
        return HorizonModel(0.0, 0.2, 0.3, Span(100), runs).log_rate_at(0.5, Span(1000))

    survivors = [LongRun(-0.5, Span(1000), False)] * 4
    late = [
        LongRun(-1, Span(300), True),
        LongRun(-1.5, Span(700), True),
        LongRun(-3, Span(1000), False),
    ]
    assert -0.3 < long_limit(survivors) < 0.3
    assert -3 < long_limit(late) < -1.5


def test_the_risk_bound_is_clopper_and_pearsons():
    bounds = [risk_upper_95(0, runs) for runs in (5, 10, 29, 59)]
    assert bounds == pytest.approx([0.451, 0.259, 0.098, 0.0495], abs=1e-3)
    assert risk_upper_95(1, 10) == pytest.approx(0.394, abs=1e-3)
    assert risk_upper_95(3, 3) == 1


def test_a_baseline_that_leaves_out_a_numeric_param_keeps_its_axis_numeric():
    cells = [replace(CELL, params=(("width", width),)) for width in (8, 9, 512)]
    everyone = np.arange(4)
    covariance = CellPrior([*cells, CELL]).covariance(everyone, everyone)
    assert covariance[0, 1] > covariance[0, 2] + 0.1
    assert np.linalg.eigvalsh(covariance).min() > 0
