"""One cell's best rate at each length and size that was run, and for the job."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from stabsearch.core.settings import Cell
from stabsearch.core.trial import Trial, TrialSpec
from stabsearch.judging.rewards import rewards_of
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.job_limits import Limits
from stabsearch.mapping.policy import FORECAST
from stabsearch.mapping.rankings import (
    Ranking,
    by_held_out_loss,
    by_training_loss,
    comparable_runs,
)
from stabsearch.stats import best_rate, priors
from stabsearch.stats.scaling import Estimate, Job, Prior, Trend


@dataclass(frozen=True)
class Point:
    """The best rate after some steps: as it was seen, and as it would be at a constant rate."""

    ranking: Ranking
    seen: Estimate
    constant: Estimate


class BestRates:
    def __init__(self, evidence: Evidence, cell: Cell, limits: Limits) -> None:
        self._evidence = evidence
        self._cell = cell
        self._limits = limits
        self._space = evidence.space
        self._plan = evidence.space.plan
        self._job_steps = self._plan.steps_of_job(cell)
        self._law = priors.law_for(has_traits=self._space.facts.normalised is not None)
        points = [point for runs in self._ranked_runs() for point in self._points_of(runs)]
        # Where runs lowered their loss, a tie shows that the rates are near the best one.
        tie_tells = evidence.seen_to_learn and not evidence.loss_says_nothing
        if not tie_tells and all(point.ranking.is_noise for point in points):
            points = []
        self.held_out = any(point.ranking.held_out for point in points)
        if not (self.held_out or evidence.progress_judged):
            points = []  # where no loss falls, the lowest is only the luckiest
        self.points = sorted(points, key=lambda each: (each.seen.job.size, each.seen.job.steps))

    @property
    def judged_by(self) -> Literal["held_out", "training", "reward"]:
        if self.held_out:
            return "held_out"
        if not self._evidence.loss_says_nothing:
            return "training"
        return "reward" if rewards_of(self.points[0].ranking.lowest.result) else "held_out"

    @property
    def job(self) -> Job:
        return self._space.job_of(self._cell, self._job_steps)

    @cached_property
    def trend(self) -> Trend:
        """Of the best constant rate. The first steps' own trend says little of the job's."""
        longest = {point.seen.job.size: point.ranking.steps for point in self.points}
        shortest = min(FORECAST.telling_share * self._job_steps, *longest.values())
        kept = [point.constant for point in self.points if point.ranking.steps >= shortest]
        facts = self._space.facts
        last = self.points[-1].seen
        traits = priors.Traits(
            by_training_loss=not self.held_out,
            sgd="SGD" in facts.optimizer,
            normalised=bool(facts.normalised),
            time_constants=facts.shrinkage * 2**last.mean * self._job_steps,
        )
        return Trend(kept, Prior((-self._law.fall(traits), self._law.fall_sd)))

    @cached_property
    def lift(self) -> float:
        """How far the job's schedule puts its best rate above the best constant one."""
        return self._decay_lift * self._decay_by(self._job_steps)

    @cached_property
    def _decay_lift(self) -> float:
        """The lift from a decay to nothing.

        A decay removes the noise of a high rate, but does not bring back what a pretrained model
        forgot at it.
        """
        may_forget = self._space.facts.pretrained
        return self._law.decay_lift * (FORECAST.fine_tune_lift if may_forget else 1.0)

    def of_run(self, spec: TrialSpec) -> float:
        """The log rate at which such a run is expected to end lowest."""
        below_peak = self._plan.octaves_below_peak(spec)
        if not (self.points and self._evidence.shows_learning):
            usual = self._space.centre + below_peak
            return min(self._limits.of_run(spec), usual + FORECAST.plateau_depth) - best_rate.DEPTH
        job = self._space.job_of(spec.settings.cell, self._length_of(spec, spec.steps))
        return self.trend.at(job).mean + self._offset_of(spec, spec.steps)

    @cached_property
    def for_job(self) -> Estimate | None:
        if not (self.points and self._evidence.shows_learning):
            return None
        whole = (point.seen for point in self.points if point.seen.job == self.job)
        best = next(whole, None) or self._extrapolated()
        if not self._limits.is_bounded:
            return best
        highest = self._limits.at(self._job_steps) - FORECAST.least_depth
        return replace(best, mean=min(best.mean, highest))

    @property
    def unseen_passes(self) -> float:
        """The doublings of the job's passes over its data beyond any run's, where they may harm."""
        longest = max((point.ranking.steps for point in self.points), default=0)
        seen, job = (self._space.epochs(self._cell, n) for n in (longest, self._job_steps))
        harmless = 1.0 if self._space.facts.pretrained else FORECAST.harmless_epochs
        return priors.unseen_passes(job, max(seen, harmless))

    def _extrapolated(self) -> Estimate:
        plan = self._plan
        law = self._law
        warmup = plan.real_warmup(self._cell)
        length = priors.length_at_peak(self._job_steps, warmup)
        constant = self.trend.at(replace(self.job, steps=length))
        longest = max(point.ranking.steps for point in self.points)
        unseen_decay = self._decay_by(self._job_steps) - self._decay_by(longest)
        overfitting = law.overfitting_fall * self.unseen_passes * self._space.facts.pretrained
        sd = math.hypot(
            constant.sd,
            law.decay_lift_sd * unseen_decay,
            (law.decay_lift - self._decay_lift) * unseen_decay,
            FORECAST.overfitting_sd * self.unseen_passes,
        )
        return Estimate(self.job, constant.mean + self.lift - overfitting, sd)

    def _ranked_runs(self) -> list[list[Trial]]:
        """Runs that end at a constant guess rank nothing, once others have got further."""
        evidence = self._evidence
        if any(judged.adversarial for judged in evidence.judgements.values()):
            return []
        groups = comparable_runs(evidence, [t for t in evidence.trials if self._is_related(t.cell)])
        seen = set(evidence.beyond_a_guess)
        further = [runs for runs in groups if seen.intersection(runs) or not seen]
        # A pretrained model starts beyond one, so its short runs are better than none.
        groups = further or (groups if self._space.facts.pretrained else [])
        if self._plan.scale:
            return groups

        def fitness(runs: list[Trial]) -> tuple[bool, bool]:
            is_long = runs[0].spec.steps > self._plan.trial_steps
            return is_long, runs[0].cell == self._cell

        # Another cell's runs stand in only for want of its own: those with the longest warmup.
        source = max(
            groups, key=lambda runs: (*fitness(runs), runs[0].cell.warmup_steps), default=None
        )
        return [runs for runs in groups if source and runs[0].cell == source[0].cell]

    def _is_related(self, cell: Cell) -> bool:
        """A warmup, a precision and clipping hardly move the best rate. The trend takes sizes."""
        own = self._cell
        plan = self._plan
        alike = replace(
            cell,
            warmup_steps=own.warmup_steps,
            precision=own.precision,
            max_grad_norm=own.max_grad_norm,
            warmup_start=own.warmup_start,
            batch_size=own.batch_size,
        )
        return plan.job_cell(alike) == plan.job_cell(own) and not self._evidence.diagnosed_in(cell)

    def _points_of(self, runs: Sequence[Trial]) -> Iterator[Point]:
        spec = runs[0].spec
        expected = self._limits.of_run(spec) - best_rate.DEPTH
        held_out = by_held_out_loss(self._evidence, runs)
        repeats_data = self._space.epochs(runs[0].cell, spec.steps) > 1
        for ranking in by_training_loss(self._evidence, runs):
            mean, sd = ranking.best(expected)
            if held_out and ranking.steps == spec.steps:
                own = held_out.best(expected)
                mean, sd = own if repeats_data else _combined(own, (mean, sd))
                ranking = held_out
            elif held_out and repeats_data:
                continue
            job = self._space.job_of(runs[0].cell, ranking.steps)
            constant = replace(job, steps=self._length_of(spec, ranking.steps))
            yield Point(
                ranking,
                Estimate(job, mean, sd),
                Estimate(constant, mean - self._offset_of(spec, ranking.steps), sd),
            )

    def _length_of(self, spec: TrialSpec, steps: int) -> float:
        return priors.length_at_peak(steps, self._plan.warmup_of(spec))

    def _offset_of(self, spec: TrialSpec, steps: int) -> float:
        """How far the run's best rate lies above the best constant one."""
        in_the_job = steps * self._job_steps / spec.job_steps
        lift = self._decay_lift * self._decay_by(in_the_job)
        return lift + self._plan.octaves_below_peak(replace(spec, steps=steps))

    def _decay_by(self, step: float) -> float:
        """The share of its peak that the job's rate has lost by then."""
        shape = self._space.facts.schedule or [1.0]
        steps = np.linspace(0, self._job_steps, len(shape))
        return 1 - float(np.interp(step, steps, shape))


def _combined(held_out: tuple[float, float], training: tuple[float, float]) -> tuple[float, float]:
    """In a first pass the training loss is of unseen data too. Where they differ, it yields."""
    (own, own_sd) = held_out
    (other, other_sd) = training
    if abs(own - other) > FORECAST.disagreement * math.hypot(own_sd, other_sd):
        return held_out
    weight = other_sd**2 / (own_sd**2 + other_sd**2)
    return weight * own + (1 - weight) * other, min(own_sd, other_sd)
