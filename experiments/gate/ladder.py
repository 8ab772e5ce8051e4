"""The rival: six rates half a decade apart on one seed, whose best is divided by three.

It is told the job's batch size, and rates that suit its optimizer. Budgets are in steps.
"""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import numpy as np
from factory import Job
from plain_job import Run
from recordings import Recording
from replay import Replay

RATES, DIVISOR = 6, 3
# A live run is evaluated on a batch for every four steps, and a forward pass costs a third of one.
HELD_OUT_SHARE = 0.25
WARMUP_SHARE = 0.1
# Without a held-out loss, a run is judged by the mean over this last share of its steps.
TAIL_SHARE = 0.2


def rates_for(optimizer: str) -> np.ndarray:
    lowest = 1e-3 if optimizer.lower().startswith("sgd") else 1e-4
    return lowest * np.logspace(0, (RATES - 1) / 2, RATES)


def divided_best(rates: np.ndarray, loss_at: Callable[[float], float]) -> float:
    losses = np.nan_to_num([loss_at(lr) for lr in rates.tolist()], nan=math.inf)
    return float(rates[losses.argmin()] / DIVISOR)


def live(job: Job, seed: int, budget: float) -> float:
    """Its runs are whole small jobs. A resumed job keeps its schedule, which it is far into."""
    steps = int(np.clip(budget / RATES / (1 + HELD_OUT_SHARE / 3), 1, job.job_steps))
    schedule = (steps, round(WARMUP_SHARE * steps))
    if job.start_step:
        schedule = (job.job_steps, job.warmup_steps)
    samples = math.ceil(HELD_OUT_SHARE * steps * job.batch_size)

    def loss_at(lr: float) -> float:
        return Run(job, lr, seed, *schedule).train_to(steps).held_out_loss(samples)

    return divided_best(rates_for(job.optimizer), loss_at)


def recorded(recording: Recording, folder: Path, budget: float) -> float:
    """Its runs are the job's first steps. Rates outside the recorded range move to its ends."""
    rates = np.unique(rates_for(recording.optimizer).clip(*recording.rates[[0, -1]]))
    steps = int(np.clip(budget / len(rates), 1, recording.steps[-1]))

    def loss_at(lr: float) -> float:
        run = Replay(folder, lr)
        held_out = [loss for step, loss in run.held_out.items() if step <= steps]
        if held_out:
            return held_out[-1]
        return fmean(map(run.loss, range(int((1 - TAIL_SHARE) * steps) + 1, steps + 1)))

    return divided_best(rates, loss_at)
