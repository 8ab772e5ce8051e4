"""The forecast from a table of finished runs, by the trend that a sweep's is made with."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from stabsearch.core.errors import StabsearchError
from stabsearch.core.finished_run import COORDINATES, FinishedRun
from stabsearch.core.summary import Forecast, ForecastPoint
from stabsearch.mapping.evidence import Z_95
from stabsearch.mapping.policy import TABLE
from stabsearch.mapping.sizes import interval, scale_forecast
from stabsearch.mapping.table_warnings import Ladder, table_warnings
from stabsearch.stats.best_rate import FINISHED_JOBS, locate, pooled_steepness
from stabsearch.stats.scaling import Estimate, Job, Prior, Trend


def forecast_from(runs: Sequence[FinishedRun], at: Mapping[str, float]) -> Forecast:
    place = _target(runs, at)
    ladders = _ladders(runs)
    job = _job(place)
    bests = _best_rates(ladders)
    if not bests:
        raise StabsearchError(
            "No size, length and batch size has runs at two learning rates, of which one ended "
            "well. Add runs at other rates."
        )
    # A size in the millions counts parameters, which go as the square of the width.
    power = 2.0 if job.size >= TABLE.least_parameters else 1.0
    trend = Trend(bests, Prior(TABLE.best_length_slope, power))
    own_limits = [each for own in ladders if (each := _limit(own, ladders))]
    limits = Trend(own_limits, Prior(TABLE.limit_length_slope, power)) if own_limits else None
    best = trend.at(job)
    fields = {}
    warnings = table_warnings(runs, ladders, bests, job)
    if limits:
        limit = limits.at(job)
        limit = replace(limit, mean=min(limit.mean, _ceiling(job, ladders)))
        fields = interval("lr_limit", limit)
        if (fall := best.mean - limit.mean + TABLE.least_depth) > 0:
            best = Estimate(job, best.mean - fall, math.hypot(best.sd, fall / Z_95))
        if fall > 1:
            warnings.append(
                f"The best rate was lowered {2**fall:.1f}x, to stay below the runs that failed."
            )
    forecast = Forecast(
        steps=round(place["steps"]) if "steps" in place else None,
        params={"size": _plain(job.size)} if "size" in place else {},
        cell={"batch_size": _plain(job.batch_size)} if "batch_size" in place else {},
        lengths=[_point(each, place) for each in bests],
        warnings=warnings,
    ).model_copy(update=fields | interval("lr_best", best))
    if len({each.job.size for each in bests}) > 1:
        sizes = {each.job.size for each in own_limits}
        by_size = [limits.at(replace(job, size=size)) for size in sizes if limits]
        forecast.scale = scale_forecast("size", job, trend, limits, by_size)
    return forecast


def _target(runs: Sequence[FinishedRun], at: Mapping[str, float]) -> dict[str, float]:
    for name in at.keys() - runs[0].place.keys():
        raise StabsearchError(
            f"--at {name}: the table has no such column. Name it with --column {name}=NAME, or "
            "leave it out."
        )
    for name in runs[0].place.keys() - at.keys():
        if len({run.place[name] for run in runs}) > 1:
            raise StabsearchError(f"The runs differ in {name}. Give the job's, as --at {name}=N.")
    return {**runs[0].place, **at}


def _job(place: Mapping[str, float]) -> Job:
    return Job(**{name: place.get(name, 1.0) for name in COORDINATES})


def _ladders(runs: Sequence[FinishedRun]) -> dict[Job, Ladder]:
    losses = defaultdict[Job, dict[float, list[float]]](lambda: defaultdict(list))
    for run in sorted(runs, key=lambda run: run.lr):
        losses[_job(run.place)][math.log2(run.lr)].append(run.loss)
    if len(losses) > TABLE.max_jobs:
        raise StabsearchError(
            f"The runs have {len(losses):,} combinations of size, steps and batch size, and the "
            f"limit is {TABLE.max_jobs:,}. Give the planned steps, not those that were reached."
        )
    ladders = {job: {x: median(y) for x, y in own.items()} for job, own in losses.items()}
    lows = {job: min(ladder.values()) for job, ladder in ladders.items()}

    def usual(job: Job) -> float:
        return median(low for other, low in lows.items() if _is_within(other, job))

    return {job: _without_diverged(ladder, usual(job)) for job, ladder in ladders.items()}


def _is_within(job: Job, other: Job) -> bool:
    return job.size <= other.size and job.steps <= other.steps


def _without_diverged(ladder: Ladder, usual: float) -> Ladder:
    """A loss far above the best is a failure, unless its rate was merely too low.

    `usual` is the best loss of jobs that are no larger or longer.
    """
    lowest = min(ladder, key=ladder.__getitem__)
    best = ladder[lowest]
    if lowest == min(ladder) and best > TABLE.diverged_ratio**2 * usual > 0:
        return dict.fromkeys(ladder, math.inf)
    least = min(1.0, TABLE.small_loss_ratio * best) if best > 0 else 1.0
    rise = max((TABLE.diverged_ratio - 1) * abs(best), least)
    return {x: math.inf if x > lowest and y > best + rise else y for x, y in ladder.items()}


def _best_rates(ladders: Mapping[Job, Ladder]) -> list[Estimate]:
    points = {
        job: (list(ladder), list(ladder.values()))
        for job, ladder in ladders.items()
        if len(ladder) > 1 and min(ladder.values()) < math.inf
    }
    steepness = pooled_steepness(points.values())
    found = []
    for job, (x, y) in points.items():
        lowest = x[y.index(min(y))]
        # A run that was lost among good ones says nothing of where the best rate is.
        highest = max(rate for rate, loss in zip(x, y, strict=True) if loss < math.inf)
        kept = [pair for pair in zip(x, y, strict=True) if pair[1] < math.inf or pair[0] > highest]
        rates, losses = zip(*kept, strict=True)
        found.append(Estimate(job, *locate(rates, losses, 0.0, lowest, FINISHED_JOBS, steepness)))
    return found


def _fails_from(job: Job, ladders: Mapping[Job, Ladder]) -> float:
    """Its lowest failure above all that survived, in it or in any job as large and as long."""
    harder = (ladder for other, ladder in ladders.items() if _is_within(job, other))
    highest = max(
        (x for each in harder for x, y in each.items() if y < math.inf), default=-math.inf
    )
    return min((x for x in ladders[job] if x > highest), default=math.inf)


def _ceiling(job: Job, ladders: Mapping[Job, Ladder]) -> float:
    """A larger and longer job is not expected to survive where a lesser one failed."""
    lesser = (
        each for each in ladders if _is_within(each, job) and each.batch_size >= job.batch_size
    )
    return min((_fails_from(each, ladders) for each in lesser), default=math.inf)


def _limit(job: Job, ladders: Mapping[Job, Ladder]) -> Estimate | None:
    """Between as many of the rates above the best as survived, and the rest."""
    ladder = ladders[job]
    lowest = min(ladder, key=ladder.__getitem__)
    if ladder[lowest] == math.inf:
        is_credible = _fails_from(job, ladders) == lowest
        return (
            Estimate(job, lowest - TABLE.unbounded_sd, TABLE.unbounded_sd) if is_credible else None
        )
    above = [rate for rate in ladder if rate >= lowest]
    survived = sum(ladder[rate] < math.inf for rate in above)
    if ladder[above[-1]] < math.inf:
        return None
    low, high = above[survived - 1 : survived + 1]
    return Estimate(job, (low + high) / 2, math.hypot((high - low) / 12**0.5, TABLE.seed_sd))


def _point(best: Estimate, place: Mapping[str, float]) -> ForecastPoint:
    known = {name: getattr(best.job, name) for name in place}
    return ForecastPoint.model_validate(known | interval("lr_best", best))


def _plain(number: float) -> int | float:
    return int(number) if number.is_integer() else number
