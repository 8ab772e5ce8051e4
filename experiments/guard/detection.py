"""What the guard says of broken jobs and of odd but healthy ones: live, and from their logs.

python experiments/guard/detection.py [--gradual] [FIRST_SEED SEEDS]

`--gradual` runs the jobs of gradual.py in place of those of broken.py and healthy.py.
"""

import logging
import math
import random
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from statistics import median

import broken
import gradual
import healthy
import torch
from training import MODELS, STEPS, Job, supervised, train, write_rows

import stabsearch as ss
from stabsearch.logs.health import LogJudge
from stabsearch.logs.stream import LogStream

RESULTS = Path(__file__).parent / "results"
INTERVALS = (1, 10, 100, 500)
# A fault has broken its job if the held-out loss ends this many times the clean job's.
BROKEN_RATIO = 1.1
FAULTS = {fault.__name__: fault for fault in (*broken.FAULTS, *gradual.FAULTS)}
ODD = {build.__name__: build for build in (*healthy.ODD, *gradual.ODD)}


def build(kind: str, model: str, seed: int) -> Job:
    torch.manual_seed(seed)
    random.seed(seed)
    if kind in ODD:
        return ODD[kind]()
    job = supervised(model)
    if kind in FAULTS:
        FAULTS[kind](job)
    return job


def live(job: Job) -> tuple[list[float], dict[str, object]]:
    """The job goes on after the guard has raised, so that its end is known."""
    guard, found = ss.Guard(job.model, job.optimizer), {"stopped": None, "warned": None}
    steps = iter(range(1, STEPS + 1))

    def after_step(loss: torch.Tensor) -> None:
        step, warnings = next(steps), len(guard.warnings)
        if found["stopped"]:
            return
        try:
            guard.step(loss)
        except ss.TrainingBroke:
            found["stopped"] = step
        if len(guard.warnings) > warnings and step >= broken.AT:
            found["warned"] = found["warned"] or step

    return train(job, after_step), found | {"ever_warned": bool(guard.warnings)}


def from_log(losses: list[float], every: int) -> dict[str, object]:
    """As `watch` reads it. What it says once the job has ended is dated at the last step."""
    stream, judge, warned, ever = LogStream(), LogJudge(), None, False
    for step in range(every, STEPS + 1, every):
        events = stream.feed(f"step {step} loss {losses[step - 1]:.4f}\n".encode())
        if any(map(judge.see, events)) or (step == STEPS and judge.finish()):
            return {"stopped": step, "warned": warned, "ever_warned": ever}
        if judge.concerns(ended=step == STEPS):
            warned, ever = warned or (step if step >= broken.AT else None), True
    return {"stopped": None, "warned": warned, "ever_warned": ever}


def rewinds_of(job: Job) -> int | None:
    guard = ss.Guard(job.model, job.optimizer, rewind=True)
    with redirect_stderr(StringIO()):
        train(job, guard.step)
    return len(guard.rewinds)


def run(kind: str, model: str, seed: int) -> list[dict[str, object]]:
    logging.disable()
    job = build(kind, model, seed)
    losses, seen = live(job)
    views = {"guard": seen} | {f"log/{every}": from_log(losses, every) for every in INTERVALS}
    case = {"kind": kind, "model": model, "seed": seed, "held_out": float(f"{job.held_out():.5g}")}
    case["rewinds"] = rewinds_of(build(kind, model, seed)) if kind in ODD else None
    return [case | {"view": view} | found for view, found in views.items()]


def summarise(rows: list[dict]) -> None:
    clean = {(r["model"], r["seed"]): r["held_out"] for r in rows if r["kind"] == "clean"}
    groups = defaultdict(list)
    for row in rows:
        group = "healthy"
        if row["kind"] in FAULTS:
            healed = row["held_out"] <= BROKEN_RATIO * clean[row["model"], row["seed"]]
            group = "healed" if healed else "broken"
        groups[group, row["view"]].append(row)
    for (group, view), found in sorted(groups.items()):
        stopped = [row["stopped"] - broken.AT for row in found if row["stopped"]]
        line = f"{group:8} {view:8} of {len(found):3}: {len(stopped):3} stopped"
        if group != "broken":
            print(f"{line}, {sum(row['ever_warned'] for row in found):3} warned")
            continue
        firsts = [min(row["stopped"] or math.inf, row["warned"] or math.inf) for row in found]
        delays = sorted(first - broken.AT for first in firsts if first < math.inf)
        print(
            f"{line}, {len(delays) - len(stopped):3} only warned; first word after "
            f"{median(delays):.0f} steps, {delays[len(delays) * 9 // 10]} at the 90th percentile; "
            f"stop after {median(stopped):.0f}"
        )
    rewound = [(r["kind"], r["rewinds"]) for r in groups["healthy", "guard"] if r["rewinds"]]
    print("healthy jobs that were rewound:", rewound)


def kinds_of(*, is_gradual: bool) -> list[tuple[str, str]]:
    faults, odd = (gradual.FAULTS, gradual.ODD) if is_gradual else (broken.FAULTS, healthy.ODD)
    names = ["clean", *(fault.__name__ for fault in faults)]
    kinds = [(name, model) for model in MODELS for name in names]
    return kinds + [(each.__name__, "") for each in odd]


def main() -> None:
    is_gradual = "--gradual" in sys.argv
    numbers = [int(each) for each in sys.argv[1:] if each != "--gradual"]
    first, count = numbers or (6, 3)
    kinds = kinds_of(is_gradual=is_gradual)
    cases = [(*kind, seed) for seed in range(first, first + count) for kind in kinds]
    with ProcessPoolExecutor(2) as pool:
        rows = [row for found in pool.map(run, *zip(*cases, strict=True)) for row in found]
    write_rows(RESULTS / ("gradual.csv" if is_gradual else "detection.csv"), rows)
    summarise(rows)


if __name__ == "__main__":
    main()
