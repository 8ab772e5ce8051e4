"""Drive the real proposer against an oracle in place of training, and read maps off trials."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stabsearch.config.defaults import make_plan
from stabsearch.config.schema import validate
from stabsearch.core.facts import Facts
from stabsearch.core.settings import Settings
from stabsearch.core.summary import RegionEntry
from stabsearch.core.trial import Outcome, Trial, TrialResult, TrialSpec
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.proposer import Proposer
from stabsearch.mapping.region import region_of
from stabsearch.mapping.space import Space

# Whether a trial of these settings fails, and the steps that it takes.
Oracle = Callable[[Settings], tuple[bool, int]]
LEARNING_CURVE = [1 / step for step in range(1, 31)]


def space_for(axes: dict, steps: int, optimizer: str = "") -> Space:
    config = validate({"space": axes, "trial_steps": steps}, "benchmark")
    return Space(make_plan(config, "benchmark", check=False), Facts(optimizer=optimizer))


def as_trial(number: int, settings: Settings, failed: bool, steps: int, length: int) -> Trial:
    outcome = Outcome.NONFINITE if failed else Outcome.STABLE
    losses = [LEARNING_CURVE[0], 0.5 + 1e-9 * number, *LEARNING_CURVE[2:]]  # or runs count as one
    result = TrialResult(outcome=outcome, steps=steps, curves={"loss": losses})
    spec = TrialSpec(settings=settings, seed=number, steps=length, job_steps=length)
    return Trial(number=number, spec=spec, result=result)


def sampled(space: Space, oracle: Oracle, budget: int) -> list[Trial]:
    trials, proposer = [], Proposer(evidence := Evidence(space, ()))
    while settings := proposer.propose(evidence, [], budget - sum(t.result.steps for t in trials)):
        length = space.plan.trial_length(settings.cell)
        trials.append(as_trial(len(trials), settings, *oracle(settings), length))
        proposer = proposer.updated(evidence := Evidence(space, tuple(trials)))
    return trials


def within(trials: Sequence[Trial], costs: Sequence[float], budget: float) -> list[Trial]:
    return list(trials[: np.searchsorted(np.cumsum(costs), budget, side="right")])


def estimated_limits(space: Space, trials: Sequence[Trial]) -> dict[tuple, float]:
    """The model's log2 limit for each cell, whether or not a report would show it yet."""
    evidence = Evidence(space, trials)
    return {
        tuple(cell.axes().values()): evidence.limit(cell)[0] for cell in space.plan.mapped_cells
    }


def intervals(
    space: Space, trials: Sequence[Trial], limits: dict[tuple, float]
) -> Iterator[tuple[RegionEntry, float]]:
    """Each reported entry that has an interval, with the true limit as a rate."""
    for cell, entry in region_of(Evidence(space, trials)).items():
        if entry.lr_limit is not None:
            yield entry, 2 ** limits[tuple(cell.axes().values())]


def mean_error(estimates: dict[tuple, float], limits: dict[tuple, float]) -> float:
    return math.fsum(abs(estimates[cell] - limits[cell]) for cell in limits) / len(limits)
