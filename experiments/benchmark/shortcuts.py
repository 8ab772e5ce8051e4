"""Would a rising-rate scout, the curvature or shorter survivors make the search cheaper?

python experiments/benchmark/shortcuts.py

A prior helps only if it misses the limit by much the same factor on every workload, so each is
scored by the spread of its miss. The workloads that are held out of tuning are not used.
"""

import math

import numpy as np
import pandas as pd
import torch
from plain_loop import shuffled_batches
from problems import PROBLEMS, Problem
from truth import read

import stabsearch as ss
from stabsearch.mapping.space import usual_limit

RAMP_STEPS = 60


def fresh(problem: Problem, batch_size: int) -> tuple:
    torch.manual_seed(0)
    settings = {"lr": 1.0, "warmup_steps": 0, "precision": "fp32", "batch_size": batch_size}
    work = problem.build(ss.TrialContext(**settings, seed=0, device="cpu", job_steps=1000))
    return work, shuffled_batches(work.data, batch_size, 0)


def step(work: ss.Workload, batch: tuple, lr: float) -> float:
    work.optimizer.param_groups[0]["lr"] = lr
    work.optimizer.zero_grad()
    loss = work.loss(work.model, batch)
    loss.backward()
    work.optimizer.step()
    return loss.item()


def rising_rate(problem: Problem, batch_size: int) -> float:
    """The rate at which a rising one first doubles the starting loss."""
    work, batches = fresh(problem, batch_size)
    losses = []
    for lr in np.geomspace(1e-6, 100, RAMP_STEPS):
        losses.append(step(work, next(batches), lr))
        if not losses[-1] < 2 * losses[0]:
            break
    return lr


def critical_rate(problem: Problem, batch_size: int) -> float:
    """The least rate whose first update raises the loss: 2 / curvature along that update."""
    for lr in 2.0 ** np.arange(-18, 8):
        work, batches = fresh(problem, batch_size)
        work.model.eval()
        batch = next(batches)
        if not step(work, batch, lr) >= work.loss(work.model, batch).item():
            break
    return lr


def main() -> None:
    torch.set_num_threads(1)
    rows = {}
    for problem in PROBLEMS.values():
        if not problem.held_out:
            trials, limits = read(problem)
            size = max(problem.batch_sizes)
            limit = np.mean([value for cell, value in limits.items() if cell[2] == size])
            cells = trials[["warmup_steps", "precision", "batch_size"]].apply(tuple, axis=1)
            near = abs(np.log2(problem.rates[trials.rung]) - cells.map(limits)) < 0.6
            rows[problem.name] = {
                "optimizer alone": math.log2(usual_limit(problem.optimizer)) - limit,
                "rising rate": math.log2(rising_rate(problem, size)) - limit,
                "curvature": math.log2(critical_rate(problem, size)) - limit,
                "failures seen by half way": (
                    trials[near & trials.failed].steps <= problem.steps / 2
                ).mean(),
            }
    table = pd.DataFrame(rows)
    print(table.assign(spread=table.std(axis=1)).round(2).to_string())


if __name__ == "__main__":
    main()
