"""Losses step by step: of several trials together, and all that one trial recorded."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stabsearch.core.summary import Summary, TrialRow
from stabsearch.core.trial import Outcome
from stabsearch.judging.alarm import ceiling_over
from stabsearch.judging.rewards import rewards_of
from stabsearch.report.plots.chart import Chart, Item, Line, Mark, Plot, Scale, value_scale
from stabsearch.report.plots.trials import mark_of, title_of

CURVE_POINTS = 1000
# Curves side by side are averaged over this many stretches, and this share may be off the scale.
STRETCHES, FIRST_FALL = 30, 0.08
MAX_CROSSES = 100
_NAMES = {"grad_norm": "gradient norm"}

Points = list[tuple[int, float | None]]


@dataclass(frozen=True)
class Curve:
    """A run on a chart of several: its name in the legend, and its style or its colour."""

    trial: TrialRow
    name: str
    style: str = ""
    series: int | None = None


def thinned(points: Points, most: int = CURVE_POINTS) -> Points:
    """A long curve keeps each stretch's lowest and worst values, so no spike or NaN is lost."""
    if len(points) <= most:
        return points
    stride = math.ceil(2 * len(points) / most)
    kept = set()
    for start in range(0, len(points), stride):
        stretch = sorted(
            points[start : start + stride], key=lambda p: math.inf if p[1] is None else p[1]
        )
        kept |= {stretch[0], stretch[-1]}
    return sorted(kept, key=lambda point: point[0])


def curves_chart(summary: Summary, title: str, x_label: str, curves: Sequence[Curve]) -> Chart:
    """Runs side by side, smoothed alike, on a scale that tells their ends apart."""
    x = _steps([curve.trial for curve in curves], x_label)
    smoothed = [(curve, _smoothed(_readings(summary, curve.trial), x.high)) for curve in curves]
    smoothed = [(curve, points) for curve, points in smoothed if points]
    name = "reward" if summary.by_reward else "training loss"
    values = _in_view([points for _, points in smoothed], x.high)
    healthy = [value for curve, points in smoothed if not curve.trial.failed for _, value in points]
    if healthy and summary.command != "rescue":  # where the break itself is the subject
        top = max(healthy) + (max(healthy) - min(healthy)) / 2
        values = [value for value in values if value <= top] or values
    y = value_scale(name, values)
    items: list[Item] = []
    for curve, points in smoothed:
        trial = curve.trial
        # Its first fall needs no arrow.
        points = list(itertools.dropwhile(lambda point: point[1] > y.high, points)) or points
        line = Line(
            style=f"curve {curve.style}",
            label=curve.name,
            title=title_of(summary, trial),
            trial=trial.number,
            series=curve.series,
            points=points,
        )
        if trial.outcome is Outcome.NONFINITE:
            cross = mark_of(summary, trial, trial.steps, None)
            if points[0][1] <= y.high:
                items += [line, cross]
            else:  # the cross is all that there is to see
                items.append(replace(cross, label=f"{curve.name}, NaN at step {trial.steps:,}"))
        elif trial.failed:
            items += [line, mark_of(summary, trial, *points[-1])]
        else:
            items.append(line)
    return Chart(title, x, y, items, no_value="NaN")


def _readings(summary: Summary, trial: TrialRow) -> list[tuple[int, float]]:
    if summary.by_reward:
        return rewards_of(trial.result)
    return [(step, loss) for step, loss in trial.result.points("loss") if loss is not None]


def _in_view(curves: Sequence[list[tuple[int, float]]], steps: float) -> list[float]:
    """Every value that has not blown up, but for the steep fall of the first steps."""
    sane = [point for each in curves for point in each if point[1] <= ceiling_over(each[0][1])]
    later = [value for step, value in sane if step >= FIRST_FALL * steps]
    return later or [value for _, value in sane]


def _smoothed(points: list[tuple[int, float]], steps: float) -> list[tuple[int, float]]:
    """The first value, and then each stretch's mean at its end. A chart has that many `steps`."""
    if not points:
        return []
    found = [points[0]]
    length = max(1, min(steps, 4 * points[-1][0]) / STRETCHES)
    for _, group in itertools.groupby(points[1:], key=lambda point: point[0] // length):
        stretch = list(group)
        found.append((stretch[-1][0], sum(value / len(stretch) for _, value in stretch)))
    return found


def trial_plot(trial: TrialRow) -> Plot | None:
    """Each scale holds the whole curve, however far it went."""
    charts = []
    for name in trial.result.curves:
        if not (points := thinned(trial.result.points(name))):
            continue
        bad = [step for step, value in points if value is None]
        if name == "loss" and trial.outcome is Outcome.NONFINITE and not bad:
            bad = [trial.steps]
        items: list[Item] = [Line(style="curve alone", points=points)]
        items += [
            Mark(x=step, y=None, style="nonfinite", label="NaN or Inf", title=f"Step {step:,}")
            for step in bad[:: math.ceil(len(bad) / MAX_CROSSES) or 1]
        ]
        label = _NAMES.get(name, name)
        values = [value for _, value in points if value is not None]
        y = value_scale(label[:30], values, widest=math.inf)
        charts.append(Chart(label, _steps([trial]), y, items, no_value="NaN"))
    return Plot("trial", charts) if charts else None


def _steps(trials: Sequence[TrialRow], label: str = "step") -> Scale:
    last = max(max([trial.steps, *trial.result.logged_steps[-1:]]) for trial in trials)
    return Scale(label, 0, max(5, last) * 1.02)
