"""What a trial costs beyond its own training, on Ray and on the local executor.

    python experiments/speed/ray_overhead.py [--trials 200]

It times a real sweep on one worker, so the figure holds the proposer and the journal too.
"""

import argparse
import tempfile
import time
from pathlib import Path

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

import stabsearch as ss

WORKLOAD = f"{Path(__file__).parents[1] / 'faults' / 'regression.py'}:build"


def measure(executor: str, trials: int) -> tuple[float, float]:
    """Seconds until the first trial, and seconds of overhead for each from then on."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        result = ss.search(
            WORKLOAD,
            out=folder,
            executor=executor,
            workers=1,
            trial_steps=30,
            budget={"trials": trials},
            confirm=False,
        )
        storage = JournalStorage(JournalFileBackend(f"{folder}/study.log"))
        stored = optuna.load_study(study_name="stabsearch", storage=storage).trials
    first, last = stored[0].datetime_start.timestamp(), stored[-1].datetime_complete.timestamp()
    return first - began, (last - first - result.trials.seconds.sum()) / len(stored)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    for executor in ("local", "ray"):
        start, overhead = measure(executor, trials)
        print(f"{executor}: {start:.1f} s to start, then {1000 * overhead:.0f} ms overhead a trial")


if __name__ == "__main__":
    main()
