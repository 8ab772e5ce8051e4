import dataclasses

import pytest
import torch
from inline import faults, search
from torch.utils.data import DataLoader

import stabsearch as ss

QUICK = {"budget": {"trials": 3}, "confirm": False}


def fixed_rate(trial):
    model = faults.mlp()
    return faults.workload(model, optimizer=torch.optim.Adam(model.parameters(), lr=1e-3))


def rate_overwritten_by_checkpoint(trial):
    model = faults.mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=trial.lr)
    optimizer.load_state_dict(torch.optim.Adam(model.parameters()).state_dict())
    return faults.workload(model, optimizer=optimizer)


def own_batches_and_schedule(trial):
    model = faults.mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=trial.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, trial.job_steps)
    work = faults.workload(model, optimizer=optimizer, scheduler=scheduler)
    return dataclasses.replace(work, data=None, batches=DataLoader(work.data, 24))


def unread_param(trial, *, width=8):
    return faults.healthy(trial)


one_model = ss.cached(faults.mlp)


def raises(trial):
    return {}["tokenizer"]


@pytest.mark.parametrize(
    ("factory", "space", "message"),
    [
        (fixed_rate, {}, "ignores lr"),
        (rate_overwritten_by_checkpoint, {}, "overwrites the learning rate"),
        (own_batches_and_schedule, {"batch_size": [8, 32]}, "ignores batch_size"),
        (own_batches_and_schedule, {"warmup_steps": [0, 9]}, "ignores warmup_steps"),
        (own_batches_and_schedule, {"warmup_start": 0.1}, "warmup_start has no effect"),
        (unread_param, {"params": {"width": [8, 16]}}, "ignores params.width"),
        (unread_param, {"params": {"widht": [8, 16]}}, "Did you mean 'width'"),
        (lambda trial: faults.workload(one_model()), {}, r"share trained weights \(0.weight\)"),
        (lambda trial: None, {}, "The factory returned NoneType"),
        (raises, {}, r'in raises\n\s+return \{\}\["tokenizer"\](.|\n)*KeyError'),
    ],
)
def test_a_factory_that_would_give_a_false_map_is_refused(tmp_path, factory, space, message):
    with pytest.raises(ss.StabsearchError, match=message) as error:
        search(factory, tmp_path, space=space, **QUICK)
    assert "stabsearch/runners" not in str(error.value)
    assert not (tmp_path / "report.json").exists()


def test_default_axes_that_the_workload_does_not_follow_are_dropped(tmp_path):
    result = search(own_batches_and_schedule, tmp_path, **QUICK)
    assert result.region[["warmup_steps", "batch_size"]].to_numpy().tolist() == [[0, 24]]
    assert any("warmup was not swept" in note for note in result.notes)


def test_warmups_of_0_and_1_are_alike_without_the_factory_being_blamed(tmp_path):
    config = {"space": {"warmup_steps": [0, 1]}, "budget": {"trials": 2}, "confirm": False}
    assert len(search(faults.healthy, tmp_path, **config).region) == 2
