from dataclasses import replace

import pytest
import torch

from stabsearch.core.settings import Cell
from stabsearch.core.trial import Kind, TrialSpec
from stabsearch.runners.factory.dry_run import run_dry
from stabsearch.runners.factory.loop import run_trial


@pytest.fixture
def run():
    """One trial of a factory, in this process."""

    def run_one(factory, *, lr=0.01, seed=0, steps=20, job_steps=30, preflight=False, **cell):
        cell = Cell(**{"warmup_steps": 0, "precision": "fp32", "batch_size": 8, **cell})
        kind = Kind.PREFLIGHT if preflight else Kind.SEARCH
        # A new float, as a worker gets: an adapter tells the trial's rate from an equal constant.
        settings = cell.at(float(repr(lr)))
        spec = TrialSpec(settings=settings, seed=seed, steps=steps, job_steps=job_steps, kind=kind)
        spec = replace(spec, validation=(100, 8))
        runner = run_dry if preflight else run_trial
        return runner(factory, spec, torch.device("cpu"), lambda step: None)

    return run_one
