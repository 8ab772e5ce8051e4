"""Record each job's best rate and limit: python experiments/gate/truth.py [JOB...]

It adds to the runs that truth/ holds. By default it records the jobs that have none.
"""

import math
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from factory import SHORT_JOB_STEPS
from jobs import JOBS
from models import classify
from side_by_side import side_by_side

FOLDER = Path(__file__).with_name("truth")
FIRST_SEED = 10**6
# A run that ends within this share of the way from a constant guess to the best loss is dead.
DEAD_SHARE = 0.1
# From trained weights, half is enough: a frozen head keeps a collapsed LoRA below a constant guess.
PRETRAINED_DEAD_SHARE = 0.5
# The final loss is the mean at these shares of the job, since a constant rate leaves it noisy.
READINGS = (0.9925, 0.995, 0.9975, 1.0)


class Truth:
    """Rates are in octaves."""

    def __init__(self, name: str) -> None:
        self.job, self._path = JOBS[name], FOLDER / f"{name}.csv"
        self.rows = pd.read_csv(self._path).to_dict("records") if self._path.exists() else []

    def record(self, seeds_by_octave: dict[float, int]) -> None:
        rates = {float(f"{2**octave:.4g}"): seeds for octave, seeds in seeds_by_octave.items()}
        runs = [
            (lr, FIRST_SEED + 100 * round(2 * math.log2(lr)) + seed)
            for lr, seeds in rates.items()
            for seed in range(sum(row["lr"] == lr for row in self.rows), seeds)
        ]
        if runs:
            self.rows += self.run(runs)
            table = pd.DataFrame(self.rows).sort_values(["lr", "seed"])
            table.to_csv(self._path, index=False, float_format="%.5g")

    def run(self, runs: list[tuple[float, int]]) -> list[dict]:
        steps = self.job.job_steps
        curves, readings = side_by_side(self.job, runs, {round(at * steps) for at in READINGS})
        return [
            {
                "lr": lr,
                "seed": seed,
                "held_out_loss": losses.mean().item(),
                "curve": " ".join(f"{part.mean():.3g}" for part in curve.tensor_split(20)),
            }
            for (lr, seed), curve, losses in zip(runs, curves, readings, strict=True)
        ]

    def is_dead(self, loss: float) -> bool:
        constant, best = self.job.constant_loss, np.nanmin([r["held_out_loss"] for r in self.rows])
        share = PRETRAINED_DEAD_SHARE if self.job.pretrained else DEAD_SHARE
        return not loss < constant - share * (constant - best)

    @property
    def by_rate(self) -> pd.DataFrame:
        """The share of runs that failed, and the mean loss with a constant guess's for those."""
        runs = pd.DataFrame(self.rows)
        runs["failed"] = runs.held_out_loss.map(self.is_dead)
        runs["loss"] = runs.held_out_loss.mask(runs.failed, self.job.constant_loss)
        return runs.groupby(np.round(2 * np.log2(runs.lr)) / 2)[["failed", "loss"]].mean()

    @property
    def best(self) -> float:
        """The vertex of a parabola through the lowest loss and its neighbours."""
        losses = self.by_rate.loss
        near = losses[np.abs(losses.index - losses.idxmin()) <= 1]
        curve, slope, _ = np.polyfit(near.index, near, 2)
        return float(np.clip(-slope / (2 * curve), near.index[0], near.index[-1]))

    @property
    def limit(self) -> float:
        """The Spearman-Karber estimate of the rate at which half of the runs fail."""
        failed = self.by_rate.failed.loc[self.by_rate.loss.idxmin() :]
        return float(failed.index[-1] - np.trapezoid(failed, failed.index))

    def at(self, lr: float, column: str) -> float:
        return float(np.interp(math.log2(lr), self.by_rate.index, self.by_rate[column]))


def record(name: str) -> None:
    """An octave apart until two rates fail, and then more seeds near the best and the limit."""
    truth = Truth(name)
    is_short = truth.job.job_steps <= SHORT_JOB_STEPS
    # On images, seeds differ by more than neighbouring rates do.
    is_noisy = truth.job.loss is classify
    lowest = (-9 if truth.job.optimizer == "SGD" else -12) - 3 * truth.job.pretrained
    truth.record(dict.fromkeys(range(lowest, lowest + 12), 1))
    while not truth.by_rate.failed.iloc[-2:].all():
        highest = math.floor(truth.by_rate.index[-1])
        truth.record({highest + 1: 1, highest + 2: 1})
    while truth.by_rate.loss.idxmin() < truth.by_rate.index[0] + 3:
        truth.record({truth.by_rate.index[0] - 1: 1, truth.by_rate.index[0] - 2: 1})
    best = truth.by_rate.loss.idxmin()
    limit = round(2 * truth.limit) / 2
    seeds = {limit - 0.5: 2, limit: 2, limit + 0.5: 2}
    if is_short:
        seeds |= {best + half / 2: 40 if is_noisy else 6 for half in range(-3, 4)}
    elif is_noisy:
        seeds |= {best - 2: 6, best - 1: 8, best: 8, best + 1: 8, best + 2: 4}
    else:
        seeds |= {best - 2: 2, best - 1: 3, best: 3, best + 1: 3, best + 2: 2}
    truth.record(seeds)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # a dead run is full of them, and they are slow
    for each in sys.argv[1:] or [name for name in JOBS if not Truth(name).rows]:
        record(each)
