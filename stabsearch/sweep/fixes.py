"""For a baseline that is no go, the smallest change on each axis alone that is a go."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stabsearch.core.errors import OutOfBudget
from stabsearch.core.settings import Settings
from stabsearch.core.summary import BaselineVerdict, Conclusion, Fix, Tally
from stabsearch.core.trial import Kind, Trial
from stabsearch.diagnosis.cures import cure_on
from stabsearch.judging.tally import distinct, tally
from stabsearch.mapping.late_breaks import late_break
from stabsearch.mapping.outlook import Outlook
from stabsearch.mapping.policy import FORECAST
from stabsearch.sweep.confirm import (
    confirm,
    confirming_length,
    fresh_seeds,
    is_stable,
    run_while_stable,
)
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.fix_candidates import axes_that_may_help, candidates, change_of
from stabsearch.sweep.limit_runs import place_limit
from stabsearch.sweep.policy import PLANNING
from stabsearch.sweep.recommend import find_rate
from stabsearch.sweep.target import why_target_cannot_run
from stabsearch.sweep.verdict import as_shortfall, failures_of, keeps_margin, verdict_on


def find_fixes(sweep: Sweep, baseline: Settings, conclusion: Conclusion) -> BaselineVerdict:
    """The baseline's verdict with its fixes.

    A lower rate cures most, so it is sought first. It comes last where a value grows until it
    overflows, since the job must then be slowed so much that it never gets there.
    """
    assert conclusion.baseline
    verdict = conclusion.baseline.model_copy(deep=True)
    if not _needs_fixes(sweep, baseline, verdict):
        return verdict
    fixer = _Fixer(sweep, baseline)
    ladders = candidates(sweep, baseline, verdict)
    axes = axes_that_may_help(sweep, baseline, ladders)
    coming = late_break(sweep.evidence, baseline)
    if not (coming and coming.step and coming.danger.cause == "overflow"):
        axes.sort(key="lr".__ne__)
    with sweep.budget.on_top(), sweep.budget.keeping(_price_of_replays(sweep, verdict)):
        for axis in axes:
            sweep.meter.begin(f"Looking for a fix: {axis}")
            found: list[Fix] = []
            try:
                if axis == "lr":
                    found += fixer.by_rate(verdict, conclusion)
                else:
                    fixer.along(axis, ladders[axis], found)
                unsolved = verdict.no_fix
            except OutOfBudget:
                unsolved = verdict.untried
            if not found:
                unsolved.append(axis)
            for fix in found:
                (verdict.partial_fixes if fix.shortfall else verdict.fixes).append(fix)
        with suppress(OutOfBudget):
            fixer.renew_rate(verdict, conclusion)
    verdict.fixes.sort(key=lambda fix: "warmup_steps" not in fix.change)
    return verdict


def _needs_fixes(sweep: Sweep, baseline: Settings, verdict: BaselineVerdict) -> bool:
    if not sweep.plan.confirm_runs or why_target_cannot_run(sweep, baseline.cell):
        return False
    if verdict.verdict != "marginal" or not verdict.runs or not sweep.evidence.shows_learning:
        return verdict.verdict == "no_go"
    outlook = Outlook(sweep.evidence, baseline.cell)
    is_degraded = verdict.better is not None and verdict.better.lr < baseline.lr
    is_too_high = not outlook.accepts(baseline.lr) or outlook.far_better_rate(baseline.lr)
    return bool(is_degraded or is_too_high)


def _price_of_replays(sweep: Sweep, verdict: BaselineVerdict) -> float:
    """A failure's cause is worth more than its last fix, unless it takes most of what is left."""
    if not verdict.failures:
        return 0.0
    cell = Settings.from_dict(verdict.settings).cell
    first = min(verdict.failed_steps, default=verdict.steps)  # a collapse may have no step
    steps = PLANNING.retried_seeds * (2 * first + PLANNING.extra_steps)
    price = steps * sweep.budget.prices.of_step(cell)
    return price if price < sweep.budget.left / 3 else 0.0


class _Fixer:
    def __init__(self, sweep: Sweep, baseline: Settings) -> None:
        self._sweep = sweep
        self._baseline = baseline
        failures = distinct(failures_of(sweep.evidence, baseline))
        most = 1 if sweep.plan.share else PLANNING.retried_seeds
        self._failed = failures[:most]

    def by_rate(self, verdict: BaselineVerdict, conclusion: Conclusion) -> list[Fix]:
        """The rate that a sweep of the baseline's cell would recommend."""
        sweep = self._sweep
        baseline = self._baseline
        if not sweep.evidence.shows_learning:
            return []
        is_too_slow = verdict.stalled and not verdict.failures
        between = (0.0, baseline.lr / FORECAST.least_ratio)
        if is_too_slow:
            between = (baseline.lr * FORECAST.least_ratio, math.inf)
        if conclusion.recommended and conclusion.confirmation:
            chosen = Settings.from_dict(conclusion.recommended)
            is_a_fix = chosen.cell == baseline.cell and between[0] <= chosen.lr <= between[1]
            if is_a_fix and all(is_stable(sweep, trial) for trial in self._retry(chosen)):
                return [self._fix("lr", chosen.lr, conclusion.confirmation)]
        found = find_rate(sweep, baseline.cell, self._run, PLANNING.most_attempts, between)
        if found and found.verdict == "go":
            return [self._fix("lr", found.settings["lr"], found)]
        return []

    def renew_rate(self, verdict: BaselineVerdict, conclusion: Conclusion) -> None:
        """The runs of later fixes may have lowered the limit below the rate that was found."""
        for position, fix in enumerate(list(verdict.fixes)):
            if "lr" in fix.change and not keeps_margin(self._sweep.evidence, verdict.with_fix(fix)):
                verdict.fixes[position : position + 1] = self.by_rate(verdict, conclusion)

    def along(self, axis: str, values: Sequence[Any], found: list[Fix]) -> None:
        """Add the first value that stops the failures, and the first that is a go, to `found`."""
        sweep = self._sweep
        setbacks = 0
        least_warmup = 0.0
        for value in self._from_the_first_known(axis, values):
            settings = self._baseline.changed({axis: value})
            is_too_short = settings.cell.warmup_steps < least_warmup and value != values[-1]
            if is_too_short or not sweep.triage.audit(settings):
                continue
            retries = self._retry(settings)
            if not all(is_stable(sweep, trial) for trial in retries):
                continue
            try:
                verdict = self._verdict(settings, is_wanted_anyway=not found)
            except OutOfBudget:
                if retries and not found:
                    runs = tally(retries, sweep.evidence.judgements)
                    found.append(self._fix(axis, value, runs, "the budget ended before its check"))
                raise
            if verdict and verdict.verdict == "go":
                found.append(self._fix(axis, value, verdict))
                return
            if verdict and verdict.verdict == "marginal" and not (found or verdict.failures):
                found.append(self._fix(axis, value, verdict, as_shortfall(verdict.reason)))
            setbacks += 1
            outlook = Outlook(sweep.evidence, settings.cell)
            if setbacks == PLANNING.most_attempts or outlook.far_better_rate(settings.lr):
                return
            if axis == "warmup_steps":  # a limit rises at most in proportion to the warmup
                least_warmup = value * settings.lr / outlook.lr_safe

    def _from_the_first_known(self, axis: str, values: Sequence[Any]) -> Sequence[Any]:
        """Within a budget, begin where the map already says that the rate is safe."""
        for position, value in enumerate(values if self._sweep.plan.share else ()):
            settings = self._baseline.changed({axis: value})
            is_mapped = settings.cell in self._sweep.plan.mapped_cells
            if is_mapped and settings.lr <= Outlook(self._sweep.evidence, settings.cell).lr_safe:
                return values[position:]
        return values

    def _verdict(self, settings: Settings, *, is_wanted_anyway: bool) -> BaselineVerdict | None:
        """None where it lacks a margin, unless the verdict is wanted all the same."""
        sweep = self._sweep
        steps = self._length(settings)
        if not sweep.evidence.shows_learning:  # a limit cannot be placed until a run has learnt
            self._run(settings)
        runs = fresh_seeds(sweep, settings, Kind.FIX, sweep.plan.required_runs, steps)
        with sweep.budget.keeping(0.0 if self._retries_suffice else sweep.budget.price(runs)):
            place_limit(sweep, settings.cell, settings.lr, steps)
        if not (is_wanted_anyway or settings.lr <= Outlook(sweep.evidence, settings.cell).lr_safe):
            return None
        trials = self._run(settings)
        return verdict_on(sweep.evidence, settings, trials, is_offered=True)

    @property
    def _retries_suffice(self) -> bool:
        """Within the user's budget, the seed that failed stands in for a fresh one."""
        plan = self._sweep.plan
        return bool(self._failed and plan.budget_share) and plan.required_runs == 1

    def _length(self, settings: Settings) -> int:
        """Past the real warmup: shortened ones would all be alike."""
        sweep = self._sweep
        cell = settings.cell
        return max(confirming_length(sweep, cell), sweep.plan.past_warmup(cell))

    def _retry(self, settings: Settings) -> list[Trial]:
        """Fresh seeds may be lucky. The seeds that failed are known not to be."""
        plan = self._sweep.plan
        steps = self._length(settings)

        def beyond(failure: Trial) -> int:
            return min(failure.spec.steps, 2 * failure.result.steps)

        specs = [
            replace(plan.spec(settings, Kind.FIX, max(steps, beyond(trial))), seed=trial.spec.seed)
            for trial in self._failed
        ]
        return run_while_stable(self._sweep, specs)

    def _run(self, settings: Settings) -> list[Trial]:
        retries = self._retry(settings)
        has_failed = not all(is_stable(self._sweep, trial) for trial in retries)
        if has_failed or self._retries_suffice:
            return retries
        return confirm(self._sweep, settings, Kind.FIX, self._length(settings))

    def _fix(self, axis: str, value: Any, runs: Tally, shortfall: str | None = None) -> Fix:
        counts = {name: getattr(runs, name) for name in Tally.model_fields}
        change = change_of(axis, value)
        cure = cure_on(axis)
        retried = len(self._failed)
        code = cure.code(value) if cure and axis != "lr" else ""
        return Fix(**counts, change=change, retried=retried, shortfall=shortfall, code=code)
