"""Large sweeps, with SIMULATED trials: no model is trained.

    python experiments/speed/scale.py reopen [--trials 10000]
    python experiments/speed/scale.py workers [--workers 64] [--steps 80000] [--repeats 3]

`reopen` times `stabsearch report` on a large journal. `workers` runs the real search, proposer and
journal against simulated workers, whose clock also counts the time that the driver really takes.
It uses the package's internals, since an executor cannot be supplied through the public API.
"""

import argparse
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from unittest import mock

from threadpoolctl import threadpool_limits

from stabsearch.config.defaults import make_plan
from stabsearch.config.plan import Plan
from stabsearch.config.schema import Config
from stabsearch.core.facts import Facts
from stabsearch.core.settings import Cell
from stabsearch.core.trial import Outcome, TrialResult, TrialSpec
from stabsearch.executors.base import Finished
from stabsearch.store.journal import Journal
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.meter import Meter
from stabsearch.sweep.pool import Pool
from stabsearch.sweep.search import search

STEP_SECONDS = 0.3
# Octaves over which seeds disagree.
WIDTH = 0.4
SPACE = {
    "warmup_steps": [0, 5, 15, 40],
    "precision": ["fp32", "bf16-mixed", "fp16-mixed"],
    "batch_size": [8, 32, 128],
}
FACTS = Facts(environment={"device": "simulated"}, optimizer="AdamW")


def true_limit(cell: Cell) -> float:
    """In octaves: smooth in warmup and batch size, with a part of each cell's own."""
    own = random.Random(repr(cell)).gauss(0, 0.15)
    trend = 0.4 * math.log2(1 + cell.warmup_steps) + 0.3 * math.log2(cell.batch_size)
    return -10 + trend - 0.5 * (cell.precision == "fp16-mixed") + own


def simulated(spec: TrialSpec) -> TrialResult:
    rng = random.Random(spec.seed)
    above = math.log2(spec.settings.lr) - true_limit(spec.settings.cell)
    fails = above > rng.gauss(0, WIDTH)
    steps = rng.randint(3, spec.steps) if fails else spec.steps
    pace = 0.08 * 2 ** (0.3 * min(above, 0))
    losses = [0.3 + 2 * math.exp(-pace * step) + rng.gauss(0, 0.02) for step in range(steps)]
    norms = [rng.uniform(0.5, 2) for _ in losses]
    return TrialResult(
        outcome=Outcome.NONFINITE if fails else Outcome.STABLE,
        steps=steps,
        phase="loss" if fails else None,
        detail="NaN or Inf in the loss" if fails else "",
        curves={"loss": [round(x, 6) for x in losses], "grad_norm": [round(x, 6) for x in norms]},
        input_gain=None if fails else 2.3 - losses[-1],
        movement=None if fails else 10 * spec.settings.lr,
        seconds=steps * STEP_SECONDS * rng.lognormvariate(0, 0.2),
        device="simulated",
    )


class SimulatedExecutor:
    steps_in_flight = 0

    def __init__(self, slots: int) -> None:
        self.slots, self.busy_seconds = slots, 0.0
        self._offset = -time.perf_counter()
        self._running: dict[int, tuple[float, TrialResult]] = {}

    @property
    def now(self) -> float:
        """Real time, with the waits for trials skipped."""
        return time.perf_counter() + self._offset

    def submit(self, ticket: int, spec: TrialSpec) -> None:
        assert len(self._running) < self.slots
        result = simulated(spec)
        self.busy_seconds += result.seconds
        self._running[ticket] = self.now + result.seconds, result

    def collect(self, timeout: float) -> list[Finished]:
        self._offset += max(0, min(end for end, _ in self._running.values()) - self.now)
        ended = [ticket for ticket, (end, _) in self._running.items() if end <= self.now]
        return [Finished(ticket, self._running.pop(ticket)[1]) for ticket in ended]

    def close(self) -> None:
        self._running.clear()


def plan_for(**config: object) -> Plan:
    return make_plan(Config(space=SPACE, confirm=False, **config), "simulated", check=False)


def simulate(workers: int, steps: int, seed: int) -> tuple[float, float, int]:
    """The share of time that workers were busy, the map's mean error in octaves, and the steps."""
    plan, executor = plan_for(budget={"steps": steps}, seed=seed), SimulatedExecutor(workers)
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        journal = Journal(Path(folder), writable=True)
        journal.plan, journal.facts = plan, FACTS
        sweep = Sweep(Pool(plan, executor, Meter(plan, executor, [], 0)), journal, [])
        # A simulated failure has no model to replay, so the search never pauses for one.
        with mock.patch.object(sweep.triage, "suspect", return_value=None):
            search(sweep)
    busy, evidence = executor.busy_seconds / (workers * executor.now), sweep.evidence
    error = fmean(abs(evidence.limit(cell)[0] - true_limit(cell)) for cell in plan.cells)
    return busy, error, sum(trial.result.steps for trial in evidence.trials)


def many_workers(workers: int, steps: int, repeats: int) -> None:
    print(f"SIMULATION: 36 cells, {steps:,} steps of {STEP_SECONDS} s, mean of {repeats} seeds")
    errors = []
    for count in (1, workers):
        runs = [simulate(count, steps, seed) for seed in range(repeats)]
        busy, error, spent = map(fmean, zip(*runs, strict=True))
        errors.append(error)
        print(f"{count} workers: {busy:.1%} busy, error {error:.3f} octaves, {spent:,.0f} steps")
    print(f"error against one worker: {errors[1] / errors[0]:.2f}x")


def reopen(trials: int) -> None:
    plan, rng = plan_for(), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(Path(folder), writable=True)
        journal.plan, journal.facts = plan, FACTS
        for seed in range(trials):
            cell = rng.choice(plan.cells)
            settings = cell.at(plan.rates.nearest(2 ** rng.gauss(true_limit(cell), 1)))
            spec = TrialSpec(settings=settings, seed=seed, steps=100, job_steps=plan.job_steps)
            journal.finish(journal.start(spec), simulated(spec))
        began = time.perf_counter()
        command = [sys.executable, "-m", "stabsearch", "report", folder]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        seconds = time.perf_counter() - began
        if status:
            sys.exit("The report failed.")
        sizes = {path.name: path.stat().st_size / 2**20 for path in Path(folder).iterdir()}
    print(f"{trials:,} simulated trials of 100 steps, in a journal of {sizes['study.log']:.0f} MB")
    print(
        f"reopened and reported in {seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU)"
    )
    print(f"peak memory {usage.ru_maxrss / 1024:.0f} MB; report.html {sizes['report.html']:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", nargs="?", choices=["reopen", "workers"], help="default: both")
    for name, default in {"trials": 10_000, "workers": 64, "steps": 80_000, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if arguments.benchmark != "workers":
        reopen(arguments.trials)
    if arguments.benchmark != "reopen":
        many_workers(arguments.workers, arguments.steps, arguments.repeats)


if __name__ == "__main__":
    main()
