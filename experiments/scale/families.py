"""Families of models, each with three small sizes and a target four times the largest."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

import stabsearch as ss

sys.path.append(str(Path(__file__).parents[1] / "gate"))
import models
import samples
from factory import Job

JOB_STEPS, WARMUP_STEPS, BASE_WIDTH = 2000, 40, 32


def mlp(width: int) -> nn.Module:
    return models.stack(nn.ReLU, 196, width, width, width, 10)


class MupReadout(nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return super().forward(inputs * BASE_WIDTH / self.in_features)


def mup_mlp(width: int) -> nn.Module:
    model = mlp(width)
    model[-1] = MupReadout(width, 10)
    nn.init.zeros_(model[-1].weight)
    return model


class Residual(nn.Module):
    def __init__(self, depth: int, width: int = 48) -> None:
        super().__init__()
        self.first, self.last = models.stack(nn.ReLU, 196, width), nn.Linear(width, 10)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.first(images)
        for block in self.blocks:
            x = x + block(x.relu())
        return self.last(x)


def convnet(channels: int) -> nn.Module:
    first, second = nn.Conv2d(1, channels, 4, stride=2), nn.Conv2d(channels, channels, 2, stride=2)
    head = models.stack(nn.ReLU, 9 * channels, 2 * channels, 10)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), head)


@dataclass(frozen=True)
class Family:
    model: Callable[[int], nn.Module]
    job: Job
    sizes: tuple[int, int, int]
    mup: bool = False

    @property
    def target(self) -> int:
        return 4 * self.sizes[-1]

    def __call__(self, trial: ss.TrialContext, *, size: int) -> ss.Workload:
        work = replace(self.job, model=lambda: self.model(size))(trial)
        if not self.mup:
            return work
        # Under muP with Adam, the hidden matrices' rate falls as 1 / width.
        hidden = [layer.weight for layer in work.model[3:-1:2]]
        rest = [each for each in work.model.parameters() if all(each is not h for h in hidden)]
        groups = [{"params": rest}, {"params": hidden, "lr": trial.lr * BASE_WIDTH / size}]
        optimizer = torch.optim.Adam(groups, lr=trial.lr, fused=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, work.scheduler.lr_lambdas[0])
        return replace(work, optimizer=optimizer, scheduler=scheduler)


def _images(optimizer: str, decay: str, *, held_out: bool = False) -> Job:
    return Job(None, samples.clothes, models.classify, optimizer, decay, held_out=held_out)


def _text(optimizer: str, decay: str, *, held_out: bool = False) -> Job:
    return Job(None, samples.source_code, models.each_character, optimizer, decay, 16, held_out)


FAMILIES = {
    "mlp": Family(mlp, _images("Adam", "cosine"), (16, 32, 64)),
    "mup": Family(mup_mlp, _images("Adam", "cosine"), (16, 32, 64), mup=True),
    "depth": Family(Residual, _images("SGD", "cosine"), (1, 2, 4)),
    "transformer": Family(models.Transformer, _text("AdamW", "cosine"), (8, 16, 32)),
    "post_norm": Family(
        lambda width: models.LanguageModel(2, width),
        replace(_text("AdamW", "cosine"), batch_size=8),
        (8, 16, 32),
    ),
    "convnet": Family(convnet, _images("Adam", "linear", held_out=True), (4, 8, 16)),
    "rnn": Family(models.Recurrent, _text("Adam", "constant", held_out=True), (8, 16, 32)),
}
