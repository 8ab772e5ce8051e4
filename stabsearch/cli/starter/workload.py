"""A starter workload. Replace the data, the model and the loss with your own."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import stabsearch as ss


@ss.cached  # runs once per worker: load data and pretrained weights here
def load_data() -> TensorDataset:
    inputs = torch.randn(4096, 16)
    labels = (inputs @ torch.randn(16, 4)).argmax(dim=1)
    return TensorDataset(inputs, labels)


def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def build(trial: ss.TrialContext) -> ss.Workload:
    """Called once per trial, after seeding. Make a new model each time."""
    model = nn.Sequential(
        nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)
    )
    return ss.Workload(
        model=model,
        data=load_data(),
        loss=loss,
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr, momentum=0.9),
    )
