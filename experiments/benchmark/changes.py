"""What `compare` says of a transformer that is unchanged, and of one that lost its LayerNorms.

python experiments/benchmark/changes.py [FOLDER TO KEEP THE SWEEPS IN]
"""

import itertools
import sys
import tempfile
from pathlib import Path

import pandas as pd

import stabsearch as ss

FACTORY = f"{Path(__file__).parents[1] / 'workloads' / 'language_models.py'}:pre_norm"
SEEDS = {True: range(100, 110), False: range(110, 114)}
CONFIGS = {
    "one cell, 20 trials": {"space": {"warmup_steps": 10}, "budget": {"trials": 20}},
    "four warmups, 20 trials": {"space": {}, "budget": {"trials": 20}},
}


def sweep(folder: Path, config: dict, seed: int, *, norm: bool) -> ss.Result:
    config = config | {"space": config["space"] | {"params": {"norm": [norm]}}}
    factory, out = FACTORY, folder / f"{seed}-{norm}"
    return ss.search(factory, out=out, seed=seed, confirm=False, workers=1, **config)


def main(folder: Path) -> None:
    """Each sweep of the unchanged model is set beside every other sweep."""
    rows = []
    for name, config in CONFIGS.items():
        sweeps = [
            (norm, sweep(folder / name, config, seed, norm=norm))
            for norm, seeds in SEEDS.items()
            for seed in seeds
        ]
        for (had_norm, old), (norm, new) in itertools.permutations(sweeps, 2):
            if had_norm:
                shift = (found := ss.compare(old, new)).shifts[0]
                row = {"config": name, "norm": norm, "fell": found.limit_fell}
                rows.append(row | {"octaves": shift.octaves, "noise": shift.noise_octaves})
    means = {"fell": ["sum", "size"], "octaves": ["mean", "std"], "noise": "mean"}
    print(pd.DataFrame(rows).groupby(["config", "norm"]).agg(means).round(2))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
