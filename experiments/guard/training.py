"""Four small jobs, and the loop that trains them. The images need dataset-fashion-mnist."""

import csv
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

sys.path.append(str(Path(__file__).parents[1] / "gate"))
from models import Transformer, stack
from samples import clothes, source_code

STEPS, BATCH_SIZE = 3000, 64
Batch = tuple[Tensor, Tensor]
torch.set_num_threads(1)


@dataclass(kw_only=True)
class Job:
    model: nn.Module
    optimizer: Optimizer
    # Each is given the loop's step. `rate` multiplies the optimizer's own.
    loss: Callable[[int], Tensor]
    rate: Callable[[int], float] = lambda step: 1.0
    held_out: Callable[[], float] = lambda: math.nan


@dataclass(kw_only=True)
class Supervised(Job):
    data: Batch
    criterion: Callable[[Tensor, Tensor], Tensor]
    batch: Callable[[int], Batch] = field(init=False)
    loss: Callable[[int], Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self.batch = lambda step: sample(self.data)
        self.loss = lambda step: self.loss_on(*self.batch(step))

    def loss_on(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.criterion(self.model(inputs), targets)


def sample(data: Batch, size: int = BATCH_SIZE) -> Batch:
    rows = torch.randint(len(data[0]), (size,))
    return data[0][rows], data[1][rows]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def supervised(name: str) -> Supervised:
    train, test = (part.tensors for part in (source_code if name == "transformer" else clothes)())
    criterion = cross_entropy
    if name == "transformer":
        model: nn.Module = Transformer()
    elif name == "autoencoder":
        model, criterion = stack(nn.ReLU, 196, 96, 24, 96, 196), F.mse_loss
        train, test = ((images, images.flatten(1)) for images, _ in (train, test))
    else:
        model = stack(nn.ReLU, 196, 96, 96, 10)
    if name == "mlp_sgd":
        optimizer: Optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2 if name == "transformer" else 2e-3)
    job = Supervised(model=model, optimizer=optimizer, data=train, criterion=criterion)
    job.held_out = torch.no_grad()(lambda: criterion(model(test[0]), test[1]).item())
    return job


MODELS = ("mlp_sgd", "mlp_adam", "autoencoder", "transformer")


def train(job: Job, after_step: Callable[[Tensor], object], steps: int = STEPS) -> list[float]:
    """The rate is set by hand at each step, as nanoGPT sets it."""
    losses, rates = [], [group["lr"] for group in job.optimizer.param_groups]
    for step in range(1, steps + 1):
        for group, rate in zip(job.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * job.rate(step)
        loss = job.loss(step)
        job.optimizer.zero_grad()
        loss.backward()
        job.optimizer.step()
        losses.append(loss.item())
        after_step(loss)
    return losses


def write_rows(path: Path, rows: list[dict]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
