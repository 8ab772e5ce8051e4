"""A small job under the rewinding guard."""

import io
import json
import math

import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import stabsearch as ss


class Job:
    """Its batches depend on the step alone, so that a restart sees the same ones."""

    def __init__(self, optimizer=torch.optim.AdamW, schedule=None, scaled=False, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2)
        )
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)
        self.scheduler = schedule and schedule(self.optimizer)
        self.scaler = torch.amp.GradScaler("cpu", enabled=scaled, growth_interval=7)
        options = {"rewind": True, "scheduler": self.scheduler, "scaler": self.scaler} | options
        self.guard = ss.Guard(self.model, self.optimizer, **options)
        self.step, self.rates = 0, []
        self.optimizer.register_step_pre_hook(self.note_rate)

    def note_rate(self, optimizer, *_):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def loss(self, scale=1.0):
        inputs = torch.randn(32, 4, generator=torch.Generator().manual_seed(self.step))
        labels = (inputs[:, 0] + inputs[:, 1].flip(0) / 3 > 0).long()
        return nn.functional.cross_entropy(self.model(inputs * scale), labels)

    def train(self, until, nan=(), loud=(), nan_gradient=(), before=id):
        while self.step < until:
            self.step += 1
            before(self)
            loss = self.loss(math.nan if self.step in nan else 1.0)
            loss = loss * (1e4 if self.step in loud else 1)
            if self.step in nan_gradient:
                loss = loss + (loss - loss.detach()).sqrt()
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            if self.scheduler:
                self.scheduler.step()
            self.guard.step(loss)
        return self

    def parts(self):
        parts = (self.model, self.optimizer, self.scheduler, self.scaler, self.guard)
        return [part for part in parts if part]

    def state(self):
        """Without the guard's, as text that compares exactly."""
        states = [part.state_dict() for part in self.parts()[:-1]]
        return json.dumps(states, default=torch.Tensor.tolist)

    def restarted(self, **options):
        checkpoint = io.BytesIO()
        torch.save([part.state_dict() for part in self.parts()], checkpoint)
        again = Job(**options)
        saved = torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True)
        for part, state in zip(again.parts(), saved, strict=True):
            part.load_state_dict(state)
        again.step = self.step
        return again


def decay(optimizer):
    return schedulers.ExponentialLR(optimizer, 0.99)


def kill_at_100(job):
    if job.step == 100:
        job.model[1].bias.data.fill_(-50)
