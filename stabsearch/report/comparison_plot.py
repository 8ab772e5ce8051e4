"""Two sweeps' rates side by side, as inline SVG."""

import textwrap

from matplotlib.figure import Figure

from stabsearch.core.comparison import Comparison
from stabsearch.report.comparison import label_of, rate_of, shown_shifts
from stabsearch.report.style import BLUE, GREY, ORANGE, as_svg, styled, tick_rates


def comparison_figure(comparison: Comparison) -> str:
    shifts = shown_shifts(comparison)
    with styled():
        figure = Figure(figsize=(9.5, 1.3 + 0.45 * len(shifts)), layout="constrained")
        axes = figure.add_subplot(xscale="log", ylim=(len(shifts) - 0.5, -0.5))
        for row, shift in enumerate(shifts):
            sides = [("old", shift.old, GREY, row - 0.17)]
            fell = shift.move == "fell"
            sides += [
                ("new, fell" if fell else "new", shift.new, ORANGE if fell else BLUE, row + 0.17)
            ]
            for name, rate, colour, y in sides:
                if rate.low and rate.high:
                    axes.hlines(y, rate.low, rate.high, color=colour)
                if rate.lr:
                    above = rate.kind == "above"
                    marker = ">" if above else "o" if name == "old" else "s"
                    label = f"{name}: none failed up to here" if above else name
                    axes.plot(rate.lr, y, marker, color=colour, label=label)
                else:
                    text, edge = f"{name}: {rate_of(rate)}", axes.get_yaxis_transform()
                    axes.text(0.01, y, text, color=colour, transform=edge, va="center")
        axes.set_yticks(range(len(shifts)), [textwrap.fill(label_of(s), 48) for s in shifts])
        tick_rates(axes.xaxis)
        handles = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
        figure.legend(handles.values(), handles, loc="outside upper center", ncols=3, frameon=False)
        return as_svg(figure)
