"""The map: each cell's limit, with the trials behind it."""

import math
from collections.abc import Iterator
from typing import Any

from stabsearch.core.settings import format_rate
from stabsearch.core.summary import RegionEntry, Summary, TrialRow
from stabsearch.core.trial import Outcome
from stabsearch.report.plots.chart import (
    Band,
    Chart,
    Item,
    Line,
    Mark,
    Plot,
    Scale,
    Text,
    ratio_scale,
)
from stabsearch.report.plots.panels import Panel, panels_of
from stabsearch.report.plots.trials import is_in, launched, mark_of, style_of
from stabsearch.report.wording import safe_rate, subject

MAX_MARKS = 200
# Half of a warmup's column, and the most names that fit under them.
_HALF, _NAMED_COLUMNS = 0.46, 7


def map_plot(summary: Summary) -> Plot:
    panels, hidden = panels_of(summary)
    own = summary.baseline.settings if summary.baseline else None
    if own and not any(panel.holds(own) for panel in panels):
        panels.append(Panel.of(summary, own, []))
    scale = _rate_scale(summary)
    charts = [_chart(summary, panel, scale) for panel in panels]
    sentences = [_length(summary), "Each mark is one run."]
    sentences += [f"A panel shows its latest {MAX_MARKS}."] * (len(summary.trials) > MAX_MARKS)
    if any(entry.band_inferred for entry in summary.region):
        sentences.append(
            "The band that learns well is measured in one cell, and moved with the limit."
        )
    sentences += [f"{hidden:,} more panels are left out; report.json has every cell."] * bool(
        hidden
    )
    return Plot("map", charts, " ".join(sentences))


def _length(summary: Summary) -> str:
    if summary.source == "study":
        return "The map holds for runs as long as the study's trials."
    steps = " to ".join(
        dict.fromkeys(f"{end(entry.steps for entry in summary.region):,}" for end in (min, max))
    )
    return (
        f"The safe zone is for the whole job. The limits are for trials of {steps} steps, and the "
        "job's own are usually lower."
    )


def _rate_scale(summary: Summary) -> Scale:
    """Trials far from the limits would squeeze the map, and so are left off its scale."""
    entries = summary.region
    rates = [lr for e in entries for lr in (e.lr_safe, e.lr_limit_low, e.lr_limit_high) if lr]
    low, high = (min(rates) / 12, max(rates) * 3) if rates else (0.0, math.inf)
    rates += [entry.lr_good_low for entry in entries if entry.lr_good_low]
    rates += [trial.lr for trial in summary.trials if low <= trial.lr <= high]
    rates += [settings["lr"] for *_, settings in launched(summary)]
    return ratio_scale("learning rate", rates or [1e-5, 1.0])


def _chart(summary: Summary, panel: Panel, scale: Scale) -> Chart:
    marked = [each for each in launched(summary) if panel.holds(each[2])]
    entries = {entry.warmup_steps: entry for entry in panel.entries}
    warmups = sorted({*entries, *(settings["warmup_steps"] for *_, settings in marked)})
    items: list[Item] = []
    for x, warmup in enumerate(warmups):
        items += _column(x, entries.get(warmup), scale, has_room=len(warmups) <= 5)
    for trial in [t for t in summary.trials if _is_shown(t, panel, warmups, marked)][-MAX_MARKS:]:
        style = "late" if trial.failed and trial.failed_on_map is False else style_of(trial)
        x = warmups.index(trial.job_warmup_steps)
        items.append(mark_of(summary, trial, x, trial.lr, style, room=0.4))
    for style, label, settings in marked:
        x, title = warmups.index(settings["warmup_steps"]), f"{label}: {subject(summary, settings)}"
        items.append(Mark(x=x, y=settings["lr"], style=style, label=label, title=title))
    every = math.ceil(len(warmups) / _NAMED_COLUMNS)
    names = {float(x): f"{steps:,}" for x, steps in enumerate(warmups) if not x % every}
    label = "warmup steps"
    if "warmup_steps" in summary.unswept:
        label, names = "", {}
    return Chart(panel.title, Scale(label, -0.5, len(warmups) - 0.5, names=names), scale, items)


def _is_shown(trial: TrialRow, panel: Panel, warmups: list[int], marked: list[Any]) -> bool:
    """A trial of another starting rate, or a longer miniature, is not one of this map's."""
    if trial.params != panel.params or not panel.holds(vars(trial)):
        return False
    counts = trial.failed_on_map is not None or trial.outcome is Outcome.STALLED
    is_own = trial.is_evidence and not trial.miniature and any(is_in(trial, s) for *_, s in marked)
    return trial.job_warmup_steps in warmups and (counts or is_own)


def _column(x: int, entry: RegionEntry | None, scale: Scale, *, has_room: bool) -> Iterator[Item]:
    if entry is None or entry.lr_safe is None:
        word = safe_rate(entry) if entry else "not mapped"
        foot = scale.low * (scale.high / scale.low) ** 0.03
        yield Text(x=x, y=foot, text=word if has_room else "?")
    if entry is None:
        return
    fails_from = scale.low if entry.state == "no_rate_works" else entry.lr_limit_high
    for style, label, low, high in [
        ("safe", "safe (risk under 5%)", scale.low, entry.lr_safe),
        ("good", "learns well", entry.lr_good_low, entry.lr_good_high),
        ("degraded", "degraded zone", entry.lr_degraded, entry.lr_limit_low or scale.high),
        ("unsure", "the limit's 90% interval", entry.lr_limit_low, entry.lr_limit_high),
        ("fails", "most fail", fails_from, scale.high),
    ]:
        if low and high:
            # A rate may learn well and not be safe, so those two zones leave the safe one in view.
            left = x + _HALF / 3 if style in ("good", "degraded") else x - _HALF
            yield Band(style=style, label=label, left=left, right=x + _HALF, bottom=low, top=high)
    if limit := entry.lr_limit:
        yield Line(
            style="limit" if entry.trials else "limit inferred",
            label="limit (half fail)" if entry.trials else "limit, inferred from other cells",
            title=f"Limit: lr {format_rate(limit)}",
            points=[(x - _HALF, limit), (x + _HALF, limit)],
        )
