"""Least squares by gradient descent, which diverges at high rates."""

import torch

import stabsearch as ss


@ss.cached
def load():
    inputs = torch.randn(20_000, 4)
    targets = inputs.sum(1, keepdim=True) + torch.randn(20_000, 1) / 2
    data = torch.utils.data.TensorDataset(inputs, targets)
    return torch.utils.data.random_split(data, [19_000, 1000])


def build(trial):
    model = torch.nn.Linear(4, 1)
    data, held_out = load()
    return ss.Workload(
        model=model,
        data=data,
        validation=held_out,
        loss=lambda model, batch: (model(batch[0]) - batch[1]).square().sum(1).mean(),
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr, weight_decay=1e-4),
    )
