"""A tiny workload that signs a register each time that a trial starts."""

import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import stabsearch as ss


@ss.cached
def load() -> TensorDataset:
    inputs = torch.randn(256, 8)
    return TensorDataset(inputs, inputs @ torch.randn(8, 1) + 0.1 * torch.randn(256, 1))


def build(trial: ss.TrialContext, *, scale: float = 1.0) -> ss.Workload:
    if register := os.environ.get("TRIAL_REGISTER"):
        with Path(register).open("a") as file:
            file.write(f"{os.getpid()} {trial.seed} {trial.lr!r}\n")
    model = torch.nn.Linear(8, 1)
    return ss.Workload(
        model=model,
        data=load(),
        loss=lambda model, batch: scale * F.mse_loss(model(batch[0]), batch[1]),
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr),
    )
