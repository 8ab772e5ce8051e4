"""Run cures through and beyond a break, and rank those that hold by the loss that they reach."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from stabsearch.core.errors import OutOfBudget
from stabsearch.core.settings import Settings, flattened, nested
from stabsearch.core.summary import BaselineVerdict, Fix
from stabsearch.core.trial import Kind, Trial, TrialSpec
from stabsearch.diagnosis.case import is_nonfinite
from stabsearch.diagnosis.causes.breaks import Break
from stabsearch.diagnosis.causes.growth_faults import forecast
from stabsearch.diagnosis.cures import Cure
from stabsearch.judging.held_out import are_comparable
from stabsearch.judging.relapse import WINDOW
from stabsearch.judging.rewards import rewards_of
from stabsearch.judging.tally import tally
from stabsearch.mapping.late_breaks import forecast_of_run
from stabsearch.sweep.context import Sweep

# A cure runs to this many times the steps to the break, and at least this many steps.
BEYOND, SHORTEST_RUN = 1.4, 80
# Slowed weights may only have to get as far. Their rates must sum to this many times those that
# broke. Where a growth can be forecast instead, the run is at most this many times as long.
AS_FAR, BEYOND_IF_FORECAST = 1.2, 3.5
# A lower rate is too high still if its loss is this share above the checkpoint's.
DEGRADED_SHARE = 0.1
# The best cure is run again, if that can be this many times as long. So much is kept for it.
WORTHWHILE_LENGTH = 1.5
# A cure that skips more than this share of the steps is no way to train.
MOST_SKIPPED = 0.2
# Cures are ranked on this share of their last steps.
RANKED_SHARE = 0.2


def rescue_spec(
    sweep: Sweep, settings: Settings, kind: Kind, steps: int, bar: float | None
) -> TrialSpec:
    """The journal cannot hold an infinite bar, so the largest float stands in for it."""
    spec = sweep.plan.spec(settings, kind, min(steps, sweep.plan.job_steps))
    return replace(spec, loss_bar=None if bar is None else min(bar, 1e300))


@dataclass
class _Attempt:
    cure: Cure
    value: Any
    trial: Trial
    # A longer run, if there was one.
    confirmation: Trial | None = None

    @property
    def longest(self) -> Trial:
        return self.confirmation or self.trial


class CureTrials:
    def __init__(self, sweep: Sweep, found: Break) -> None:
        self._sweep = sweep
        self._break = found
        self._attempts: list[_Attempt] = []
        self._unpaid: list[str] = []
        onset = found.symptoms.step
        ends = [found.trial.result.steps, *(each.stop for each in found.symptoms.odd_steps)]
        self.length = max(math.ceil(BEYOND * onset), max(ends) + 2 * WINDOW, SHORTEST_RUN)

    def try_cure(self, cure: Cure) -> None:
        """Its values in turn, until one holds. A rate is lowered until its loss is whole, too."""
        for value in cure.values(self._break.symptoms):
            attempt = self._try(cure, value)
            if self._holds(attempt) and not (cure.slows and self._is_degraded(attempt)):
                return

    def has_cured(self, cures: Sequence[Cure]) -> bool | None:
        """None if none of them has been run."""
        attempts = [each for each in self._attempts if each.cure in cures]
        return any(map(self._holds, attempts)) if attempts else None

    @property
    def only_put_it_off(self) -> bool:
        """Whether a lower rate met the same NaN, only later."""
        own = self._break.trial.result
        slowed = (a.longest.result for a in self._attempts if a.cure.slows)
        later = (result for result in slowed if result.steps > BEYOND * own.steps)
        return is_nonfinite(own) and any(map(is_nonfinite, later))

    def try_all(self, cures: Sequence[Cure], *, until: int) -> None:
        """The mildest value of each first, until that many cures hold."""
        ladders = [(cure, cure.values(self._break.symptoms)) for cure in cures]
        for position in range(max((len(values) for _, values in ladders), default=0)):
            for cure, values in ladders:
                holding = self._ranked()
                if len(holding) >= until:
                    return
                if position < len(values) and all(each.cure is not cure for each in holding):
                    with self._sweep.budget.keeping(self._kept_for_the_best() if holding else 0):
                        self._try(cure, values[position])

    def confirm_the_best(self) -> None:
        """What is left of the budget runs it further. If it breaks there, the next one is run."""
        sweep = self._sweep
        while holding := self._ranked():
            best = holding[0]
            steps = self._affordable_steps(best.trial)
            if best.confirmation or steps < min(
                WORTHWHILE_LENGTH * best.trial.spec.steps, sweep.plan.job_steps
            ):
                return
            sweep.meter.begin("Running the best cure further", steps)
            with suppress(OutOfBudget):
                best.confirmation = self._run(best.cure, best.value, steps)
            if not best.confirmation:
                return

    def fill_in(self, verdict: BaselineVerdict) -> None:
        holding = self._ranked()
        verdict.fixes = [self._fix(each) for each in holding]
        self._break.cured_by = holding[0].cure.axis if holding else None
        cured = {each.cure.axis for each in holding}
        for attempt in self._attempts:
            run = attempt.longest
            if attempt.cure.axis in cured:
                continue
            if self._survived(run):
                verdict.partial_fixes.append(self._fix(attempt))
            elif attempt.cure.axis not in verdict.no_fix:
                verdict.no_fix.append(attempt.cure.axis)
        partial = {axis for fix in verdict.partial_fixes for axis in flattened(fix.change)}
        verdict.no_fix = [axis for axis in verdict.no_fix if axis not in partial]
        tried = {each.cure.axis for each in self._attempts}
        verdict.untried = [] if holding else sorted(set(self._unpaid) - tried)

    def _try(self, cure: Cure, value: Any) -> _Attempt:
        attempt = next((a for a in self._attempts if (a.cure, a.value) == (cure, value)), None)
        if not attempt:
            affordable = self._affordable_steps(self._break.trial)
            further = self._steps_to_get_as_far(cure, value)
            if cure.slows and self._break.growth and not self._break.rate_rose:
                further = min(math.ceil(BEYOND_IF_FORECAST * self._break.symptoms.step), affordable)
            steps = max(self.length, further if further <= affordable else 0)
            self._sweep.meter.begin(f"Trying a cure: {cure.words(value)}", steps)
            self._unpaid.append(cure.axis)
            attempt = _Attempt(cure, value, self._run(cure, value, steps))
            self._attempts.append(attempt)
        return attempt

    def _steps_to_get_as_far(self, cure: Cure, value: Any) -> int:
        """0 where the break does not wait for that, or where the job ends well before."""
        found = self._break
        job_steps = self._sweep.plan.job_steps
        waits = found.may_be_put_off or self.only_put_it_off
        if not (cure.slows and waits) or found.growth:
            return 0
        symptoms = found.symptoms
        own = symptoms.settings.lr if cure.axis == "lr" else symptoms.held_rate
        steps = symptoms.step * own / value
        return 0 if steps > BEYOND * job_steps else min(math.ceil(AS_FAR * steps), job_steps)

    def _is_degraded(self, attempt: _Attempt) -> bool:
        losses = attempt.trial.result.losses
        healthy = self._break.control.losses
        if self._sweep.evidence.loss_says_nothing or not (losses and healthy):
            return False
        level = fmean(healthy)
        return fmean(losses[-len(losses) // 2 :]) > level + DEGRADED_SHARE * abs(level)

    def _run(self, cure: Cure, value: Any, steps: int) -> Trial:
        settings = self._break.symptoms.settings.changed({cure.axis: value})
        spec = rescue_spec(self._sweep, settings, Kind.FIX, steps, self._break.bar)
        return self._sweep.runner.run([spec])[0]

    def _affordable_steps(self, trial: Trial) -> int:
        """Of one more run, with its evaluation."""
        plan = self._sweep.plan
        budget = self._sweep.budget
        steps = max(1, int(min(budget.steps_left(trial.cell), plan.job_steps)))
        on_top = budget.most_steps(plan.spec(trial.spec.settings, Kind.FIX, steps)) - steps
        return int(min(steps, budget.steps_left(trial.cell) - on_top))

    def _kept_for_the_best(self) -> float:
        best = self._ranked()[0].trial
        plan = self._sweep.plan
        steps = min(math.ceil(WORTHWHILE_LENGTH * self.length) + 1, plan.job_steps)
        if steps <= best.spec.steps:
            return 0.0
        return self._sweep.budget.price([plan.spec(best.spec.settings, Kind.FIX, steps)])

    def _survived(self, trial: Trial) -> bool:
        judged = self._sweep.evidence.judgements[trial]
        return judged.outcome.survived and self._break.ends_well(trial)

    def _holds(self, attempt: _Attempt) -> bool:
        return self._survived(attempt.longest) and not self._shortfall(attempt)

    def _shortfall(self, attempt: _Attempt) -> str | None:
        run = attempt.longest
        coming = forecast_of_run(self._sweep.evidence.space, run)
        if coming and coming.step:
            return f"it only puts the break off. {forecast(coming).removesuffix('.')}"
        needed = self._steps_to_get_as_far(attempt.cure, attempt.value)
        if run.spec.steps < needed:
            return f"it may only put the break off, and {needed:,} steps would be needed to tell"
        if self._sweep.evidence.judgements[run].run is None:
            return "its loss says nothing of its quality, and it has no reward to be judged by"
        odd = {step for stretch in self._break.symptoms.odd_steps for step in stretch}
        skipped = set(run.result.skipped_steps) - odd
        if run.result.steps in run.result.skipped_steps and run.spec.steps < run.spec.job_steps:
            return "it was still skipping steps when its run ended"
        if len(skipped) > MOST_SKIPPED * run.result.steps:
            return f"it skips {len(skipped):,} of {run.result.steps:,} steps whose data is sound"
        return None

    def _ranked(self) -> list[_Attempt]:
        """The best value of each cure that holds. Of equals, the one tried first leads."""
        best: dict[str, _Attempt] = {}
        for attempt in sorted(filter(self._holds, self._attempts), key=self._loss):
            best.setdefault(attempt.cure.axis, attempt)
        return list(best.values())

    @property
    def _has_held_out_losses(self) -> bool:
        """Whether every cure that holds has one, after the same steps."""
        results = [each.trial.result for each in self._attempts if self._holds(each)]
        return bool(results) and all(are_comparable(results[0], each) for each in results)

    def _loss(self, attempt: _Attempt) -> float:
        """A training loss is of the same batches for every cure, however far it ran."""
        result = attempt.trial.result
        loss = result.held_out_loss if self._has_held_out_losses else None
        if self._sweep.evidence.loss_says_nothing:  # it is then the reward, negated
            loss = self._sweep.evidence.judgements[attempt.trial].final_loss
        if loss is None:
            last = min(self.length, result.steps)
            losses = [x for step, x in result.points("loss") if x is not None and step <= last]
            loss = fmean(losses[-max(WINDOW, math.ceil(RANKED_SHARE * last)) :] or result.losses)
        return float(f"{loss:.3g}")

    def _fix(self, attempt: _Attempt) -> Fix:
        run = attempt.longest
        return Fix(
            **dict(tally([run], self._sweep.evidence.judgements)),
            change=nested({attempt.cure.axis: attempt.value}),
            retried=1,
            shortfall=self._shortfall(attempt),
            code=attempt.cure.code(attempt.value),
            loss=self._loss(attempt),
            held_out=self._has_held_out_losses,
            by_reward=self._sweep.evidence.loss_says_nothing and bool(rewards_of(run.result)),
            trial=run.number,
        )
