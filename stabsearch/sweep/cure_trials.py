"""Run cures through and beyond a break, and rank those that hold by the loss that they reach."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from stabsearch.core.errors import OutOfBudget
from stabsearch.core.settings import Settings, nested
from stabsearch.core.summary import BaselineVerdict, Fix
from stabsearch.core.trial import Kind, Trial, TrialSpec
from stabsearch.diagnosis.breaks import Break
from stabsearch.diagnosis.case import is_nonfinite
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
    """Make the spec of a run from the checkpoint. The journal cannot hold an infinite bar."""
    spec = sweep.plan.spec(settings, kind, min(steps, sweep.plan.job_steps))
    return replace(spec, loss_bar=None if bar is None else min(bar, 1e300))


@dataclass
class _Attempt:
    cure: Cure
    value: Any
    trial: Trial
    # A longer run, if there was one.
    confirmation: Trial | None = None
    # The verdict on its longest run. Later runs may change it.
    survived: bool = False
    shortfall: str | None = None

    @property
    def holds(self) -> bool:
        return self.survived and not self.shortfall

    @property
    def longest(self) -> Trial:
        """Its longest run that was not cut off, or else its first."""
        if self.confirmation and self.confirmation.result.is_evidence:
            return self.confirmation
        return self.trial


class CureTrials:
    """The cures that were tried on a break. What they show of its cause is noted in the `Break`."""

    def __init__(self, sweep: Sweep, found: Break) -> None:
        self._sweep = sweep
        self._break = found
        self._attempts: list[_Attempt] = []
        # The axes on which a run was asked for, whether or not the budget paid for it.
        self._wanted: set[str] = set()
        # The best value of each cure that holds, the best cure first.
        self._ranked: list[_Attempt] = []
        self._ranks_by_held_out = False
        onset = found.symptoms.step
        ends = [found.trial.result.steps, *(each.stop for each in found.symptoms.odd_steps)]
        self.length = max(math.ceil(BEYOND * onset), max(ends) + 2 * WINDOW, SHORTEST_RUN)

    def try_cure(self, cure: Cure) -> None:
        """Try its values in turn until one holds. A rate is lowered until its loss is whole too."""
        for value in cure.values(self._break.symptoms):
            attempt = self._try(cure, value)
            if attempt.holds and not (cure.slows and self._is_degraded(attempt)):
                return

    def try_all(self, cures: Sequence[Cure], *, until: int) -> None:
        """Try the mildest value of each, then the next of each, until that many cures hold."""
        ladders = [(cure, cure.values(self._break.symptoms)) for cure in cures]
        for position in range(max((len(values) for _, values in ladders), default=0)):
            for cure, values in ladders:
                if len(self._ranked) >= until:
                    return
                has_held = any(each.cure is cure for each in self._ranked)
                if position < len(values) and not has_held:
                    with self._sweep.budget.keeping(self._kept_for_the_best()):
                        self._try(cure, values[position])

    def confirm_the_best(self) -> None:
        """Spend the rest of the budget on a longer run. If it breaks, the next best has one."""
        sweep = self._sweep
        while self._ranked and not self._ranked[0].confirmation:
            best = self._ranked[0]
            steps = self._affordable_steps(best.trial)
            if steps < min(WORTHWHILE_LENGTH * best.trial.spec.steps, sweep.plan.job_steps):
                return
            sweep.meter.begin("Running the best cure further", steps)
            try:
                best.confirmation = self._run(best.cure, best.value, steps)
            except OutOfBudget:
                return
            self._judge()

    def fill_in(self, verdict: BaselineVerdict) -> None:
        """Give the verdict the cures that hold, those that fall short, and those that failed."""
        cured = {each.cure.axis for each in self._ranked}
        rest = [each for each in self._telling if each.cure.axis not in cured]
        partial = {each.cure.axis for each in rest if each.survived}
        failed = [each.cure.axis for each in rest if each.cure.axis not in partial]
        verdict.fixes = [self._fix(each) for each in self._ranked]
        verdict.partial_fixes = [self._fix(each) for each in rest if each.survived]
        verdict.no_fix = list(dict.fromkeys(failed))
        if not cured:
            verdict.untried = sorted(self._wanted - {each.cure.axis for each in self._attempts})

    @property
    def _telling(self) -> list[_Attempt]:
        """The attempts that were not cut off."""
        return [each for each in self._attempts if each.trial.result.is_evidence]

    def _try(self, cure: Cure, value: Any) -> _Attempt:
        for attempt in self._attempts:
            if attempt.cure is cure and attempt.value == value:
                return attempt
        steps = self._length_for(cure, value)
        self._sweep.meter.begin(f"Trying a cure: {cure.words(value)}", steps)
        self._wanted.add(cure.axis)
        attempt = _Attempt(cure, value, self._run(cure, value, steps))
        self._attempts.append(attempt)
        self._judge()
        return attempt

    def _judge(self) -> None:
        """Judge every attempt in the light of the newest run, and rank those that hold."""
        found = self._break
        judgements = self._sweep.evidence.judgements
        found.was_put_off = any(map(self._only_put_it_off, self._attempts))
        for attempt in self._attempts:
            run = attempt.longest
            attempt.survived = judgements[run].outcome.survived and found.ends_well(run)
            attempt.shortfall = self._shortfall(attempt) if attempt.survived else None
        self._rank([each for each in self._attempts if each.holds])
        found.cured_by = self._ranked[0].cure.axis if self._ranked else None
        found.contrasts = {}
        for suspect, cures in found.suspects.items():
            held = [each.holds for each in self._telling if each.cure in cures]
            if held:
                found.contrasts[suspect] = any(held)

    def _rank(self, holding: list[_Attempt]) -> None:
        """Rank by held-out loss if all have one after the same steps. Ties keep their order."""
        results = [each.trial.result for each in holding]
        comparable = [are_comparable(results[0], each) for each in results]
        self._ranks_by_held_out = bool(results) and all(comparable)
        best: dict[str, _Attempt] = {}
        for attempt in sorted(holding, key=self._loss):
            best.setdefault(attempt.cure.axis, attempt)
        self._ranked = list(best.values())

    def _only_put_it_off(self, attempt: _Attempt) -> bool:
        """Whether it is a lower rate that met the same NaN, only later."""
        own = self._break.trial.result
        slowed = attempt.longest.result
        is_later = slowed.steps > BEYOND * own.steps
        return attempt.cure.slows and is_later and is_nonfinite(own) and is_nonfinite(slowed)

    def _length_for(self, cure: Cure, value: Any) -> int:
        """The steps of its first run. One that may only put the break off is run further."""
        found = self._break
        affordable = self._affordable_steps(found.trial)
        if cure.slows and found.growth and not found.symptoms.rate_rose:
            to_forecast = math.ceil(BEYOND_IF_FORECAST * found.symptoms.step)
            return max(self.length, min(to_forecast, affordable))
        needed = self._steps_to_get_as_far(cure, value)
        return max(self.length, needed) if needed <= affordable else self.length

    def _steps_to_get_as_far(self, cure: Cure, value: Any) -> int:
        """The steps in which a lower rate takes the weights as far as those that broke.

        It is 0 where that does not matter, or where the job ends well before.
        """
        found = self._break
        if not (cure.slows and found.may_be_put_off) or found.growth:
            return 0
        symptoms = found.symptoms
        job_steps = self._sweep.plan.job_steps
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
        """The length of the longest run that the budget can still pay for, with its evaluation."""
        plan = self._sweep.plan
        budget = self._sweep.budget
        steps = max(1, int(min(budget.steps_left(trial.cell), plan.job_steps)))
        on_top = budget.most_steps(plan.spec(trial.spec.settings, Kind.FIX, steps)) - steps
        return int(min(steps, budget.steps_left(trial.cell) - on_top))

    def _kept_for_the_best(self) -> float:
        """The price of a longer run of the best cure so far."""
        if not self._ranked:
            return 0.0
        best = self._ranked[0].trial
        plan = self._sweep.plan
        steps = min(math.ceil(WORTHWHILE_LENGTH * self.length) + 1, plan.job_steps)
        if steps <= best.spec.steps:
            return 0.0
        return self._sweep.budget.price([plan.spec(best.spec.settings, Kind.FIX, steps)])

    def _shortfall(self, attempt: _Attempt) -> str | None:
        """Say why an attempt that survived is no cure, if it is not."""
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

    def _loss(self, attempt: _Attempt) -> float:
        """The loss to rank it by. A training loss is of the same batches for every cure."""
        result = attempt.trial.result
        loss = result.held_out_loss if self._ranks_by_held_out else None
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
            shortfall=attempt.shortfall,
            code=attempt.cure.code(attempt.value),
            loss=self._loss(attempt),
            held_out=self._ranks_by_held_out,
            by_reward=self._sweep.evidence.loss_says_nothing and bool(rewards_of(run.result)),
            trial=run.number,
        )
