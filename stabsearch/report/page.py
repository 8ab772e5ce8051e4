"""The report as HTML: for the file, which needs no network, the service's page and a notebook."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from stabsearch.core.comparison import Comparison
from stabsearch.core.summary import Summary, TrialRow
from stabsearch.report.comparison import comparison_answer
from stabsearch.report.document import Document, Section
from stabsearch.report.plots import svg
from stabsearch.report.plots.comparison import comparison_plot
from stabsearch.report.plots.curves import trial_plot
from stabsearch.report.trial import trial_cards

STYLE = files("stabsearch.report").joinpath("templates/report.css").read_text(encoding="utf-8")
# Where a trial's number leads in the file: to its row of the table.
IN_THE_FILE = "#trial-"
_EXPONENT = re.compile(r"\b\d{1,3}(?:\.\d{1,4})?e-\d+")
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
_TEMPLATES.filters["unbroken"] = lambda text: Markup(_EXPONENT.sub(_UNBROKEN, str(escape(text))))
_TEMPLATES.filters["kind"] = lambda part: type(part).__name__


def render_sections(sections: list[Section], address: str = "") -> Markup:
    """A trial's link is `address` and its number."""
    return Markup(
        _TEMPLATES.get_template("sections.html").render(sections=sections, address=address)
    )


def render_page(summary: Summary) -> str:
    document = Document(summary)
    content = render_sections([Section("", [*document.lead]), *document.sections], IN_THE_FILE)
    return _file(document.name, document.byline, content)


def render_cell(summary: Summary, folder: Path | None) -> str:
    document = Document(summary)
    rest = [f"The whole report: {folder / 'report.html'}"] if folder else []
    return _styled(
        render_sections([Section("", [*document.lead]), document.main_plot, Section("", [*rest])])
    )


def render_trial(summary: Summary, trial: TrialRow) -> Markup:
    parts: list[Any] = [*trial_cards(summary, trial), trial_plot(trial)]
    return render_sections([Section("", [*filter(None, parts)])])


def render_comparison(comparison: Comparison) -> Markup:
    return render_sections(
        [Section("", [comparison_answer(comparison), comparison_plot(comparison)])]
    )


def render_comparison_page(comparison: Comparison) -> str:
    return _file("Two sweeps compared", "", render_comparison(comparison))


def render_comparison_cell(comparison: Comparison) -> str:
    return _styled(render_comparison(comparison))


def _styled(content: Markup) -> str:
    return str(
        Markup('<style>{}</style><div class="stabsearch">{}</div>').format(Markup(STYLE), content)
    )


def _file(name: str, byline: str, content: Markup) -> str:
    template = _TEMPLATES.get_template("file.html")
    return template.render(name=name, byline=byline, style=Markup(STYLE), content=content)
