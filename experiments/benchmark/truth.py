"""Dense ground truth from the plain loop: record it once, read it on every rerun.

python experiments/benchmark/truth.py [NAME ...]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from plain_loop import train
from problems import PROBLEMS, Problem, settings_of
from scipy.special import log_ndtr

FOLDER = Path(__file__).with_name("truth")
CELL = ["warmup_steps", "precision", "batch_size"]
SEEDS_NEAR_LIMIT = 8
DEAD_SHARE = 0.1


def final_loss(losses: list[float]) -> float:
    return float(np.mean(losses[-10:]))


def is_dead(problem: Problem, final: pd.Series | float, best: float) -> pd.Series | bool:
    """Within a tenth of the way from a constant guess to the best loss, or worse."""
    return final > problem.constant_loss - DEAD_SHARE * (problem.constant_loss - best)


def label(problem: Problem, trials: pd.DataFrame) -> pd.Series:
    """Failed: not finite, or dead at a rate above the best one of its cell."""
    failed = ~np.isfinite(trials.final_loss)
    for _, cell in trials.groupby(CELL):
        by_rate = cell.final_loss.fillna(np.inf).groupby(cell.rung).mean()
        dead = is_dead(problem, cell.final_loss, by_rate.min())
        failed[cell.index] |= dead & (cell.rung > by_rate.idxmin())
    return failed


def limit_of(rates: np.ndarray, failed: np.ndarray) -> float:
    """The log2 rate at which a probit fitted to one cell's trials crosses one half."""
    x, sign = np.log2(rates), np.where(failed, 1, -1)
    middle = np.arange(x.min(), x.max(), 0.02)[:, None, None]
    width = np.array([0.1, 0.2, 0.3, 0.45, 0.7, 1.0])[None, :, None]
    log_likelihood = log_ndtr(sign * (x - middle) / width).sum(-1)
    weights = np.exp(log_likelihood - log_likelihood.max()).sum(1)
    return float(weights @ middle.ravel() / weights.sum())


def read(problem: Problem) -> tuple[pd.DataFrame, dict[tuple, float]]:
    """The recorded trials with their labels, and each cell's log2 limit."""
    trials = pd.read_csv(FOLDER / f"{problem.name}.csv.gz")
    trials["failed"] = label(problem, trials)
    limits = {
        cell: limit_of(problem.rates[rows.rung], rows.failed.to_numpy())
        for cell, rows in trials.groupby(CELL)
    }
    return trials, limits


def record_cell(problem: Problem, cell: tuple, first_seed: int) -> list[dict]:
    """One seed at three rates a decade, then eight at six a decade around the limit."""
    rows: list[dict] = []

    def fill(rung: int, count: int) -> None:
        for _ in range(count - sum(row["rung"] == rung for row in rows)):
            seed, settings = first_seed + len(rows), settings_of(cell, problem.rates[rung])
            losses = train(problem.build, settings, seed, problem.steps)
            del settings["lr"]
            outcome = {"steps": len(losses), "final_loss": final_loss(losses)}
            rows.append({**settings, "rung": rung, "seed": seed, **outcome})

    for rung in range(0, len(problem.rates), 2):
        fill(rung, 1)
    for seeds, reach in [(1, 1.2), (3, 1.0), (SEEDS_NEAR_LIMIT, 1.0)]:
        trials = pd.DataFrame(rows)
        limit = limit_of(problem.rates[trials.rung], label(problem, trials).to_numpy())
        for rung in np.flatnonzero(abs(np.log2(problem.rates) - limit) < reach):
            fill(int(rung), seeds)
    return rows


def main() -> None:
    torch.set_num_threads(1)
    FOLDER.mkdir(exist_ok=True)
    for name in sys.argv[1:] or PROBLEMS:
        problem = PROBLEMS[name]
        rows = []
        for index, cell in enumerate(problem.cells):
            rows += record_cell(problem, cell, first_seed=1000 * index)
        pd.DataFrame(rows).to_csv(FOLDER / f"{name}.csv.gz", index=False, float_format="%.4g")
        print(f"{name}: {len(rows)} trials", flush=True)


if __name__ == "__main__":
    main()
