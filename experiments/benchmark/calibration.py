"""How often the 90% intervals hold a known limit, on synthetic problems."""

import math
from collections.abc import Callable

import numpy as np
from simulate import estimated_limits, intervals, mean_error, sampled, space_for

SPACE = {
    "warmup_steps": [0, 5, 15, 40],
    "precision": ["fp32", "bf16-mixed", "fp16-mixed"],
    "batch_size": [8, 32, 128],
}
STEPS = 100
# What each family adds to a smooth surface, by cell; all but the first break an assumption.
FAMILIES: dict[str, Callable[[int, str, int, np.random.Generator], float]] = {
    "smooth": lambda warmup, precision, batch, rng: 0.0,
    "one precision 4 octaves lower": lambda w, precision, b, rng: (
        -4.0 * (precision == "fp16-mixed")
    ),
    "one batch size 3 octaves lower": lambda w, p, batch, rng: -3.0 * (batch == 32),
    "one pair of values 3 octaves lower": lambda w, p, b, rng: (
        -3.0 * (p == "bf16-mixed" and b == 8)
    ),
    "a cliff in warmup": lambda warmup, p, b, rng: 2.5 * (warmup >= 15),
    "rough, 0.3 octave in each cell": lambda w, p, b, rng: rng.normal(0, 0.3),
    "heavy-tailed seeds": lambda w, p, b, rng: 0.0,
}


def calibration_rows(seeds: int, cost: int = 40) -> list[dict]:
    return [row(family, seed, cost) for family in FAMILIES for seed in range(seeds)]


def row(family: str, seed: int, cost: int) -> dict:
    rng, space = np.random.default_rng(seed), space_for(SPACE, STEPS)
    centre, width = rng.uniform(-11, -2), rng.uniform(0.15, 0.6)
    by_warmup, by_batch, together = rng.uniform(0, 0.5), rng.uniform(0, 0.4), rng.uniform(0, 0.08)
    limits = {}
    for cell in space.cells:
        warmup, batch = math.log2(2 + cell.warmup_steps) - 3, math.log2(cell.batch_size) - 5
        key = tuple(cell.axes().values())
        smooth = centre + by_warmup * warmup + by_batch * batch + together * warmup * batch
        limits[key] = smooth + FAMILIES[family](*key, rng)

    def oracle(settings):  # noqa: ANN001, ANN202
        luck = rng.standard_t(2) if family == "heavy-tailed seeds" else rng.normal()
        failed = (
            math.log2(settings.lr) + width * luck > limits[tuple(settings.cell.axes().values())]
        )
        return failed, int(rng.integers(5, STEPS)) if failed else STEPS

    trials = sampled(space, oracle, cost * STEPS)
    shown = list(intervals(space, trials, limits))
    called_safe = [(entry.lr_safe, lr) for entry, lr in shown if entry.lr_safe]
    return {
        "family": family,
        "seed": seed,
        "error": mean_error(estimated_limits(space, trials), limits),
        "intervals": len(shown),
        "covered": sum(entry.lr_limit_low <= lr <= entry.lr_limit_high for entry, lr in shown),
        "safe_rates": len(called_safe),
        "safe_above_limit": sum(safe > lr for safe, lr in called_safe),
    }
