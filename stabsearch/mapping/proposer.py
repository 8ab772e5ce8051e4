"""Choose the next trial: the one that shrinks the limits' uncertainty most for its cost."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from stabsearch.core.settings import Cell, Settings
from stabsearch.judging.tally import distinct
from stabsearch.mapping.evidence import Evidence, Group
from stabsearch.mapping.ladder import next_ladder_settings
from stabsearch.mapping.policy import SEARCH
from stabsearch.stats.acquisition import Lookahead
from stabsearch.stats.kernel import Floats


class Proposer:
    """One fit of the model, which serves until enough trials have been added to it."""

    def __init__(self, evidence: Evidence, first_lr: float | None = None) -> None:
        """`first_lr` is where to start, if not below the usual limit."""
        space = self._space = evidence.space
        self._plan = space.plan
        self._first_lr = first_lr
        self._open = [cell for cell in space.targets if not evidence.exclusion_of(cell)]
        self._ladder_settings = next_ladder_settings(evidence, self._open, first_lr)
        self.climbing = self._ladder_settings is not None
        if self.climbing and not evidence.learners:
            evidence = replace(evidence, awaits_learning=True)
        self.evidence = evidence
        self._unproven = self._find_unproven()
        self._cells = self._working_set()
        self._position = {cell: position for position, cell in enumerate(self._cells)}
        self._levels = [frozenset(cell.axes().items()) for cell in self._cells]
        self._lengths = np.array([self._plan.trial_length(cell) for cell in self._cells])
        self._costs = self._lengths * [space.job_of(cell, 1).size for cell in self._cells]
        indices = np.array([space.cells[cell] for cell in self._cells], dtype=np.intp)
        mean, covariance = evidence.model.joint(indices)
        self._mean_sd = self._measurable_sd(mean, np.sqrt(covariance.diagonal()))
        self._lookahead = Lookahead(mean, covariance, evidence.model.seed_sd)
        # Trials that told nothing count as run, or they would be asked for again for ever.
        told = set(distinct(evidence.labels))
        silent = [trial.spec.settings for trial in evidence.trials if trial not in told]
        self._count_on(self._lookahead, silent)
        shares = [t.result.steps / t.spec.steps for t, bad in evidence.labels.items() if bad]
        self._failure_cost = fmean([SEARCH.failure_cost] * 2 + shares)
        # Listed rates and the range's ends come up again and again, long after they are known.
        repeats = Counter((trial.spec.settings, bad) for trial, bad in evidence.labels.items())
        self._settled = [
            each for (each, _), count in repeats.items() if count >= SEARCH.max_repeats
        ]
        self._least_log_rate = _least_log_rate(evidence)
        self._ceiling = _crash_ceiling(evidence)

    def updated(self, evidence: Evidence) -> "Proposer":
        fresh = evidence.trials[len(self.evidence.trials) :]
        lost = any(not trial.result.is_evidence for trial in fresh)
        overdue = len(fresh) > SEARCH.refit_growth * len(self.evidence.trials)
        stale = overdue or lost or (fresh and self.climbing)
        return Proposer(evidence, self._first_lr) if stale else self

    def is_on_the_ladder(self, settings: Settings) -> bool:
        return settings == self._ladder_settings

    @property
    def is_sharp(self) -> bool:
        """Whether the limits are known well enough."""
        enough = max(SEARCH.sharp_sd, SEARCH.sharp_share * self.evidence.model.seed_sd)
        return self._mean_sd < enough and not (self.climbing or self._unproven)

    def propose(
        self, evidence: Evidence, running: Sequence[Settings], max_steps: float
    ) -> Settings | None:
        """The next trial of at most `max_steps`, or None if no trial is worth running now."""
        wanted = self._ladder_settings
        fresh = evidence.trials[len(self.evidence.trials) :]
        pending = [*running, *(trial.spec.settings for trial in fresh)]
        is_free = wanted and all(each.cell != wanted.cell for each in running)
        if wanted and is_free and self._plan.trial_length(wanted.cell) <= max_steps:
            return wanted
        return self._at_the_floor(pending, max_steps) or self._near_a_limit(
            evidence, pending, max_steps
        )

    def _find_unproven(self) -> dict[Group, list[float]]:
        """What must still show a survivor, and the learning rates at which it has failed."""
        found = defaultdict[Group, list[float]](list)
        for cell in self._open:
            for level in self.evidence.unproven_levels(cell):
                found[frozenset([level])] += self.evidence.rates_in(cell, failed=True)
        doubts = self.evidence.doubts.items()
        often = SEARCH.doubtful_failures
        return {
            group: rates for group, rates in doubts if len(rates) >= min(often, len(group)) > 1
        } | found

    def _working_set(self) -> list[Cell]:
        if len(self._open) <= SEARCH.working_cells:
            return self._open
        rng = np.random.default_rng([self._plan.seed, len(self.evidence.trials)])
        shuffled = [self._open[position] for position in rng.permutation(len(self._open))]
        examples = {level: cell for cell in shuffled for level in cell.axes().items()}
        return list(dict.fromkeys([*examples.values(), *shuffled[: SEARCH.working_cells]]))

    def _measurable_sd(self, mean: Floats, sd: Floats) -> float:
        low, high = np.log2(self._plan.rates.bounds)
        inside = (low < mean + sd) & (mean - sd < high)
        return float(sd[inside].mean()) if inside.any() else 0.0

    def _count_on(self, lookahead: Lookahead, settings: Sequence[Settings]) -> None:
        for each in settings:
            if each.cell in self._position:
                lookahead.count_on(self._position[each.cell], math.log2(each.lr))

    def _at_the_floor(self, pending: Sequence[Settings], max_steps: float) -> Settings | None:
        """Settle at the lowest learning rate whatever looks as if none will help it."""
        evidence = self.evidence
        deep = evidence.usual_lr / SEARCH.sinking_factor
        suspects = [("precision", name) for name in self._space.facts.suspect_precisions]
        for (level, *others), failures in self._unproven.items():
            sinking = len(failures) >= SEARCH.many_failures and min(failures) < deep
            doubted = not others and (level in suspects or (sinking and not self.climbing))
            if not doubted or any(level in each.cell.axes().items() for each in pending):
                continue
            cells = [cell for cell in self._open if level in cell.axes().items()]
            # Unlike cells, so that what their failures share is the cause and nothing else.
            alike = [
                t.cell.axes().items() for t in evidence.trials if level in t.cell.axes().items()
            ]
            tried = Counter(other for levels in alike for other in levels)
            cell = min(cells, key=lambda each: sum(tried[other] for other in each.axes().items()))
            if self._plan.trial_length(cell) <= max_steps:
                return cell.at(self._plan.rates.nearest(evidence.floor))
        return None

    def _near_a_limit(
        self, evidence: Evidence, pending: Sequence[Settings], max_steps: float
    ) -> Settings | None:
        affordable = self._lengths <= max_steps
        if not affordable.any():
            return None
        log_rates, score = self._candidates(pending)
        score *= affordable[:, None]
        wanted = {
            group: failures
            for group, failures in self._unproven.items()
            if not any(group <= each.cell.axes().items() for each in pending)
        }
        overdue = len(evidence.trials) >= SEARCH.prove_after
        urgent = [each for each in wanted if overdue or len(wanted[each]) >= SEARCH.many_failures]
        score *= 1 + SEARCH.unproven_bonus * self._count_held(wanted)[:, None]
        if (proves := self._count_held(urgent) * affordable).any():
            score *= (proves == proves.max())[:, None] * (np.array(SEARCH.offsets) < -0.5)
        row, column = np.unravel_index(score.argmax(), score.shape)
        if score[row, column] <= 0:
            return None
        log_rate = float(log_rates[row, column])
        for group in urgent:
            if (failures := wanted[group]) and group <= self._levels[row]:
                below = SEARCH.step_down * (len(failures) - 1)
                log_rate = min(log_rate, math.log2(min(failures)) - below)
        return self._cells[row].at(
            self._plan.rates.nearest(max(2.0**log_rate, self.evidence.floor))
        )

    def _candidates(self, pending: Sequence[Settings]) -> tuple[Floats, Floats]:
        """For each cell a row of log rates, and what each would teach for a step of its cost."""
        lookahead = self._lookahead.copy()
        rates = self._plan.rates
        self._count_on(lookahead, pending)
        log_rates = lookahead.mean[:, None] + np.outer(lookahead.predictive_sd, SEARCH.offsets)
        low, high = rates.bounds
        top = math.log2(max(low, min(high, self._ceiling)))
        log_rates = np.clip(np.maximum(log_rates, self._least_log_rate), math.log2(low), top)
        if rates.values:
            choices = np.log2(rates.values)
            log_rates = choices[np.abs(log_rates[..., None] - choices).argmin(-1)]
        risk = lookahead.risk(log_rates)
        cost = self._costs[:, None] * (1 - risk + risk * self._failure_cost + SEARCH.overhead)
        score = lookahead.value(log_rates) / cost
        for each in self._settled:
            if (row := self._position.get(each.cell)) is not None:
                score[row, np.isclose(log_rates[row], math.log2(each.lr))] = 0
        return log_rates, score

    def _count_held(self, groups: Collection[Group]) -> Floats:
        return np.array([sum(group <= levels for group in groups) for levels in self._levels])


def _least_log_rate(evidence: Evidence) -> float:
    """The least worth trying while none fails: far from its prior, the model creeps."""
    highest = max((each.log_rate for each in evidence.observations), default=-math.inf)
    is_far = highest >= evidence.space.trial_centre + SEARCH.stride
    none_failed = not any(each.failed for each in evidence.observations)
    listed = [x for x in map(math.log2, evidence.space.plan.rates.values or ()) if x > highest]
    strides = [highest + SEARCH.stride] if is_far else []
    # Between rates that are listed far apart, the nearest would be the same one again.
    strides += [min(listed)] if listed and min(listed) > highest + SEARCH.stride > -math.inf else []
    return max(strides, default=-math.inf) if none_failed else -math.inf


def _crash_ceiling(evidence: Evidence) -> float:
    """Where high learning rates hang the workload or stop it starting, stay below them."""
    alive = [trial.lr for trial, failed in evidence.labels.items() if not failed]
    highest = max((trial.lr for trial in evidence.labels), default=math.inf)
    crashes = [
        trial.lr
        for trial in evidence.trials
        if not (trial.result.is_evidence or evidence.exclusion_of(trial.cell))
        and trial.lr > highest
    ]
    return math.sqrt(min(crashes) * max(alive)) if len(crashes) > 1 and alive else math.inf
