"""The Optuna sampler that hunts the boundary between stable and failing rates."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from stabsearch.core.settings import PRECISIONS, Cell, Settings
from stabsearch.core.trial import Trial
from stabsearch.mapping.evidence import Group, StabilityMap, Territory
from stabsearch.mapping.ladder import next_rung
from stabsearch.stats.acquisition import Lookahead
from stabsearch.stats.kernel import Floats
from stabsearch.store.journal import optuna_params

# The model is fitted again once the trials have grown by this share.
REFIT_GROWTH = 0.06
WORKING_CELLS = 200
# Candidate rates, in deviations from a cell's limit. Higher ones would fail sooner and cost less,
# but lucky survivors are commoner up there than a probit expects, and would lift the estimate.
OFFSETS = np.array([-1.0, -0.6, -0.3, 0.0, 0.3])
# Trials after which each value of each axis is made to show a survivor.
PROVE_AFTER = 14
# Or sooner, once it has failed this often.
MANY_FAILURES = 4
MAX_REPEATS = 8
# Octaves by which the rate rises, once it is that far above the usual limit and nothing fails.
STRIDE = 2.0
# The limits' mean deviation at which a map is sharp, in octaves. Where seeds disagree widely, a
# share of their spread will do: more trials would lift the safe rates by next to nothing.
SHARP, SHARP_SHARE = 0.22, 0.4


class BoundarySampler(BaseSampler):
    """Proposes the trial that shrinks the limits' uncertainty most for its cost.

    Optuna's own samplers seek a best value and drop pruned trials; here those are half the data.
    """

    def __init__(self, territory: Territory) -> None:
        self._territory, self._plan = territory, territory.plan
        self._fitted_on = -1
        self._proposal: Settings | None = None
        self.climbing = True

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """The rate and the cell were chosen together, by `propose`, before the trial was opened."""
        assert self._proposal is not None
        return optuna_params(self._proposal)[param_name]

    def propose(
        self, trials: Sequence[Trial], running: Sequence[Settings], max_steps: float
    ) -> Settings | None:
        """The next trial of at most `max_steps`, or None if no trial is worth running now."""
        self.refresh(trials)
        lookahead = self._lookahead.copy()
        unseen = [*running, *(trial.spec.settings for trial in trials[self._fitted_on :])]
        self._count_on(lookahead, unseen)
        self._proposal = (
            self._climb(trials, running, max_steps)
            or self._screen(unseen, max_steps)
            or self._hunt(lookahead, trials, unseen, max_steps)
        )
        return self._proposal

    def refresh(self, trials: Sequence[Trial]) -> None:
        fresh = trials[max(0, self._fitted_on) :]
        lost = any(not trial.result.outcome.is_evidence for trial in fresh)
        overdue = len(fresh) > REFIT_GROWTH * self._fitted_on
        if overdue or lost or (fresh and self.climbing):
            self._fit(trials)

    @property
    def is_sharp(self) -> bool:
        """Whether the limits that can be measured cheaply are known well enough."""
        if self.climbing or self._failures_by_unproven:
            return False
        return self._deviation < max(SHARP, SHARP_SHARE * self.stability.model.seed_sd)

    def _fit(self, trials: Sequence[Trial]) -> None:
        territory, self._fitted_on = self._territory, len(trials)
        stability = StabilityMap(territory, trials, nothing_has_learned=True)
        self._open = [cell for cell in territory.cells if not stability.zone_of(cell)]
        self._rung = self._next_rung(stability, trials)
        self.climbing = self._rung is not None
        if not self.climbing and not stability.learners:
            stability = StabilityMap(territory, trials)
        self.stability = stability
        self._failures_by_unproven = self._unproven()
        self._cells = self._working_set()
        self._position = {cell: position for position, cell in enumerate(self._cells)}
        self._levels = [frozenset(cell.axes().items()) for cell in self._cells]
        indices = np.array([territory.index[cell] for cell in self._cells], dtype=np.intp)
        mean, covariance = stability.model.joint(indices)
        wanted = set(territory.targets)
        targets = np.array([cell in wanted for cell in self._cells], dtype=float)
        self._lookahead = Lookahead(mean, covariance, stability.model.seed_sd, targets)
        # Trials that told nothing count as run, or the sampler would ask for them for ever.
        self._count_on(
            self._lookahead, [t.spec.settings for t in trials if t not in stability.failed]
        )
        self._lengths = np.array([self._plan.trial_length(cell) for cell in self._cells])
        self._costly = np.array([cell in territory.stand_ins for cell in self._cells], dtype=bool)
        shares = [t.result.steps / t.spec.steps for t, bad in stability.failed.items() if bad]
        self._failure_cost = fmean([0.6, 0.6, *shares])
        # Listed rates and the range's ends come up again and again, long after they are known.
        repeats = Counter((trial.spec.settings, bad) for trial, bad in stability.failed.items())
        self._settled = [
            (self._position[settings.cell], math.log2(settings.lr))
            for (settings, _), count in repeats.items()
            if count >= MAX_REPEATS and settings.cell in self._position
        ]
        self._ceiling = _crash_ceiling(stability, trials)
        self._stride_to = self._next_stride()
        deviations = np.sqrt(covariance.diagonal())
        low, high = np.log2(self._plan.rates.bounds)
        inside = (low < mean + deviations) & (mean - deviations < high) & ~self._costly
        self._deviation = float(deviations[inside].mean()) if inside.any() else 0.0

    def _next_rung(self, stability: StabilityMap, trials: Sequence[Trial]) -> Settings | None:
        cheap = [cell for cell in self._open if cell not in self._territory.stand_ins]
        if not cheap:
            return None
        sizes = sorted({cell.batch_size for cell in cheap})
        gentlest = min(
            cheap,
            key=lambda cell: (
                PRECISIONS.index(cell.precision),
                cell.batch_size != sizes[len(sizes) // 2],
                self._plan.trial_length(cell),
                -cell.warmup_steps,
            ),
        )
        lr = next_rung(stability, gentlest, trials)
        return None if lr is None else gentlest.at(lr)

    def _next_stride(self) -> float:
        """The least log rate to try while none fails: far from its prior, the model creeps."""
        seen = self.stability.observations
        highest = max((each.log_rate for each in seen), default=-math.inf)
        if any(each.failed for each in seen) or highest < self._territory.centre + STRIDE:
            return -math.inf
        return highest + STRIDE

    def _unproven(self) -> dict[Group, list[float]]:
        """What must still show a survivor, and the rates at which it has failed."""
        stability, found = self.stability, defaultdict[Group, list[float]](list)
        for cell in self._open:
            if cell not in self._territory.stand_ins:
                for level in stability.unproven_levels(cell):
                    found[frozenset([level])] += stability.rates_in(cell, failed=True)
        doubts = stability.doubts.items()
        return {
            group: rates for group, rates in doubts if len(rates) >= min(3, len(group)) > 1
        } | found

    def _working_set(self) -> list[Cell]:
        if len(self._open) <= WORKING_CELLS:
            return self._open
        rng = np.random.default_rng([self._plan.seed, self._fitted_on])
        shuffled = [self._open[position] for position in rng.permutation(len(self._open))]
        examples = {level: cell for cell in shuffled for level in cell.axes().items()}
        return list(dict.fromkeys([*examples.values(), *shuffled[:WORKING_CELLS]]))

    def _count_on(self, lookahead: Lookahead, settings: Sequence[Settings]) -> None:
        for each in settings:
            if each.cell in self._position:
                lookahead.count_on(self._position[each.cell], math.log2(each.lr))

    def _climb(
        self, trials: Sequence[Trial], running: Sequence[Settings], max_steps: float
    ) -> Settings | None:
        rung = self._rung
        if rung is None or any(each.cell == rung.cell for each in running):
            return None
        return rung if self._plan.trial_length(rung.cell) <= max_steps else None

    def _screen(self, unseen: Sequence[Settings], max_steps: float) -> Settings | None:
        """Settle at the floor rate whatever looks as if no rate will help it."""
        suspects = [("precision", name) for name in self._territory.facts.suspect_precisions]
        for group, failures in self._failures_by_unproven.items():
            if len(group) > 1:
                continue
            (level,) = group
            sinking = len(failures) >= MANY_FAILURES and min(failures) < self.stability.usual / 16
            doubted = level in suspects or (sinking and not self.climbing)
            if not doubted or any(level in each.cell.axes().items() for each in unseen):
                continue
            cells = [cell for cell in self._open if level in cell.axes().items()]
            # Unlike cells, so that what their failures share is the cause and nothing else.
            tried = Counter(
                other
                for trial in self.stability.judgements
                if level in trial.spec.settings.cell.axes().items()
                for other in trial.spec.settings.cell.axes().items()
            )
            cell = min(cells, key=lambda each: sum(tried[other] for other in each.axes().items()))
            if self._plan.trial_length(cell) <= max_steps:
                return cell.at(self._plan.rates.nearest(self.stability.floor))
        return None

    def _hunt(
        self,
        lookahead: Lookahead,
        trials: Sequence[Trial],
        unseen: Sequence[Settings],
        max_steps: float,
    ) -> Settings | None:
        costly_so_far = sum(
            trial.spec.steps > self._lengths.min(initial=10**12) * 3 for trial in trials
        )
        affordable = self._lengths <= np.where(self._costly, max_steps / 2, max_steps)
        budgeted = bool(self._plan.budget_steps or self._plan.budget_trials)
        if not budgeted or 4 * (costly_so_far + 1) > len(trials):
            affordable &= ~self._costly
        if not affordable.any():
            return None
        log_rates = self._allowed(
            lookahead.mean[:, None] + lookahead.predictive_sd[:, None] * OFFSETS
        )
        risk = lookahead.risk(log_rates)
        cost = self._lengths[:, None] * (1 - risk + risk * self._failure_cost + 0.05)
        score = lookahead.value(log_rates) / cost * affordable[:, None]
        for position, settled in self._settled:
            score[position, np.isclose(log_rates[position], settled)] = 0
        wanted = {
            group: failures
            for group, failures in self._failures_by_unproven.items()
            if not any(group <= each.cell.axes().items() for each in unseen)
        }
        urgent = [
            group
            for group, failures in wanted.items()
            if len(trials) >= PROVE_AFTER or len(failures) >= MANY_FAILURES
        ]
        score *= 1 + 0.2 * self._count_held(wanted)[:, None]
        proves = self._count_held(urgent) * affordable
        if proves.any():
            score = score * (proves == proves.max())[:, None] * (OFFSETS < -0.5)
        row, column = np.unravel_index(score.argmax(), score.shape)
        if score[row, column] <= 0:
            return None
        cell, log_rate = self._cells[row], float(log_rates[row, column])
        for group in urgent:
            if (failures := wanted[group]) and group <= self._levels[row]:
                # The more it has failed, the further below those failures the next trial goes.
                log_rate = min(log_rate, math.log2(min(failures)) - 0.4 * (len(failures) - 1))
        return cell.at(self._plan.rates.nearest(max(2.0**log_rate, self.stability.floor)))

    def _count_held(self, groups: Collection[Group]) -> Floats:
        return np.array([sum(group <= levels for group in groups) for levels in self._levels])

    def _allowed(self, log_rates: Floats) -> Floats:
        rates = self._plan.rates
        low, high = rates.bounds
        top = math.log2(max(low, min(high, self._ceiling)))
        clipped = np.clip(np.maximum(log_rates, self._stride_to), math.log2(low), top)
        if not rates.values:
            return clipped
        choices = np.log2(rates.values)
        nearest: Floats = choices[np.abs(clipped[..., None] - choices).argmin(-1)]
        return nearest


def _crash_ceiling(stability: StabilityMap, trials: Sequence[Trial]) -> float:
    """Where high rates crash or hang the workload, the search stays below them."""
    alive = [t.spec.settings.lr for t, failed in stability.failed.items() if not failed]
    judged = max((trial.spec.settings.lr for trial in stability.failed), default=math.inf)
    crashes = sorted(
        trial.spec.settings.lr
        for trial in trials
        if not trial.result.outcome.is_evidence
        and trial.spec.settings.lr > judged
        and not stability.zone_of(trial.spec.settings.cell)
    )
    return math.sqrt(crashes[0] * max(alive)) if len(crashes) > 1 and alive else math.inf
