"""An ordinary training script that knows nothing of stabsearch."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--warmup", type=int, default=0)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=600)
args = parser.parse_args()

torch.manual_seed(args.seed)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 8 - 0.6
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
for step in range(1, args.steps + 1):
    optimizer.param_groups[0]["lr"] = args.lr * min(1, step / max(1, args.warmup))
    rows = torch.randint(len(images), (64,))
    loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
