"""Held-out loss chooses among the stable settings."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from inline import faults, search
from torch.utils.data import DataLoader, TensorDataset

import stabsearch as ss

generator = torch.Generator().manual_seed(0)
inputs = torch.randn(576, 64, generator=generator) / torch.arange(1, 65) ** 0.5
targets = 2 * inputs[:, :1] + torch.randn(576, 1, generator=generator)


def overfits(trial, *, weight_decay=0.0):
    """Least squares with a weight for each sample: the further it gets, the more noise it fits."""
    model = torch.nn.Linear(64, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return ss.Workload(
        model=model,
        data=TensorDataset(inputs[:64], targets[:64]),
        validation=TensorDataset(inputs[64:], targets[64:]),
        loss=lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr, weight_decay=weight_decay),
    )


def launched(lr, steps=120):
    """The job's held-out loss, from a plain loop."""
    weights = torch.zeros(64, 1)
    for rows in torch.randint(64, (steps, 32), generator=torch.Generator().manual_seed(1)):
        weights -= lr * 2 * inputs[rows].T @ (inputs[rows] @ weights - targets[rows]) / 32
    return F.mse_loss(inputs[64:] @ weights, targets[64:]).item()


@pytest.mark.parametrize("budget", [{}, {"share": 10}], ids=["no share", "a share"])
def test_a_short_job_that_repeats_its_data_is_judged_at_its_length(tmp_path, budget):
    result = search(overfits, tmp_path, space={"warmup_steps": 0}, job_steps=120, **budget)
    best = min(launched(2 ** (-half / 2)) for half in range(4, 20))
    assert launched(result.recommended.lr) < 1.05 * best < launched(0.1) / 1.15
    assert (result.forecast.judged_by, result.forecast.lengths[-1].steps) == ("held_out", 120)


def from_a_function(trial):
    work = overfits(trial)
    return replace(work, data=None, batches=lambda: DataLoader(work.data, trial.batch_size))


@pytest.mark.parametrize("factory", [overfits, from_a_function])
def test_a_tenth_of_such_a_job_is_inconclusive_and_the_default_answers_it(tmp_path, factory):
    small = search(factory, tmp_path / "small", share=0.1, job_steps=500)
    assert (small.status, small.needed_share) == ("inconclusive", 1.5)
    result = search(factory, tmp_path / "default", share="default", job_steps=500)
    assert result.status == "recommended" and result.cost.share_of_job <= 1.5
    assert f"repeats its data {result.forecast.epochs:.0f} times" in " ".join(result.notes)


@pytest.mark.parametrize(("every", "judged_by"), [(200, "held_out"), (1, "training")])
def test_held_out_losses_that_are_nan_are_reported(tmp_path, every, judged_by):
    def build(trial):
        spoilt = targets[64:].clone()
        spoilt[::every] = torch.nan
        return replace(overfits(trial), validation=TensorDataset(inputs[64:], spoilt))

    result = search(build, tmp_path, share=0.1)
    assert result.forecast.judged_by == judged_by
    assert "The held-out loss is NaN or Inf in" in " ".join(result.warnings)


def test_without_held_out_data_the_answer_says_so_and_the_longer_warmup_wins(tmp_path):
    result = search(faults.healthy, tmp_path, share=0.1, space={"warmup_steps": [0, 50]})
    assert "There is no held-out data" in " ".join(result.notes)
    assert (result.forecast.judged_by, result.recommended.warmup_steps) == ("training", 50)


def test_held_out_loss_ranks_a_range_of_params(tmp_path):
    space = {
        "lr": [0.1],
        "warmup_steps": 0,
        "params": {"weight_decay": {"low": 1e-3, "high": 0.3}},
    }
    result = search(overfits, tmp_path, space=space, budget={"trials": 12})
    assert result.recommended.params["weight_decay"] > 0.05


def with_norm(trial, *, spread):
    """Its gains differ from each other, as a trained model's do, by next to nothing."""
    model = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 1))
    model[0].weight.data += spread * torch.arange(64)
    data = TensorDataset(inputs.repeat(100, 1), targets.repeat(100, 1))
    return replace(overfits(trial), model=model, optimizer=None, data=data)


def test_a_fine_tune_that_repeats_its_data_is_forecast_lower_than_a_new_model(tmp_path):
    new, tuned = (
        search(partial(with_norm, spread=spread), tmp_path / str(spread), share=0.1)
        for spread in (0, 1e-7)
    )
    assert tuned.forecast.lr_best < new.forecast.lr_best
    spans = [each.forecast.lr_best_high / each.forecast.lr_best_low for each in (new, tuned)]
    assert spans[0] < spans[1]
    assert "repeats its data 5.6 times" in " ".join(tuned.notes)
    assert "repeats its data" not in " ".join(new.notes)
