"""The report as one HTML page that needs no network."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from markupsafe import Markup

from stabsearch.core.comparison import Comparison
from stabsearch.core.settings import format_rate
from stabsearch.core.summary import Summary
from stabsearch.report import wording
from stabsearch.report.comparison import comparison_answer
from stabsearch.report.comparison_plot import comparison_figure
from stabsearch.report.forecast_plot import forecast_figure
from stabsearch.report.panels import panels_of
from stabsearch.report.plots import MAX_MARKS, loss_figure, map_figure

MAX_TABLE_ROWS = 500
_TEMPLATES = Environment(
    loader=PackageLoader("stabsearch.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["rate"] = lambda lr: "" if lr is None else format_rate(lr)
_TEMPLATES.filters["count"] = "{:,}".format
_TEMPLATES.filters["describe"] = pass_context(lambda c, cell: wording.subject(c["summary"], cell))


def render_page(summary: Summary) -> str:
    losses, forecast = loss_figure(summary), forecast_figure(summary)
    content = _TEMPLATES.get_template("report.html").render(
        **_answer_and_map(summary),
        horizon=summary.horizon or (summary.baseline and summary.baseline.horizon),
        band_line=wording.band_line(summary),
        max_marks=MAX_MARKS,
        max_rows=MAX_TABLE_ROWS,
        forecast_svg=forecast and Markup(forecast),
        loss_svg=losses and Markup(losses),
    )
    return as_document(f"Stability of {summary.workload}", content)


def render_cell(summary: Summary, folder: Path | None) -> str:
    """For a notebook."""
    return _TEMPLATES.get_template("cell.html").render(**_answer_and_map(summary), folder=folder)


def render_comparison(comparison: Comparison) -> str:
    answer, svg = comparison_answer(comparison), Markup(comparison_figure(comparison))
    return _TEMPLATES.get_template("comparison.html").render(answer=answer, svg=svg)


def as_document(title: str, content: str) -> str:
    return _TEMPLATES.get_template("document.html").render(title=title, content=Markup(content))


def _answer_and_map(summary: Summary) -> dict[str, Any]:
    panels, hidden_panels = panels_of(summary)
    return {
        "summary": summary,
        "answers": wording.answers(summary),
        "causes": [wording.explain(diagnosis) for diagnosis in summary.diagnoses],
        "cost_line": wording.cost_line(summary),
        "panels": panels,
        "hidden_panels": hidden_panels,
        # Matplotlib escapes the text that it writes into an SVG.
        "map_svg": Markup(map_figure(summary, panels)),
    }
