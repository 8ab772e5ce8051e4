"""The benchmark's workloads, each with its space and the loss of a constant guess."""

import importlib
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "workloads"))

# Entropy of single characters in the language reference, in nats.
UNIGRAM_LOSS = 3.27
# The least CTC loss of one distribution used at all five frames.
CONSTANT_CTC_LOSS = 2.66
RATES_PER_DECADE = 6


@dataclass(frozen=True)
class Problem:
    name: str
    factory: str
    constant_loss: float
    lowest_lr: float
    optimizer: str
    held_out: bool = False
    warmups: tuple[int, ...] = (0, 5, 15, 40)
    precisions: tuple[str, ...] = ("fp32", "bf16-mixed")
    batch_sizes: tuple[int, ...] = (8, 32, 128)
    steps: int = 100
    decades: int = 5

    @property
    def build(self) -> Callable:
        module, function = self.factory.split(":")
        return getattr(importlib.import_module(module), function)

    @property
    def cells(self) -> list[tuple[int, str, int]]:
        return list(itertools.product(self.warmups, self.precisions, self.batch_sizes))

    @property
    def rates(self) -> np.ndarray:
        rungs = np.arange(self.decades * RATES_PER_DECADE + 1)
        return self.lowest_lr * 10 ** (rungs / RATES_PER_DECADE)

    @property
    def space(self) -> dict:
        return {
            "lr": {"low": float(self.rates[0]), "high": float(self.rates[-1])},
            "warmup_steps": list(self.warmups),
            "precision": list(self.precisions),
            "batch_size": list(self.batch_sizes),
        }


def settings_of(cell: tuple[int, str, int], lr: float) -> dict:
    return dict(zip(("warmup_steps", "precision", "batch_size"), cell, strict=True), lr=float(lr))


PROBLEMS = {
    problem.name: problem
    for problem in [
        Problem("ctc", "stabsearch.demo.reader:build", CONSTANT_CTC_LOSS, 1e-4, "SGD"),
        Problem("mlp", "classifiers:mlp", math.log(10), 1e-4, "SGD"),
        Problem(
            "transformer",
            "language_models:transformer",
            UNIGRAM_LOSS,
            1e-5,
            "AdamW",
            batch_sizes=(8, 32),
        ),
        Problem(
            "minilm",
            "minilm:build",
            math.log(4),
            1e-6,
            "AdamW",
            warmups=(0, 20),
            precisions=("fp32",),
            batch_sizes=(4, 8),
            steps=60,
        ),
        Problem("convnet", "classifiers:convnet", math.log(10), 1e-5, "Adam", held_out=True),
        Problem(
            "lstm",
            "language_models:lstm",
            UNIGRAM_LOSS,
            1e-3,
            "SGD",
            held_out=True,
            batch_sizes=(8, 32),
        ),
    ]
}
