"""A small classifier that resumes from a checkpoint, with a switch for each way to break it."""

import copy
import functools
import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn

import stabsearch as ss

RATE, BATCH, BAD_STEP = 3e-3, 32, 100


@functools.cache
def samples():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4096, 16, generator=generator)
    scores = inputs @ torch.randn(16, 4, generator=generator)
    return inputs, (scores + torch.randn(4096, 4, generator=generator)).argmax(1)


def batch_at(step, fault=""):
    inputs, labels = samples()
    rows = torch.randint(3584, (BATCH,), generator=torch.Generator().manual_seed(step + 1000))
    inputs, labels = inputs[rows], labels[rows]
    nan_steps = {"nan": (BAD_STEP, 3 * BAD_STEP), "harder, nan": (3 * BAD_STEP,)}.get(fault, ())
    if step in nan_steps or (fault == "nan for good" and step >= BAD_STEP):
        inputs[3, 2] = math.nan
    if fault == "raises" and step == BAD_STEP:
        labels[0] = 99
    if fault == "labels" and BAD_STEP <= step < BAD_STEP + 45:
        labels = (labels + 1) % 4
    if fault.startswith("harder") and step >= BAD_STEP:
        labels = torch.where(torch.arange(BATCH) % 2 == 0, labels, rows % 4)
    return inputs, labels


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def network():
    layers = [nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(32, 4))


@functools.cache
def checkpoint():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = network()
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    for step in range(-300, 0):
        optimizer.zero_grad()
        classify(model, batch_at(step)).backward()
        optimizer.step()
    return model.state_dict(), optimizer.state_dict()


def restored(fault=""):
    weights, state = copy.deepcopy(checkpoint())
    model = network()
    model.load_state_dict(weights)
    if fault == "dead":
        model[3].bias.data -= 100
    optimizer = torch.optim.Adam(model.parameters())
    for moments in state["state"].values() if fault == "state" else ():
        moments["exp_avg"] *= 1e5
    optimizer.load_state_dict(state)  # which overwrites the rate
    return model, optimizer


def build(trial, *, fault=""):
    model, optimizer = restored(fault)
    leap = 1000 if fault == "leap" else 1
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: leap if n >= BAD_STEP else 1)
    return ss.Workload(
        model=model,
        batches=lambda: (batch_at(step, fault) for step in itertools.count(1)),
        loss=classify,
        optimizer=optimizer,
        scheduler=scheduler,
    )


def held_out_loss(model):
    inputs, labels = samples()
    with torch.no_grad():
        return float(classify(model.eval(), (inputs[3584:], labels[3584:])))
