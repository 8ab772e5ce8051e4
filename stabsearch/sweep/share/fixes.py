"""Fixes for a baseline, as far as the budget goes: the likeliest first, and each in a few runs."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from stabsearch.config.lengths import rounded
from stabsearch.core.errors import OutOfBudget
from stabsearch.core.settings import Settings, format_rate
from stabsearch.core.summary import BaselineVerdict, Fix
from stabsearch.core.trial import Kind, Trial, TrialSpec
from stabsearch.judging.tally import assess, distinct
from stabsearch.mapping.forecast import safe_rate_for_job
from stabsearch.mapping.horizon import horizon_of
from stabsearch.mapping.policy import FORECAST
from stabsearch.sweep.confirm import confirming_specs, is_stable
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.fix_candidates import axes_that_may_help, candidates, change_of
from stabsearch.sweep.policy import CONFIRMATION


def find_fixes(
    sweep: Sweep, baseline: Settings, verdict: BaselineVerdict, recommended: Settings | None
) -> BaselineVerdict:
    verdict, ladders = verdict.model_copy(deep=True), candidates(sweep, baseline, verdict)
    if "warmup_steps" in ladders:
        ladders["warmup_steps"] = _doubled_warmups(sweep, baseline, verdict)
    fixer = _Fixer(sweep, baseline)
    for axis in axes_that_may_help(sweep, baseline, ladders):
        sweep.meter.begin(f"Looking for a fix: {axis}")
        found: list[Fix] = []
        try:
            if axis == "lr":
                fixer.by_rate(found, recommended)
            else:  # a lower rate cures most, so its run is kept in hand
                with sweep.budget.keeping(fixer.price_of_rate_fix):
                    fixer.along(axis, ladders[axis], found)
            verdict.no_fix += [axis] * (not found)
        except OutOfBudget:
            verdict.untried += [axis] * (not found)
        for fix in found:
            (verdict.partial_fixes if fix.shortfall else verdict.fixes).append(fix)
    return verdict


def _doubled_warmups(sweep: Sweep, baseline: Settings, verdict: BaselineVerdict) -> list[int]:
    """None for a failure that came long after the warmup."""
    warmup, plan = baseline.cell.warmup_steps, sweep.plan
    if min(verdict.failed_steps, default=0) > 3 * warmup + plan.trial_steps:
        return []
    first = max(2 * warmup, rounded(plan.confirm_steps / 8))
    return [first * 2**n for n in range(8) if first * 2**n <= plan.job_steps // 2]


class _Fixer:
    def __init__(self, sweep: Sweep, baseline: Settings) -> None:
        self._sweep, self._plan, self._baseline = sweep, sweep.plan, baseline
        own = (t.spec for t in distinct(sweep.evidence.failures) if t.spec.settings == baseline)
        self._failed = [spec for spec in own if not spec.miniature][:1]
        steps = self._plan.confirm_length(baseline.cell)
        self.price_of_rate_fix = sweep.budget.price(
            confirming_specs(self._plan, baseline, Kind.FIX, 1, steps)
        )

    def by_rate(self, found: list[Fix], recommended: Settings | None) -> None:
        evidence, cell = self._sweep.evidence, self._baseline.cell
        if not evidence.survivors:
            return
        # The ladders were run in the recommendation's cell, and a warmup hardly moves their best.
        if recommended and cell == replace(
            recommended.cell, warmup_steps=cell.warmup_steps, precision=cell.precision
        ):
            lr = min(recommended.lr, horizon_of(evidence, cell).lr_safe_job)
        else:
            lr = safe_rate_for_job(evidence, cell)
        for _ in range(CONFIRMATION.attempts_per_cell if lr != self._baseline.lr else 0):
            if is_stable(self._sweep, retry := self._run(self._retry(cell.at(lr)))):
                found += self._fix("lr", lr, retry)
                return
            lr = float(f"{lr / CONFIRMATION.rate_step**2:.2g}")

    def along(self, axis: str, values: list[Any], found: list[Fix]) -> None:
        """`found` keeps what has been shown when the budget ends."""
        for value in self._from_first_with_margin(values) if axis == "warmup_steps" else values:
            settings = self._baseline.changed({axis: value})
            if not self._sweep.triage.audit(settings):
                continue
            if not is_stable(self._sweep, retry := self._run(self._retry(settings))):
                continue
            if not self._sweep.budget.affords([raised := self._raised(settings)]):
                untested = "the budget ended before its margin was tested"
                found += self._fix(axis, value, retry, untested)
                return
            if is_stable(self._sweep, self._run(raised)):
                found += self._fix(axis, value, retry)
                return
            fails = f"it fails at lr {format_rate(raised.settings.lr)}, so it has no margin"
            found += [] if found else self._fix(axis, value, retry, fails)

    def _from_first_with_margin(self, warmups: list[int]) -> list[int]:
        """A long warmup costs little where it fails, so the harder test comes first."""
        for position, warmup in enumerate(warmups):
            settings = self._baseline.changed({"warmup_steps": warmup})
            if not self._sweep.budget.affords([self._raised(settings), self._retry(settings)]):
                break
            if is_stable(self._sweep, self._run(self._raised(settings))):
                return warmups[position:]
        return warmups

    def _run(self, spec: TrialSpec) -> Trial:
        return self._sweep.runner.run([spec])[0]

    def _retry(self, settings: Settings) -> TrialSpec:
        """On the seed that failed, which is known not to be lucky."""
        if not self._failed:
            return self._fresh(settings)
        spec = self._plan.spec(settings, Kind.FIX, self._plan.confirm_length(settings.cell))
        return replace(spec, seed=self._failed[0].seed)

    def _fresh(self, settings: Settings) -> TrialSpec:
        steps = self._plan.confirm_length(settings.cell)
        return confirming_specs(self._plan, settings, Kind.FIX, 1, steps)[0]

    def _raised(self, settings: Settings) -> TrialSpec:
        """A fresh seed at a higher rate shows the margin, and that the cure was no luck."""
        return self._fresh(settings.cell.at(float(f"{FORECAST.min_margin * settings.lr:.2g}")))

    def _fix(self, axis: str, value: Any, retry: Trial, shortfall: str | None = None) -> list[Fix]:
        trials = [retry]
        with suppress(OutOfBudget):
            trials += [self._run(self._fresh(retry.spec.settings))] if axis == "lr" else []
        attempt = assess(trials, self._sweep.evidence.judgements, 1)
        change, retried = change_of(axis, value), len(self._failed)
        fix = Fix(**dict(attempt), change=change, retried=retried, shortfall=shortfall)
        return [fix] if attempt.passed else []
