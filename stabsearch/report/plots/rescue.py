"""The run that broke, and each cure that holds, on one chart."""

from stabsearch.core.summary import Summary
from stabsearch.core.trial import Kind
from stabsearch.report.plots.chart import Plot
from stabsearch.report.plots.curves import Curve, curves_chart
from stabsearch.report.wording import change_words

MOST_CURES = 4


def rescue_plot(summary: Summary) -> Plot | None:
    verdict = summary.baseline
    own = [trial for trial in summary.trials if trial.kind == Kind.BASELINE and trial.result.losses]
    if not (verdict and own):
        return None
    by_number = {trial.number: trial for trial in summary.trials}
    curves = []
    for rank, fix in enumerate(verdict.fixes[:MOST_CURES]):
        if fix.trial is not None:
            name = f"cure {rank + 1}: {change_words(fix.change, verdict.settings)}"
            cure = by_number[fix.trial]
            curves.append(Curve(cure, name, series=rank) if rank else Curve(cure, name, "pick"))
    curves.append(Curve(own[-1], "your job as it is", style="yours"))
    return Plot("curves", [curves_chart(summary, "", "steps after the checkpoint", curves)])
