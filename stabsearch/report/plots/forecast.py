"""The forecast for the job, beside the lengths or the sizes that it was made from."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stabsearch.core.summary import Forecast, ScaleForecast, Summary
from stabsearch.report.forecast import with_interval
from stabsearch.report.plots.chart import Chart, Item, Line, Mark, Plot, ratio_scale
from stabsearch.report.plots.trials import is_in, launched, mark_of
from stabsearch.report.wording import subject

MAX_MARKS = 200
_NAMES = {"best": "best rate", "limit": "limit"}


def forecast_plot(summary: Summary) -> Plot | None:
    forecast = summary.forecast
    if not (forecast and (forecast.lr_best or forecast.lr_limit)):
        return None
    scale, steps = forecast.scale, summary.job_steps
    job = scale.target if scale else steps
    items = list(_by_size(scale, forecast) if scale else _by_length(summary, forecast))
    for name in _NAMES:
        items += _estimate(job, forecast, name, f"forecast {_NAMES[name]}")
    for style, label, settings in launched(summary):
        if all(settings.get(name) == value for name, value in forecast.cell.items()):
            title = f"{label}: {subject(summary, settings)}"
            items.append(Mark(x=job, y=settings["lr"], style=style, label=label, title=title))
    marks = [item for item in items if isinstance(item, Mark)]
    x = ratio_scale(f"steps (the job has {steps:,})", [steps / 10, *(mark.x for mark in marks)])
    caption = "Each bar is a 90% interval. A run is drawn at the step where it ended."
    if scale:
        sizes = [*(point.size for point in scale.sizes), job]
        x = ratio_scale(f"{scale.param} (the target is {job:,.10g})", sizes)
        x = replace(x, names={size: f"{size:,.10g}" for size in sizes})
        caption = f"Each bar is a 90% interval, for a job of {steps:,} steps at that size."
    chart = Chart(subject(summary, forecast.cell), x, ratio_scale("", [1.0]), items)
    y = ratio_scale("learning rate", list(chart.heights()))
    return Plot("forecast", [replace(chart, y=y)], caption)


def _by_length(summary: Summary, forecast: Forecast) -> Iterator[Item]:
    own = [trial for trial in summary.trials if trial.is_evidence and is_in(trial, forecast.cell)]
    yield from (mark_of(summary, t, max(1, t.steps), t.lr) for t in own[-MAX_MARKS:])
    for point in forecast.lengths:
        yield from _estimate(point.steps, point, "best", "best rate at that length", "hollow")
    if forecast.lengths and forecast.lr_best:
        last = forecast.lengths[-1]
        ends = [(last.steps, last.lr_best), (summary.job_steps, forecast.lr_best)]
        yield Line(style="best inferred", points=ends)


def _by_size(scale: ScaleForecast, forecast: Forecast) -> Iterator[Item]:
    for name in _NAMES:
        label = f"{_NAMES[name]}, by that size's own runs"
        for point in scale.sizes:
            yield from _estimate(point.size, point, name, label, "hollow")
        rates = [(point.size, getattr(point, f"lr_{name}")) for point in scale.sizes]
        rates.append((scale.target, getattr(forecast, f"lr_{name}")))
        yield Line(style=f"{name} bar inferred", points=[each for each in rates if each[1]])


def _estimate(x: float, source: Any, name: str, label: str, style: str = "") -> Iterator[Item]:
    lr, low, high = (getattr(source, f"lr_{name}{end}") for end in ("", "_low", "_high"))
    if lr and low and high:
        title = f"{label}: {with_interval(lr, low, high)}"
        yield Line(style=f"{name} bar", points=[(x, low), (x, high)])
        yield Mark(x=x, y=lr, style=f"{name} {style}".strip(), label=label, title=title)
