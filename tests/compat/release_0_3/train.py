"""An ordinary script. With --bad-step, the batch of that step holds a NaN."""

import argparse

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--bad-step", type=int)
args = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, args.steps + 1):
    inputs = torch.randn(32, 4)
    targets = inputs.sum(1, keepdim=True) + torch.randn(32, 1) / 2
    if step == args.bad_step:
        inputs[0, 0] = torch.nan
    loss = (model(inputs) - targets).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"ended at {loss.item():.1f}")
