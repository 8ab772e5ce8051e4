"""One cell's best rate at each length and size that was run, and for the job."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from stabsearch.core.settings import Cell
from stabsearch.core.trial import Trial
from stabsearch.judging.held_out import paired_error
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.horizon import Limits
from stabsearch.mapping.policy import FORECAST
from stabsearch.stats import best_rate
from stabsearch.stats.scaling import Estimate, Job, Trend


@dataclass(frozen=True)
class Ladder:
    """A cell's runs of one length and schedule, with their losses. A failure's is infinite."""

    losses: dict[Trial, float]
    held_out: bool
    best: Estimate
    # Of a difference between two of its losses.
    error: float

    @property
    def points(self) -> tuple[list[float], list[float]]:
        return [math.log2(trial.lr) for trial in self.losses], list(self.losses.values())

    @property
    def lowest(self) -> Trial:
        return min(self.losses, key=self.losses.__getitem__)

    @property
    def only_warms_up(self) -> bool:
        """In runs that are mostly warmup the highest rate wins, and that says nothing."""
        spec = self.lowest.spec
        return 2 * spec.warmup_steps > spec.steps and self.lowest.lr == max(
            t.lr for t in self.losses
        )

    @property
    def open_side(self) -> int:
        """-1 or 1 if no worse run lies just below, or just above, the best one; else 0."""
        offsets = [math.log2(trial.lr / self.lowest.lr) for trial in self.losses]
        sides = (s for s in (-1, 1) if not any(0.4 < s * x <= FORECAST.widest_gap for x in offsets))
        return next(sides, 0)


class BestRates:
    def __init__(self, evidence: Evidence, cell: Cell, limits: Limits) -> None:
        self._evidence, self._cell, self._limits = evidence, cell, limits
        groups = defaultdict(list)
        for trial, judged in evidence.judgements.items():
            if judged.is_evidence and self._is_related(trial.cell):
                groups[trial.cell, trial.spec.steps, trial.spec.miniature].append(trial)
        competing = any(judged.adversarial for judged in evidence.judgements.values())
        ladders = [] if competing else list(filter(None, map(self._ladder, groups.values())))
        self.held_out = any(each.held_out for each in ladders)
        ladders = [each for each in ladders if each.held_out == self.held_out]
        if not (self.held_out or evidence.progress_judged):
            ladders = []  # where no loss falls, the lowest is only the luckiest
        if evidence.space.plan.scale and (ladders := [e for e in ladders if not e.only_warms_up]):
            first = self.trend([each.best for each in ladders])
            ladders = [self._sharpened(each, ladders, first) for each in ladders]
        self.ladders = sorted(ladders, key=lambda each: (each.best.job.size, each.best.job.steps))

    def trend(self, estimates: Sequence[Estimate] | None = None) -> Trend:
        """Through the ladders' best rates, or else through these."""
        space = self._evidence.space
        seen = [each.best for each in self.ladders] if estimates is None else estimates
        if space.needs_real_length(self._cell):  # shorter runs cannot show how it overfits
            seen = [each for each in seen if each.job.steps == space.plan.job_steps] or seen
        return Trend(seen, best_rate.prior_for(space.facts.peak_share))

    @property
    def job(self) -> Job:
        return self._evidence.space.job_of(self._cell, self._evidence.space.plan.job_steps)

    def at(self, steps: int) -> Estimate | None:
        """For a whole job of that length."""
        job = replace(self.job, steps=steps)
        if not self.ladders:
            return None
        whole = (each.best for each in self.ladders if each.best.job == job == self.job)
        return next(whole, None) or self.trend().at(job)

    @property
    def for_job(self) -> Estimate | None:
        if not (best := self.at(self._evidence.space.plan.job_steps)):
            return None
        doublings = math.log2(self.unseen_epochs)
        sd = math.hypot(best.sd, FORECAST.overfitting_sd * doublings)
        fall = min(doublings, FORECAST.most_overfitting_fall) * self._is_fine_tune
        limit = self._limits.at(self._evidence.space.plan.job_steps)
        highest = limit - FORECAST.least_depth if self._limits.is_bounded else math.inf
        return replace(best, mean=min(best.mean - fall, highest), sd=sd)

    @property
    def unseen_epochs(self) -> float:
        """How many times more the job repeats its data than any ladder has, or than is harmless."""
        space = self._evidence.space
        longest = max((each.lowest.spec.steps for each in self.ladders), default=0)
        harmless = FORECAST.repeating_epochs if self._is_fine_tune else FORECAST.harmless_epochs
        seen = max(space.epochs(self._cell, longest), harmless)
        return max(1.0, space.epochs(self._cell, space.plan.job_steps) / seen)

    @property
    def _is_fine_tune(self) -> bool:
        """It learns its data by heart in a few passes, unless a lower rate holds it back."""
        return self.held_out and self._evidence.space.facts.pretrained

    def _is_related(self, cell: Cell) -> bool:
        """With `scale`, the trend is fitted over sizes and batch sizes too."""
        plan = self._evidence.space.plan
        if not plan.scale or cell == self._cell:
            return cell == self._cell
        alike = plan.job_cell(replace(cell, batch_size=self._cell.batch_size))
        return alike == plan.job_cell(self._cell) and self._evidence.is_modelled(cell)

    def _sharpened(self, ladder: Ladder, ladders: Sequence[Ladder], first: Trend) -> Ladder:
        """Three runs cannot tell a narrow bowl from noise, but sizes' bowls are about as steep."""
        short, spec = self._evidence.space.plan.trial_steps, ladder.lowest.spec
        alike = (e for e in ladders if (e.lowest.spec.steps > short) == (spec.steps > short))
        steepness = best_rate.pooled_steepness(each.points for each in alike)
        # Expecting it below the limit would lend it the limit's slope.
        expected = first.at(ladder.best.job).mean
        found = best_rate.locate(*ladder.points, ladder.error, expected, steepness=steepness)
        return replace(ladder, best=Estimate(ladder.best.job, *found))

    def _ladder(self, trials: Sequence[Trial]) -> Ladder | None:
        judged = self._evidence.judgements
        alive = [trial for trial in trials if judged[trial].outcome.survived]
        rates = [trial.lr for trial in trials]
        if not alive or max(rates) < FORECAST.least_ratio * min(rates):
            return None
        if held_out := all(t.result.held_out_losses for t in alive) and any(
            t.result.held_out_loss is not None for t in alive
        ):
            finals = {trial: trial.result.held_out_loss for trial in alive}
        else:
            finals = {trial: judged[trial].final_loss for trial in alive}
        losses = {t: math.inf if (loss := finals.get(t)) is None else loss for t in trials}
        lowest, *others = sorted(alive, key=losses.__getitem__)
        gaps = [abs(math.log2(lr / lowest.lr)) for lr in rates if lr != lowest.lr]
        if losses[lowest] == math.inf or min(gaps) > best_rate.REACH:
            return None
        if held_out:
            error = median([paired_error(lowest.result, t.result) for t in others[:2]] or [0.0])
        else:
            error = judged[lowest].final_error
        spec, space = lowest.spec, self._evidence.space
        expected = self._limits.of_run(spec) - best_rate.DEPTH
        found = best_rate.locate([*map(math.log2, rates)], [*losses.values()], error, expected)
        # The start of a job that decays is at its peak for as long as a longer, whole job is.
        steps = spec.steps if spec.miniature else spec.steps / space.facts.peak_share
        if space.plan.scale and spec.steps < spec.job_steps:  # most of it may be the warmup
            steps = self._limits.span_of(spec).steps / space.facts.peak_share
        job = space.job_of(lowest.cell, min(steps, space.plan.job_steps))
        return Ladder(losses, held_out, Estimate(job, *found), error)
