"""The stable region for the whole job: a row for each cell, with its own runs on it."""

from collections import defaultdict
from collections.abc import Iterator

from stabsearch.core.settings import Cell, Settings, format_rate
from stabsearch.core.summary import RegionEntry, Summary, TrialRow
from stabsearch.report.focus import is_of_its_cell, rates_for_job
from stabsearch.report.plots.chart import Band, Chart, Item, Mark, Plot, Scale, Text, rate_scale
from stabsearch.report.plots.panels import Panel, panel_of, panels_of
from stabsearch.report.plots.trials import launched, mark_of
from stabsearch.report.tables import INFERRED_NOTE, safe_rate
from stabsearch.report.wording import subject

MAX_MARKS = 60
ROW_HEIGHT = 26
# Half of a row's band, in rows.
_HALF = 0.44
# Runs this many times beyond every zone's edge and marked setting would squeeze the plot.
_FURTHEST = 30


def region_plot(summary: Summary) -> Plot | None:
    """None where no cell has a zone, as when a fault rules them all out."""
    panels, hidden = panels_of(summary)
    marked = [Settings.from_dict(settings) for *_, settings in launched(summary)]
    for settings in marked:
        if not any(panel.holds(settings.cell) for panel in panels):
            panels.append(panel_of(summary, settings.cell, []))
    rows = [_cells(panel, marked) for panel in panels]
    zones = {cell: rates_for_job(summary, cell) for cells in rows for cell in cells}
    edges = [lr for rates in zones.values() for lr in rates if lr]
    if summary.status == "no_stable_setting" or not (edges or summary.trials):
        return None
    edges += [settings.lr for settings in marked]
    runs = defaultdict(list)
    for trial in summary.trials:
        is_near = not edges or min(edges) / _FURTHEST <= trial.lr <= max(edges) * _FURTHEST
        if is_near and is_of_its_cell(trial) and trial.job_cell in zones:
            runs[trial.job_cell].append(trial)
    rates = [*edges, *(trial.lr for own in runs.values() for trial in own)]
    lowest, highest = min(rates, default=1e-5), max(rates, default=1.0)
    room_for_words = max(2.0, (highest / lowest) ** 0.25)
    x = rate_scale([lowest / room_for_words, highest])
    charts = [_chart(summary, p, cells, runs, x) for p, cells in zip(panels, rows, strict=True)]
    return Plot("map", charts, _caption(summary, hidden))


def _cells(panel: Panel, marked: list[Settings]) -> dict[Cell, RegionEntry | None]:
    """The panel's rows, from the shortest warmup. A marked setting off the grid gets its own."""
    cells: dict[Cell, RegionEntry | None] = {s.cell: None for s in marked if panel.holds(s.cell)}
    cells |= {entry.cell: entry for entry in panel.entries}
    return dict(sorted(cells.items(), key=lambda item: item[0].warmup_steps))


def _caption(summary: Summary, hidden: int) -> str:
    caption = "The zones are for runs as long as the study's trials."
    if summary.source == "sweep":
        caption = (
            f"The zones are forecast for all {summary.job_steps:,} steps. Each mark is one short "
            "run, which may pass at a rate that the whole job would not survive."
        )
    if any(entry.lr_safe and entry.reason for entry in summary.region):
        caption += f" {INFERRED_NOTE}"
    if hidden:
        caption += f" {hidden:,} more panels are left out; report.json has them all."
    return caption


def _chart(
    summary: Summary,
    panel: Panel,
    cells: dict[Cell, RegionEntry | None],
    runs: dict[Cell, list[TrialRow]],
    x: Scale,
) -> Chart:
    items: list[Item] = []
    for y, (cell, entry) in enumerate(cells.items()):
        items += _zones(summary, cell, entry, y)
        items += [mark_of(summary, t, t.lr, y, room=0.3) for t in runs[cell][-MAX_MARKS:]]
        for style, label, settings in launched(summary):
            if Settings.from_dict(settings).cell == cell:
                title = f"{label}: {subject(summary, settings)}"
                items.append(Mark(x=settings["lr"], y=y, style=style, label=label, title=title))
    names = {float(y): f"{cell.warmup_steps:,}" for y, cell in enumerate(cells)}
    warmups = Scale("warmup", -0.5, len(cells) - 0.5, names=names)
    if "warmup_steps" in summary.unswept:
        warmups = Scale("", warmups.low, warmups.high, names={})
    return Chart(panel.title, x, warmups, items, height=ROW_HEIGHT * len(cells))


def _zones(summary: Summary, cell: Cell, entry: RegionEntry | None, y: int) -> Iterator[Item]:
    safe, limit = rates_for_job(summary, cell)
    bottom, top = y - _HALF, y + _HALF
    is_ruled_out = entry is not None and entry.state == "no_rate_works"
    yield Band(style="unsure", label="not shown to be safe", bottom=bottom, top=top)
    if limit or is_ruled_out:
        yield Band(style="fails", label="likely to break", left=limit, bottom=bottom, top=top)
    if safe:
        yield Band(style="safe", label="stable up to this rate", right=safe, bottom=bottom, top=top)
    words = safe_rate(summary, entry) if entry else format_rate(safe) if safe else "unproven"
    yield Text(x=None, y=y - 0.15, text=words)
