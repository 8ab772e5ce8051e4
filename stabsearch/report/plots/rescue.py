"""The run that broke, and each cure that holds, on one chart."""

from stabsearch.core.summary import Summary
from stabsearch.core.trial import Outcome
from stabsearch.judging.alarm import ceiling_over
from stabsearch.report.plots.chart import Chart, Item, Line, Plot, Scale, value_scale
from stabsearch.report.plots.curves import FEW_POINTS, thinned
from stabsearch.report.plots.trials import mark_of
from stabsearch.report.wording import change_words

MOST_CURES = 4


def rescue_plot(summary: Summary) -> Plot | None:
    verdict = summary.baseline
    own = [trial for trial in summary.trials if trial.kind == "baseline" and trial.result.losses]
    if not (verdict and own):
        return None
    by_number = {trial.number: trial for trial in summary.trials}
    broken, items, shown = own[-1], list[Item](), [own[-1]]
    in_view = [min(broken.result.losses)]
    in_view.append(min(max(broken.result.losses), ceiling_over(broken.result.losses[0])))
    for rank, fix in enumerate(verdict.fixes[:MOST_CURES]):
        if fix.trial is not None:
            shown.append(trial := by_number[fix.trial])
            points = thinned(trial.result.points("loss"), FEW_POINTS)
            label = f"cure {rank + 1}: {change_words(fix.change, verdict.settings)}"
            items.insert(0, Line(style="curve alone", series=rank, label=label, points=points))
            in_view += [min(trial.result.losses), max(trial.result.losses)]
    style = "curve alone failed" if broken.failed else "curve alone"
    points = thinned(broken.result.points("loss"), FEW_POINTS)
    items.append(Line(style=style, label="as it is", trial=broken.number, points=points))
    if broken.outcome is Outcome.NONFINITE:
        items.append(mark_of(summary, broken, broken.steps, None))
    steps = Scale("steps after the checkpoint", 0, max(5, *(each.steps for each in shown)) * 1.02)
    return Plot("curves", [Chart("", steps, value_scale("loss", in_view), items, no_value="NaN")])
