"""What `compare` says of a transformer that is unchanged, and of one that lost its LayerNorms.

python experiments/benchmark/changes.py
"""

import tempfile
from pathlib import Path

import pandas as pd

import stabsearch as ss

FACTORY = f"{Path(__file__).parents[1] / 'workloads' / 'language_models.py'}:pre_norm"
PAIRS = 10
CONFIGS = {
    "one cell, 20 trials": {"space": {"warmup_steps": 10}, "budget": {"trials": 20}},
    "four warmups, 20 trials": {"space": {}, "budget": {"trials": 20}},
}


def sweep(folder: Path, config: dict, seed: int, *, norm: bool) -> ss.Result:
    config = config | {"space": config["space"] | {"params": {"norm": [norm]}}}
    factory, out = FACTORY, folder / f"{seed}-{norm}"
    return ss.search(factory, out=out, seed=seed, confirm=False, workers=1, **config)


def main() -> None:
    rows = []
    for name, config in CONFIGS.items():
        for pair in range(PAIRS):
            with tempfile.TemporaryDirectory() as folder:
                old = sweep(Path(folder), config, 3 * pair, norm=True)
                for seed, norm in enumerate([True, False], start=3 * pair + 1):
                    found = ss.compare(old, sweep(Path(folder), config, seed, norm=norm))
                    shift = found.shifts[0]
                    row = {"config": name, "norm": norm, "fell": found.limit_fell}
                    rows.append(row | {"octaves": shift.octaves, "noise": shift.noise_octaves})
                    print(rows[-1], flush=True)
    means = {"fell": "sum", "octaves": ["mean", "std"], "noise": "mean"}
    print(pd.DataFrame(rows).groupby(["config", "norm"]).agg(means).round(2))


if __name__ == "__main__":
    main()
