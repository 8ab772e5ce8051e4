"""A study's trials as the evidence that a sweep would hold."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import median_high
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from stabsearch.config.plan import Plan, RateAxis
from stabsearch.core.axes import AXES
from stabsearch.core.facts import Facts
from stabsearch.core.settings import Cell, Settings
from stabsearch.core.trial import Outcome, Trial, TrialResult, TrialSpec
from stabsearch.integrations.optuna.grid import Grid, rates_of
from stabsearch.integrations.optuna.outcomes import counting_crashes, results_of
from stabsearch.integrations.optuna.reports import Curve, Curves, as_rate
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.space import Space, usual_limit


def all_trials(study: Study) -> list[FrozenTrial]:
    """Every trial. Under Hyperband, `study.trials` shows a sampler only one bracket."""
    return study._storage.get_all_trials(study._study_id, deepcopy=False)


def sign_of(study: Study) -> int:
    """What turns the study's first objective into a loss."""
    return -1 if study.directions[0] is StudyDirection.MAXIMIZE else 1


def expected_limit(rates: RateAxis) -> float:
    """Guess the limit with no optimizer known. People's ranges reach well below it."""
    low, high = rates.bounds
    return min(max(usual_limit(""), math.sqrt(low * high)), high)


@dataclass(frozen=True, kw_only=True)
class _StudyPlan(Plan):
    """The objective decides how long a trial runs, and takes no rate outside its range."""

    lengths: Mapping[Cell, int] = field(default_factory=dict)

    @property
    def has_only_curves(self) -> bool:
        return True

    def trial_length(self, cell: Cell) -> int:
        return self.lengths.get(cell, self.trial_steps)

    def trial_cell(self, cell: Cell) -> Cell:
        return cell

    def scout_rate(self, lr: float) -> float:
        return self.rates.nearest(lr)


class StudyEvidence:
    def __init__(
        self,
        trials: Sequence[FrozenTrial],
        lr: str,
        sign: int,
        space: Mapping[str, BaseDistribution] | None = None,
        known: Curves | None = None,
    ) -> None:
        """The map covers `space`, or else all that the trials have had in common."""
        self.lr = lr
        ended = [t for t in trials if t.state.is_finished() and as_rate(t.params.get(lr))]
        spread = {name: [each] for name, each in space.items()} if space else shared_space(ended)
        rates = rates_of(spread.pop(lr))
        self.used = [trial for trial in ended if spread.keys() <= trial.params.keys()]
        curves = (known or Curves()).of(self.used, sign)
        results = results_of(curves, lr)
        self.grid = Grid.of(spread, [(t.params, results[t.number].failed) for t in self.used])
        cells = {trial.number: self.grid.cell_of(trial.params) for trial in self.used}
        plan = _plan(rates, self.grid, results, cells)
        steps = plan.trial_steps
        runs = []
        for curve in curves:
            number = curve.trial.number
            settings = cells[number].at(float(curve.trial.params[lr]))
            spec = TrialSpec(settings=settings, seed=number, steps=steps, job_steps=steps)
            runs.append(_as_trial(curve, spec, results[number]))
        taken = {axis.name for axis in self.grid.axes.values()}
        ignored = [axis for axis in AXES if axis not in taken]
        facts = Facts(environment={"device": "unknown"}, ignored=ignored)
        where = Space(plan, facts, expected_limit=expected_limit(rates))
        self.evidence = Evidence(where, counting_crashes(runs))

    def settings_of(self, params: Mapping[str, Any]) -> Settings | None:
        """Place a trial on the map, if it has asked for all its parameters."""
        lr = as_rate(params.get(self.lr))
        if not lr or self.grid.axes.keys() - params.keys():
            return None
        return self.grid.cell_of(params).at(lr)


def _as_trial(curve: Curve, spec: TrialSpec, result: TrialResult) -> Trial:
    """Return the same object while nothing changes, since the judges keep their readings by it."""
    last = curve.as_trial
    if last is None or last.spec != spec or last.result != result:
        last = curve.as_trial = Trial(number=curve.trial.number, spec=spec, result=result)
    return last


def best_trial(evidence: Evidence) -> Trial | None:
    judged = evidence.judgements
    finished = (trial for trial in evidence.survivors if judged[trial].run)
    return min(finished, key=lambda trial: judged[trial].final_loss or 0.0, default=None)


def shared_space(trials: Sequence[FrozenTrial]) -> dict[str, list[BaseDistribution]]:
    """The parameters that every trial has, each with its distributions, the newest last."""
    # One that raised may not have come to ask for them all.
    trials = [trial for trial in trials if trial.values or trial.intermediate_values] or trials
    found = defaultdict[str, list[BaseDistribution]](list)
    for trial in trials:
        for name, distribution in trial.distributions.items():
            found[name].append(distribution)
    return {name: _distinct(each) for name, each in found.items() if len(each) == len(trials)}


def _distinct(distributions: Sequence[BaseDistribution]) -> list[BaseDistribution]:
    """One of each, in the order of their last use."""
    newest_first = (each for each, _ in groupby(reversed(distributions)))
    by_text = {repr(each): each for each in newest_first}  # a list among choices has no hash
    return list(reversed(by_text.values()))


def _plan(
    rates: RateAxis, grid: Grid, results: Mapping[int, TrialResult], cells: Mapping[int, Cell]
) -> Plan:
    """Describe the study as the map needs it. `results` and `cells` are by the trial's number."""
    whole = [result.steps for result in results.values() if result.outcome is Outcome.STABLE]
    longest = max([1, *(result.steps for result in results.values())])
    steps = median_high(whole) if whole else longest
    lengths: dict[Cell, int] = {}
    for number, result in results.items():
        own = result.steps if result.stopped_early else max(steps, result.steps)
        lengths[cells[number]] = max(own, lengths.get(cells[number], 0))
    return _StudyPlan(
        label="",
        rates=rates,
        axes=grid.values,
        chosen=[],
        max_grad_norm=None,
        warmup_start=0.0,
        baseline=None,
        trial_steps=steps,
        job_steps=steps,
        budget_steps=None,
        budget_trials=None,
        budget_seconds=None,
        confirm_runs=0,
        confirm_steps=steps,
        seed=0,
        fixed_warmup=True,  # no trial's warmup is shortened
        lengths=lengths,
    )
