"""Record the first steps of the tuning jobs: python experiments/gate/prefixes.py FOLDER [JOB...]

Each job's own schedule is run at rates half an octave apart. A seed gives the same weights and
order of data at every rate. FOLDER/JOB.npz holds:

    rates [R]; train_loss [seed, R, step]; val_steps [K]; val_loss [seed, R, K], after that many
    updates; job_steps; warmup; constant_loss; note (JSON); and the whole job's truth_rates,
    truth_loss, truth_failed, truth_best and truth_limit.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from factory import SHORT_JOB_STEPS, Job
from jobs import JOBS
from side_by_side import side_by_side
from truth import Truth

SEEDS = range(3 * 10**6, 3 * 10**6 + 3)
PREFIX_STEPS, SAMPLES = 2500, 1024
OCTAVES_BELOW_BEST, OCTAVES_ABOVE_LIMIT = 5, 2


def evaluation_steps(steps: int) -> list[int]:
    geometric = 8 * 2 ** np.arange(0, np.log2(steps / 8), 0.25)
    return sorted({0, steps, *map(round, geometric)})


def note(job: Job) -> dict:
    steps = range(job.start_step, job.start_step + job.job_steps)
    shares = [job.share_of_peak(job.warmup_steps, job.job_steps, step) for step in steps]
    return {
        "optimizer": job.optimizer,
        "schedule": job.decay,
        "mean_share_of_peak": float(np.mean(shares)),
        "batch": job.batch_size,
        "norm": job.norm,
        "weight_decay": job.optimizers(job.model(), 1.0)[0].param_groups[0]["weight_decay"],
        "pretrained": job.pretrained,
        "passes": job.job_steps * job.batch_size / len(job.data()[0]),
        "start_step": job.start_step,
    }


def record(name: str, folder: Path) -> None:
    job, truth = JOBS[name], Truth(name)
    if job.held_out:
        raise SystemExit(f"{name} is held out of all tuning.")
    lowest = round(2 * (truth.best - OCTAVES_BELOW_BEST))
    highest = round(2 * (truth.limit + OCTAVES_ABOVE_LIMIT))
    rates = 2 ** (np.arange(lowest, highest + 1) / 2)
    steps = evaluation_steps(job.job_steps if job.job_steps <= SHORT_JOB_STEPS else PREFIX_STEPS)
    by_seed = [
        side_by_side(job, [(lr, seed) for lr in rates.tolist()], steps, SAMPLES) for seed in SEEDS
    ]
    unfinished = folder / f"{name}.part"
    with unfinished.open("wb") as file:
        np.savez(
            file,
            rates=rates,
            train_loss=np.stack([curves for curves, _ in by_seed]),
            val_steps=steps,
            val_loss=np.stack([readings for _, readings in by_seed]),
            job_steps=job.job_steps,
            warmup=job.warmup_steps,
            constant_loss=job.constant_loss,
            note=json.dumps(note(job)),
            truth_rates=2 ** truth.by_rate.index.to_numpy(),
            truth_loss=truth.by_rate.loss.to_numpy(),
            truth_failed=truth.by_rate.failed.to_numpy(),
            truth_best=2**truth.best,
            truth_limit=2**truth.limit,
        )
    unfinished.replace(folder / f"{name}.npz")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    for each in sys.argv[2:] or [name for name, job in JOBS.items() if not job.held_out]:
        record(each, out)
