"""The loss curves of the rates that were raced, with the pick and the failures."""

from collections.abc import Sequence

from stabsearch.core.settings import Cell, format_rate
from stabsearch.core.summary import Summary, TrialRow
from stabsearch.core.trial import Kind
from stabsearch.report.focus import cell_in_focus, rates_for_job
from stabsearch.report.plots.chart import Plot
from stabsearch.report.plots.curves import Curve, curves_chart
from stabsearch.report.wording import subject

MOST_RIVALS = 4


def race_plot(summary: Summary) -> Plot | None:
    ran = [t for t in summary.trials if t.is_evidence and t.result.losses and not t.miniature]
    if not ran:
        return None
    cell = _raced_cell(summary, ran)
    runs = _one_for_each_rate([trial for trial in ran if trial.job_cell == cell])
    pick = next((t for t in runs if t.job_settings == summary.to_launch_or_fix), None)
    own = summary.baseline.settings if summary.baseline else None
    yours = _one_for_each_rate([trial for trial in ran if trial.job_settings == own])
    others = [trial for trial in runs if trial is not pick and trial not in yours]
    rivals = _longest([trial for trial in others if not trial.failed])
    failures = [trial for trial in others if trial.failed]
    del failures[1:-1]  # the lowest and the highest tell the story
    curves = [Curve(trial, _name(trial), series=n) for n, trial in enumerate(rivals)]
    curves += [Curve(trial, _name(trial), style="failed") for trial in failures]
    for trial in yours:
        if trial is not pick:
            name = _name(trial) if trial.job_cell == cell else subject(summary, trial.job_settings)
            curves.append(Curve(trial, f"your config: {name}", style="yours"))
    if pick:
        curves.append(Curve(pick, f"the pick: {_name(pick)}", style="pick"))
    chart = curves_chart(summary, subject(summary, cell.to_dict()), "step", curves)
    caption = _why_not_the_lowest(summary, pick, rivals)
    if any(trial.warmup_steps < cell.warmup_steps for trial in rivals):
        caption += " Some runs had a shorter warmup than the job, to fit the budget."
    return Plot("curves", [chart], caption.strip())


def _raced_cell(summary: Summary, ran: Sequence[TrialRow]) -> Cell:
    """The cell in focus. With `scale`, the largest size whose race was longer than a trial."""
    if summary.forecast and summary.forecast.scale:
        size = summary.forecast.scale.param
        long = [t for t in ran if t.kind == Kind.LONGER and t.steps > summary.trial_steps]
        return max(long or ran, key=lambda trial: trial.params[size]).job_cell
    focus = cell_in_focus(summary)
    return focus if any(trial.job_cell == focus for trial in ran) else ran[0].job_cell


def _one_for_each_rate(runs: Sequence[TrialRow]) -> list[TrialRow]:
    """From the lowest rate up: a run that failed, or else the longest."""
    ordered = sorted(runs, key=lambda t: (t.failed, t.steps, t.kind == Kind.LONGER))
    return sorted({trial.lr: trial for trial in ordered}.values(), key=lambda trial: trial.lr)


def _longest(runs: Sequence[TrialRow]) -> list[TrialRow]:
    """A few of the longest, spread over their rates."""
    most_steps = max((trial.steps for trial in runs), default=0)
    long = [trial for trial in runs if trial.steps == most_steps]
    if len(long) < 2:
        long = [trial for trial in runs if 2 * trial.steps >= most_steps]
    if len(long) <= MOST_RIVALS:
        return long
    return [long[round(n * (len(long) - 1) / (MOST_RIVALS - 1))] for n in range(MOST_RIVALS)]


def _name(trial: TrialRow) -> str:
    name = f"lr {format_rate(trial.lr)}"
    if trial.held_out_loss is None or trial.failed:
        return name
    return f"{name} (held-out loss {trial.held_out_loss:.3g} at step {trial.steps:,})"


def _why_not_the_lowest(summary: Summary, pick: TrialRow | None, rivals: Sequence[TrialRow]) -> str:
    if not (pick and pick.final_loss is not None and summary.command == "run"):
        return ""
    leaders = [t for t in rivals if t.lr > pick.lr and (t.final_loss or 0.0) < pick.final_loss]
    if summary.by_reward or not leaders:
        return ""
    best = summary.forecast.lr_best if summary.forecast and summary.recommended else None
    if best and 2 * pick.lr >= best and pick.steps < summary.job_steps:
        return (
            "A higher rate leads in runs this short. A longer job does best at a lower rate, and "
            "breaks at a lower one too, so the pick is lower."
        )
    safe, _ = rates_for_job(summary, pick.job_cell)
    are_risky = safe and all(trial.lr > safe for trial in leaders)
    return "The rates that end lower are not safe for the whole job." if are_risky else ""
