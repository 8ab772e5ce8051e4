"""The report as HTML: for the file, which needs no network, the service's page and a notebook."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from stabsearch.core.comparison import Comparison
from stabsearch.core.summary import Forecast, Summary, TrialRow
from stabsearch.report.comparison import comparison_answer
from stabsearch.report.document import Document, Section
from stabsearch.report.forecast import table_answer
from stabsearch.report.plots import svg
from stabsearch.report.plots.comparison import comparison_plot
from stabsearch.report.plots.curves import trial_plot
from stabsearch.report.plots.forecast import forecast_plot
from stabsearch.report.trial import trial_cards

STYLE = files("stabsearch.report").joinpath("templates/report.css").read_text(encoding="utf-8")
# Where a trial's number leads in the file: to its row of the table.
IN_THE_FILE = "#trial-"
_SETTING = re.compile(r"\b(?:lr )?\d{1,3}(?:\.\d{1,4})?e-\d+|\b(?:warmup|batch) \d{1,9}")
_UNBROKEN = r'<span class="number">\g<0></span>'

_TEMPLATES = Environment(
    loader=PackageLoader("stabsearch.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"draw": svg.draw, "key_of": svg.key_of}
# Or a line could end in "8.2e-", and the next begin with "3".
_TEMPLATES.filters["unbroken"] = lambda text: Markup(_SETTING.sub(_UNBROKEN, str(escape(text))))
_TEMPLATES.filters["kind"] = lambda part: type(part).__name__


def render_sections(sections: list[Section], address: str = "") -> Markup:
    """A trial's link is `address` and its number."""
    return Markup(
        _TEMPLATES.get_template("sections.html").render(sections=sections, address=address)
    )


def render_page(summary: Summary, folder: Path | None = None) -> str:
    document = Document(summary, folder)
    sections = [Section("", [document.opening]), *document.sections]
    return _file(document.name, render_sections(sections, IN_THE_FILE))


def render_cell(summary: Summary, folder: Path | None) -> str:
    document = Document(summary, folder)
    rest = [Section("", [f"The whole report: {folder / 'report.html'}"])] if folder else []
    return _styled(render_sections([Section("", [document.opening]), *document.plots, *rest]))


def render_forecast_page(forecast: Forecast) -> str:
    parts: list[Any] = [table_answer(forecast), forecast_plot(forecast)]
    return _file("A forecast from finished runs", render_sections([Section("", parts)]))


def render_trial(summary: Summary, trial: TrialRow) -> Markup:
    parts: list[Any] = [*trial_cards(summary, trial), trial_plot(trial)]
    return render_sections([Section("", [*filter(None, parts)])])


def render_comparison(comparison: Comparison) -> Markup:
    return render_sections(
        [Section("", [comparison_answer(comparison), comparison_plot(comparison)])]
    )


def render_comparison_page(comparison: Comparison) -> str:
    return _file("Two sweeps compared", render_comparison(comparison))


def render_comparison_cell(comparison: Comparison) -> str:
    return _styled(render_comparison(comparison))


def _styled(content: Markup) -> str:
    return str(
        Markup('<style>{}</style><div class="stabsearch">{}</div>').format(Markup(STYLE), content)
    )


def _file(name: str, content: Markup) -> str:
    template = _TEMPLATES.get_template("file.html")
    return template.render(name=name, style=Markup(STYLE), content=content)
