"""What the page shows of a sweep. The report's own code draws it, as it draws the file."""

from dataclasses import asdict, replace
from typing import Any

from stabsearch.core.settings import Settings
from stabsearch.core.summary import Summary, TrialRow
from stabsearch.core.words import counted
from stabsearch.report import wording
from stabsearch.report.answer import Answer
from stabsearch.report.diagnosis import explain
from stabsearch.report.document import Document, Part, Section
from stabsearch.report.page import render_sections, render_trial
from stabsearch.report.plots.curves import thinned
from stabsearch.report.plots.panels import Panel, panels_of
from stabsearch.report.plots.trials import launched
from stabsearch.report.tables import safe_rate
from stabsearch.report.trial import diagnosis_of
from stabsearch.service.models import Refusal, Sweep


def sweep_view(sweep: Sweep, summary: Summary | None, earlier: Summary | None) -> dict[str, str]:
    """Its answer and the rest of its report, as HTML. `earlier` is from before it was extended."""
    lead: list[Part] = []
    sections: list[Section] = []
    if summary:
        is_open = not sweep.has_ended or earlier is not None
        document = Document(_with_earlier_marks(summary, earlier), is_running=is_open)
        lead = [document.opening]
        sections = document.sections
    if earlier:
        lead = [_about(earlier, summary), Document(earlier).opening]
    return {
        "answer": render_sections([Section("", lead)]),
        "report": render_sections(sections, f"#/sweeps/{sweep.id}/trials/"),
    }


def _with_earlier_marks(summary: Summary, earlier: Summary | None) -> Summary:
    """Mark the earlier answer in the plots, though an extension withdraws it from the journal."""
    if not earlier:
        return summary
    recommended = None if failures_since(earlier, summary) else earlier.recommended
    marked = {"recommended": recommended, "earlier_recommended": None, "baseline": earlier.baseline}
    return summary.model_copy(update=marked)


def map_view(sweep: Sweep, summary: Summary | None) -> dict[str, Any]:
    """Return the map as data, for programs that draw their own."""
    if summary is None:
        return {"answers": [], "panels": [], "hidden_panels": 0, "trials": [], "marks": []}
    panels, hidden = panels_of(summary)
    is_done = sweep.state == "done"

    def place(settings: dict[str, Any]) -> dict[str, int | None]:
        cell = Settings.from_dict(settings).cell
        return {"panel": next((n for n, each in enumerate(panels) if each.holds(cell)), None)}

    def entries(panel: Panel) -> list[dict[str, Any]]:
        return [each.model_dump() | {"safe": safe_rate(summary, each)} for each in panel.entries]

    return {
        "answers": [asdict(row) for row in Document(summary, is_running=not is_done).opening.rows],
        "panels": [{"title": panel.title, "entries": entries(panel)} for panel in panels],
        "hidden_panels": hidden,
        "trials": [
            _row(summary, trial) | place(trial.settings) | {"failed_on_map": trial.failed_on_map}
            for trial in summary.trials
        ],
        "marks": [{"name": name} | s | place(s) for _, name, s in launched(summary) if is_done],
    }


def _row(summary: Summary, trial: TrialRow) -> dict[str, Any]:
    settings = wording.subject(summary, trial.settings)
    return trial.model_dump() | {"settings": settings, "failed": trial.failed}


def failures_since(earlier: Summary, summary: Summary | None) -> list[int]:
    """The later trials that failed at the earlier recommendation, or below its rate."""
    wanted = earlier.recommended
    if not (summary and wanted):
        return []
    known = {trial.number for trial in earlier.trials}
    failed = [trial for trial in summary.trials if trial.failed and trial.number not in known]
    return [
        trial.number
        for trial in failed
        if trial.lr <= wanted["lr"] and trial.settings == wanted | {"lr": trial.lr}
    ]


def _about(earlier: Summary, summary: Summary | None) -> Answer:
    added = len(summary.trials) - len(earlier.trials) if summary else 0
    since = f"{added:,} more {'has' if added == 1 else 'have'} run since"
    lines = [f"It rests on {counted(len(earlier.trials), 'trial')}, and {since}."]
    about = Answer("The answer from before the extension", "", "unsure", lines)
    if failed := failures_since(earlier, summary):
        warning = f"Do not launch it: trial {failed[0]} has since failed, at no higher a rate."
        return replace(about, tone="bad", lines=[*lines, warning])
    return about


def trial_view(summary: Summary | None, number: int) -> dict[str, Any]:
    rows = [row for row in summary.trials if row.number == number] if summary else []
    if not (summary and rows):
        raise Refusal(404, f"This sweep has no finished trial {number}.")
    (trial,) = rows
    diagnosis = diagnosis_of(trial, summary)
    return {
        **_row(summary, trial),
        "curves": {name: thinned(trial.result.points(name)) for name in trial.result.curves},
        "diagnosis": diagnosis and diagnosis.model_dump(),
        "explanation": diagnosis and asdict(explain(diagnosis)),
        "html": str(render_trial(summary, trial)),
    }
