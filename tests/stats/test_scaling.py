import math

import numpy as np
import pytest

from stabsearch.stats.scaling import Estimate, Job, Prior, Trend


def over_sizes(rates, sizes=(128, 256, 512), sd=0.15):
    return Trend(
        [Estimate(Job(1000, s), r, sd) for s, r in zip(sizes, rates, strict=True)], Prior()
    )


@pytest.mark.parametrize("slope", [0.0, -0.6, -1.0, -1.8])
def test_three_sizes_that_span_4x_give_the_slope(slope):
    trend = over_sizes([0, slope, 2 * slope])
    assert trend.at(Job(1000, 2048)).mean == pytest.approx(4 * slope, abs=0.45)
    assert not trend.is_bent


def test_a_narrow_span_is_not_trusted():
    sizes = (400, 450, 512)
    narrow = over_sizes([-3 * math.log2(size / 512) for size in sizes], sizes, sd=0.3)
    assert -1.3 < narrow.size_slope(Job(1000, 2048)) < -0.5
    assert narrow.at(Job(1000, 2048)).sd > 1.5 * over_sizes([2, 1, 0]).at(Job(1000, 2048)).sd


def test_the_interval_widens_with_the_distance_in_size_length_and_batch():
    trend = Trend(over_sizes([2, 1, 0]).estimates, Prior((-0.37, 0.07)))
    for near, far in [
        (Job(1000, 1024), Job(1000, 8192)),
        (Job(2000, 512), Job(100_000, 512)),
        (Job(1000, 512, 2), Job(1000, 512, 64)),
    ]:
        assert trend.at(far).sd > 1.5 * trend.at(near).sd


def test_points_off_a_line_are_noticed_and_widen_the_interval():
    straight, bent = over_sizes([0, -1, -2]), over_sizes([0, 0.5, -2])
    assert bent.is_bent and bent.at(Job(1000, 2048)).sd > 2 * straight.at(Job(1000, 2048)).sd
    predicted, measured = bent.backtest()
    assert measured.job.size == 512 and predicted.mean - measured.mean > 2


@pytest.mark.parametrize("slope", [0.0, 0.6])
def test_sharp_ladders_move_the_lengths_slope_from_its_prior(slope):
    seen = [Estimate(Job(100 * 2**n), -slope * n, 0.05) for n in range(8)]
    job = Job(100 * 2**10)
    fitted, prior = (Trend(each, Prior((-0.37, 0.07))).at(job).mean for each in (seen, seen[-1:]))
    assert abs(fitted + 10 * slope) < 0.6 * abs(prior + 10 * slope)


def test_size_length_and_batch_are_fitted_jointly():
    def truth(job):
        return float(np.log2([job.steps, job.size, job.batch_size]) @ [-0.3, -1.2, 0.5])

    jobs = [Job(t, s, b) for t in (1000, 4000) for s in (64, 128, 256) for b in (16, 64)]
    trend = Trend([Estimate(job, truth(job), 0.1) for job in jobs], Prior((-0.15, 0.2)))
    target = Job(16_000, 1024, 256)
    assert trend.at(target).mean == pytest.approx(truth(target), abs=0.5)
