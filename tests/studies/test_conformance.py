"""Optuna's own suite for samplers: with no rate, and with its `x` taken for the rate."""

import pytest

import stabsearch as ss

suite = pytest.importorskip("optuna.testing.pytest_samplers")  # older Optunas lack it


@pytest.mark.filterwarnings("ignore:StabilitySampler is sampling at random")
@pytest.mark.parametrize("lr", ["lr", "x"])
class TestSampler(
    suite.BasicSamplerTestCase, suite.RelativeSamplerTestCase, suite.MultiObjectiveSamplerTestCase
):
    @pytest.fixture
    def sampler(self, lr):
        return lambda: ss.StabilitySampler(seed=0, lr=lr)
