"""Two digit classifiers: an MLP under SGD and a convolutional net under Adam."""

import torch
import torch.nn.functional as F
from corpora import digits
from torch import nn

import stabsearch as ss


def cross_entropy(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def mlp(trial: ss.TrialContext) -> ss.Workload:
    model = nn.Sequential(
        nn.Flatten(),
        *(layer for size in (64, 96, 96) for layer in (nn.Linear(size, 96), nn.GELU())),
        nn.Linear(96, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr, momentum=0.9)
    return ss.Workload(model=model, data=digits(), loss=cross_entropy, optimizer=optimizer)


def convnet(trial: ss.TrialContext) -> ss.Workload:
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=trial.lr)
    return ss.Workload(model=model, data=digits(), loss=cross_entropy, optimizer=optimizer)
