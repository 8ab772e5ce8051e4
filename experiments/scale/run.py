"""The benchmark of forecasts across sizes: python experiments/scale/run.py [NAME...]

It sweeps with no budget and with a share, writes the picks to results/, launches each at the
target, and prints the tables.
"""

import math
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from families import FAMILIES, JOB_STEPS, WARMUP_STEPS
from ground_truth import Sized, SizedTruth

import stabsearch as ss

RESULTS = Path(__file__).with_name("results")
BUDGETS = {"default": {}, "a share of 0.15": {"share": 0.15}}
SEEDS, LAUNCH_SEED = range(100, 103), 2 * 10**6


def sweep(name: str, seed: int, budget: str, folder: str) -> ss.Result:
    family = FAMILIES[name]
    return ss.search(
        family,
        out=folder,
        space={"warmup_steps": WARMUP_STEPS, "batch_size": family.job.batch_size},
        scale={"param": "size", "sizes": family.sizes, "target": family.target},
        job_steps=JOB_STEPS,
        budget=BUDGETS[budget],
        seed=seed,
        workers=1,
        device="cpu",
    )


def pick(name: str, seed: int, budget: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        result = sweep(name, seed, budget, folder)
    if not result.forecast:
        return {"seed": seed, "budget": budget}
    rates = {key: lr for key, lr in result.forecast.items() if key.startswith(("lr_b", "lr_l"))}
    lr = result.recommended.lr if result.recommended else math.nan
    target = Sized(name, FAMILIES[name].target)
    loss = target.launch(lr, LAUNCH_SEED + seed) if lr > 0 else math.nan
    found = {"lr": lr, "held_out_loss": loss, "share": result.cost.share_of_job}
    slope = result.forecast.scale.best_slope if result.forecast.scale else math.nan
    return {"seed": seed, "budget": budget, **found, "slope": slope, **rates}


def scored(name: str, picks: pd.DataFrame) -> pd.DataFrame:
    """Losses are in percent above the best rate's. The rules of thumb are given the true best."""
    family = FAMILIES[name]
    truth, small = SizedTruth(name, family.target), SizedTruth(name, family.sizes[-1])

    def excess(lr: float) -> float:
        return 100 * (truth.at(lr, "loss") / truth.by_rate.loss.min() - 1)

    scores = {
        "answered": picks.lr.notna(),
        "failed": picks.held_out_loss.map(truth.is_dead) & picks.lr.notna(),
        "launched": 100 * (picks.held_out_loss / truth.by_rate.loss.min() - 1),
        "expected": picks.lr.map(excess),
        "reuse": excess(2**small.best),
        "1/size": excess(2**small.best / 4),
        "slope": picks.slope,
        "true slope": (truth.best - small.best) / 2,
        "share": picks.share,
    }
    for key, octave in {"lr_best": truth.best, "lr_limit": truth.limit}.items():
        lean = np.log2(picks[key]) - octave
        holds = (picks[f"{key}_low"] <= 2**octave) & (2**octave <= picks[f"{key}_high"])
        scores |= {f"{key} error": lean.abs(), f"{key} lean": lean, f"{key} holds": holds}
    return pd.DataFrame(scores).assign(family=name, budget=picks.budget)


def print_tables() -> None:
    pd.set_option("display.width", 220, "display.max_columns", None, "display.precision", 2)
    scores = pd.concat(scored(name, pd.read_csv(RESULTS / f"{name}.csv")) for name in FAMILIES)
    print(scores.groupby(["budget", "family"]).mean())
    print(scores.drop(columns="family").groupby("budget").agg(["mean", "max"]).T)


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    RESULTS.mkdir(exist_ok=True)
    for each in sys.argv[1:] or FAMILIES:
        rows = [pick(each, seed, budget) for budget in BUDGETS for seed in SEEDS]
        pd.DataFrame(rows).to_csv(RESULTS / f"{each}.csv", index=False, float_format="%.5g")
    if all((RESULTS / f"{name}.csv").exists() for name in FAMILIES):
        print_tables()
