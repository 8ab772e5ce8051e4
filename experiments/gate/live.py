"""Sweep a live job, and score the pick by the job's truth.

`lost` is the held-out loss at the job's end, in percent above the best rate's. `failed` is the
share of the truth's runs that failed. Both are interpolated between the truth's rates.
"""

import math
from pathlib import Path

import ladder
from factory import SHORT_JOB_STEPS
from jobs import JOBS
from plain_job import Run
from scores import forecast_scores
from sweeper import Sweep
from truth import Truth

LAUNCH_SEED = 2 * 10**6
# The ladder's budget beside a sweep that gave no answer.
LONG_SHARE, SHORT_SHARE = 0.1, 1.5


def config_of(name: str) -> dict:
    """The sweep is told the job's batch size and warmup, and no range of rates."""
    job = JOBS[name]
    space = {"warmup_steps": job.warmup_steps, "batch_size": job.batch_size}
    return {"job_steps": job.job_steps, "space": space, "device": "cpu"}


def pick_scores(truth: Truth, lr: float, prefix: str = "") -> dict:
    losses = truth.by_rate.loss
    return {
        f"{prefix}lr": lr,
        f"{prefix}lost": 100 * (truth.at(lr, "loss") / losses.min() - 1),
        f"{prefix}failed": truth.at(lr, "failed"),
        f"{prefix}outside": int(not losses.index[0] <= math.log2(lr) <= losses.index[-1]),
    }


def launch(truth: Truth, lr: float, seed: int) -> dict:
    """The whole job in the plain loop, on a seed of its own. Its outcome replaces `failed`."""
    job = truth.job
    run = Run(job, lr, LAUNCH_SEED + seed, job.job_steps, job.warmup_steps)
    loss = run.train_to(job.job_steps).held_out_loss()
    failed = truth.is_dead(loss)
    if failed:
        loss = job.constant_loss
    return {"launched": 100 * (loss / truth.by_rate.loss.min() - 1), "failed": int(failed)}


def score(name: str, config: dict, sweep: Sweep, out: Path, *, launches: bool) -> dict:
    job, truth = JOBS[name], Truth(name)
    if not truth.rows:
        raise SystemExit(f"{name} has no truth. Record it: python experiments/gate/truth.py {name}")
    is_short = job.job_steps <= SHORT_JOB_STEPS
    row = sweep(out, name, config)
    row["group"] = "short" if is_short else "long"
    row["split"] = "held out" if job.held_out else "tuning"
    row |= forecast_scores(row, 2**truth.best, 2**truth.limit)
    share = SHORT_SHARE if is_short else LONG_SHARE
    if row.get("lr"):
        share = row["share"]
        row |= pick_scores(truth, row["lr"])
        if launches:
            row |= launch(truth, row["lr"], config["seed"])
    rival = ladder.live(job, config["seed"], share * job.job_steps)
    return row | pick_scores(truth, rival, "ladder_")
