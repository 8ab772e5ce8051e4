"""Trials as marks, and the runs that belong to a setting."""

from collections.abc import Iterator, Mapping
from typing import Any

from stabsearch.core.summary import Summary, TrialRow
from stabsearch.core.trial import Outcome
from stabsearch.report.plots.chart import Mark
from stabsearch.report.wording import outcome_of, subject

_LABELS = {
    "stable": "stable",
    "degraded": "degraded",
    "stalled": "stalled (too slow)",
    "nonfinite": "NaN or Inf",
    "broke": "diverged or collapsed",
    "crashed": "raised or exited",
    "late": "failed after a trial's length",
}


def style_of(trial: TrialRow) -> str:
    if trial.crashed:
        return "crashed"
    if trial.failed:
        return "nonfinite" if trial.outcome is Outcome.NONFINITE else "broke"
    return "degraded" if trial.degraded else trial.outcome.value


def title_of(summary: Summary, trial: TrialRow) -> str:
    return f"Trial {trial.number}: {subject(summary, trial.settings)}; {outcome_of(trial)}"


def mark_of(
    summary: Summary, trial: TrialRow, x: float, y: float | None, style: str = "", **more: Any
) -> Mark:
    style = style or style_of(trial)
    title, label = title_of(summary, trial), _LABELS[style]
    return Mark(x=x, y=y, style=style, label=label, title=title, trial=trial.number, **more)


def is_in(trial: TrialRow, settings: Mapping[str, Any]) -> bool:
    """With an `lr`, of that setting; without, of that cell. A miniature stands for its job's."""
    wanted = {"max_grad_norm": None, "warmup_start": 0.0, "optimizer": {}, **settings}
    wanted["job_warmup_steps"] = wanted.pop("warmup_steps")
    return all(getattr(trial, name) == value for name, value in wanted.items())


def launched(summary: Summary) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The settings that a plot points out, each with its style and its label."""
    if summary.baseline:
        yield "yours", "your config", summary.baseline.settings
    if summary.recommended and summary.command == "run":
        yield "recommended", "recommended", summary.recommended
