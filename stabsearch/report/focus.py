"""The setting that a report is about, and what is known of it."""

from dataclasses import dataclass
from typing import Any

from stabsearch.core.settings import Cell, Settings
from stabsearch.core.summary import Fix, Summary, Tally, TrialRow
from stabsearch.core.trial import Outcome


@dataclass(frozen=True)
class Launch:
    """What `stabsearch launch` would run. An earlier command's answer has only its settings."""

    settings: dict[str, Any]
    runs: Tally | None = None
    risk: float | None = None
    fix: Fix | None = None


def launch_of(summary: Summary) -> Launch | None:
    settings = summary.to_launch_or_fix
    verdict = summary.baseline
    if not settings:
        return None
    if settings == summary.recommended:
        risk = summary.forecast.modelled_risk if summary.forecast else None
        return Launch(settings, summary.confirmation, risk)
    if verdict and verdict.fixes and not summary.to_launch:
        fix = verdict.fixes[0]
        return Launch(settings, fix, fix.modelled_risk, fix)
    return Launch(settings)


def guess_of(summary: Summary) -> dict[str, Any] | None:
    """The forecast's pick, where no run has confirmed one."""
    forecast = summary.forecast
    if forecast and forecast.lr_unconfirmed and summary.status != "no_stable_setting":
        return {"lr": forecast.lr_unconfirmed} | forecast.cell
    return None


def best_trial(summary: Summary) -> TrialRow | None:
    stable = (trial for trial in summary.trials if trial.outcome is Outcome.STABLE)
    ranked = (trial for trial in stable if trial.final_loss is not None)
    return min(ranked, key=lambda trial: trial.final_loss or 0.0, default=None)


def cell_in_focus(summary: Summary) -> Cell:
    """The cell to launch; failing that, the guess's, the user's own, or the best run's."""
    settings = summary.to_launch_or_fix or guess_of(summary)
    if not settings and summary.baseline:
        settings = summary.baseline.settings
    if settings:
        return Settings.from_dict(settings).cell
    trial = best_trial(summary) or next(iter(summary.trials), None)
    return trial.job_cell if trial else summary.region[0].cell


def is_of_its_cell(trial: TrialRow) -> bool:
    """A run that failed with a shortened warmup says nothing of the job's own."""
    is_shortened = trial.warmup_steps != trial.job_warmup_steps or trial.miniature
    return trial.is_evidence and not (is_shortened and trial.failed)


def rates_for_job(summary: Summary, cell: Cell) -> tuple[float | None, float | None]:
    """A cell's rate to stay under and its limit, for the whole job; in a study, for a trial."""
    forecast = summary.forecast
    if forecast and forecast.lr_safe and Cell.from_dict(forecast.cell) == cell:
        return forecast.lr_safe, forecast.lr_limit
    if horizon := summary.horizons.get(cell):
        return horizon.lr_safe_job, horizon.lr_limit_job
    for entry in summary.region:
        if entry.cell == cell:
            return (
                entry.lr_safe,
                entry.lr_limit if summary.source == "study" else entry.lr_limit_job,
            )
    return None, None
