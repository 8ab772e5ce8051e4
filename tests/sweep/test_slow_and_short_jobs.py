"""Jobs whose default budget buys only short runs, and ranges of rates that hide the best one."""

from unittest import mock

import pytest
import torch
from inline import InlineExecutor, check, search
from torch import nn

import stabsearch as ss

CONSTANT_GUESS = 1.386


@ss.cached
def classes():
    inputs = torch.randn(22_000, 16)
    labels = (torch.tanh(inputs @ torch.randn(16, 32) / 3) @ torch.randn(32, 4)).argmax(1)
    return [
        torch.utils.data.TensorDataset(*part)
        for part in zip(inputs.split(20_000), labels.split(20_000), strict=True)
    ]


def mlp(depth, optimizer):
    def build(trial):
        hidden = [layer for _ in range(depth - 1) for layer in (nn.Linear(32, 32), nn.ReLU())]
        model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), *hidden, nn.Linear(32, 4))
        data, held_out = classes()
        return ss.Workload(
            model=model,
            data=data,
            validation=held_out,
            loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
            optimizer=optimizer(model.parameters(), trial.lr),
        )

    return build


def sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr=lr, momentum=0.9)


shallow, deep, deep_sgd = mlp(1, torch.optim.AdamW), mlp(5, torch.optim.AdamW), mlp(5, sgd)


def launched_loss(result):
    work = ss.train(result)
    with torch.no_grad():
        return work.loss(work.model, work.validation.tensors).item()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "job_steps"), [(shallow, 20), (deep, 50), (deep, 100), (deep_sgd, 600)]
)
def test_a_short_job_gets_a_rate_at_which_it_learns(tmp_path, factory, job_steps):
    result = search(factory, tmp_path, share="default", job_steps=job_steps)
    assert launched_loss(result) < 0.75 * CONSTANT_GUESS


def test_a_rate_at_which_the_whole_job_learns_nothing_is_no_go(tmp_path):
    baseline = {"lr": 5e-5, "warmup_steps": 1}
    result = check(deep, tmp_path, share="default", job_steps=50, baseline=baseline)
    assert result.baseline.verdict == "no_go"


@pytest.mark.slow
def test_a_job_that_learns_only_above_the_usual_rates_is_not_called_broken(tmp_path):
    def slow(trial):
        return mlp(5, lambda parameters, lr: sgd(parameters, lr / 8))(trial)

    result = search(slow, tmp_path, share="default", job_steps=600)
    assert result.status == "recommended" and launched_loss(result) < 0.75 * CONSTANT_GUESS


def test_a_range_that_ends_below_the_best_rate_gets_a_pick_near_its_top(tmp_path):
    space = {"lr": {"high": 1e-3}}
    result = search(shallow, tmp_path, share="default", job_steps=500, space=space)
    assert 5e-4 <= result.recommended.lr <= 1e-3
    assert result.trials.query("kind == 'longer'").lr.nunique() > 1


@pytest.mark.slow
def test_a_config_that_collapses_gets_its_cause_before_its_last_fixes(tmp_path):
    baseline = {"lr": 1.0, "warmup_steps": 0}
    result = check(shallow, tmp_path, share="default", job_steps=1000, baseline=baseline)
    assert result.baseline.verdict == "no_go"
    assert result.diagnoses[0].cause in ("learning_rate", "warmup")


@pytest.mark.slow
def test_a_sweep_with_a_baseline_that_carries_on_gives_the_answer_of_an_unbroken_one(tmp_path):
    def sweep(name):
        baseline = {"lr": 0.5, "warmup_steps": 8}
        return search(shallow, tmp_path / name, share="default", job_steps=400, baseline=baseline)

    def submit(executor, ticket, spec, real=InlineExecutor.submit):
        if spec.kind == "longer":
            raise KeyboardInterrupt
        real(executor, ticket, spec)

    with mock.patch.object(InlineExecutor, "submit", submit), pytest.raises(KeyboardInterrupt):
        sweep("broken")
    resumed, unbroken = sweep("broken"), sweep("unbroken")
    assert sorted(resumed.trials.lr) == sorted(unbroken.trials.lr)
    assert resumed.forecast.lr_safe == unbroken.forecast.lr_safe
