"""`ss.StabilitySampler`: a sweep's proposer, as an Optuna sampler."""

import math
import random
import secrets
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial, TrialState

from stabsearch.core.axes import AXES
from stabsearch.core.errors import suggest
from stabsearch.core.settings import Settings
from stabsearch.core.trial import Outcome, Trial, TrialResult
from stabsearch.integrations.optuna.evidence import (
    StudyEvidence,
    all_trials,
    best_trial,
    expected_limit,
    shared_space,
    sign_of,
)
from stabsearch.integrations.optuna.grid import Range, first_value, label_of, nearest_step, rates_of
from stabsearch.integrations.optuna.policy import STUDY
from stabsearch.integrations.optuna.reports import PROPOSAL, RATE_NAME, Curves
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.policy import SEARCH
from stabsearch.mapping.proposer import Proposer

# Under `n_jobs`, each thread must see what the one before it chose.
_CHOOSING = threading.Lock()


class StabilitySampler(BaseSampler):
    """Chooses the trials that say most about where training fails, not those with the best loss.

    Every choice follows from the study, so it keeps no state.

    Args:
        seed: Fixes its choices.
        lr: The name of the learning rate.
    """

    def __init__(self, *, seed: int | None = None, lr: str = "lr") -> None:
        self._seed = new_seed() if seed is None else seed
        self._lr = lr
        self._curves = Curves()

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        study._storage.set_trial_system_attr(trial._trial_id, RATE_NAME, self._lr)

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        ended = [t for t in all_trials(study) if t.state.is_finished() and self._lr in t.params]
        return {name: each[-1] for name, each in shared_space(ended).items()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        with _CHOOSING:
            others = [each for each in all_trials(study) if each.number != trial.number]
            params = propose(others, self._lr, sign_of(study), search_space, self._curves)
            plain = {name: label_of(value) for name, value in params.items()}
            study._storage.set_trial_system_attr(trial._trial_id, PROPOSAL, plain)
        return {
            name: params[name] if name in params else self.sample_independent(study, trial, name, d)
            for name, d in search_space.items()
        }

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        is_rate = param_name == self._lr
        return draw(self._seed, trial.number, param_name, param_distribution, is_rate=is_rate)

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        if values and trial.params and not any(self._lr in t.params for t in all_trials(study)):
            warnings.warn(
                f"StabilitySampler is sampling at random: no parameter is named {self._lr!r}. Give "
                f'it the learning rate\'s name as lr="NAME". {suggest(self._lr, trial.params)}',
                stacklevel=2,
            )


def new_seed() -> int:
    """Draw a seed, but not from `random`, which training code seeds."""
    return secrets.randbits(32)


def draw(
    seed: int, number: int, name: str, distribution: BaseDistribution, *, is_rate: bool
) -> Any:
    """Draw a value by the trial's number, or processes that share a seed would draw alike."""
    rng = random.Random(f"{seed} {number} {name}")
    if is_rate and _holds_rates(distribution):
        rates = rates_of([distribution])
        low, high = rates.bounds
        if not (rates.low or rates.values):
            low = high / STUDY.open_range
        if number == 0:
            lr = expected_limit(rates) / SEARCH.ladder_factor
        else:
            lr = low * (high / low) ** rng.random()
        return _as_asked(rates.nearest(lr), distribution)
    if number == 0 and name in AXES:
        return first_value(name, distribution)
    sampler: Any = RandomSampler(rng.getrandbits(32))
    return sampler.sample_independent(None, None, name, distribution)  # it reads neither


def propose(
    trials: Sequence[FrozenTrial],
    lr: str,
    sign: int,
    space: Mapping[str, BaseDistribution],
    known: Curves,
) -> dict[str, Any]:
    """Choose the rate and the map's axes, or nothing if no trial is worth more than another."""
    if lr not in space or not _holds_rates(space[lr]):
        return {}
    study = StudyEvidence(trials, lr, sign, space, known)
    pending = _pending(trials, study)
    evidence = _as_if_unpruned(study.evidence)
    if best := best_trial(evidence):
        evidence = _as_if_ended(evidence, pending, best)
    elif pending:  # with nothing to go by, they would all gather at the usual limit
        return {}
    settings = Proposer(evidence).propose(evidence, [], math.inf)
    if not settings:
        return {}
    return {lr: _as_asked(settings.lr, space[lr])} | study.grid.params_of(settings.cell)


def _pending(trials: Sequence[FrozenTrial], study: StudyEvidence) -> list[Settings]:
    """The settings of the running trials, but for those that later ones have long overtaken."""
    complete = sorted(trial.number for trial in trials if trial.state is TrialState.COMPLETE)
    killed_before = complete[-STUDY.overtaken] if len(complete) >= STUDY.overtaken else 0
    running = [t for t in trials if t.state is TrialState.RUNNING and t.number >= killed_before]
    placed = (study.settings_of(t.system_attrs.get(PROPOSAL, {}) | t.params) for t in running)
    return [settings for settings in placed if settings]


def _as_if_unpruned(evidence: Evidence) -> Evidence:
    """Take pruned trials for survivors, so that they lead up to the rates that fail.

    A pruner stops the poor runs just below the limit, which would otherwise be asked for for ever.
    The map itself leaves them out.
    """
    pruned = [trial for trial in evidence.trials if trial.result.outcome is Outcome.STALLED]
    if not pruned or not (best := best_trial(evidence)):
        return evidence
    lies = {trial: replace(trial, result=best.result) for trial in pruned if trial.lr > best.lr}
    return replace(evidence, trials=[lies.get(trial, trial) for trial in evidence.trials])


def _as_if_ended(evidence: Evidence, running: Sequence[Settings], best: Trial) -> Evidence:
    """Give the running trials outcomes, by a limit drawn afresh so that they spread out."""
    if not running:
        return evidence
    luck = random.Random(f"{len(evidence.trials)} {len(running)}").gauss(0, STUDY.boldness)
    lies = []
    for settings in running:
        mean, limit_sd = evidence.limit(settings.cell)
        fails = math.log2(settings.lr) > mean + luck * limit_sd
        result = TrialResult(outcome=Outcome.NONFINITE, steps=1) if fails else best.result
        lies.append(replace(best, spec=replace(best.spec, settings=settings), result=result))
    return replace(evidence, trials=[*evidence.trials, *lies])


def _holds_rates(distribution: BaseDistribution) -> bool:
    rates = rates_of([distribution])
    return bool(rates.values or rates.high)


def _as_asked(lr: float, distribution: BaseDistribution) -> Any:
    """Put the rate on a step of its range, and give it the range's type."""
    if isinstance(distribution, Range) and not distribution._contains(lr):
        lr = nearest_step(distribution, lr)
    return distribution.to_external_repr(distribution.to_internal_repr(lr))
