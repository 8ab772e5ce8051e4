"""The cost of a sweep beyond its training: python experiments/speed/sweep.py"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import numpy as np
import optuna
import torch
import torch.nn.functional as F
from optuna.storages.journal import JournalFileBackend
from threadpoolctl import threadpool_limits
from torch import nn

import stabsearch as ss
from stabsearch.core.settings import Cell
from stabsearch.core.trial import TrialSpec
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.proposer import Proposer
from stabsearch.runners.factory.loop import OnStep, run_trial

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmark"))
from simulate import as_trial, space_for

STEPS = 100


@ss.cached
def samples() -> torch.utils.data.TensorDataset:
    inputs = torch.randn(4096, 512)
    return torch.utils.data.TensorDataset(inputs, inputs[:, :10].argmax(1))


def build(trial: ss.TrialContext) -> ss.Workload:
    blocks = [layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.ReLU())]
    model = nn.Sequential(*blocks, nn.Linear(512, 10))
    return ss.Workload(
        model=model,
        data=samples(),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        optimizer=torch.optim.SGD(model.parameters(), lr=trial.lr, momentum=0.9),
    )


def our_seconds(precision: str, batch_size: int = 256, on_step: OnStep = id) -> float:
    cell = Cell(warmup_steps=0, precision=precision, batch_size=batch_size)
    spec = TrialSpec(settings=cell.at(0.01), seed=0, steps=STEPS, job_steps=STEPS)
    return run_trial(build, spec, torch.device("cpu"), on_step).seconds


def in_turns(batch_size: int) -> tuple[float, float]:
    """The seconds of a bare loop and of a whole trial. They take turns, since the speed drifts."""
    began = time.perf_counter()
    settings = {"lr": 0.01, "warmup_steps": 0, "precision": "fp32", "batch_size": batch_size}
    work = build(ss.TrialContext(**settings, seed=0, device="cpu", job_steps=STEPS))
    building, steps = time.perf_counter() - began, []

    def bare_step(_: int) -> None:
        began = time.perf_counter()
        loss = work.loss(work.model, work.data[torch.randint(4096, (batch_size,))])
        work.optimizer.zero_grad()
        loss.backward()
        work.optimizer.step()
        loss.item()
        steps.append(time.perf_counter() - began)

    both = our_seconds("fp32", batch_size, bare_step)
    return building + sum(steps), both - sum(steps)


def loop() -> None:
    torch.set_num_threads(1)
    for batch_size in (256, 128):
        rounds = [in_turns(batch_size) for _ in range(11)][1:]
        over = median(ours / bare - 1 for bare, ours in rounds)
        step = median(bare for bare, _ in rounds) / STEPS
        print(f"Loop: {over:+.1%} over a bare one, on steps of {step * 1e3:.1f} ms")
    half = median(our_seconds("fp16-mixed") / our_seconds("fp32") for _ in range(3))
    print(f"fp16-mixed on a CPU: {half:.2f}x the time of fp32")


def workers() -> None:
    """From the first trial's start to the last one's end, so that importing torch is left out."""

    rates = []
    for count in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            result = ss.search(
                build,
                out=folder,
                space={"batch_size": 256},
                trial_steps=30,
                budget={"trials": 50},
                confirm=False,
                workers=count,
            )
            storage = optuna.storages.JournalStorage(JournalFileBackend(f"{folder}/study.log"))
            trials = optuna.load_study(study_name="stabsearch", storage=storage).trials
        span = max(t.datetime_complete for t in trials) - trials[0].datetime_start
        rates.append(result.cost.search_steps / span.total_seconds())
        if count == 1:
            idle = (span.total_seconds() - result.trials.seconds.sum()) / len(trials)
            print(f"Overhead: {idle * 1e3:.0f} ms a trial, choosing and storing it included")
    print(f"Two workers, one thread each: {rates[1] / rates[0]:.2f}x the steps a second of one")


def choosing() -> None:
    small = {
        "warmup_steps": [0, 5, 15, 40],
        "precision": ["fp32", "bf16", "fp16"],
        "batch_size": [8, 32, 128],
    }
    large = small | {"params": {"a": list(range(10)), "b": list("abcdefghij")}}
    for axes in (small, large):
        space, rng = space_for(axes, STEPS), np.random.default_rng(0)
        proposer, trials, times = Proposer(Evidence(space, ())), [], []
        while len(trials) < 1100:
            began = time.perf_counter()
            proposer = proposer.updated(evidence := Evidence(space, tuple(trials)))
            settings = proposer.propose(evidence, [], np.inf)
            times.append(time.perf_counter() - began)
            limit = -6 + 0.3 * np.log2(2 + settings.cell.warmup_steps)
            failed = bool(np.log2(settings.lr) + rng.normal(0, 0.3) > limit)
            trials.append(as_trial(len(trials), settings, failed, 30 if failed else STEPS, STEPS))
        late = np.array(times[950:]) * 1e3
        print(
            f"Choosing with about 1,000 stored, {len(space.cells):,} cells: mean "
            f"{fmean(late):.1f} ms, median {median(late):.1f} ms, slowest refit {late.max():.0f} ms"
        )


def commands() -> None:
    def timed(*words: str) -> tuple[float, str]:
        began = time.perf_counter()
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
        assert done.returncode in (0, 3), done.stderr
        return time.perf_counter() - began, done.stdout

    print(f"--help: {median(timed('-m', 'stabsearch', '--help')[0] for _ in range(5)):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        tiny = ("-m", "stabsearch", "demo", "--set", "budget.trials=2", "--set", "confirm=false")
        runs = [timed(*tiny, "--out", f"{folder}/{index}")[0] for index in range(5)]
    print(f"A sweep of two trials, from start to report: {median(runs):.1f} s")
    demo = Path(ss.__file__).with_name("demo") / "demo.yaml"
    with tempfile.TemporaryDirectory() as folder:
        code = f"import stabsearch as ss; ss.search({str(demo)!r}, out={folder!r}); "
        seconds, status = timed("-c", code + "print(open('/proc/self/status').read())")
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
    print(f"Demo: {seconds:.0f} s, with a driver of {peak:.0f} MB")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with threadpool_limits(1):
        for part in (loop, workers, choosing, commands):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part()
