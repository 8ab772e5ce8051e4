"""Made-up trials, and sweeps that run on them, for testing decisions without training."""

import itertools
from dataclasses import replace

import numpy as np

from stabsearch.config.defaults import make_plan
from stabsearch.config.schema import validate
from stabsearch.core.facts import Facts
from stabsearch.core.settings import Cell
from stabsearch.core.trial import Outcome, Trial, TrialResult, TrialSpec
from stabsearch.executors.base import Finished
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.space import Space
from stabsearch.store.journal import Journal
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.meter import Meter
from stabsearch.sweep.pool import Pool

CELL = Cell(warmup_steps=0, precision="fp32", batch_size=32)
START, BEST = 2.3, 0.3
_numbers = itertools.count()


def curve(*levels, steps=100, noise=0.02, seed=0):
    """Straight lines through the levels, with noise."""
    line = np.interp(np.linspace(0, 1, steps), np.linspace(0, 1, len(levels)), levels)
    return (line + np.random.default_rng(seed).normal(0, noise, steps)).tolist()


def finished(losses, **fields):
    return TrialResult(steps=len(losses), curves={"loss": losses}, **fields)


def learns(steps=100, seed=0, **fields):
    return finished(curve(START, *[BEST] * 3, steps=steps, seed=seed), **fields)


def goes_nan(step, seed=0):
    """After a rise, so that it is not taken for a fault of the data."""
    return replace(
        finished(curve(START, 1e4, steps=step, seed=seed)), outcome=Outcome.NONFINITE, phase="loss"
    )


def crashes(outcome=Outcome.ERROR):
    return TrialResult(outcome=outcome, detail="Traceback\nKeyError: 'x'")


def crashes_at(step):
    return replace(learns(step), outcome=Outcome.ERROR, crashed=True, message="KeyError: 'x'")


def trial(lr, result, *, steps=100, job_steps=1000, **cell):
    number, settings = next(_numbers), replace(CELL, **cell).at(lr)
    spec = TrialSpec(settings=settings, seed=number, steps=steps, job_steps=job_steps)
    return Trial(number=number, spec=spec, result=result)


def bracketing(limit, **cell):
    """Trials of 100 steps on both sides of a sharp limit."""
    rates = [limit * 2**octaves for octaves in (-3, -1, -0.5, -0.25, 0.25, 0.5, 1) * 2]
    results = [learns(seed=n) if lr < limit else goes_nan(20, n) for n, lr in enumerate(rates)]
    return [trial(lr, result, **cell) for lr, result in zip(rates, results, strict=True)]


def plan_of(space=None, check=False, **config):
    config = {
        "space": {"warmup_steps": 0} | (space or {}),
        "job_steps": 1000,
        "trial_steps": 100,
    } | config
    return make_plan(validate(config, "test"), "test", check=check)


def evidence_of(trials, space=None, **config):
    return Evidence(Space(plan_of(space, **config), Facts()), trials)


class Oracle:
    """An executor whose results come from a function of the spec, in the order of submission."""

    steps_in_flight = 0

    def __init__(self, answer, slots):
        self._answer, self.slots, self._waiting, self.specs = answer, slots, [], []

    def submit(self, ticket, spec):
        self.specs.append(spec)
        self._waiting.append(Finished(ticket, self._answer(spec)))

    def collect(self, timeout):
        return [self._waiting.pop(0)]


def sweep_of(folder, answer, trials=(), *, slots=1, **config):
    """A sweep past its preflight, and the list of all that it goes on to run."""
    journal, plan, oracle = Journal(folder, writable=True), plan_of(**config), Oracle(answer, slots)
    journal.plan = plan
    return Sweep(Pool(plan, oracle, Meter(plan, oracle, [], 0)), journal, trials), oracle.specs


def limit_at(limit, octaves_per_doubling=0.0):
    """A workload whose limit falls with the length of the run, from `limit` at 100 steps."""

    def answer(spec):
        steps = np.arange(20, spec.steps + 1)
        over = spec.settings.lr > limit * np.maximum(steps / 100, 1) ** -octaves_per_doubling
        return (
            goes_nan(int(steps[over][0]), spec.seed)
            if over.any()
            else learns(spec.steps, spec.seed)
        )

    return answer
