"""Least squares by gradient descent, which diverges at high rates."""

import torch

import stabsearch as ss


@ss.cached
def load():
    inputs = torch.randn(256, 4)
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))


def build(trial, *, scale=1):
    model = torch.nn.Linear(4, 1)
    return ss.Workload(
        model=model,
        data=load(),
        loss=lambda model, batch: scale * (model(batch[0]) - batch[1]).square().mean(),
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr),
    )
