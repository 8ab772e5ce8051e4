"""Whole sweeps of made-up workloads: the real planner, with a formula in place of training."""

import math
import random
from contextlib import suppress

import numpy as np
from synthetic import START, finished, goes_nan, sweep_of

from stabsearch.core.errors import OutOfBudget
from stabsearch.core.summary import Conclusion
from stabsearch.sweep import pipeline
from stabsearch.sweep.summarise import summarise


def workload(draw):
    """Its limit varies with the cell, the seed and the length, and its best rate lies below."""
    limit = 10 ** draw.uniform(-3, -1)
    best = limit / 2 ** draw.uniform(1, 5)
    warmup_gain, fall = draw.uniform(0, 0.5), draw.choice([0, 0.2, 0.5])
    seed_sd, stays_finite = draw.choice([0.05, 0.3, 0.8]), draw.random() < 0.3

    def answer(spec):
        lr, cell = spec.settings.lr, spec.settings.cell
        generator = np.random.default_rng(spec.seed)
        own = limit * (1 + spec.warmup_steps) ** warmup_gain * 2 ** generator.normal(0, seed_sd)
        own *= (cell.batch_size / 32) ** 0.3 * (0.5 if cell.precision == "fp16-mixed" else 1)
        steps = np.arange(1, spec.steps + 1)
        over = (steps >= 8) & (lr > own * np.maximum(steps / 30, 1) ** -fall)
        floor = 0.3 + 0.03 * math.log2(lr / best) ** 2
        losses = np.minimum(START, floor + (START - floor) * np.exp(-steps / 10))
        if over.any() and not stays_finite:
            return goes_nan(int(steps[over][0]), spec.seed)
        losses = np.where(over, START, losses) + generator.normal(0, 0.02, len(steps))
        return finished(losses.tolist())

    return answer, limit


def generated_sweep(seed, folder):
    draw = random.Random(seed)
    answer, limit = workload(draw)
    space = {
        "warmup_steps": draw.choice([[0], [0, 20], [0, 10, 40], [5, 300]]),
        "precision": draw.choice([["fp32"], ["fp32", "fp16-mixed"]]),
        "batch_size": draw.choice([[32], [32], [16, 64]]),
    }
    config = {"space": space, "trial_steps": 50, "job_steps": draw.choice([400, 3000, 20_000])}
    config |= draw.choice([{"budget": {"share": 0.3}}, {"budget": {"trials": 12}}])
    config["confirm"] = {"runs": draw.choice([1, 3]), "steps": 100}
    if draw.random() < 0.7:
        lr = float(f"{limit * 2 ** draw.uniform(-4, 2):.2g}")
        cell = {"warmup_steps": draw.choice([0, 7, 20]), "precision": "fp32", "batch_size": 32}
        config |= {"baseline": {"lr": lr, **cell}, "check": draw.random() < 0.5}
    sweep, _ = sweep_of(folder, answer, **config)
    journal, conclusion = sweep._journal, Conclusion()
    sweep.budget.open(sweep.plan)
    with suppress(OutOfBudget):
        pipeline.answer(sweep, conclusion)
    journal.conclusion = conclusion
    return summarise(journal)
