"""One cell's limit at each length, from its runs. `run` and `check` both read it from here."""

import math
from dataclasses import replace
from functools import cached_property
from statistics import NormalDist

from stabsearch.core.settings import Cell
from stabsearch.core.summary import Horizon
from stabsearch.core.trial import Kind, Outcome, Trial, TrialSpec
from stabsearch.judging.tally import distinct
from stabsearch.mapping.evidence import Z_95, Evidence
from stabsearch.mapping.late_breaks import GROWTH_LIMIT_SD, growth_limit
from stabsearch.mapping.policy import FORECAST, SEARCH
from stabsearch.mapping.region import as_printed
from stabsearch.stats.length import HorizonModel, LongRun, Span
from stabsearch.stats.priors import length_at_peak


class Limits:
    def __init__(self, evidence: Evidence, cell: Cell) -> None:
        self._evidence = evidence
        self._cell = cell
        self._plan = plan = evidence.space.plan
        self._job_steps = plan.steps_of_job(cell)
        self._length = length = plan.trial_length(cell)
        self._unseen = plan.trial_cell(cell) not in evidence.space.cells
        long = distinct(
            trial
            for trial, judged in evidence.judgements.items()
            if judged.is_evidence and evidence.is_long(trial)
        )
        self.trials = [trial for trial in long if trial.cell == cell]
        # The long runs are left out of the map here, or they would count twice.
        short = evidence.short_trials
        runs = [self._as_run(trial) for trial in self.trials]
        runs += [
            replace(self._as_run(trial), start=self._start_of(trial.cell))
            for trial in long
            if trial.cell != cell and evidence.is_modelled(trial.cell)
        ]
        trial = self.span_of(plan.trial(cell.at(1.0), Kind.SEARCH))
        self.model = HorizonModel(
            *self._start_of(cell), short.model.seed_sd, trial, runs, unseen=self._unseen
        )
        self._growth_limit = growth_limit(evidence, cell)
        self.has_failed = any(o.failed for o in short.observations) or any(r.failed for r in runs)
        self.is_bounded = self.has_failed or self._growth_limit < math.inf
        # The longest that a run of the cell has been seen to last.
        lasted = [t.result.steps for t in self.trials if not evidence.judgements[t].failed]
        self.reached = min(max(self._job_steps, length), max([length, *lasted]))
        self.job = self.span_at(self._job_steps)
        # A rate that has only been run on the way up to the schedule's peak will meet a higher one.
        self._untested = math.log2(evidence.untested_rises.get(cell, 1.0))

    def _start_of(self, cell: Cell) -> tuple[float, float]:
        """The limit in a trial and its sd, for the rate that a trial gets to."""
        limit, limit_sd = self._evidence.short_trials.limit(cell)
        trial = self._plan.trial(cell.at(1.0), Kind.SEARCH)
        return limit - self._plan.octaves_below_peak(trial), limit_sd

    def span_of(self, spec: TrialSpec, steps: int | None = None) -> Span:
        """Of its first `steps`. A schedule that decays is taken to do so at its end."""
        steps = steps or spec.steps
        warmup = self._plan.warmup_of(spec)
        near_peak = max(self._evidence.space.facts.peak_share * spec.job_steps, FORECAST.least_span)
        warmup = min(warmup, spec.steps)
        past_warmup = steps - FORECAST.warmup_discount * min(warmup, steps)
        return Span(max(1.0, min(near_peak, past_warmup)), warmup)

    def span_at(self, steps: int) -> Span:
        """Of the job's first `steps`."""
        return self.span_of(self._plan.spec(self._cell.at(1.0), Kind.LONGER, steps))

    def of_run(self, spec: TrialSpec) -> float:
        """For a run like this one, which may be of another cell."""
        other, own = (self._evidence.limit(cell)[0] for cell in (spec.settings.cell, self._cell))
        below_peak = self._plan.octaves_below_peak(spec)
        return self.model.limit(self.span_of(spec)) + below_peak + other - own

    def log_rate_at(self, risk: float, spec: TrialSpec) -> float:
        """The log rate at which a run like this one has that chance of failing."""
        below_peak = self._plan.octaves_below_peak(spec)
        return self.model.log_rate_at(risk, self.span_of(spec)) + below_peak

    def at(self, steps: int) -> float:
        """The log limit for that many steps. Growth is forecast for the whole job alone."""
        limit = self._by_failures(steps)
        return min(limit, self._growth_limit) if steps == self._job_steps else limit

    def _by_failures(self, steps: int) -> float:
        """The map's own at a trial's length. Later it is never above a failure by then."""
        evidence = self._evidence
        cell = self._cell
        if steps <= self._length and not self._unseen:
            return evidence.limit(cell)[0]
        modelled = self.model.limit(self.span_at(steps))
        if steps > self.reached:
            modelled -= self._untested
        bounds = [modelled, evidence.ceiling(cell, steps), self._where_rates_add_up(steps)]
        if steps > self.reached > self._length:
            bounds.append(self._by_failures(self.reached))
        elif not (self._unseen or self._plan.trial(cell.at(1.0), Kind.SEARCH).is_shortened):
            bounds.append(self._by_failures(self._length))
        return min(bounds)

    def sum_of_rates(self, trial: Trial) -> float:
        warmup = self._plan.warmup_of(trial.spec)
        ran = trial.result.steps
        return trial.lr * min(1.0, ran / max(1, warmup)) * length_at_peak(ran, warmup)

    @cached_property
    def breaks_beyond_survivors(self) -> list[Trial]:
        """The cell's runs that broke, by rate, unless a survivor's rates add up to more."""
        own = [trial for trial in self._evidence.trials if trial.cell == self._cell]
        broke = sorted((t for t in own if t.result.failed), key=lambda trial: trial.lr)
        survived = max((self.sum_of_rates(t) for t in own if t.result.outcome.survived), default=0)
        is_open = broke and survived <= 2**FORECAST.same_sum * self.sum_of_rates(broke[0])
        return broke if is_open else []

    def _where_rates_add_up(self, steps: int) -> float:
        """The limit where runs break at one sum of rates, so that a lower rate only delays it."""
        broke = self.breaks_beyond_survivors
        if not (broke and self._evidence.is_long(broke[0])):
            return math.inf
        fatal = self.sum_of_rates(broke[0])
        higher = [t for t in broke if t.lr >= FORECAST.sum_rates_apart * broke[0].lr]
        if all(abs(math.log2(self.sum_of_rates(t) / fatal)) >= FORECAST.same_sum for t in higher):
            return math.inf
        return math.log2(fatal / length_at_peak(steps, self._plan.real_warmup(self._cell)))

    @property
    def rates_add_up(self) -> bool:
        return self._where_rates_add_up(self._job_steps) < math.inf

    def job_interval(self) -> tuple[float, float]:
        """It reaches higher where the lowest failure stayed finite: such runs may recover."""
        own = [t for t in self._evidence.failures if t.cell == self._cell]
        lowest = min(own or self._evidence.failures, key=lambda trial: trial.lr, default=None)
        low, high = self._job_limit(0.05), self._job_limit(0.95)
        if lowest and self._evidence.judgements[lowest].outcome is Outcome.COLLAPSED:
            high += FORECAST.recovery if lowest.spec.steps < self._job_steps else 0.0
        spread = Z_95 * GROWTH_LIMIT_SD
        return min(low, self._growth_limit - spread), min(high, self._growth_limit + spread)

    def job_risk(self, lr: float) -> float:
        of_growth = NormalDist().cdf((math.log2(lr) - self._growth_limit) / GROWTH_LIMIT_SD)
        return max(self.model.risk(math.log2(lr) - self._shift, self.job), of_growth)

    def _job_limit(self, quantile: float) -> float:
        return self.model.limit(self.job, quantile) + self._shift

    @cached_property
    def _shift(self) -> float:
        """How far failures, and a rise that no run met, hold the limit below the model's."""
        return self._by_failures(self._job_steps) - self.model.limit(self.job)

    @cached_property
    def safe(self) -> float:
        """The highest log rate whose risk in the job is small, and that keeps a margin."""
        unlikely = self.model.log_rate_at(FORECAST.accepted_risk, self.job)
        margin = self._job_limit(FORECAST.margin_quantile) - math.log2(FORECAST.min_margin)
        safe = min(unlikely + self._shift, margin, self._growth_limit - Z_95 * GROWTH_LIMIT_SD)
        if self.has_failed or not self.trials:
            return safe
        # With no failure the limit is only a guess, and may lie just above the highest survivor.
        raced = (
            trial
            for trial in self._evidence.survivors
            if trial.cell == self._cell and trial.spec.kind is Kind.LONGER
        )
        highest = max([*self.trials, *raced], key=lambda trial: trial.lr)
        if highest.lr * FORECAST.min_margin > self._plan.rates.bounds[1]:
            return safe  # the user's range allows no run that could show more
        guess = self.of_run(highest.spec) - math.log2(highest.lr)
        return safe - max(0.0, guess - SEARCH.stride / 2)

    def horizon(self, lr_safe: float) -> Horizon:
        def shown(steps: int) -> float | None:
            return as_printed(self.at(steps)) if self.is_bounded else None

        return Horizon(
            cell=self._cell.to_dict(),
            trial_steps=self._length,
            tested_steps=self.reached,
            long_runs=len(self.trials),
            lr_limit=shown(self._length),
            lr_limit_tested=shown(self.reached),
            lr_limit_job=shown(self._job_steps),
            lr_safe_job=lr_safe,
            octaves_per_doubling=round(self.model.slope, 3),
            extrapolated=self._job_steps > self.reached,
        )

    def _as_run(self, trial: Trial) -> LongRun:
        judged = self._evidence.judgements[trial]
        follows = self._evidence.is_like_a_trial(trial)
        spec = trial.spec
        steps = trial.result.steps
        if judged.failed and judged.failed_step:
            steps = judged.failed_step
        elif judged.failed:  # it was dead at its end, and perhaps from its first steps
            follows = False
        reached = math.log2(trial.lr) - self._plan.octaves_below_peak(spec)
        return LongRun(reached, self.span_of(spec, steps), judged.failed, follows)


def margin_of(horizon: Horizon, lr: float) -> float | None:
    return horizon.lr_limit_job and float(f"{horizon.lr_limit_job / lr:.3g}")
