import numpy as np
import pytest
from synthetic import evidence_of, learns, plan_of, trial

from stabsearch.core.facts import Facts
from stabsearch.mapping.late_breaks import forecast_of_run, growth_limit, late_break
from stabsearch.mapping.space import Space

STEPS = np.arange(40, 1001, 40)
JOB = 100_000
FP16 = {"precision": "fp16-mixed"}


def growing(name, values, lr=0.01, **cell):
    """A run of 1,000 steps with these samples of one magnitude."""
    result = learns(1000)
    result.trends[name] = np.stack([STEPS, values], 1).tolist()
    result.trend_layers[name] = "blocks.3"
    return trial(lr, result, steps=1000, job_steps=JOB, **cell)


def power(last, exponent):
    return last * (STEPS / 1000) ** exponent


def forecast(run, job_steps=JOB, **facts):
    return forecast_of_run(Space(plan_of(job_steps=job_steps), Facts(**facts)), run)


@pytest.mark.parametrize(
    ("run", "cause", "step"),
    [
        (growing("attention_logit", power(400, 2)), "attention_growth", 5000),
        (growing("fp16_value", power(2000, 1), **FP16), "overflow", 32_750),
        (growing("exp_argument", 3 + STEPS / 100), "overflow", 8570),
        (growing("fp16_exp_argument", power(6, 1), **FP16), "overflow", 1850),
        (growing("output_logit", power(64, 1), precision="bf16-mixed"), "output_growth", 4000),
        (growing("fp16_value", 30_000 + 10 * STEPS, **FP16), "overflow", 3550),
        (growing("fp16_value", 10 * 1.004**STEPS, **FP16), "overflow", 2200),
    ],
    ids=["attention", "fp16", "exp", "exp in fp16", "logits", "resumed", "exponential"],
)
def test_the_place_and_the_step_of_a_break_are_forecast(run, cause, step):
    found = forecast(run)
    assert (found.danger.cause, found.place) == (cause, "blocks.3")
    assert found.step == pytest.approx(step, rel=0.2)


@pytest.mark.parametrize(
    ("run", "context"),
    [
        (growing("attention_logit", power(400, 2)), {"job_steps": 3000}),
        (growing("attention_logit", power(20, 2)), {}),
        (growing("attention_logit", power(5000, 0.02)), {}),
        (growing("fp16_value", power(65_504, 0), **FP16), {}),
        (growing("output_logit", power(64, 1)), {}),
        (growing("fp16_value", 4000 * (1 - np.exp(-STEPS / 2000)), **FP16), {"shrinkage": 0.05}),
        (growing("fp16_value", power(2000, 1), **FP16), {"schedule": [1.0, 0.0, 0.0]}),
    ],
    ids=["after the job", "still usual", "level", "a mask", "fp32", "weight decay", "decays"],
)
def test_growth_that_does_no_harm_is_no_break(run, context):
    found = forecast(run, **context)
    assert not (found and found.step)


def test_noise_alone_is_seldom_taken_for_growth():
    noise = np.random.default_rng(0).lognormal(0, 0.3, (100, len(STEPS)))
    found = [forecast(growing("fp16_value", 3000 * each, **FP16)) for each in noise]
    assert sum(bool(each and each.step) for each in found) <= 3


def test_an_unlucky_seed_speaks_for_the_setting_but_not_one_in_ten():
    bad = growing("attention_logit", power(400, 2))
    good = [growing("attention_logit", power(400, 0)) for _ in range(9)]
    settings = bad.spec.settings
    assert late_break(evidence_of([bad, good[0]], job_steps=JOB), settings).step
    assert late_break(evidence_of([bad, *good], job_steps=JOB), settings) is None


def test_a_lower_rate_only_puts_the_break_off_unless_its_own_run_shows_no_growth():
    bad = growing("attention_logit", power(400, 2))
    alone = growth_limit(evidence_of([bad], job_steps=JOB), bad.cell)
    assert 2**alone == pytest.approx(0.01 * 5000 / JOB, rel=0.2)
    level = growing("attention_logit", power(8, 0), lr=0.002)
    assert 2 ** growth_limit(evidence_of([bad, level], job_steps=JOB), bad.cell) > 0.004
