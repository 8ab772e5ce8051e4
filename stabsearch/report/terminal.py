"""The report for a terminal."""

import re
from collections.abc import Iterable
from pathlib import Path

from rich.text import Text

from stabsearch.core.summary import Summary
from stabsearch.report.panels import panels_of
from stabsearch.report.wording import Answer, answers, band_line, cost_line, explain, safe_rate

MAX_ROWS = 12
_STYLES = {"good": "bold blue", "bad": "bold red", "unsure": "bold yellow"}
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def render_text(summary: Summary, folder: Path | None) -> Text:
    found = answers(summary)
    text = render_answers(found)
    if summary.diagnoses and all(answer.tone == "good" for answer in found):
        text.append("Why other settings failed:\n\n")
    text.append(render_answers(map(explain, summary.diagnoses)))
    # The small sizes' safe rates are of no use for a launch.
    has_map = (
        summary.command == "run"
        and summary.trials
        and not (summary.forecast and summary.forecast.scale)
    )
    paragraphs = [
        [f"Warning: {warning}" for warning in summary.warnings],
        _safe_rates(summary) if has_map else [],
        [*filter(None, [band_line(summary)])],
        [f"Note: {note}" for note in summary.notes],
        ["Not tested:", *(f"  {gap}" for gap in summary.not_tested)] * bool(summary.not_tested),
        [cost_line(summary), *([f"Report: {folder / 'report.html'}"] if folder else [])],
    ]
    return text.append(_plain("\n\n".join("\n".join(lines) for lines in paragraphs if lines)))


def render_answers(found: Iterable[Answer]) -> Text:
    text = Text()
    for answer in found:
        lines = [*answer.lines, *(f"  {line}" for line in (answer.code or "").splitlines())]
        text.append(answer.title.ljust(20 * bool(answer.subject)), _STYLES[answer.tone])
        text.append(_plain(f" {answer.subject}".rstrip()), "bold")
        text.append(_plain("".join(f"\n  {line}" for line in lines)) + "\n\n")
    return text


def _plain(text: str) -> str:
    """A user's text must not steer the terminal."""
    return _CONTROL.sub(" ", text)


def _safe_rates(summary: Summary) -> list[str]:
    panels, hidden = panels_of(summary, MAX_ROWS)
    warmups = [str(entry.warmup_steps) for entry in panels[0].entries]
    first = "lr" if "warmup_steps" in summary.unswept else f"warmup {warmups[0]}"
    # A miniature's safe rate is of no use for a launch.
    of_job = summary.budget_share and any(entry.lr_safe_job for entry in summary.region)
    where = "for the job, modelled" if of_job else "in a trial"
    rows = [[f"Highest safe lr {where}", first, *warmups[1:]]]
    rows += [
        [f"  {panel.title}", *(safe_rate(e, of_job=bool(of_job)) for e in panel.entries)]
        for panel in panels
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        row[0].ljust(widths[0])
        + "".join(cell.rjust(width + 3) for cell, width in zip(row[1:], widths[1:], strict=True))
        for row in rows
    ]
    return lines + [f"  ... and {hidden:,} more rows in report.json"] * bool(hidden)
