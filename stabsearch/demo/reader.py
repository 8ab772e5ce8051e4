"""The demo's workload: a CTC recogniser that reads strings of three handwritten digits.

digits.npz holds the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0), as scikit-learn ships it.
"""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import stabsearch as ss

DIGITS_PER_LINE = 3
BLANK = 10
WIDTH = 48
# In the long job, one image in this many is held out, and this much noise is added to each line.
HELD_OUT, NOISE = 6, 1.0


@ss.cached
def _digits() -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(Path(__file__).with_name("digits.npz")) as archive:
        images = torch.tensor(archive["images"], dtype=torch.float32)
        labels = torch.tensor(archive["labels"], dtype=torch.long)
    return (images - images.mean()) / images.std(), labels


def _lines(images: torch.Tensor, labels: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Lines of 8 x 24 pixels, and the digits that each shows."""
    picks = torch.randint(len(images), (count, DIGITS_PER_LINE))
    return [torch.cat(images[picks].unbind(1), dim=2), labels[picks]]


@ss.cached
def handwritten_lines() -> TensorDataset:
    return TensorDataset(*_lines(*_digits(), 4096))


def _smudged_lines(images: torch.Tensor, labels: torch.Tensor, count: int) -> list[torch.Tensor]:
    lines, digits = _lines(images, labels, count)
    return [lines + NOISE * torch.randn_like(lines), digits]


@ss.cached
def _held_out_lines() -> TensorDataset:
    images, labels = _digits()
    return TensorDataset(*_smudged_lines(images[::HELD_OUT], labels[::HELD_OUT], 4096))


class Reader(nn.Module):
    """Slides a window along the line, and scores the digits and a blank at each stop.

    The residual blocks have no normalisation, so the first steps are sharp: it needs a warmup.
    """

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(64, WIDTH)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        for layer in (self.embed, *self.blocks):
            nn.init.kaiming_normal_(layer.get_parameter("weight"))
        self.scores = nn.Linear(WIDTH, BLANK + 1)

    def forward(self, lines: torch.Tensor) -> torch.Tensor:
        frames = self.embed(lines.unfold(2, size=8, step=4).transpose(1, 2).flatten(2))
        for block in self.blocks:
            frames = frames + block(frames.relu())
        scores: torch.Tensor = self.scores(frames)
        return scores


def ctc(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    lines, digits = batch
    log_probs = model(lines).float().log_softmax(-1).transpose(0, 1)
    frames, size = log_probs.shape[:2]
    lengths = torch.full((size,), frames), torch.full((size,), DIGITS_PER_LINE)
    return F.ctc_loss(log_probs, digits, *lengths, blank=BLANK)


def build(trial: ss.TrialContext) -> ss.Workload:
    model = Reader()
    return ss.Workload(
        model=model,
        data=handwritten_lines(),
        loss=ctc,
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr, momentum=0.5),
    )


def long_job(trial: ss.TrialContext) -> ss.Workload:
    """The same model on noisy lines that never repeat, which keep it learning for longer."""
    images, labels = _digits()
    kept = torch.arange(len(images)) % HELD_OUT > 0
    known = images[kept], labels[kept]
    return replace(
        build(trial),
        data=None,
        batches=lambda: (_smudged_lines(*known, trial.batch_size) for _ in itertools.count()),
        validation=_held_out_lines(),
    )
