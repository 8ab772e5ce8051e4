"""The files of a sweep's folder, as text."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from stabsearch.config.yaml_format import write_yaml
from stabsearch.core.settings import NAMED_FIELDS, flattened
from stabsearch.core.summary import Summary, TrialRow
from stabsearch.report.launch import filled_templates, launch_text
from stabsearch.report.page import render_page
from stabsearch.report.wording import with_scale

_FIRST_FIELDS = ("format", "status")
# Spreadsheets may trim white space first, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def report_fields(summary: Summary) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(summary.model_dump_json())  # this turns NaN into null
    for name in ("recommended", "earlier_recommended"):
        fields[name] = fields[name] and with_scale(summary, fields[name])
    for part in [*fields["attempts"], *filter(None, [fields["baseline"]])]:
        part["settings"] = with_scale(summary, part["settings"])
    style = summary.launch_style
    settings = summary.recommended
    fields["launch"] = launch_text(style, settings) if style and settings else None
    return {name: fields[name] for name in _FIRST_FIELDS} | fields


def render_json(summary: Summary) -> str:
    return json.dumps(report_fields(summary), indent=2, allow_nan=False) + "\n"


def trial_rows(summary: Summary) -> tuple[list[str], list[dict[str, Any]]]:
    """The columns and the rows of the trials' table, with a column for each of the user's axes."""
    rows = [flattened(trial.model_dump(mode="json")) for trial in summary.trials]
    if "batch_size" in summary.unswept:  # the script keeps it to itself, so it is not known
        rows = [row | {"batch_size": None} for row in rows]
    columns = []
    for name, field in TrialRow.model_fields.items():
        if name in NAMED_FIELDS:
            columns += sorted({key for row in rows for key in row if key.startswith(f"{name}.")})
        elif not field.exclude:
            columns.append(name)
    return columns, rows


def render_files(summary: Summary, folder: Path) -> dict[str, str | None]:
    """Each file's text by its name; None for one that must not exist."""
    settings = summary.to_launch and with_scale(summary, summary.to_launch)
    return {
        "report.json": render_json(summary),
        "trials.csv": render_csv(summary),
        "recommended.yaml": write_yaml(settings) if settings else None,
        **filled_templates(summary.launch_style or {}, summary.to_launch),
        "report.html": render_page(summary, folder),
    }


def render_csv(summary: Summary) -> str:
    columns, rows = trial_rows(summary)
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
