"""The one decision rule: which rates are safe for the job in a cell, and which to launch."""

import math
from functools import cached_property

import numpy as np

from stabsearch.core.settings import Cell, round_down
from stabsearch.core.summary import Horizon
from stabsearch.core.trial import Outcome
from stabsearch.mapping.best_rate import BestRates
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.job_limits import Limits
from stabsearch.mapping.policy import FORECAST
from stabsearch.stats.best_rate import expected_regret


class Outlook:
    """What all the runs say about the whole job in one cell."""

    def __init__(self, evidence: Evidence, cell: Cell) -> None:
        self.evidence = evidence
        self.cell = cell
        self._plan = evidence.space.plan
        self.limits = Limits(evidence, cell)

    @cached_property
    def best_rates(self) -> BestRates:
        return BestRates(self.evidence, self.cell, self.limits)

    def accepts(self, lr: float) -> bool:
        """Whether the job's risk at this rate is small, and it keeps a margin from the limit."""
        return lr <= min(2**self.limits.safe, self._highest_seen_to_learn)

    @cached_property
    def lr_safe(self) -> float:
        """The rate to stay under. It leaves some room, so that other runs would accept it too."""
        with_room = round_down(2 ** (self.limits.safe - FORECAST.room))
        return min(with_room, self._highest_seen_to_learn)

    def pick(self, low: float = 0.0, high: float = math.inf) -> float | None:
        """The safe rate with the lowest expected loss, or None if no allowed rate is safe."""
        rates = [lr for lr in self._candidates() if low <= lr <= high]
        if not rates:
            return None
        if best := self.best_rates.for_job:
            regrets = expected_regret(np.log2(rates), best.mean, best.sd)
            risks = [self.limits.job_risk(lr) for lr in rates]
            return rates[int(np.argmin(regrets + FORECAST.failure_regret * np.array(risks)))]
        # Where no loss ranks the rates, nothing speaks for a high one.
        baseline = self._plan.baseline
        wanted = baseline.lr if baseline else self.lr_safe / FORECAST.unjudged_margin
        return min(rates, key=lambda lr: abs(math.log(lr / wanted)))

    def far_better_rate(self, lr: float) -> float | None:
        """The job's best rate, if `lr` lies far above it. A short run would not show that."""
        best = self.best_rates.for_job
        if not (best and (self.best_rates.held_out or self._plan.scale)):
            return None
        highest = best.mean + FORECAST.sure_z * best.sd + math.log2(FORECAST.plateau)
        return round_down(2**best.mean) if math.log2(lr) > highest else None

    def horizon(self, *passed: float) -> Horizon:
        """`passed` are rates that passed their own runs, and so need no room."""
        return self.limits.horizon(lr_safe=max([self.lr_safe, *filter(self.accepts, passed)]))

    def risk(self, lr: float) -> float | None:
        """The chance that the job fails at this rate. None where no run has failed."""
        return round(self.limits.job_risk(lr), 4) if self.limits.is_bounded else None

    def _candidates(self) -> list[float]:
        rates = self._plan.rates
        if rates.values:
            return sorted(filter(self.accepts, rates.values))
        low, high = rates.bounds
        top = min(self.lr_safe, high)
        steps = (top * 2 ** (-n * FORECAST.pick_step) for n in range(1, FORECAST.pick_steps))
        found = [lr for lr in [top, *map(round_down, steps)] if lr >= low]
        return sorted(found) or [low] * self.accepts(low)

    @cached_property
    def _highest_seen_to_learn(self) -> float:
        """In this model. A dead run may pass for a survivor, but not for a learner."""
        evidence = self.evidence
        stable = [
            trial
            for trial, judged in evidence.judgements.items()
            if trial.cell.params == self.cell.params and judged.outcome is Outcome.STABLE
        ]
        alive = set(stable).intersection(evidence.beyond_a_guess) or set(stable)
        # A wrecked fine-tune may still use its input, through the weights that are frozen.
        judged = evidence.judgements
        alive = {t for t in alive if judged[t].learns or not judged[t].outdone_by} or alive
        if not self.limits.has_failed:
            # No failure then bounds the rate, so this rests on the longer runs that clearly learnt.
            alive = set(filter(evidence.is_long, alive.intersection(evidence.learners))) or alive
        reached = (trial.lr * 2 ** -self._plan.octaves_below_peak(trial.spec) for trial in alive)
        return max(reached, default=math.inf)
