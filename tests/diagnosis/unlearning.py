"""Small jobs that stay finite and do not learn, and sound ones that look like them."""

import copy
import functools
import itertools
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import TensorDataset

import stabsearch as ss

_DIGITS = np.load(Path(ss.__file__).parent / "demo" / "digits.npz")
PIXELS = torch.tensor(_DIGITS["images"][:1792]).flatten(1) / 16
LABELS = torch.tensor(_DIGITS["labels"][:1792]).long()


def mlp(*sizes):
    layers = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def job(trial, model, loss=classify, optimizer=None, **more):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), trial.lr)
    data = TensorDataset(PIXELS, LABELS)
    return ss.Workload(model=model, data=data, loss=loss, optimizer=optimizer, **more)


@functools.cache
def _trained(steps):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = mlp(64, 64, 64, 10)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        classify(model, (PIXELS, LABELS)).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model


def pretrained(steps=40):
    return copy.deepcopy(_trained(steps))


def grpo(trial, *, cured=False):
    """From a policy that is part of the way there. Its loss is 0 by construction."""

    def loss(policy, batch):
        scores = policy(batch[0]).log_softmax(1)
        picks = torch.multinomial(scores.detach().exp(), 8, replacement=True)
        reward = (picks == batch[1][:, None]).float()
        advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
        own = scores.gather(1, picks)
        return {"loss": -((own - own.detach()).exp() * advantage).mean(), "reward": reward.mean()}

    policy = pretrained()
    optimizer = torch.optim.AdamW(policy.parameters(), trial.lr / (50 if cured else 1))
    return job(trial, policy, loss, optimizer, max_grad_norm=1.0)


def reinforce(trial, *, gives="reward", sign=1, trained_for=0):
    """With no baseline, its loss falls to 0 whether the policy gets good or gets stuck."""

    def loss(policy, batch):
        choice = torch.distributions.Categorical(logits=policy(batch[0]))
        action = choice.sample()
        reward = (action == batch[1]).float()
        value = -sign * (choice.log_prob(action) * reward).mean()
        return {"loss": value, "mean_reward": reward.mean()} if gives == "reward" else value

    def error_rate(policy, batch):
        return 1 - policy(batch[0]).softmax(1).gather(1, batch[1][:, None]).mean()

    held_out = {"validation": TensorDataset(PIXELS[:256], LABELS[:256]), "evaluate": error_rate}
    policy = pretrained(trained_for) if trained_for else mlp(64, 64, 10)
    return job(trial, policy, loss, **held_out if gives == "evaluate" else {})


def clip_at_zero(trial, *, cured=False):
    work = job(trial, mlp(64, 32, 10))

    def clip(*_):
        nn.utils.clip_grad_norm_(work.model.parameters(), 1.0 if cured else 0.0)

    work.optimizer.register_step_pre_hook(clip)
    return work


def undone_updates(trial):
    work = job(trial, mlp(64, 32, 10))
    start = copy.deepcopy(work.model.state_dict())
    work.optimizer.register_step_post_hook(lambda *_: work.model.load_state_dict(start))
    return work


def resumed_past_the_end(trial, *, cured=False, floor=0.0):
    """`floor` is the rate at which the schedule ends."""
    work, done = job(trial, pretrained()), 0 if cured else 40_000
    work.scheduler = LambdaLR(
        work.optimizer, lambda step: max(floor / trial.lr, 1 - (done + step) / trial.job_steps)
    )
    return work


def top1_router(trial, *, cured=False):
    """The chosen expert's weight is divided by itself."""
    model = nn.ModuleDict({"router": nn.Linear(64, 4), "experts": nn.Linear(64, 4 * 10)})

    def loss(model, batch):
        odds = model["router"](batch[0]).softmax(1)
        weight, chosen = odds.topk(1)
        if not cured:
            weight = weight / weight.sum(1, keepdim=True)
        route = F.one_hot(chosen[:, 0], 4).float()
        outputs = (route[:, :, None] * model["experts"](batch[0]).view(-1, 4, 10)).sum(1)
        balance = (route.mean(0) * odds.mean(0)).sum()
        return F.cross_entropy(weight * outputs, batch[1]) + 0.04 * balance

    return job(trial, model, loss)


def two_towers(trial, *, cured=False):
    """At too high a rate, the learned scale sinks and the loss settles at log(batch size)."""
    model = nn.ModuleDict({side: mlp(32, 64, 64, 64, 16) for side in ("left", "right")})
    model.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def loss(model, batch):
        left = F.normalize(model["left"](batch[0][:, 0::2]))
        right = F.normalize(model["right"](batch[0][:, 1::2]))
        logits, match = left @ right.T * model.log_scale.exp(), torch.arange(len(left))
        return (F.cross_entropy(logits, match) + F.cross_entropy(logits.T, match)) / 2

    lr = trial.lr / (50 if cured else 1)
    return job(trial, model, loss, torch.optim.AdamW(model.parameters(), lr, weight_decay=0.1))


def softmax_of_one(trial):
    def loss(model, batch):
        return F.mse_loss(model(batch[0]).softmax(1), batch[1][:, None].float())

    return job(trial, mlp(64, 32, 1), loss)


def its_own_teacher(trial):
    def loss(model, batch):
        logits = model(batch[0])
        return F.kl_div(logits.log_softmax(1), logits.detach().softmax(1), reduction="batchmean")

    return job(trial, mlp(64, 32, 10), loss)


def siamese(trial, *, cured=False):
    """With no stop-gradient, one constant embedding has the lowest loss."""
    layers = [nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 16)]
    encoder = nn.Sequential(*layers, nn.BatchNorm1d(16, affine=False) if cured else nn.Identity())

    def loss(model, batch):
        one, other = (encoder(batch[0] + 0.3 * torch.randn_like(batch[0])) for _ in range(2))
        return -F.cosine_similarity(model[1](one), other.detach() if cured else other).mean()

    return job(trial, nn.ModuleList([encoder, mlp(16, 32, 16)]), loss)


def norm_of_one_feature(trial):
    return job(trial, nn.Sequential(nn.Linear(64, 1), nn.LayerNorm(1), nn.Linear(1, 10)))


def far_targets(trial):
    """Sound, but its first steps only carry its output up to the targets' mean."""

    def loss(model, batch):
        return F.mse_loss(model(batch[0]), 30 + batch[1][:, None] / 3)

    return job(trial, mlp(64, 32, 1), loss)
