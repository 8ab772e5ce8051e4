"""The whole benchmark: python experiments/benchmark/run.py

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
PEER_SEEDS, MAP_SEEDS, PICK_SEEDS = 6, 5, 3
# Each of its steps costs as much as fifty of another workload's.
PRETRAINED, PRETRAINED_SEEDS, PRETRAINED_COSTS = "minilm", 2, [5, 10, 20]
RUNS_PER_PICK = 10
CALIBRATION_SEEDS = 20


def ours(name: str, seed: int) -> dict[str, list]:
    from live import sweep
    from long_runs import launch

    problem = PROBLEMS[name]
    costs = PRETRAINED_COSTS if name == PRETRAINED else COSTS
    recommend = seed < PICK_SEEDS and name != PRETRAINED
    rows, report = sweep(problem, seed, costs, recommend=recommend)
    if not recommend:
        return {"maps": rows}
    if not report["recommended"]:
        print(f"{name}, seed {seed}: no recommendation. {report['reason']}")
        return {"maps": rows}
    settings = {key: value for key, value in report["recommended"].items() if key != "params"}
    runs = launch(problem, settings, range(seed * RUNS_PER_PICK, (seed + 1) * RUNS_PER_PICK))
    label = {"method": "stabsearch", "seed": seed, "steps": report["cost"]["steps"]}
    return {"maps": rows, "picks": [run | settings | label for run in runs]}


def peers(name: str) -> dict[str, list]:
    from long_runs import reference_rows, rival_rows
    from peers import peer_rows

    problem = PROBLEMS[name]
    picks = [] if name == PRETRAINED else rival_rows(problem) + reference_rows(problem)
    return {"maps": peer_rows(problem, PEER_COSTS, PEER_SEEDS), "picks": picks}


def calibration() -> dict[str, list]:
    from calibration import calibration_rows

    return {"calibration": calibration_rows(CALIBRATION_SEEDS)}


def main() -> None:
    from long_runs import scored

    os.environ["OMP_NUM_THREADS"] = "1"
    rows: dict[str, list] = {"maps": [], "picks": [], "calibration": []}
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        jobs = [
            pool.submit(ours, name, seed)
            for seed in range(MAP_SEEDS)
            for name in PROBLEMS
            if name != PRETRAINED or seed < PRETRAINED_SEEDS
        ]
        jobs += [*(pool.submit(peers, name) for name in PROBLEMS), pool.submit(calibration)]
        for job in jobs:
            for table, new in job.result().items():
                rows[table] += new
    for name in PROBLEMS.keys() - {PRETRAINED}:
        scored(PROBLEMS[name], [row for row in rows["picks"] if row["workload"] == name])
    tables.RESULTS.mkdir(exist_ok=True)
    for table, found in rows.items():
        pd.DataFrame(found).to_csv(
            tables.RESULTS / f"{table}.csv", index=False, float_format="%.4g"
        )
    tables.main()


if __name__ == "__main__":
    main()
