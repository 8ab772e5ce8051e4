"""The rate that an update uses is the user's times the guard's factor, and is what is reported."""

import inspect

import pytest
import torch
from guard.rewinding_job import Job, decay

import stabsearch as ss


def halved(**options):
    job = Job(**options).train(50, nan=[40, 45])
    assert job.guard.rewinds[-1].lr_factor == 0.5
    return job


def next_rate(job):
    """As the update reads it, after every hook."""
    hook = job.optimizer.register_step_pre_hook(job.note_rate)
    job.train(job.step + 1)
    hook.remove()
    return job.rates[-1]


@pytest.mark.parametrize("rewind", [False, True])
def test_a_guard_that_is_replaced_no_longer_acts(rewind):
    job = halved()
    old, job.guard = job.guard, ss.Guard(job.model, job.optimizer, rewind=rewind)
    job.optimizer.param_groups[0]["lr"] = 0.002
    assert next_rate(job) == 0.002 and len(old.rewinds) == 2


def test_a_guard_that_is_dropped_no_longer_acts():
    job = halved()
    job.guard = ss.Guard()
    assert next_rate(job) == 0.01


def test_a_guard_that_is_still_stepped_beside_a_newer_one_acts_again():
    job = halved()
    other = ss.Guard(job.model, job.optimizer)
    job.train(53, before=lambda _: other.step(0.5))
    assert next_rate(job) == 0.005


@pytest.mark.parametrize("schedule", [None, decay])
def test_a_rate_that_is_multiplied_by_hand_is_lowered_once(schedule):
    job, twin = halved(schedule=schedule), halved(schedule=schedule)
    job.optimizer.param_groups[0]["lr"] *= 0.1
    assert next_rate(job) == pytest.approx(next_rate(twin) / 10)


def test_a_plateau_scheduler_that_the_guard_was_not_given():
    job = halved()
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(job.optimizer, patience=0)
    plateau.step(1.0)
    plateau.step(1.0)
    assert next_rate(job) == pytest.approx(0.0005)


def test_what_the_user_set_since_the_snapshot_stays():
    job = Job(schedule=decay).train(60)
    job.optimizer.param_groups[0]["lr"] *= 0.1
    job.optimizer.param_groups[0]["weight_decay"] = 0.5
    job.train(65, nan=[65])
    assert next_rate(job) == pytest.approx(0.001 * 0.99**65)
    assert job.optimizer.param_groups[0]["weight_decay"] == 0.5


def graph(job):
    """Like a CUDA graph's replay, its update runs no hooks."""
    update = inspect.unwrap(type(job.optimizer).step)
    job.optimizer.step = torch.no_grad()(lambda: update(job.optimizer))
    return job


def test_an_update_without_hooks_is_rewound_and_no_lower_rate_is_claimed():
    job = graph(Job(max_rewinds=3).train(3))
    average = job.optimizer.state[job.model[0].weight]["exp_avg"]
    with pytest.raises(ss.TrainingBroke, match="unchanged rate: its updates run no hooks"):
        job.train(60, nan=[40, 45, 50, 55])
    assert [each.lr_factor for each in job.guard.rewinds] == [1, 1, 1]
    assert job.optimizer.state[job.model[0].weight]["exp_avg"] is average


def test_a_lowered_rate_that_ceases_to_apply_is_given_up():
    guard = graph(halved()).train(55).guard
    assert guard.state_dict()["rewinding"]["lr_factor"] == 1
    assert "no longer lowered" in guard.warnings[-1]


def test_no_lowered_rate_is_recorded_into_a_graph(monkeypatch):
    job = halved()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    job.optimizer.step()
    assert job.rates[-1] == 0.01
