"""A forecast for the job, beside the sizes or the lengths that it was made from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from stabsearch.core.settings import Cell, Settings
from stabsearch.core.summary import Forecast, ScaleForecast, Summary
from stabsearch.report.forecast import with_interval
from stabsearch.report.plots.chart import Chart, Item, Line, Mark, Plot, rate_scale, ratio_scale
from stabsearch.report.plots.trials import launched
from stabsearch.report.wording import subject

_NAMES = {"best": "best rate", "limit": "rate at which half break"}


def sizes_plot(summary: Summary) -> Plot | None:
    """A sweep's forecast across sizes, with the settings of its own cell marked."""
    forecast = summary.forecast
    assert forecast and forecast.scale
    marks = []
    for style, label, settings in launched(summary):
        if Settings.from_dict(settings).cell == Cell.from_dict(forecast.cell):
            title = f"{label}: {subject(summary, settings)}"
            place = {"x": forecast.scale.target, "y": settings["lr"]}
            marks.append(Mark(**place, style=style, label=label, title=title))
    return forecast_plot(forecast, subject(summary, forecast.cell), marks)


def forecast_plot(forecast: Forecast, title: str = "", marks: Sequence[Mark] = ()) -> Plot | None:
    """Against the size where there are several, and otherwise against the steps or the batch."""
    if not (forecast.lr_best or forecast.lr_limit):
        return None
    if scale := forecast.scale:
        name = scale.param
        job = scale.target
        items = list(_by_size(scale, forecast))
    else:
        name, job, items = _by_length(forecast)
    for quantity, words in _NAMES.items():
        items += _estimate(job, forecast, quantity, f"{words}, forecast")
    places = sorted({item.x for item in items if isinstance(item, Mark)})
    x = ratio_scale(f"{name} (the job has {job:,.10g})", places)
    if len(places) <= 4 and job < 1e6:
        x = replace(x, names={place: f"{place:,.10g}" for place in places})
    chart = Chart(title, x, x, [*items, *marks])
    y = rate_scale(list(chart.heights()))
    return Plot("forecast", [replace(chart, y=y)], "Each bar is a 90% interval.")


def _by_length(forecast: Forecast) -> tuple[str, float, list[Item]]:
    """The axis on which the runs differ, the job's place on it, and the runs' best rates."""
    points = forecast.lengths
    name = "steps"
    job = forecast.steps or 1
    places = [point.steps or 1 for point in points]
    batches = [point.batch_size or 1 for point in points]
    if len(set(places)) == 1 and len(set(batches)) > 1:
        name = "batch size"
        job = forecast.cell["batch_size"]
        places = batches
    items: list[Item] = []
    for place, point in zip(places, points, strict=True):
        items += _estimate(place, point, "best", "best rate, by the runs", "hollow")
    return name, job, items


def _by_size(scale: ScaleForecast, forecast: Forecast) -> Iterator[Item]:
    for quantity, words in _NAMES.items():
        for point in scale.sizes:
            yield from _estimate(point.size, point, quantity, f"{words}, by the runs", "hollow")
        rates = [(point.size, getattr(point, f"lr_{quantity}")) for point in scale.sizes]
        rates.append((scale.target, getattr(forecast, f"lr_{quantity}")))
        yield Line(style=f"{quantity} bar inferred", points=[each for each in rates if each[1]])


def _estimate(x: float, source: Any, name: str, label: str, style: str = "") -> Iterator[Item]:
    lr, low, high = (getattr(source, f"lr_{name}{end}") for end in ("", "_low", "_high"))
    if lr and low and high:
        title = f"{label}: {with_interval(lr, low, high)}"
        yield Line(style=f"{name} bar", points=[(x, low), (x, high)])
        yield Mark(x=x, y=lr, style=f"{name} {style}".strip(), label=label, title=title)
