"""For a baseline that is no go, the smallest change on each axis alone that is a go."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stabsearch.core.errors import OutOfBudget
from stabsearch.core.settings import Settings, nested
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
from stabsearch.sweep.fix_candidates import axes_that_may_help, candidates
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
    fixer = _Fixer(sweep, baseline, verdict, conclusion)
    ladders = candidates(sweep, baseline, verdict)
    axes = axes_that_may_help(sweep, baseline, ladders)
    coming = late_break(sweep.evidence, baseline)
    if not (coming and coming.step and coming.danger.cause == "overflow"):
        axes.sort(key=lambda axis: axis != "lr")
    with sweep.budget.on_top(), sweep.budget.keeping(_price_of_replays(sweep, verdict)):
        for axis in axes:
            sweep.meter.begin(f"Looking for a fix: {axis}")
            fixes = fixer.by_rate() if axis == "lr" else fixer.along(axis, ladders[axis])
            _add_to(verdict, axis, fixes)
        with suppress(OutOfBudget):
            fixer.renew_rate()
    verdict.fixes.sort(key=lambda fix: "warmup_steps" not in fix.change)
    return verdict


def _add_to(verdict: BaselineVerdict, axis: str, fixes: Iterator[Fix]) -> None:
    """Run the search of one axis. What it finds before the budget ends is kept."""
    is_solved = False
    unsolved = verdict.no_fix
    try:
        for fix in fixes:
            is_solved = True
            if fix.shortfall:
                verdict.partial_fixes.append(fix)
            else:
                verdict.fixes.append(fix)
    except OutOfBudget:
        unsolved = verdict.untried
    if not is_solved:
        unsolved.append(axis)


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
    """What to keep for finding the failure's cause.

    That is worth more than the last fix, unless it takes most of what is left.
    """
    if not verdict.failures:
        return 0.0
    cell = Settings.from_dict(verdict.settings).cell
    first = min(verdict.failed_steps, default=verdict.steps)  # a collapse may have no step
    steps = PLANNING.retried_seeds * (2 * first + PLANNING.extra_steps)
    price = steps * sweep.budget.prices.of_step(cell)
    return price if price < sweep.budget.left / 3 else 0.0


class _Fixer:
    def __init__(
        self, sweep: Sweep, baseline: Settings, verdict: BaselineVerdict, conclusion: Conclusion
    ) -> None:
        self._sweep = sweep
        self._verdict = verdict
        self._conclusion = conclusion
        self._baseline = baseline
        failures = distinct(failures_of(sweep.evidence, baseline))
        most = 1 if sweep.plan.share else PLANNING.retried_seeds
        self._failed = failures[:most]

    def by_rate(self) -> Iterator[Fix]:
        """Yield the rate that a sweep of the baseline's cell would recommend, if there is one."""
        sweep = self._sweep
        baseline = self._baseline
        conclusion = self._conclusion
        if not sweep.evidence.shows_learning:
            return
        if self._verdict.stalled and not self._verdict.failures:
            low, high = baseline.lr * FORECAST.least_ratio, math.inf
        else:
            low, high = 0.0, baseline.lr / FORECAST.least_ratio
        if conclusion.recommended and conclusion.confirmation:
            chosen = Settings.from_dict(conclusion.recommended)
            is_a_fix = chosen.cell == baseline.cell and low <= chosen.lr <= high
            if is_a_fix and self._are_stable(self._retry(chosen)):
                yield self._fix("lr", chosen.lr, conclusion.confirmation)
                return
        found = find_rate(sweep, baseline.cell, self._run, PLANNING.most_attempts, (low, high))
        if found and found.verdict == "go":
            yield self._fix("lr", found.settings["lr"], found)

    def renew_rate(self) -> None:
        """Seek the rate again if the runs of later fixes have taken its margin away."""
        verdict = self._verdict
        for position, fix in enumerate(list(verdict.fixes)):
            if "lr" in fix.change and not keeps_margin(self._sweep.evidence, verdict.with_fix(fix)):
                verdict.fixes[position : position + 1] = list(self.by_rate())

    def along(self, axis: str, values: Sequence[Any]) -> Iterator[Fix]:
        """Yield the first value that stops the failures, and the first that is a go."""
        sweep = self._sweep
        has_partial_fix = False
        setbacks = 0
        least_warmup = 0.0
        for value in self._from_the_first_known(axis, values):
            settings = self._baseline.changed({axis: value})
            is_too_short = settings.cell.warmup_steps < least_warmup and value != values[-1]
            if is_too_short or not sweep.triage.audit(settings):
                continue
            retries = self._retry(settings)
            if not self._are_stable(retries):
                continue
            try:
                verdict = self._check(settings, needs_margin=has_partial_fix)
            except OutOfBudget:
                if retries and not has_partial_fix:
                    runs = tally(retries, sweep.evidence.judgements)
                    yield self._fix(axis, value, runs, "the budget ended before its check")
                raise
            if verdict and verdict.verdict == "go":
                yield self._fix(axis, value, verdict)
                return
            if (
                verdict
                and verdict.verdict == "marginal"
                and not (has_partial_fix or verdict.failures)
            ):
                has_partial_fix = True
                yield self._fix(axis, value, verdict, as_shortfall(verdict.reason))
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

    def _check(self, settings: Settings, *, needs_margin: bool) -> BaselineVerdict | None:
        """Run a candidate and judge it. With `needs_margin`, one that has none is not run."""
        sweep = self._sweep
        steps = self._length(settings)
        if not sweep.evidence.shows_learning:  # a limit cannot be placed until a run has learnt
            self._run(settings)
        runs = fresh_seeds(sweep, settings, Kind.FIX, sweep.plan.required_runs, steps)
        with sweep.budget.keeping(0.0 if self._retries_suffice else sweep.budget.price(runs)):
            place_limit(sweep, settings.cell, settings.lr, steps)
        if needs_margin and settings.lr > Outlook(sweep.evidence, settings.cell).lr_safe:
            return None
        trials = self._run(settings)
        return verdict_on(sweep.evidence, settings, trials, is_offered=True)

    @property
    def _retries_suffice(self) -> bool:
        """Whether the seed that failed stands in for a fresh one, as in a user's own budget."""
        plan = self._sweep.plan
        return bool(self._failed and plan.budget_share) and plan.required_runs == 1

    def _length(self, settings: Settings) -> int:
        """The steps of a fix's runs: past the real warmup, since shortened ones are all alike."""
        sweep = self._sweep
        cell = settings.cell
        return max(confirming_length(sweep, cell), sweep.plan.past_warmup(cell))

    def _retry(self, settings: Settings) -> list[Trial]:
        """Run the seeds that failed with these settings. Fresh ones may only be lucky."""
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
        if self._retries_suffice or not self._are_stable(retries):
            return retries
        return confirm(self._sweep, settings, Kind.FIX, self._length(settings))

    def _are_stable(self, trials: Sequence[Trial]) -> bool:
        return all(is_stable(self._sweep, trial) for trial in trials)

    def _fix(self, axis: str, value: Any, runs: Tally, shortfall: str | None = None) -> Fix:
        counts = {name: getattr(runs, name) for name in Tally.model_fields}
        change = nested({axis: value})
        cure = cure_on(axis)
        retried = len(self._failed)
        code = cure.code(value) if cure and axis != "lr" else ""
        return Fix(**counts, change=change, retried=retried, shortfall=shortfall, code=code)
