"""What the trials so far say about every cell."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from statistics import median

from scipy.special import ndtri
from scipy.stats import rankdata

from stabsearch.config.plan import Plan
from stabsearch.core.settings import Cell, ParamValue
from stabsearch.core.summary import Diagnosis
from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.comparison import Judge
from stabsearch.mapping.exclusions import DeadZone, find_dead_zones
from stabsearch.stats.groups import differ
from stabsearch.stats.kernel import CellPrior, Floats
from stabsearch.stats.limits import LimitModel, Observation
from stabsearch.sweep.preflight import Facts

Level = tuple[str, ParamValue]
Group = frozenset[Level]

Z_95 = 1.645
# A cell whose trials are longer than this many `trial_steps` is scouted with a compressed warmup.
COSTLY = 3
# Octaves below the rates that work elsewhere at which a failure can no longer be the rate's fault.
FLOOR_DEPTH = 20
# The weights' root mean square change above which a run that did not learn may have been too fast.
BRISK_MOVEMENT = 3e-3


def usual_limit(facts: Facts) -> float:
    """Adaptive optimizers take steps of about the rate itself, so their limits lie lower."""
    return 0.25 if "SGD" in facts.optimizer else 0.015


class Territory:
    """The cells of a sweep, and what is known of them before any trial."""

    def __init__(self, plan: Plan, facts: Facts) -> None:
        self.plan, self.facts, self.judge = plan, facts, Judge()
        baseline = [plan.baseline.cell] if plan.baseline else []
        self.reported = baseline if plan.check else plan.cells
        self.targets = list(dict.fromkeys([*self.reported, *baseline]))
        self.stand_ins = {
            cell: cell.changed({"warmup_steps": plan.trial_steps // 2})
            for cell in self.targets
            if plan.trial_length(cell) > COSTLY * plan.trial_steps
        }
        self.cells = list(dict.fromkeys([*self.targets, *self.stand_ins.values()]))
        self.index = {cell: position for position, cell in enumerate(self.cells)}
        self.swept = {name for name, values in plan.axes.items() if len(values) > 1}
        self.prior = CellPrior(self.cells)
        self.centre = math.log2(usual_limit(facts))
        self.condemned: list[DeadZone] = []

    def doom_of(self, cell: Cell) -> DeadZone | None:
        """The diagnosed fault that leaves no working rate in this cell, if there is one."""
        return next((zone for zone in self.condemned if zone.holds(cell)), None)

    def condemn(self, diagnoses: Sequence[Diagnosis]) -> None:
        """Close the cells in which these causes leave no rate that works."""
        for each in diagnoses:
            if each.rules_out is not None:
                reason = f"no rate works: {each.cause.replace('_', ' ')}"
                self.condemned.append(DeadZone(each.rules_out, "no_rate_works", reason))


class StabilityMap:
    def __init__(
        self, territory: Territory, trials: Sequence[Trial], *, nothing_has_learned: bool = False
    ) -> None:
        """While `wary`, finite runs are not believed until some run is seen to learn."""
        self.territory, self.plan = territory, territory.plan
        self.judgements = territory.judge(trials)
        self.learners = [trial for trial, judged in self.judgements.items() if judged.learns]
        own = {
            trial: judged
            for trial, judged in self.judgements.items()
            if trial.spec.settings.cell in territory.index
        }
        alive = [t.spec.settings.lr for t, judged in own.items() if judged.outcome.survived]
        self.usual = median(alive) if alive else 2**territory.centre
        low, high = self.plan.rates.bounds
        # A power of two, so that it does not creep below the trials that were run at it.
        deep = 2.0 ** round(math.log2(self.usual) - FLOOR_DEPTH)
        self.floor = min(max(low, deep), high)
        found = find_dead_zones(
            own, floor=4 * deep, lowest_allowed=low, on_cpu=territory.facts.on_cpu
        )
        self.zones = sorted([*territory.condemned, *found], key=lambda z: z.state != "untested")
        movements = [
            t.result.movement or 0.0 for t, judged in own.items() if judged.outcome.survived
        ]
        # With no run that learns and none that is gentle, all the finite ones may be dead.
        self.nothing_has_learned = not self.learners and (
            nothing_has_learned or min(movements, default=0.0) > BRISK_MOVEMENT
        )
        learning_rate = median([t.spec.settings.lr for t in self.learners] or [math.inf])
        # Whether each trial failed within its cell's trial length.
        self.failed: dict[Trial, bool] = {}
        self.by_cell: dict[Cell, list[Trial]] = defaultdict(list)
        self.survivors_by_level: dict[Level, list[Trial]] = defaultdict(list)
        for trial, judged in own.items():
            settings = trial.spec.settings
            length = self.plan.trial_length(settings.cell)
            too_short = judged.outcome.survived and trial.result.steps < length
            if too_short or not judged.outcome.is_evidence:
                continue
            self.by_cell[settings.cell].append(trial)
            failed = judged.outcome.failed and (judged.failed_step or 0) <= length
            # Not learning at a rate as high as those that learn could be death as well as slowness.
            doubtful = judged.outcome is Outcome.STALLED and settings.lr > learning_rate
            if failed or not (doubtful or self.nothing_has_learned):
                self.failed[trial] = failed
            if not failed:
                for level in settings.cell.axes().items():
                    self.survivors_by_level[level].append(trial)

    @property
    def progress_judged(self) -> bool:
        return any(judged.progress_judged for judged in self.judgements.values())

    @cached_property
    def observations(self) -> list[Observation]:
        trials = [trial for trial in self.failed if self.is_modelled(trial.spec.settings.cell)]
        return [
            Observation(
                self.territory.index[trial.spec.settings.cell],
                math.log2(trial.spec.settings.lr),
                self.failed[trial],
                start,
            )
            for trial, start in zip(trials, _start_scores(trials), strict=True)
        ]

    @cached_property
    def model(self) -> LimitModel:
        return LimitModel(self.territory.prior, self.territory.centre, self.observations)

    @cached_property
    def _marginals(self) -> tuple[Floats, Floats]:
        return self.model.marginals()

    def limit(self, cell: Cell) -> tuple[float, float]:
        """The mean and the deviation of the cell's limit, in octaves."""
        position = self.territory.index[cell]
        return float(self._marginals[0][position]), float(self._marginals[1][position])

    def safe_limit(self, cell: Cell) -> float:
        """The log rate whose risk is put under 5%, even if seeds differ more than they seem to."""
        mean, deviation = self.limit(cell)
        return mean - Z_95 * math.hypot(deviation, self.model.seed_sd_high)

    def zone_of(self, cell: Cell) -> DeadZone | None:
        return next((zone for zone in self.zones if zone.holds(cell)), None)

    def is_modelled(self, cell: Cell) -> bool:
        zone = self.zone_of(cell)
        return cell in self.territory.index and (zone is None or zone.below_range)

    def unproven_levels(self, cell: Cell) -> list[Level]:
        """The cell's values with which no trial has yet survived."""
        return [level for level in cell.axes().items() if level not in self.survivors_by_level]

    @cached_property
    def doubts(self) -> dict[Group, list[float]]:
        """Pairs of values, and single cells, that have only failed so far, with those rates.

        Near the limit that happens by chance, but it is also how a break in the pattern looks.
        """
        failures, proven = defaultdict[Group, list[float]](list), set[Group]()
        for cell in self.by_cell:
            if not self.zone_of(cell):
                levels = [each for each in cell.axes().items() if each[0] in self.territory.swept]
                groups = {*map(frozenset, itertools.combinations(levels, 2)), frozenset(levels)}
                proven |= (
                    groups
                    if len(self.rates_in(cell, failed=True)) < len(self.by_cell[cell])
                    else set()
                )
                for group in groups:
                    failures[group] += self.rates_in(cell, failed=True)
        return {group: rates for group, rates in failures.items() if group not in proven}

    def rates_in(self, cell: Cell, *, failed: bool) -> list[float]:
        trials = self.by_cell.get(cell, [])
        return [trial.spec.settings.lr for trial in trials if self.failed.get(trial) is failed]


def _start_scores(trials: Sequence[Trial]) -> list[float]:
    """How high each trial's first loss was, where that tells of its seed and not of its cell."""
    firsts = [trial.result.curves.get("loss", [None])[0] or 0.0 for trial in trials]
    scores = ndtri(rankdata(firsts) / (len(trials) + 1))
    by_level = defaultdict[str, dict[ParamValue, list[float]]](lambda: defaultdict(list))
    for trial, score in zip(trials, scores, strict=True):
        for axis, value in trial.spec.settings.cell.axes().items():
            if axis not in ("warmup_steps", "precision"):
                by_level[axis][value].append(score)
    if len(trials) < 10 or any(differ(list(groups.values()), 0.01) for groups in by_level.values()):
        return [0.0] * len(trials)
    return list(scores)
