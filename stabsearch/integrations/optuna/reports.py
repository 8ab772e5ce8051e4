"""One trial's reported values, shown to the detector."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from statistics import median
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from stabsearch.core.trial import Outcome, Trial
from stabsearch.integrations.optuna.policy import STUDY
from stabsearch.judging.alarm import Alarm, ceiling_over
from stabsearch.judging.detector import Detector, Patience

# The sampler leaves its choice here, for other workers; and the rate's name, for `from_study`.
PROPOSAL, RATE_NAME = "stabsearch:proposal", "stabsearch:lr"


def rate_name(trials: Sequence[FrozenTrial], given: str | None) -> str:
    named = (t.system_attrs[RATE_NAME] for t in reversed(trials) if RATE_NAME in t.system_attrs)
    return given or str(next(named, "lr"))


def as_rate(value: Any) -> float | None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return float(value) if is_number and 0 < value < math.inf else None


def losses_of(trial: FrozenTrial, sign: int) -> list[tuple[int, float]]:
    """Its losses by step, counted from 1. A trial that reported nothing has only its value."""
    if not (reports := sorted(trial.intermediate_values.items())):
        return [(1, sign * trial.values[0])] if trial.values else []
    offset = 1 if reports[0][0] == 0 else 0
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


def usual_start(curves: Iterable["Curve"], lr: str) -> Start | None:
    """Read it from the sound, complete trials whose rate is no higher than the best one's."""
    rates = {each: as_rate(each.trial.params.get(lr)) for each in curves if each.ends_finite}
    runs = {curve: rate for curve, rate in rates.items() if rate}
    if not runs:
        return None
    best = min(runs, key=lambda curve: curve.losses[-1])
    gentle = [curve for curve, rate in runs.items() if rate <= runs[best]]
    return Start(
        lr=runs[best],
        loss=median(curve.losses[0] for curve in gentle),
        value=median(curve.value for curve in gentle),
        best=best.losses[-1],
        steps=min(curve.steps[-1] for curve in gentle),
    )


def far_above(loss: float) -> float:
    """A loss beyond what other parameters do to its scale, as a batch size does to a sum."""
    return ceiling_over(ceiling_over(loss))


def _began_blown_up(step: int, loss: float, start: float, sparse: bool) -> bool:
    """Whether a trial's first report is too high to be that of an untrained model."""
    return loss > (ceiling_over(start) if sparse or step > 1 else far_above(start))


class Watch:
    """Shows one trial's reports to the detector. The first alarm stands."""

    def __init__(self, start: float | None, *, sparse: bool = False) -> None:
        """`start` is the usual first loss, for a trial at a higher rate than the best one."""
        self._start = start
        self._sparse = sparse
        self._detector = Detector(patience=Patience.TRIAL, is_loss=False)
        self.first: float | None = None
        self.step = 0
        self.count = 0
        self.alarm: Alarm | None = None
        # Whether the last loss is the highest so far, and so above the first.
        self.is_climbing = False
        self._highest = -math.inf

    def see(self, step: int, loss: float) -> Alarm | None:
        if self.alarm:
            return self.alarm
        self.step = step
        self.count += 1
        if not math.isfinite(loss):
            detail = f"the reported value is {'NaN' if math.isnan(loss) else 'infinite'}"
            self.alarm = Alarm(Outcome.NONFINITE, detail)
            return self.alarm
        if self.first is None:
            self.first = self._highest = loss
            if self._start is not None and _began_blown_up(step, loss, self._start, self._sparse):
                self.first = self._highest = self._start
                self._detector.see_step(0, self._start)
        self.is_climbing = loss > self._highest
        self._highest = max(loss, self._highest)
        self.alarm = self._detector.see_step(step, loss)
        return self.alarm


class Curve:
    """A finished trial's reports, which are read and judged once however often they are used."""

    def __init__(self, trial: FrozenTrial, sign: int) -> None:
        self.trial = trial
        self.sign = sign
        reports = losses_of(trial, sign)
        self.steps = [step for step, _ in reports]
        self.losses = [loss for _, loss in reports]
        self.is_sparse = len(reports) < STUDY.dense_reports
        self._watched: dict[float | None, Watch] = {}
        # What it last counted as in a study's evidence.
        self.as_trial: Trial | None = None

    @property
    def value(self) -> float:
        """What a complete trial returned, as a loss."""
        return self.sign * float(self.trial.values[0])

    @property
    def ends_finite(self) -> bool:
        """Whether it is complete, with a finite first loss, last loss and value."""
        if self.trial.state is not TrialState.COMPLETE:
            return False
        return all(map(math.isfinite, (self.losses[0], self.losses[-1], self.value)))

    def is_of(self, trial: FrozenTrial, sign: int) -> bool:
        """Whether it is unchanged. Storages may copy a trial, and Tune may take one up again."""
        return sign == self.sign and (trial is self.trial or trial == self.trial)

    def watched(self, start: float | None) -> Watch:
        """Return a `Watch(start)` that has seen every report."""
        if start is not None and not self._depends_on(start):
            start = None
        if start not in self._watched:
            watch = Watch(start, sparse=self.is_sparse)
            for step, loss in zip(self.steps, self.losses, strict=True):
                watch.see(step, loss)
            self._watched = {start: watch}
        return self._watched[start]

    def _depends_on(self, start: float) -> bool:
        if not self.steps:
            return False
        return _began_blown_up(self.steps[0], self.losses[0], start, self.is_sparse)


class Curves:
    """A cache of them, by the trial's number. No choice depends on what it holds."""

    def __init__(self) -> None:
        self._known: dict[int, Curve] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Curves, ()  # a sampler that is pickled leaves its cache behind

    def of(self, trials: Iterable[FrozenTrial], sign: int) -> list[Curve]:
        curves = []
        for trial in trials:
            curve = self._known.get(trial.number)
            if curve is None or not curve.is_of(trial, sign):
                curve = self._known[trial.number] = Curve(trial, sign)
            curves.append(curve)
        return curves
