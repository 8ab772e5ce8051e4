"""One trial's reported values, held to the rules of a single run."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from statistics import median
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from stabsearch.core.trial import Outcome
from stabsearch.integrations.optuna.policy import STUDY
from stabsearch.judging.run_monitor import Alarm, RunMonitor, ceiling_over

# The sampler leaves its choice here, for other workers; and the rate's name, for `from_study`.
PROPOSAL, RATE_NAME = "stabsearch:proposal", "stabsearch:lr"


def rate_name(trials: Sequence[FrozenTrial], given: str | None) -> str:
    named = (t.system_attrs[RATE_NAME] for t in reversed(trials) if RATE_NAME in t.system_attrs)
    return given or str(next(named, "lr"))


def as_rate(value: Any) -> float | None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return float(value) if is_number and 0 < value < math.inf else None


def losses_of(trial: FrozenTrial, sign: int) -> list[tuple[int, float]]:
    """By step, counted from 1. A trial that reported nothing has only its value."""
    if not (reports := sorted(trial.intermediate_values.items())):
        return [(1, sign * trial.values[0])] if trial.values else []
    offset = reports[0][0] == 0
    return [(step + offset, sign * value) for step, value in reports]


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where runs begin. A trial's own first report cannot tell, if it has blown up by then."""

    # Of the best trial. A lower rate may be far behind it, and merely slow.
    lr: float
    loss: float
    # What such trials return, which need not be what they report.
    value: float
    # The lowest loss at a trial's end, and the fewest steps that such a trial ran.
    best: float
    steps: int


def usual_start(trials: Iterable[FrozenTrial], lr: str, sign: int) -> Start | None:
    runs = [
        (rate, losses[0][1], losses[-1][1], sign * trial.values[0], losses[-1][0])
        for trial in trials
        if trial.state is TrialState.COMPLETE and (rate := as_rate(trial.params.get(lr)))
        if (losses := losses_of(trial, sign))
    ]
    if not (runs := [run for run in runs if all(map(math.isfinite, run))]):
        return None
    best = min(runs, key=lambda run: run[2])[0]
    _, firsts, finals, values, steps = zip(*(run for run in runs if run[0] <= best), strict=True)
    return Start(
        lr=best, loss=median(firsts), value=median(values), best=min(finals), steps=min(steps)
    )


def far_above(loss: float) -> float:
    """Beyond what other parameters do to a loss's scale, as a batch size does to a sum."""
    return ceiling_over(ceiling_over(loss))


class Watch:
    """The first alarm stands."""

    def __init__(self, start: float | None, *, sparse: bool = False) -> None:
        """`start` is the usual first loss, for a trial at a higher rate than the best one."""
        self._start, self._sparse, self._monitor = start, sparse, RunMonitor()
        self.first: float | None = None
        self.step, self.count = 0, 0
        self.alarm: Alarm | None = None
        # Whether the last loss is the highest so far, and so above the first.
        self.is_climbing, self._highest = False, -math.inf

    def see(self, step: int, loss: float) -> Alarm | None:
        if self.alarm:
            return self.alarm
        gap, self.step, self.count = step - self.step, step, self.count + 1
        if not math.isfinite(loss):
            detail = f"the reported value is {'NaN' if math.isnan(loss) else 'infinite'}"
            self.alarm = Alarm(Outcome.NONFINITE, detail)
            return self.alarm
        if self.first is None:
            bound = ceiling_over if self._sparse or step > 1 else far_above
            self.first = self._highest = loss
            if self._start is not None and loss > bound(self._start):
                self.first = self._highest = self._start
                self._monitor.see_loss(self._start)
        self.is_climbing, self._highest = loss > self._highest, max(loss, self._highest)
        for _ in range(min(gap, STUDY.steps_per_report)):
            self.alarm = self.alarm or self._monitor.see_loss(loss)
        return self.alarm
