"""Trials as marks, and the settings that a plot points out."""

from collections.abc import Iterator
from typing import Any

from stabsearch.core.summary import Summary, TrialRow
from stabsearch.core.trial import Outcome
from stabsearch.report.plots.chart import Mark
from stabsearch.report.wording import outcome_of, subject

_LABELS = {
    "stable": "passed",
    "degraded": "passed, but a lower rate did better",
    "stalled": "too slow to learn",
    "nonfinite": "went NaN",
    "broke": "diverged or stopped learning",
    "crashed": "raised an error or exited",
}


def style_of(trial: TrialRow) -> str:
    if trial.crashed:
        return "crashed"
    if trial.failed:
        return "nonfinite" if trial.outcome is Outcome.NONFINITE else "broke"
    return "degraded" if trial.degraded else trial.outcome.value


def title_of(summary: Summary, trial: TrialRow) -> str:
    return f"Trial {trial.number}: {subject(summary, trial.settings)}; {outcome_of(trial)}"


def mark_of(summary: Summary, trial: TrialRow, x: float, y: float | None, room: float = 0) -> Mark:
    style = style_of(trial)
    title = title_of(summary, trial)
    return Mark(
        x=x, y=y, room=room, style=style, label=_LABELS[style], title=title, trial=trial.number
    )


def launched(summary: Summary) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The settings that a plot points out, each with its style and its label."""
    own = summary.baseline.settings if summary.baseline else None
    if own:
        yield "yours", "your config", own
    if summary.to_launch_or_fix not in (None, own) and summary.to_launch_or_fix:
        yield "recommended", "recommended", summary.to_launch_or_fix
