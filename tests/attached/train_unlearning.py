"""A script whose loss says nothing, or that learns nothing. Its first argument says how."""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn


def main(kind, lr=3e-3):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    features = torch.randn(2048, 16)
    labels = (features @ torch.randn(16, 4)).argmax(1)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters(), float(lr))
    for step in range(600):
        rows = torch.randint(2048, (32,))
        x, y = features[rows], labels[rows]
        if kind in ("policy", "silent_policy"):
            with torch.no_grad():
                actions = torch.multinomial(model(x).softmax(1), 1)[:, 0]
            rewards = torch.tensor([float(hit) for hit in (actions == y).tolist()])
            loss = (F.cross_entropy(model(x), actions, reduction="none") * rewards).mean()
            if kind == "policy" and step % 5 == 0:
                print(f"step {step} | best reward 1 | mean reward: {rewards.mean():.3f}")
        elif kind in ("critic", "silent_critic"):  # returns that leap as the policy gets better
            loss = F.cross_entropy(model(x), y) + (5 if step >= 200 else 0)
            if kind == "critic":
                print(f"episodic_return=[{step}.]")
                time.sleep(0.002)
        elif kind == "siamese":
            loss = F.mse_loss(model(x + torch.randn_like(x)), model(x + torch.randn_like(x)))
        elif kind == "one_class":
            loss = F.cross_entropy(model(x)[:, :1], torch.ones(32, 1))
        else:
            loss = F.cross_entropy(model(x), y)
        if kind == "skips" and step >= 20:
            loss = (-loss).log()
        if not loss.isfinite():
            continue
        optimizer.zero_grad()
        loss.backward()
        if kind == "cleared":
            optimizer.zero_grad()
        optimizer.step()


main(*sys.argv[1:])
