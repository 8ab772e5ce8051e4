"""Follow what grows in a run to the job's end, and say where and when the job will break."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from stabsearch.core.settings import Cell, Settings
from stabsearch.core.trial import Trial, TrialSpec
from stabsearch.judging.dangers import Danger, trends_of
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.space import Space
from stabsearch.stats.growth import Array, crossing

# The first part of a run grows by other laws.
EARLY_SHARE = 0.25
# A forecast counts towards the limit if it puts that within this factor above the run's own rate.
NEAR_LIMIT = 4.0
# The error of that limit, in octaves.
GROWTH_LIMIT_SD = 0.6
# Of a setting's seeds, this share may be worse than the one that speaks for it.
UNLUCKY_SHARE = 0.25
# Growth is looked into from this many times below the top of what is usual.
WORTH_A_LOOK = 4.0
# A value has begun to grow at this many times its first sample.
BEGUN_GROWTH = 3.0
_SCHEDULE_POINTS = 2000


@dataclass(frozen=True, kw_only=True)
class LateBreak:
    """What one run's growth comes to. The steps are None where they lie beyond the job."""

    trial: Trial
    danger: Danger
    place: str
    # The first and the last sample, as a step and a magnitude.
    first: tuple[int, float]
    last: tuple[int, float]
    # The largest of the last few.
    size: float
    # The likely step, and the ends of its 80% interval.
    step: int | None
    earliest_step: int | None
    latest_step: int | None
    # The rate at which the break would come at the job's last step.
    lr_limit: float

    @property
    def is_unusual(self) -> bool:
        return self.size > self.danger.usual

    @property
    def is_possible(self) -> bool:
        return self.is_unusual and self.earliest_step is not None


# A finished trial never changes.
_FORECASTS = WeakKeyDictionary[Trial, list[LateBreak]]()


def forecast_of_run(space: Space, trial: Trial) -> LateBreak | None:
    """The first harm that its growth comes to, in the job or after it.

    Growth within the usual sizes proves nothing. It is at most a reason to run further.
    """
    found = [
        each if each.is_unusual else _as_a_doubt(each)
        for each in _forecasts_of(space, trial)
        if each.size > each.danger.usual / WORTH_A_LOOK
    ]
    return min(found, key=_urgency, default=None)


def _as_a_doubt(found: LateBreak) -> LateBreak:
    return replace(found, step=None, earliest_step=found.step, latest_step=None, lr_limit=math.inf)


def _forecasts_of(space: Space, trial: Trial) -> list[LateBreak]:
    if trial not in _FORECASTS:
        _FORECASTS[trial] = list(_forecasts(space, trial)) if trial.result.outcome.survived else []
    return _FORECASTS[trial]


def late_break(evidence: Evidence, settings: Settings) -> LateBreak | None:
    """By each seed's longest run. Seeds differ widely, so an unlucky one speaks for the setting."""
    own = [t for t in evidence.survivors if t.spec.settings == settings and t.result.trends]
    by_seed = {t.spec.seed: t for t in sorted(own, key=lambda trial: trial.result.steps)}
    found = (forecast_of_run(evidence.space, trial) for trial in by_seed.values())
    growing = sorted(filter(None, found), key=_urgency)
    longest = max((trial.result.steps for trial in own), default=0)
    followed = [each for each in growing if each.step and each.trial.result.steps == longest]
    if followed and len(by_seed) < len(own):
        return followed[0]
    unlucky = int(UNLUCKY_SHARE * len(by_seed))
    return growing[unlucky] if unlucky < len(growing) else None


def may_yet_overflow(space: Space, trial: Trial) -> bool:
    """Whether a value has begun to grow, and would overflow in the job if it grew as a square.

    Such growth often gathers pace only after a short run has ended.
    """
    further = space.plan.steps_of_job(trial.cell) / trial.result.steps
    for danger, samples in trends_of(trial):
        latest = max(value for _, value in samples[-len(samples) // 3 :])
        has_begun = latest > max(BEGUN_GROWTH * samples[0][1], danger.usual / BEGUN_GROWTH**2)
        if danger.cause == "overflow" and has_begun and latest * further**2 > danger.level / 2:
            return True
    return False


def growth_limit(evidence: Evidence, cell: Cell) -> float:
    """The log rate above which growth breaks the job.

    A lower rate is taken only to put the break off, unless its own runs grow otherwise.
    """
    runs = [t for t in evidence.survivors if t.cell == cell and t.result.trends]
    bounds = []
    for lr in {trial.lr for trial in runs}:
        found = late_break(evidence, cell.at(lr))
        if found and found.lr_limit < NEAR_LIMIT * lr:
            lower = [trial for trial in runs if trial.lr < lr]
            alike = [t.lr for t in lower if _comes_to_the_same(evidence.space, t, found)]
            clear = [t.lr for t in lower if t.lr < min(alike, default=math.inf)]
            escape = NEAR_LIMIT * max(clear, default=0.0) if len(set(alike)) < 2 else 0.0
            bounds.append(max(found.lr_limit, min(lr, escape)))
    return math.log2(min(bounds, default=math.inf))


def _comes_to_the_same(space: Space, trial: Trial, found: LateBreak) -> bool:
    own = (each for each in _forecasts_of(space, trial) if each.danger.name == found.danger.name)
    return any(each.lr_limit < NEAR_LIMIT * found.lr_limit for each in own)


def _urgency(found: LateBreak) -> tuple[float, float, float]:
    return found.step or math.inf, found.earliest_step or math.inf, found.lr_limit


def _forecasts(space: Space, trial: Trial) -> Iterator[LateBreak]:
    plan = space.plan
    spec = trial.spec
    ran = trial.result.steps
    job_steps = plan.steps_of_job(trial.cell)
    if ran >= job_steps:
        return
    steps, sums = _sums_of_rates(space, spec, ran)
    job, job_sums = _sums_of_rates(space, plan.spec(spec.settings, spec.kind, 1), job_steps)

    def step_at(total: float, reach: float) -> int | None:
        if total > min(job_sums[-1], reach * sums[-1]):
            return None
        return max(ran + 1, round(float(np.interp(total, job_sums, job))))

    for danger, samples in trends_of(trial):
        later = np.array([each for each in samples if each[0] > EARLY_SHARE * ran and each[1] > 0])
        if not len(later) or samples[0][1] >= danger.level:  # a mask, or a level that does no harm
            continue
        seen = np.interp(later[:, 0], steps, sums).tolist()
        found = crossing(
            seen, later[:, 1].tolist(), danger.level, _decay(space, trial), tail=danger.tail
        )
        if not found or found.earliest > danger.reach * sums[-1]:
            continue
        is_in_reach = found.likely <= danger.reach * sums[-1]
        yield LateBreak(
            trial=trial,
            danger=danger,
            place=trial.result.trend_layers.get(danger.name, ""),
            first=(int(samples[0][0]), samples[0][1]),
            last=(int(samples[-1][0]), samples[-1][1]),
            size=float(later[-3:, 1].max()),
            step=step_at(found.likely, danger.reach),
            earliest_step=step_at(found.earliest, danger.reach),
            latest_step=step_at(found.latest, danger.reach),
            lr_limit=trial.lr * found.likely / job_sums[-1] if is_in_reach else math.inf,
        )


def _sums_of_rates(space: Space, spec: TrialSpec, length: int) -> tuple[Array, Array]:
    """Steps through the run, and the sum of its rates up to each."""
    steps = np.linspace(0, length, _SCHEDULE_POINTS)
    shape = space.facts.schedule or [1.0]
    shares = np.interp(steps, np.linspace(0, spec.job_steps, len(shape)), shape)
    shares *= np.minimum(1.0, steps / max(1, space.plan.warmup_of(spec)))
    rates = spec.settings.lr * np.maximum(shares, 1e-6)
    return steps, np.cumsum(rates) * steps[1]


def _decay(space: Space, trial: Trial) -> float:
    """A script's `lr` is the rate that it is built with, which its schedule may multiply."""
    own = space.plan.own
    cell = trial.cell
    to_peak = own.peak_ratio if own else 1.0
    decay = space.facts.shrinkage
    if "weight_decay" in dict(cell.optimizer) and decay:
        decay = dict(cell.optimizer)["weight_decay"] * to_peak
    return decay + float(dict(cell.cures).get("weight_decay") or 0.0) * to_peak
