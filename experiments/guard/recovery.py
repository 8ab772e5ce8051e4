"""How jobs end after an accident, with each way of protecting them.

python experiments/guard/recovery.py [FIRST_SEED SEEDS]
"""

import logging
import math
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, suppress
from io import StringIO
from itertools import product
from pathlib import Path
from statistics import median

import torch
from broken import AT, loud_batch, nan_batch
from training import MODELS, STEPS, Supervised, supervised, write_rows

import stabsearch as ss

RESULTS = Path(__file__).parent / "results" / "recovery.csv"
PROTECTIONS = ("none", "skipping", "clipping", "rewinding")
# Multiples of each job's rate, which a warmup comes to. At five times these, the job dies.
HIGH = {"mlp_sgd": 20.0, "mlp_adam": 60.0, "autoencoder": 40.0, "transformer": 40.0}


def cosine(step: int) -> float:
    return (1 + math.cos(math.pi * step / STEPS)) / 2


def surge(job: Supervised) -> None:
    """It is in the schedule, so a job that goes back meets it again."""
    job.rate = lambda step: cosine(step) * (100 if AT <= step < AT + 30 else 1)


def rate_too_high(job: Supervised, name: str) -> None:
    job.rate = lambda step: HIGH[name] * min(step / 1000, 1) * cosine(step)


def rate_kills_late(job: Supervised, name: str) -> None:
    job.rate = lambda step: 5 * HIGH[name] * min(step / 2000, 1) ** 2


ACCIDENTS = {
    "clean": lambda job, name: None,
    "NaN batch": lambda job, name: nan_batch(job),
    "loud batch": lambda job, name: loud_batch(job),
    "surge": lambda job, name: surge(job),
    "rate too high": rate_too_high,
    "deadly rate": rate_kills_late,
}


def run(name: str, accident: str, protection: str, seed: int) -> dict[str, object]:
    logging.disable()
    torch.manual_seed(seed)
    job = supervised(name)
    job.rate = cosine
    ACCIDENTS[accident](job, name)
    model, optimizer = job.model, job.optimizer
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, job.rate)
    guard = None
    if protection == "rewinding":
        guard = ss.Guard(model, optimizer, scheduler=scheduler, rewind=True)
    with suppress(ss.TrainingBroke), redirect_stderr(StringIO()):
        for step in range(1, STEPS + 1):
            loss = job.loss(step)
            optimizer.zero_grad()
            loss.backward()
            is_bad = False
            if protection in ("skipping", "clipping"):
                limit = 1.0 if protection == "clipping" else math.inf
                norm = torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
                is_bad = protection == "skipping" and not norm.isfinite()
            if not is_bad:
                optimizer.step()
            scheduler.step()
            if guard:
                guard.step(loss)
    rewinds = guard.rewinds if guard else []
    return {
        **{"model": name, "accident": accident, "protection": protection, "seed": seed},
        **{"held_out": round(job.held_out(), 5), "steps": step, "rewinds": len(rewinds)},
        "steps_lost": sum(each.steps_lost for each in rewinds),
    }


def summarise(rows: list[dict]) -> None:
    clean = {
        (row["model"], row["seed"]): row["held_out"]
        for row in rows
        if (row["accident"], row["protection"]) == ("clean", "none")
    }
    excess = defaultdict(list)
    for row in rows:
        ratio = row["held_out"] / clean[row["model"], row["seed"]] - 1
        excess[row["accident"], row["protection"]].append(math.inf if math.isnan(ratio) else ratio)
    for (accident, protection), found in excess.items():
        within = sum(each <= 0.03 for each in found)
        print(
            f"{accident:14} {protection:10} within 3%: {within:2} of {len(found)}  "
            f"median {median(found):+.1%}  worst {max(found):+.1%}"
        )


def main() -> None:
    first, count = map(int, sys.argv[1:] or (1, 3))
    cases = [
        (name, accident, protection, seed)
        for seed in range(first, first + count)
        for name, accident, protection in product(MODELS, ACCIDENTS, PROTECTIONS)
        if accident != "clean" or protection in ("none", "rewinding")
    ]
    with ProcessPoolExecutor(2) as pool:
        rows = list(pool.map(run, *zip(*cases, strict=True)))
    write_rows(RESULTS, rows)
    summarise(rows)


if __name__ == "__main__":
    main()
