"""Record each family's losses in a plain loop: python experiments/scale/ground_truth.py [NAME...]

It adds to the runs that truth/ holds, at the target and at the largest small size.
"""

import math
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from families import FAMILIES, JOB_STEPS, WARMUP_STEPS

# isort: split
from plain_job import Run
from truth import Truth

FOLDER = Path(__file__).with_name("truth")


class Sized:
    """One size of a family, as the plain loop takes it."""

    pretrained = False

    def __init__(self, name: str, size: int) -> None:
        family = FAMILIES[name]
        self._build, self.data = partial(family, size=size), family.job.data
        self.batch_size, self.constant_loss = family.job.batch_size, family.job.constant_loss

    def __call__(self, trial: object) -> object:
        return self._build(trial)

    def launch(self, lr: float, seed: int) -> float:
        return Run(self, lr, seed, JOB_STEPS, WARMUP_STEPS).train_to(JOB_STEPS).held_out_loss()


class SizedTruth(Truth):
    def __init__(self, name: str, size: int) -> None:
        self.job, self._path = Sized(name, size), FOLDER / f"{name}_{size}.csv"
        self.rows = pd.read_csv(self._path).to_dict("records") if self._path.exists() else []

    def run(self, runs: list[tuple[float, int]]) -> list[dict]:
        return [{"lr": lr, "seed": s, "held_out_loss": self.job.launch(lr, s)} for lr, s in runs]


def record(name: str, size: int, *, to_the_limit: bool) -> None:
    """An octave at a time, until the best rate has two worse ones on each side."""
    truth = SizedTruth(name, size)
    truth.record({-6 if FAMILIES[name].job.optimizer == "SGD" else -8: 1})
    while True:
        rates, best = truth.by_rate, truth.by_rate.loss.idxmin()
        wanted = {best + octaves for octaves in (-2, -1, 1, 2)}
        if to_the_limit and not rates.failed.iloc[-2:].all():
            wanted.add(math.floor(rates.index[-1]) + 1)
        if not (new := wanted - set(rates.index)):
            break
        truth.record(dict.fromkeys(new, 1))
    truth.record(dict.fromkeys([best - 1, best, best + 1], 3 if to_the_limit else 2))
    if to_the_limit:
        limit = np.round(truth.limit - 0.5) + 0.5
        truth.record({limit - 0.5: 2, limit: 2, limit + 0.5: 2})


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    FOLDER.mkdir(exist_ok=True)
    for each in sys.argv[1:] or FAMILIES:
        record(each, FAMILIES[each].target, to_the_limit=True)
        record(each, FAMILIES[each].sizes[-1], to_the_limit=False)
