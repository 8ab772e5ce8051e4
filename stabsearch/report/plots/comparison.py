"""Two sweeps' rates side by side."""

import textwrap
from collections.abc import Iterator

from stabsearch.core.comparison import Comparison, Figure, Shift
from stabsearch.report.comparison import label_of, rate_of, shown_shifts
from stabsearch.report.plots.chart import (
    Band,
    Chart,
    Item,
    Line,
    Mark,
    Plot,
    Scale,
    Text,
    rate_scale,
)

ROW_HEIGHT = 46


def comparison_plot(comparison: Comparison) -> Plot:
    shifts = shown_shifts(comparison)
    items = [item for row, shift in enumerate(shifts) for item in _row(shift, -row)]
    figures = [figure for shift in shifts for figure in (shift.old, shift.new)]
    rates = [lr for each in figures for lr in (each.lr, each.low, each.high) if lr]
    rates += [edge for i in items if isinstance(i, Band) for edge in (i.left, i.right) if edge]
    x, y = rate_scale(rates or [1e-5, 1.0]), Scale("", -len(shifts), 0, names={})
    chart = Chart("Old and new", x, y, items, height=ROW_HEIGHT * len(shifts))
    return Plot("comparison", [chart], "Each bar is a 90% interval.")


def _row(shift: Shift, top: int) -> Iterator[Item]:
    yield Text(x=None, y=top - 0.3, text=textwrap.shorten(label_of(shift), 46, placeholder="…"))
    if shift.old.lr and shift.noise_octaves:
        low, high = (shift.old.lr * 2 ** (side * shift.noise_octaves) for side in (-1, 1))
        label = "within the noise of the old"
        yield Band(
            style="safe", label=label, left=low, right=high, bottom=top - 0.95, top=top - 0.38
        )
    yield from _figure(shift.old, top - 0.53, "old", "old")
    fell = shift.move == "fell"
    yield from _figure(
        shift.new, top - 0.8, *(("fell", "new, and lower") if fell else ("new", "new"))
    )


def _figure(figure: Figure, y: float, style: str, label: str) -> Iterator[Item]:
    title = f"{label}: {rate_of(figure)}"
    if figure.low and figure.high:
        yield Line(style=style, points=[(figure.low, y), (figure.high, y)])
    if not figure.lr:
        yield Text(x=None, y=y - 0.07, text=title)
    elif figure.kind == "above":
        label = f"{label}: none failed up to here"
        yield Mark(x=figure.lr, y=y, style=f"at-least {style}", label=label, title=title)
    else:
        shape = "stable" if style == "old" else "best"
        yield Mark(x=figure.lr, y=y, style=f"{shape} {style}", label=label, title=title)
