"""Least squares by gradient descent, which diverges at high rates."""

import torch

import stabsearch as ss


@ss.cached
def load():
    inputs = torch.randn(20_000, 4)
    targets = inputs.sum(1, keepdim=True) + torch.randn(20_000, 1) / 2
    data = torch.utils.data.TensorDataset(inputs, targets)
    return torch.utils.data.random_split(data, [19_000, 1000])


def build(trial, *, width=1, weight_decay=0.0):
    assert (trial.rank, trial.world_size) == (0, 1)
    model = torch.nn.Linear(4, width)
    data, held_out = load()
    return ss.Workload(
        model=model,
        data=data,
        validation=held_out,
        loss=lambda model, batch: (model(batch[0]) - batch[1]).square().sum(1).mean(),
        evaluate=lambda model, batch: (model(batch[0]) - batch[1]).abs().mean(),
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr, weight_decay=weight_decay),
    )
