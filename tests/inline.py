"""Run whole sweeps in the test's own process.

Training, Optuna and the journal are real; only the seconds that a worker takes to import torch
are saved. tests/executors holds the real executors to the same behaviour.
"""

import importlib
import sys
from pathlib import Path
from unittest import mock

import torch

import stabsearch as ss
from stabsearch.core.settings import Cell
from stabsearch.core.trial import TrialSpec
from stabsearch.executors.base import Finished
from stabsearch.executors.trial_runner import TrialRunner
from stabsearch.runners.factory.loop import run_trial

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "experiments" / "incidents"))
faults, silent = map(importlib.import_module, ["faults", "silent"])
torch.set_num_threads(1)


class InlineExecutor:
    slots = 1
    steps_in_flight = 0

    def __init__(self, config, setup):
        self._runner = TrialRunner(setup)
        self._finished = []

    def submit(self, ticket, spec):
        self._finished.append(Finished(ticket, self._runner.run(spec, lambda step: None)))

    def collect(self, timeout):
        finished, self._finished = self._finished, []
        return finished

    def close(self):
        self._finished = []


def _inline(command):
    def run(factory, out, **config):
        """A `share`, or "default", chooses the lengths itself. Otherwise they are kept short."""
        defaults = {"trial_steps": 40, "job_steps": 120, "confirm": {"runs": 3}}
        if share := config.pop("share", None):
            defaults = {} if "job_samples" in config else {"job_steps": 10_000}
            defaults |= {} if share == "default" else {"budget": {"share": share}}
        config = defaults | {"device": "cpu"} | config
        with mock.patch("stabsearch.driver.open_executor", InlineExecutor):
            return command(factory, out=out, **config)

    return run


search, check = _inline(ss.search), _inline(ss.check)


def rescue(factory, out, **config):
    with mock.patch("stabsearch.driver.open_executor", InlineExecutor):
        return ss.rescue(factory, out=out, device="cpu", **config)


def train(result, **options):
    with mock.patch("stabsearch.driver.open_executor", InlineExecutor):
        return ss.train(result, **options)


def diagnose(folder, **options):
    with mock.patch("stabsearch.driver.open_executor", InlineExecutor):
        return ss.diagnose(folder, **options)


def spec_of(lr=0.01, seed=0, steps=30, **cell):
    cell = Cell(**{"warmup_steps": 0, "precision": "fp32", "batch_size": 32} | cell)
    return TrialSpec(settings=cell.at(lr), seed=seed, steps=steps, job_steps=1000)


def trial_of(factory, **settings):
    return run_trial(factory, spec_of(**settings), torch.device("cpu"))
