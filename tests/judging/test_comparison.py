import dataclasses
import importlib

import pytest
import torch
from inline import ROOT, faults, spec_of, trial_of

from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.comparison import judge


def outcomes(factory, rates, probed=True, **settings):
    trials = []
    for seed, lr in enumerate(rates):
        given = {"lr": lr, "seed": seed, "steps": 60, **settings}
        result = trial_of(factory, **given)
        if not probed:
            result = dataclasses.replace(result, input_gain=None, movement=None)
        trials.append(Trial(number=seed, spec=spec_of(**given), result=result))
    judged = judge(trials)
    return [judged[trial].outcome for trial in trials]


@pytest.mark.parametrize("probed", [True, False])
def test_dead_and_slow_runs_that_end_alike_are_told_apart(probed):
    slow, good, *dead = outcomes(faults.attention, [1e-6, 0.02, 2.0, 4.0], probed)
    assert (slow, good) == (Outcome.STALLED, Outcome.STABLE)
    assert set(dead) == {Outcome.COLLAPSED}


def test_lucky_and_unlucky_starts_of_slow_runs_are_no_failures():
    assert not any(each.failed for each in outcomes(faults.healthy, [1e-6, 1e-5, 1e-4] * 4))


@pytest.mark.parametrize(
    "factory",
    [faults.negative_loss, faults.converged_checkpoint, faults.noisy_loss, faults.gan],
)
def test_unusual_losses_raise_no_alarm_at_sensible_rates(factory):
    assert not any(each.failed for each in outcomes(factory, [1e-5, 1e-4, 1e-3, 3e-3, 1e-2] * 2))


def test_an_early_spike_that_recovers_is_stable():
    result = trial_of(faults.early_spike, lr=0.08, steps=60)
    assert max(result.losses) > 11 * max(1, result.losses[0])
    assert outcomes(faults.early_spike, [0.08, 0.003]) == [Outcome.STABLE] * 2


@pytest.mark.slow
def test_minilm_at_chance_has_collapsed_without_a_nan_and_a_low_rate_is_only_slow(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments" / "workloads")
    judged = outcomes(importlib.import_module("minilm").build, [1e-7, 2e-4, 3e-3], batch_size=8)
    assert judged == [Outcome.STALLED, Outcome.STABLE, Outcome.COLLAPSED]


@pytest.mark.parametrize("nudge", range(1, 9))
def test_a_wrecked_run_has_collapsed_however_the_processor_rounds(nudge):
    """Such runs are chaotic: a change in the last bit moves their end from 1.1 to 1.4."""

    def build(trial):
        workload, generator = faults.attention(trial), torch.Generator().manual_seed(nudge)
        for weight in workload.model.parameters():
            weight.data *= 1 + 1e-7 * torch.randn(weight.shape, generator=generator)
        return workload

    assert outcomes(build, [1e-6, 0.02, 2.0])[2] is Outcome.COLLAPSED


@pytest.mark.slow
def test_long_tailed_noise_raises_no_alarm_on_any_of_many_seeds():
    rates = [1e-5, 1e-4, 1e-3, 3e-3, 1e-2] * 12
    assert not any(each.failed for each in outcomes(faults.noisy_loss, rates))
