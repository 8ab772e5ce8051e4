"""The report for a terminal."""

import re
from collections.abc import Iterable
from pathlib import Path

from rich.text import Text

from stabsearch.core.summary import Summary
from stabsearch.report.document import Document
from stabsearch.report.tables import Table
from stabsearch.report.wording import Answer, next_command, trials_line

_STYLES = {"good": "bold blue", "bad": "bold red", "unsure": "bold yellow", "plain": "bold"}
_STYLES["warning"] = _STYLES["unsure"]
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def render_text(summary: Summary, folder: Path | None) -> Text:
    document = Document(summary)
    text = render_answers(document.lead)
    for section in document.brief:
        text.append(f"{section.title}:\n\n" * bool(section.title))
        for part in section.parts:
            if isinstance(part, Answer):
                text.append(render_answers([part]))
            else:
                text.append(_plain(f"{_aligned(part) if isinstance(part, Table) else part}\n\n"))
    ending = [f"{document.name}. {document.byline}", trials_line(summary)]
    ending += [f"Report: {folder / 'report.html'}"] if folder else []
    if folder and summary.source == "sweep":
        ending.append(f"Next: {next_command(summary, folder)}")
    return text.append(_plain("\n".join(ending)))


def render_answers(found: Iterable[Answer]) -> Text:
    text = Text()
    for answer in found:
        if not answer.subject and answer.tone in ("plain", "warning") and len(answer.lines) == 1:
            text.append(f"{answer.title}:", _STYLES[answer.tone])
            text.append(_plain(f" {answer.lines[0]}\n\n"))
            continue
        lines = [*answer.lines, *(f"  {line}" for line in (answer.code or "").splitlines())]
        text.append(answer.title.ljust(20 * bool(answer.subject)), _STYLES[answer.tone])
        text.append(_plain(f" {answer.subject}".rstrip()), "bold")
        text.append(_plain("".join(f"\n  {line}" for line in lines)) + "\n\n")
    return text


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
    return "\n".join(lines + [f"  {table.caption}"] * bool(table.caption))
