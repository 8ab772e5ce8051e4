"""A workload that misbehaves on request, and ways to drive an executor or a command by hand."""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

import stabsearch as ss
from stabsearch.core.settings import Cell
from stabsearch.core.trial import TrialSpec

DEADLINE_SECONDS = 180
# A script with no torch to import: `train.py LR SEED`. It diverges above a rate of 2 / 8.
DESCENT = """
import random, sys
lr, x = float(sys.argv[1]), 1.0
random.seed(sys.argv[2])
for step in range(1, 10**9):
    error = x - random.gauss(0, 0.01)
    x -= lr * 8 * error
    print(f"step {step} loss {4 * error * error:.6g}")
"""


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def misbehaving_factory(folder):
    """A closure, so that it travels by value as a notebook's function does."""

    def note(name, **facts):
        with Path(folder, name).open("a") as file:
            file.write(json.dumps({"pid": os.getpid(), **facts}) + "\n")

    def check_source():
        if Path(folder, "broken").exists():
            raise ImportError("a module is missing")

    class Source:
        def __reduce__(self):  # runs as a worker loads the factory
            return check_source, ()

    @ss.cached
    def load(source=Source()):  # noqa: B008
        import torch

        note("loads")
        return [(row, row.sum()) for row in torch.randn(32, 4)]

    def build(trial, *, fault=None):
        import torch

        note("trials", seed=trial.seed, home=os.environ["HOME"], directory=str(Path.cwd()))
        print(f"building seed {trial.seed}")
        steps = iter(range(1, 10**9))

        def loss(model, batch):
            if fault and next(steps) == 3:
                misbehave(fault, torch)
            return (model(batch[0])[:, 0] - batch[1]).square().mean()

        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=trial.lr)
        return ss.Workload(model=model, data=load(), loss=loss, optimizer=optimizer)

    def misbehave(fault, torch):
        if fault in ("segfault", "freeze"):
            sleeper = [sys.executable, "-c", "import time; time.sleep(900)"]
            note("children", child=subprocess.Popen(sleeper, start_new_session=True).pid)
        if fault == "segfault":
            ctypes.string_at(0)
        elif fault == "freeze":
            ctypes.PyDLL(None).sleep(900)  # holds the interpreter lock
        elif fault == "oom":
            torch.empty(2**55)
        elif fault == "gate":
            while not Path(folder, "open").exists():
                time.sleep(0.02)
        else:
            raise RuntimeError(fault)

    return build


def notes(folder, name):
    path = Path(folder, name)
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def spec(*, seed=0, lr=0.05, steps=20, precision="fp32", batch_size=8, **params):
    cell = Cell(
        warmup_steps=0, precision=precision, batch_size=batch_size, params=tuple(params.items())
    )
    return TrialSpec(settings=cell.at(lr), seed=seed, steps=steps, job_steps=1000)


def collect_until(executor, condition):
    """The results by ticket, once `condition` holds for them."""
    results, deadline = {}, time.monotonic() + DEADLINE_SECONDS
    while not condition(results):
        assert time.monotonic() < deadline, f"only {results} came back"
        results |= {each.ticket: each.result for each in executor.collect(0.1)}
    return results


def run(executor, *specs):
    """At most as many as there are slots."""
    for ticket, each in enumerate(specs):
        executor.submit(ticket, each)
    results = collect_until(executor, lambda results: len(results) == len(specs))
    return [results[ticket] for ticket in range(len(specs))]


def shell(script, folder, environment=None):
    """Run an example of the manual as in this interpreter's activated environment."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        ["bash", "-c", script],
        cwd=folder,
        env=os.environ | {"PATH": path} | (environment or {}),
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )
