"""What the trials so far say about every cell."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median

from scipy.special import ndtri
from scipy.stats import rankdata

from stabsearch.core.axes import ParamValue
from stabsearch.core.settings import Cell
from stabsearch.core.summary import Diagnosis
from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.comparison import (
    Judgement,
    is_beyond_a_constant_guess,
    judge,
    surely_uses_input,
)
from stabsearch.judging.rewards import loss_says_nothing
from stabsearch.judging.tally import distinct
from stabsearch.mapping.exclusions import (
    TF32_ON_A_CPU,
    Exclusion,
    Level,
    excluded_by,
    find_exclusions,
)
from stabsearch.mapping.policy import FORECAST, SEARCH
from stabsearch.mapping.space import Space
from stabsearch.stats.groups import differ
from stabsearch.stats.limits import LimitModel, Observation
from stabsearch.stats.scaling import Estimate, Prior, Trend

Group = frozenset[Level]

Z_95 = 1.645


@dataclass(frozen=True, eq=False)
class Evidence:
    """It never changes, and each part is worked out when it is first asked for."""

    space: Space
    trials: Sequence[Trial]
    # The exclusions that diagnoses proved. The rest follow from the trials.
    diagnosed: Sequence[Exclusion] = ()
    # Believe no finite run until some run is seen to learn.
    awaits_learning: bool = False
    # For audited cells: the factor by which the schedule rises after the longest run.
    untested_rises: Mapping[Cell, float] = field(default_factory=dict)
    # Replays have shown that the model's loss depends on its input, however slightly.
    uses_input: bool = False
    # Where this is a part of other evidence: that, by whose trials these are judged.
    whole: "Evidence | None" = None

    @cached_property
    def judgements(self) -> dict[Trial, Judgement]:
        if self.whole:
            return {trial: self.whole.judgements[trial] for trial in self.trials}
        # A cure that holds the checkpoint's loss has not failed because a gentler one lowers it.
        rescues = [t for t in self.trials if t.spec.is_rescue and not self.loss_says_nothing]
        alone = {trial: judge([trial])[trial] for trial in rescues}
        others = [trial for trial in self.trials if trial not in alone]
        return judge(others, has_sizes=bool(self.space.plan.scale)) | alone

    @cached_property
    def loss_says_nothing(self) -> bool:
        """Runs are then judged by their reward or by `evaluate`, if they have either."""
        return loss_says_nothing((self.whole or self).trials)

    @cached_property
    def short_trials(self) -> "Evidence":
        """Without the longer runs."""
        short = [trial for trial in self.trials if not self.is_long(trial)]
        return self if len(short) == len(self.trials) else replace(self, trials=short, whole=self)

    @cached_property
    def survivors(self) -> list[Trial]:
        return [trial for trial, judged in self.judgements.items() if judged.outcome.survived]

    @cached_property
    def failures(self) -> list[Trial]:
        return [trial for trial, judged in self.judgements.items() if judged.failed]

    @cached_property
    def learners(self) -> list[Trial]:
        return [trial for trial, judged in self.judgements.items() if judged.learns]

    @cached_property
    def seen_to_learn(self) -> list[Trial]:
        """The runs that got beyond a constant guess, which a falling loss alone does not show."""
        if self.whole:
            return self.whole.seen_to_learn
        if self.loss_says_nothing:
            return self.learners
        return [t for t in self.learners if is_beyond_a_constant_guess(t, self.judgements[t])]

    @cached_property
    def beyond_a_guess(self) -> list[Trial]:
        """Those, and the runs of a trained model that kept what it knew."""
        if self.whole:
            return self.whole.beyond_a_guess
        seen = set(self.seen_to_learn)
        judged = self.judgements
        return [t for t in self.survivors if t in seen or surely_uses_input(t, judged[t])]

    @cached_property
    def shows_learning(self) -> bool:
        """Whether a run got beyond a constant guess, or no loss could show that, as in a GAN."""
        competing = any(each.adversarial for each in self.judgements.values())
        return bool(self.beyond_a_guess) or self.uses_input or competing

    @cached_property
    def out_of_order(self) -> set[Trial]:
        """Runs that are too slow, or too fast, at a rate that suits other seeds of their cell."""
        rates = defaultdict(list)
        for trial in self.learners:
            rates[trial.cell, trial.spec.steps, trial.spec.warmup_scale].append(trial.lr)
        return {
            trial
            for trial, judged in self.judgements.items()
            if (good := rates.get((trial.cell, trial.spec.steps, trial.spec.warmup_scale)))
            if (judged.outcome is Outcome.STALLED and min(good) <= trial.lr)
            or (judged.outcome is Outcome.COLLAPSED and max(good) >= 2 * trial.lr)
        }

    @property
    def progress_judged(self) -> bool:
        return any(judged.progress_judged for judged in self.judgements.values())

    @cached_property
    def nothing_has_learned(self) -> bool:
        """With no run that learns and none that is gentle, all the finite ones may be dead."""
        if self.whole:
            return self.whole.nothing_has_learned
        moved = [t.result.movement or 0.0 for t in self.survivors if t.cell in self.space.cells]
        all_harsh = min(moved, default=0.0) > SEARCH.large_movement
        return not self.learners and (self.awaits_learning or all_harsh)

    @cached_property
    def usual_lr(self) -> float:
        alive = [trial.lr for trial in self.survivors if trial.cell in self.space.cells]
        return median(alive) if alive else 2**self.space.centre

    @property
    def floor(self) -> float:
        """The lowest learning rate that is allowed, and worth trying."""
        low, high = self.space.plan.rates.bounds
        return min(max(low, self._harmless_lr), high)

    @property
    def _harmless_lr(self) -> float:
        # A power of two, so that it does not creep below the trials that were run at it.
        return 2.0 ** round(math.log2(self.usual_lr) - SEARCH.floor_depth)

    @cached_property
    def exclusions(self) -> list[Exclusion]:
        own = {t: judged for t, judged in self.judgements.items() if t.cell in self.space.cells}
        lowest = self.space.plan.rates.bounds[0]
        found = find_exclusions(
            own, floor=SEARCH.floor_slack * self._harmless_lr, lowest_allowed=lowest
        )
        untestable = [TF32_ON_A_CPU] if self.space.facts.on_cpu else []
        return [*untestable, *self.diagnosed, *found]

    def exclusion_of(self, cell: Cell) -> Exclusion | None:
        return next((each for each in self.exclusions if each.holds(cell)), None)

    def diagnosed_in(self, cell: Cell) -> Exclusion | None:
        return next((each for each in self.diagnosed if each.holds(cell)), None)

    def is_modelled(self, cell: Cell) -> bool:
        exclusion = self.exclusion_of(cell)
        return cell in self.space.cells and (exclusion is None or exclusion.below_range)

    def is_like_a_trial(self, trial: Trial) -> bool:
        """Whether its first steps are those of a trial. A longer run may warm up for longer."""
        plan = self.space.plan
        spec = trial.spec
        if spec.kind.is_search:
            return True
        if spec.is_shortened:
            return spec.steps == plan.trial_length(trial.cell)
        return not plan.trial(spec.settings, spec.kind).is_shortened

    def is_long(self, trial: Trial) -> bool:
        """Whether it tells of the limit at another length, or another warmup, than a trial's."""
        if trial.cell not in self.space.cells or not self.is_like_a_trial(trial):
            return True
        return trial.spec.steps > self.space.plan.trial_length(trial.cell)

    def _ran_in_full(self, trial: Trial) -> bool:
        length = self.space.plan.trial_length(trial.cell)
        return trial.result.steps >= length or trial.result.stopped_early

    @cached_property
    def _full_trials(self) -> dict[Trial, bool]:
        """Those that tell of a cell at its trial length, and whether each failed within it."""
        found = {}
        for trial, judged in self.judgements.items():
            length = self.space.plan.trial_length(trial.cell)
            tells = judged.failed or (judged.outcome.survived and self._ran_in_full(trial))
            if tells and trial.cell in self.space.cells and self.is_like_a_trial(trial):
                found[trial] = judged.failed and (judged.failed_step or 0) <= length
        return found

    @cached_property
    def labels(self) -> dict[Trial, bool]:
        """The trials that the map counts, and whether each is a failure on it."""
        learning_lr = median([trial.lr for trial in self.learners] or [math.inf])
        # Trials end alike whether dead or not where only longer runs get beyond a constant guess,
        # or show a collapse. That does not matter where those fail plainly, as with a NaN.
        seen = self.beyond_a_guess
        whole = self.whole or self
        lowest = min(filter(self.is_long, whole.failures), key=lambda t: t.lr, default=None)
        too_short = all(map(self.is_long, seen))
        if lowest:
            too_short = whole.judgements[lowest].outcome is Outcome.COLLAPSED
        alive_lr = max(trial.lr for trial in seen) if seen and too_short else math.inf

        def may_be_dead(trial: Trial) -> bool:
            stalled = self.judgements[trial].outcome is Outcome.STALLED
            highest = min(alive_lr, learning_lr) if stalled else alive_lr
            return self.nothing_has_learned or trial.lr > highest

        return {t: bad for t, bad in self._full_trials.items() if bad or not may_be_dead(t)}

    @cached_property
    def by_cell(self) -> dict[Cell, list[Trial]]:
        found = defaultdict(list)
        for trial in self._full_trials:
            found[trial.cell].append(trial)
        return dict(found)

    @cached_property
    def highest_survivor(self) -> dict[Level, float]:
        """For each level with which a trial has survived, the highest learning rate that did."""
        alive = sorted((t for t, bad in self._full_trials.items() if not bad), key=lambda t: t.lr)
        return {level: trial.lr for trial in alive for level in trial.cell.axes().items()}

    def unproven_levels(self, cell: Cell) -> list[Level]:
        return [level for level in cell.axes().items() if level not in self.highest_survivor]

    def rates_in(self, cell: Cell, *, failed: bool) -> list[float]:
        return [t.lr for t in self.by_cell.get(cell, []) if self.labels.get(t) is failed]

    @cached_property
    def doubts(self) -> dict[Group, list[float]]:
        """Pairs of levels, and single cells, that have only failed so far, with those rates.

        Near the limit that happens by chance, but it is also how a break in the pattern looks.
        """
        failures = defaultdict[Group, list[float]](list)
        proven = set[Group]()
        swept = {name for name, values in self.space.plan.axes.items() if len(values) > 1}
        for cell, trials in self.by_cell.items():
            if not self.exclusion_of(cell):
                levels = [each for each in cell.axes().items() if each[0] in swept]
                groups = {*map(frozenset, itertools.combinations(levels, 2)), frozenset(levels)}
                rates = self.rates_in(cell, failed=True)
                proven.update(groups if len(rates) < len(trials) else ())
                for group in groups:
                    failures[group] += rates
        return {group: rates for group, rates in failures.items() if group not in proven}

    @cached_property
    def observations(self) -> list[Observation]:
        trials = distinct(trial for trial in self.labels if self.is_modelled(trial.cell))
        return [
            Observation(
                self.space.cells[trial.cell], math.log2(trial.lr), self.labels[trial], start
            )
            for trial, start in zip(trials, _start_scores(trials), strict=True)
        ]

    @cached_property
    def model(self) -> LimitModel:
        return LimitModel(self.space.prior, self.space.trial_centre, self.observations)

    def limit(self, cell: Cell) -> tuple[float, float]:
        """The mean and the standard deviation of the cell's limit, in octaves."""
        plan = self.space.plan
        position = self.space.cells.get(plan.trial_cell(cell))
        if position is not None:
            mean, limit_sd = (float(each[position]) for each in self.model.marginals)
        elif plan.scale and plan.trial_cell(plan.small_cells(cell)[0]) in self.space.cells:
            mean, limit_sd = self._extrapolated_limit(cell)
        else:  # a fix, which differs from the baseline on one axis
            mean, limit_sd = self.limit(plan.baseline.cell if plan.baseline else plan.cells[0])
            limit_sd = math.hypot(limit_sd, FORECAST.fix_sd)
        return min(mean, self.ceiling(cell, plan.trial_length(cell))), limit_sd

    def limits_by_size(self, cell: Cell) -> Trend:
        cells = self.space.plan.small_cells(cell)
        cells = [each for each in cells if self.is_modelled(each)] or cells
        return Trend([Estimate(self.space.job_of(c, 1), *self.limit(c)) for c in cells], Prior())

    def _extrapolated_limit(self, target: Cell) -> tuple[float, float]:
        trend = self.limits_by_size(target)
        job = self.space.job_of(target, 1)
        line = trend.at(job)
        beyond = math.log2(job.size / trend.estimates[-1].job.size)
        fall = FORECAST.size_fall * beyond
        fall_sd = FORECAST.size_fall_sd * beyond
        return line.mean - fall, math.hypot(line.sd, fall_sd)

    def ceiling(self, cell: Cell, steps: int) -> float:
        """The highest log rate that the limit can be, given the cell's failures within `steps`.

        A failure bounds it, unless more runs of that length survived at or above its rate.
        """
        seen = []
        of_the_map = steps <= self.space.plan.trial_length(cell)
        for trial in self._runs_by_cell.get(cell, []):
            judged = self.judgements[trial]
            # A run may fail for want of the warmup that the job has.
            counts = self.is_like_a_trial(trial) if of_the_map else not trial.spec.is_shortened
            if not counts:
                continue
            if judged.failed and (judged.failed_step or 0) <= steps:
                seen.append((trial.lr, 1))
            elif judged.is_evidence and (
                trial.result.steps >= steps or (of_the_map and self._ran_in_full(trial))
            ):
                seen.append((trial.lr, -1))
        # Where an isotonic regression of failure on the rate reaches one half.
        lead = 0
        most = 0
        ceiling = math.inf
        for lr, vote in sorted(seen, key=lambda each: (-each[0], each[1])):
            lead += vote
            if vote > 0 and lead >= most:
                most = lead
                ceiling = math.log2(lr)
        return ceiling

    @cached_property
    def _runs_by_cell(self) -> dict[Cell, list[Trial]]:
        found = defaultdict(list)
        for trial in distinct(self.trials):
            found[trial.cell].append(trial)
        return dict(found)

    def safe_limit(self, cell: Cell) -> float:
        """The log rate whose risk is put under 5%, even if seeds differ more than they seem to."""
        mean, limit_sd = self.limit(cell)
        return mean - Z_95 * math.hypot(limit_sd, self.model.seed_sd_high)


class History:
    """A running sweep's one `Evidence`, which is replaced when trials or exclusions are added."""

    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        self.evidence = Evidence(space, tuple(trials))

    def add(self, trials: Sequence[Trial]) -> None:
        known = set(self.evidence.trials)
        if new := [trial for trial in trials if trial not in known]:
            self.evidence = replace(self.evidence, trials=(*self.evidence.trials, *new))

    def note_rise(self, cell: Cell, factor: float) -> None:
        if factor != self.evidence.untested_rises.get(cell, 1.0):
            rises = {**self.evidence.untested_rises, cell: factor}
            self.evidence = replace(self.evidence, untested_rises=rises)

    def note_use_of_input(self) -> None:
        self.evidence = replace(self.evidence, uses_input=True)

    def exclude(self, diagnoses: Sequence[Diagnosis]) -> None:
        if new := list(excluded_by(diagnoses)):
            self.evidence = replace(self.evidence, diagnosed=(*self.evidence.diagnosed, *new))


def _start_scores(trials: Sequence[Trial]) -> list[float]:
    """How high each trial's first loss was, where that tells of its seed and not of its cell."""
    firsts = [trial.result.first_loss or 0.0 for trial in trials]
    scores = ndtri(rankdata(firsts) / (len(trials) + 1))
    by_level = defaultdict[str, dict[ParamValue, list[float]]](lambda: defaultdict(list))
    for trial, score in zip(trials, scores, strict=True):
        for axis, value in trial.cell.axes().items():
            if axis not in ("warmup_steps", "precision"):
                by_level[axis][value].append(score)
    if len(trials) < 10 or any(differ(list(groups.values()), 0.01) for groups in by_level.values()):
        return [0.0] * len(trials)
    return list(scores)
