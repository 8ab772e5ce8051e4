"""Launch each method's pick for ten trial lengths, in the plain loop and on fresh seeds."""

import itertools
import math

import numpy as np
from plain_loop import train
from problems import Problem, settings_of
from replay import Replay
from rivals import RIVALS
from truth import is_dead

LENGTH = 10
FIRST_SEED = 10**6
RIVAL_PICKS, RIVAL_RUNS = 3, 3


def launch(problem: Problem, settings: dict, seeds: range) -> list[dict]:
    rows = []
    for seed in seeds:
        losses = train(problem.build, settings, FIRST_SEED + seed, LENGTH * problem.steps)
        final = float(np.mean(losses[-50:]))
        rows.append({"workload": problem.name, "first_loss": losses[0], "final_loss": final})
    return rows


def rival_rows(problem: Problem) -> list[dict]:
    replay, rows = Replay(problem), []
    for (method, pick), seed in itertools.product(RIVALS.items(), range(RIVAL_PICKS)):
        settings, steps = pick(replay, np.random.default_rng(seed))
        runs = launch(problem, settings, range(seed * RIVAL_RUNS, (seed + 1) * RIVAL_RUNS))
        rows += [run | settings | {"method": method, "seed": seed, "steps": steps} for run in runs]
    return rows


def reference_rows(problem: Problem) -> list[dict]:
    """Rates from 2 to 32 times below the true limit, in the cell with the largest batch."""
    cell = (15, "fp32", max(problem.batch_sizes))
    limit = Replay(problem).limits[cell]
    return [
        run | settings | {"method": "reference", "seed": depth}
        for depth in range(1, 6)
        for settings in [settings_of(cell, 2 ** (limit - depth))]
        for run in launch(problem, settings, range(2))
    ]


def scored(problem: Problem, rows: list[dict]) -> list[dict]:
    """Adds whether each run failed, and its progress as a share of the best stable setting's."""
    limits, by_setting = Replay(problem).limits, {}
    for row in rows:
        by_setting.setdefault((row["method"], row["seed"]), []).append(row["final_loss"])
    # A NaN in any run makes the mean NaN, and so rules the setting out.
    best = float(np.nanmin([np.mean(finals) for finals in by_setting.values()]))
    for row in rows:
        first, final = row["first_loss"], row["final_loss"]
        # Slow is not dead: only a rate near the limit can be.
        cell = (row["warmup_steps"], row["precision"], row["batch_size"])
        fast = math.log2(row["lr"]) > limits[cell] - 5
        row["failed"] = not math.isfinite(final) or bool(fast and is_dead(problem, final, best))
        row["progress"] = 0.0 if row["failed"] else (first - final) / (first - best)
    return rows
