"""A small job to guard, and ways to spoil it."""

import pytest
import torch
from torch import nn

import stabsearch as ss


def make(optimizer=torch.optim.AdamW, lr=0.01, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))
    return model, optimizer(model.parameters(), lr=lr)


def train(model, optimizer, guard, steps=10, spoil=lambda step, loss: loss, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(1, steps + 1):
        inputs = torch.randn(8, 4)
        loss = spoil(step, nn.functional.cross_entropy(model(inputs), (inputs[:, 0] > 0).long()))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        guard.step(loss)


def broke(*arguments, **options):
    with pytest.raises(ss.TrainingBroke) as caught:
        train(*arguments, **options)
    return caught.value


def bad_gradient(loss):
    return loss + (loss - loss.detach()).sqrt()


def at(bad_step, change):
    return lambda step, loss: change(loss) if step == bad_step else loss
