"""The decision rule, on runs after those of a LoRA fine-tune and of a deep classifier."""

from dataclasses import replace

import numpy as np
from synthetic import CELL, curve, evidence_of, finished, goes_nan, trial

from stabsearch.core.trial import Kind
from stabsearch.mapping.outlook import Outlook


def raced(lr, first, final, gain, job_steps=2000):
    result = finished(curve(first, *[final] * 4, steps=300, noise=0.1), input_gain=gain)
    made = trial(lr, result, steps=300, job_steps=job_steps)
    return replace(made, spec=replace(made.spec, kind=Kind.LONGER, seed=1))


def fine_tune(*more):
    rows = [(0.0042, 2.57, 0.8), (0.011, 2.54, 0.83), (0.029, 2.59, 0.77)]
    return [*(raced(lr, 3.26, final, gain) for lr, final, gain in rows), *more]


def test_a_forecast_of_growth_never_raises_the_rate_to_stay_under():
    def outlook(logits):
        short = trial(0.1, finished(curve(3.26, 2.7, steps=80), input_gain=0.7), steps=80)
        harsh = raced(1.6, 3.26, 3.04, 0.4)
        steps = np.arange(12, 301, 12)
        harsh.result.trends["attention_logit"] = np.stack([steps, logits(steps)], 1).tolist()
        return Outlook(evidence_of(fine_tune(short, harsh), job_steps=2000, trial_steps=80), CELL)

    level, growing = outlook(np.ones_like), outlook(lambda steps: steps**1.5)
    assert growing.limits.is_bounded and not level.limits.is_bounded
    assert growing.lr_safe <= level.lr_safe


def test_a_wrecked_run_that_still_uses_its_input_makes_no_rate_safe():
    wrecked, broke = raced(1.6, 3.26, 3.04, 0.4), trial(30.0, goes_nan(20), steps=80)
    evidence = evidence_of(fine_tune(wrecked, broke), job_steps=2000, trial_steps=80)
    assert wrecked in evidence.beyond_a_guess and evidence.judgements[wrecked].outdone_by
    assert Outlook(evidence, CELL).lr_safe <= 0.029


def test_a_tie_of_runs_that_learnt_puts_the_best_rate_near_them():
    def best(final, gain):
        runs = [raced(lr, 2.3, final, gain, job_steps=300) for lr in (0.019, 0.05)]
        runs[1].result.curves["loss"] = curve(2.3, *[final] * 4, steps=300, noise=0.1, seed=1)
        runs.append(trial(0.5, goes_nan(50), steps=80, job_steps=300))
        return Outlook(evidence_of(runs, job_steps=300, trial_steps=80), CELL).best_rates.for_job

    assert 0.01 < 2 ** best(final=0.7, gain=1.8).mean < 0.1
    assert best(final=2.3, gain=0.0) is None
