"""A study's trials as the evidence that a sweep would hold."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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
from stabsearch.integrations.optuna.outcomes import counting_crashes, result_of
from stabsearch.integrations.optuna.reports import Curve, Curves, as_rate, usual_start
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.space import Space, usual_limit


def all_trials(study: Study) -> list[FrozenTrial]:
    """Under Hyperband, `study.trials` shows a sampler only one bracket."""
    return study._storage.get_all_trials(study._study_id, deepcopy=False)


def sign_of(study: Study) -> int:
    """What turns the study's first objective into a loss."""
    return -1 if study.directions[0] is StudyDirection.MAXIMIZE else 1


def expected_limit(rates: RateAxis) -> float:
    """The optimizer is not known, but people give a range that reaches well below its limit."""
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

    def _shortened(self, spec: TrialSpec) -> TrialSpec:
        return spec

    def octaves_below_peak(self, spec: TrialSpec) -> float:
        return 0.0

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
        curves = {curve.trial.number: curve for curve in (known or Curves()).of(self.used, sign)}
        start = usual_start(curves.values(), lr)
        results = {}
        for number, curve in curves.items():
            is_higher = start and curve.trial.params[lr] > start.lr
            results[number] = result_of(curve, start if is_higher else None)
        self.grid = Grid.of(spread, [(t.params, results[t.number].failed) for t in self.used])
        self._plan = _plan(rates, self.grid, 1, {})
        placed = {t.number: settings for t in self.used if (settings := self.settings_of(t.params))}
        whole = [result.steps for result in results.values() if result.outcome is Outcome.STABLE]
        usual = median_high(whole or [max([1, *(result.steps for result in results.values())])])
        lengths = dict[Cell, int]()
        for number, result in results.items():
            cell = placed[number].cell
            own = result.steps if result.stopped_early else max(usual, result.steps)
            lengths[cell] = max(own, lengths.get(cell, 0))
        specs = {
            number: TrialSpec(settings=settings, seed=number, steps=usual, job_steps=usual)
            for number, settings in placed.items()
        }
        runs = [_as_trial(curves[n], specs[n], result) for n, result in results.items()]
        taken = {axis.name for axis in self.grid.axes.values()}
        facts = Facts(
            environment={"device": "unknown"}, ignored=[a for a in AXES if a not in taken]
        )
        plan = _plan(rates, self.grid, usual, lengths)
        where = Space(plan, facts, expected_limit=expected_limit(rates))
        self.evidence = Evidence(where, counting_crashes(runs))

    def settings_of(self, params: Mapping[str, Any]) -> Settings | None:
        """None for a trial that has not asked for all its parameters."""
        if not (lr := as_rate(params.get(self.lr))) or self.grid.axes.keys() - params.keys():
            return None
        return self._plan.cell_at(self.grid.place(params)).at(lr)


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
    return {
        name: list({repr(one): one for one in each[::-1]}.values())[::-1]  # lists have no hash
        for name, each in found.items()
        if len(each) == len(trials)
    }


def _plan(rates: RateAxis, grid: Grid, steps: int, lengths: Mapping[Cell, int]) -> Plan:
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
        lengths=lengths,
    )
