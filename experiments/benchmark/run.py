"""The benchmark of the map: python experiments/benchmark/run.py

It writes its rows to results/, prints the tables of docs/benchmarks.md and draws their plot.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pandas as pd
import tables
from problems import PROBLEMS

COSTS = [5, 10, 20, 40]
PEER_COSTS = [*COSTS, 80, 160, 320]
PEER_SEEDS, MAP_SEEDS = 6, 5
# Each of its steps costs as much as fifty of another workload's.
PRETRAINED, PRETRAINED_SEEDS, PRETRAINED_COSTS = "minilm", 2, [5, 10, 20]
CALIBRATION_SEEDS = 20


def ours(name: str, seed: int) -> dict[str, list]:
    from live import sweep

    return {"maps": sweep(PROBLEMS[name], seed, PRETRAINED_COSTS if name == PRETRAINED else COSTS)}


def sampler(name: str, seed: int) -> dict[str, list]:
    from plain_study import study_rows

    return {"sampler": study_rows(PROBLEMS[name], seed, COSTS)}


def peers(name: str) -> dict[str, list]:
    from peers import peer_rows

    return {"maps": peer_rows(PROBLEMS[name], PEER_COSTS, PEER_SEEDS)}


def calibration() -> dict[str, list]:
    from calibration import calibration_rows

    return {"calibration": calibration_rows(CALIBRATION_SEEDS)}


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    rows: dict[str, list] = {"maps": [], "sampler": [], "calibration": []}
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        jobs = [
            pool.submit(ours, name, seed)
            for seed in range(MAP_SEEDS)
            for name in PROBLEMS
            if name != PRETRAINED or seed < PRETRAINED_SEEDS
        ]
        small = [name for name in PROBLEMS if name != PRETRAINED]
        jobs += [pool.submit(sampler, name, seed) for seed in range(MAP_SEEDS) for name in small]
        jobs += [*(pool.submit(peers, name) for name in PROBLEMS), pool.submit(calibration)]
        for job in jobs:
            for table, new in job.result().items():
                rows[table] += new
    tables.RESULTS.mkdir(exist_ok=True)
    for table, found in rows.items():
        pd.DataFrame(found).to_csv(
            tables.RESULTS / f"{table}.csv", index=False, float_format="%.4g"
        )
    tables.main()


if __name__ == "__main__":
    main()
