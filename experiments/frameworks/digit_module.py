"""Classify handwritten digits with Lightning. Three lines make it sweepable.

From the repository's root:

    stabsearch run configs/lightning.yaml          # sweep
    python -m experiments.frameworks.digit_module  # train
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import stabsearch as ss  # added
from experiments.workloads.corpora import digits


class DigitReader(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(256, 48),
            nn.ReLU(),
            nn.Linear(48, 10),
        )

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        images, labels = batch
        logits = self.layers(images)
        self.log("accuracy", (logits.argmax(1) == labels).float().mean())
        return F.cross_entropy(logits, labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


class Digits(L.LightningDataModule):
    def train_dataloader(self) -> DataLoader:
        return DataLoader(digits(), batch_size=32, shuffle=True)


def make_trainer() -> L.Trainer:
    return L.Trainer(max_steps=1000, gradient_clip_val=1.0, devices=1, default_root_dir="runs")


def build(trial: ss.TrialContext) -> ss.Workload:  # added
    return ss.from_lightning(DigitReader(), trial, Digits(), trainer=make_trainer())  # added


if __name__ == "__main__":
    make_trainer().fit(DigitReader(), Digits())
