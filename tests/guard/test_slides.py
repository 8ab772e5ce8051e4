"""Rises of the loss, judged by what they did to the model."""

import io

import pytest
import torch
from torch import nn

import stabsearch as ss

AT = 400


class Job:
    """A regression whose loss falls from about 1 to 0.05, and which is changed from step `AT`."""

    def __init__(self, change, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.guard = ss.Guard(self.model, self.optimizer, **options)
        self.truth = torch.randn(8, 4) / 8**0.5
        self.change = change
        self.step = 0
        self.signal = 1.0
        self.noise = 0.2

    def train(self, until):
        while self.step < until:
            self.step += 1
            self.change(self)
            loss = self.loss()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.guard.step(loss)
        return self

    def loss(self):
        inputs = torch.randn(128, 8)
        targets = self.signal * inputs @ self.truth + self.noise * torch.randn(128, 4)
        return nn.functional.mse_loss(self.model(inputs), targets)

    def ramp(self, steps):
        return min(1.0, max(0, self.step - AT) / steps)


def data_gets_noisier(job):
    job.noise = 0.2 + 0.2 * job.ramp(300)


def targets_fade(job, steps=600):
    job.signal = 1 - job.ramp(steps)
    job.noise = 0.2 + 0.6 * job.ramp(steps)


def rate_climbs(job):
    """Decay stands in for the harm of a high rate, which is chaotic. It follows the rate in use."""
    job.optimizer.param_groups[0]["lr"] = 0.1 + 0.3 * job.ramp(900)
    if job.step == 1:

        def decay(optimizer, *_):
            group = optimizer.param_groups[0]
            group["weight_decay"] = 3 * max(0.0, group["lr"] - 0.11) ** 1.5

        job.optimizer.register_step_pre_hook(decay)


def test_harder_data_under_a_sound_model_is_not_warned_of():
    job = Job(data_gets_noisier).train(1200)
    assert job.loss() > 0.12 and job.guard.warnings == []


def test_a_model_that_cannot_be_read_is_warned_of_by_its_loss(monkeypatch):
    monkeypatch.setattr("stabsearch.guard.model_monitor.anything_is_compiled", lambda: True)
    assert "has not come back" in Job(data_gets_noisier).train(1200).guard.warnings[0]


def test_a_rise_that_costs_much_of_the_progress_is_warned_of():
    def data_gets_much_noisier(job):
        job.noise = 0.2 + 0.6 * job.ramp(300)

    assert "has not come back" in Job(data_gets_much_noisier).train(1200).guard.warnings[0]


def test_a_small_jump_that_is_never_learnt_is_warned_of():
    def noise_jumps(job):
        job.noise = 0.4 if job.step > AT else 0.2

    assert "has not come back" in Job(noise_jumps).train(900).guard.warnings[0]


def test_a_small_rise_is_warned_of_if_the_rate_climbed():
    assert "the learning rate climbed from 0.1" in Job(rate_climbs).train(900).guard.warnings[0]


@pytest.mark.parametrize("steps", [600, 3000])
def test_a_slide_to_a_constant_guess_is_stopped_and_dated(steps):
    job = Job(lambda job: targets_fade(job, steps))
    with pytest.raises(ss.TrainingBroke, match="sliding to a constant guess") as caught:
        job.train(AT + steps + 400)
    assert AT - 20 < caught.value.first_bad_step < AT + steps / 4


@pytest.mark.slow
def test_a_slide_that_the_rate_caused_is_rewound_and_the_rate_is_held():
    job = Job(rate_climbs, rewind=True).train(1800)
    (rewind,) = job.guard.rewinds
    assert "learning rate climbed" in rewind.reason and rewind.to_step < rewind.first_bad_step
    assert rewind.lr_factor == 1 and 0.1 <= rewind.lr_cap < 0.2 and job.loss() < 0.1


@pytest.mark.slow
def test_a_long_slide_keeps_a_snapshot_from_before_it():
    job = Job(lambda job: targets_fade(job, 3000), rewind=True)
    while not job.guard.rewinds and job.step < 4000:
        job.train(job.step + 1)
    assert 0 < job.guard.rewinds[0].to_step < job.guard.rewinds[0].first_bad_step < AT + 750


def test_a_stage_that_was_learnt_does_not_date_a_later_slide():
    def stage_then_slide(job):
        if AT < job.step <= 1500:
            job.signal = 0.6
            job.noise = 0.5 if job.step < 1100 else 0.4
        elif job.step > 1500:
            share = min(1.0, (job.step - 1500) / 400)
            job.signal = 0.6 * (1 - share)
            job.noise = 0.4 + 0.4 * share

    with pytest.raises(ss.TrainingBroke, match="constant guess") as caught:
        Job(stage_then_slide).train(2500)
    assert caught.value.first_bad_step > 1480


def test_a_job_that_is_resumed_during_a_slide_remembers_the_sound_model():
    job, checkpoint = Job(targets_fade).train(900), io.BytesIO()
    torch.save(job.guard.state_dict(), checkpoint)
    saved = torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True)
    job.guard = ss.Guard(job.model, job.optimizer)
    job.guard.load_state_dict(saved)
    assert job.guard.state_dict() == saved
    with pytest.raises(ss.TrainingBroke, match="constant guess"):
        job.train(1400)
    assert len(job.guard.warnings) == 1
