"""The report for a terminal."""

import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.text import Text

from stabsearch.core.summary import Diagnosis, Summary
from stabsearch.core.words import counted
from stabsearch.report import tables
from stabsearch.report.answer import Answer, Table
from stabsearch.report.details import trials_line
from stabsearch.report.diagnosis import explain
from stabsearch.report.document import Document

_STYLES = {
    "good": "bold blue",
    "bad": "bold red",
    "unsure": "bold yellow",
    "warning": "bold yellow",
    "plain": "bold",
}
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_LABEL_WIDTH = 15


def render_text(
    summary: Summary, folder: Path | None, *, verbose: bool = False, width: int = sys.maxsize
) -> Text:
    """The opening, and with `verbose` the details. Its sentences are wrapped at `width`."""
    document = Document(summary, folder)
    rows = document.opening.rows
    if folder:
        before_next = [row.title for row in rows].index("Next")
        rows.insert(before_next, _full_report(summary, folder))
    text = Text("\n").join(_row(row, width) for row in rows)
    if verbose:
        parts = [part for section in document.details for part in section.parts]
        text.append("\n\n")
        text.append(render_answers(part for part in parts if isinstance(part, Answer)))
        if table := tables.safe_rates(summary):
            text.append(_plain(f"{_aligned(table)}\n\n"))
        text.append(_plain(f"{document.name}. {document.byline}\n{trials_line(summary)}"))
    return text


def _full_report(summary: Summary, folder: Path) -> Answer:
    unseen = len(summary.notes) - len(summary.caveats)
    notes = f", with {counted(unseen, 'more note')}" if unseen else ""
    return Answer("Full report", "", "plain", [f"{folder / 'report.html'}{notes}"])


def _row(row: Answer, width: int) -> Text:
    room = max(width - _LABEL_WIDTH, 2 * _LABEL_WIDTH)
    lines = [Text(_plain(row.subject), "bold")] if row.subject else []
    for paragraph in _plain("\n".join(row.lines)).splitlines():
        wrapped = textwrap.wrap(paragraph, room, break_long_words=False, break_on_hyphens=False)
        lines += map(Text, wrapped)
    if row.code:
        lines.append(Text(_plain(row.code)))
    label = Text.assemble((row.title.ljust(_LABEL_WIDTH), _STYLES[row.tone]))
    return label + Text("\n" + " " * _LABEL_WIDTH).join(lines)


def render_answers(found: Iterable[Answer]) -> Text:
    text = Text()
    for answer in found:
        lines = [*answer.lines, *(f"  {line}" for line in (answer.code or "").splitlines())]
        text.append(_plain(answer.title), _STYLES[answer.tone])
        text.append(_plain(f"   {answer.subject}".rstrip()), "bold")
        text.append(_plain("".join(f"\n  {line}" for line in lines)) + "\n\n")
    return text


def render_diagnoses(diagnoses: Sequence[Diagnosis]) -> Text:
    text = render_answers(map(explain, diagnoses))
    text.rstrip()
    return text or Text("There is no failure to explain.")


def _plain(text: str) -> str:
    """A user's text must not steer the terminal."""
    return _CONTROL.sub(" ", text)


def _aligned(table: Table) -> str:
    rows = [table.heads, *([f"  {first}", *rest] for first, *rest in table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        row[0].ljust(widths[0])
        + "".join(cell.rjust(width + 3) for cell, width in zip(row[1:], widths[1:], strict=True))
        for row in rows
    ]
    if table.caption:
        lines.append(f"  {table.caption}")
    return "\n".join(lines)
