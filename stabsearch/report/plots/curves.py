"""Losses step by step: of many trials together, and all that one trial recorded."""

import math
from collections.abc import Sequence
from typing import Any

from stabsearch.core.summary import Summary, TrialRow
from stabsearch.core.trial import Outcome
from stabsearch.judging.alarm import ceiling_over
from stabsearch.report.plots.chart import Chart, Item, Line, Mark, Plot, Scale, value_scale
from stabsearch.report.plots.trials import is_in, launched, mark_of, title_of

MAX_CURVES = 30
# For each of many curves, and for one alone.
FEW_POINTS, CURVE_POINTS = 150, 1000
MAX_CROSSES = 100
_NAMES = {"grad_norm": "gradient norm"}

Points = list[tuple[int, float | None]]


def thinned(points: Points, most: int = CURVE_POINTS) -> Points:
    """A long curve keeps each stretch's lowest and worst values, so no spike or NaN is lost."""
    if len(points) <= most:
        return points
    stride, kept = math.ceil(2 * len(points) / most), set()
    for start in range(0, len(points), stride):
        stretch = sorted(
            points[start : start + stride], key=lambda p: math.inf if p[1] is None else p[1]
        )
        kept |= {stretch[0], stretch[-1]}
    return sorted(kept, key=lambda point: point[0])


def curves_plot(summary: Summary) -> Plot | None:
    ran = [trial for trial in summary.trials if trial.is_evidence and trial.result.losses]
    groups = {"The search": [trial for trial in ran if trial.kind in ("search", "scout")]}
    for _, label, settings in launched(summary):
        groups[label.capitalize()] = [t for t in ran if is_in(t, settings) and not t.miniature]
    charts = [_together(summary, title, trials) for title, trials in groups.items() if trials]
    is_thinned = any(trial.steps > FEW_POINTS for trial in ran)
    caption = "A long curve shows the lowest and the highest loss of each stretch." * is_thinned
    return Plot("curves", charts, caption) if charts else None


def _together(summary: Summary, title: str, trials: Sequence[TrialRow]) -> Chart:
    shown = trials[:: math.ceil(len(trials) / MAX_CURVES)]
    title += f": {len(shown)} of {len(trials):,} runs" * (len(shown) < len(trials))
    items, in_view = list[Item](), [trial.result.losses[0] for trial in shown]
    for trial in sorted(shown, key=lambda trial: not trial.failed):
        points = thinned(trial.result.points("loss"), FEW_POINTS)
        style = "failed" if trial.failed else trial.outcome.value
        names: dict[str, Any] = {"label": f"a {style} run", "title": title_of(summary, trial)}
        items.append(Line(style=f"curve {style}", trial=trial.number, points=points, **names))
        if trial.outcome is Outcome.NONFINITE:
            items.append(mark_of(summary, trial, trial.steps, None))
        elif trial.failed:
            items.append(mark_of(summary, trial, *points[-1]))
        if not trial.failed:
            losses = sorted(trial.result.losses)
            in_view += [losses[0], losses[int(0.99 * (len(losses) - 1))]]
        in_view.append(min(trial.result.losses))
    if all(trial.failed for trial in shown):
        in_view += [min(max(t.result.losses), ceiling_over(t.result.losses[0])) for t in shown]
    low, high = min(in_view), max(in_view)
    y = value_scale("loss", [low, high + (high - low or abs(high)) / 3])
    return Chart(title, _steps(shown), y, items, no_value="NaN")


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
        label, values = _NAMES.get(name, name), [value for _, value in points if value is not None]
        y = value_scale(label[:30], values, widest=math.inf)
        charts.append(Chart(label, _steps([trial]), y, items, no_value="NaN"))
    return Plot("trial", charts) if charts else None


def _steps(trials: Sequence[TrialRow]) -> Scale:
    last = max(max([trial.steps, *trial.result.logged_steps[-1:]]) for trial in trials)
    return Scale("step", 0, max(5, last) * 1.02)
