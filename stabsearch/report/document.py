"""All that a report says, in order. The terminal, the file and the page are drawn from this."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from stabsearch.core.summary import Summary
from stabsearch.report import details, tables
from stabsearch.report.answer import Answer, Opening, Table
from stabsearch.report.diagnosis import explain
from stabsearch.report.opening import opening_of
from stabsearch.report.plots.chart import Plot
from stabsearch.report.plots.forecast import sizes_plot
from stabsearch.report.plots.race import race_plot
from stabsearch.report.plots.region import region_plot
from stabsearch.report.plots.rescue import rescue_plot

Part = str | Plot | Table | Answer | Opening


@dataclass(frozen=True)
class Section:
    title: str
    parts: list[Part] = field(default_factory=list)


class Document:
    def __init__(
        self, summary: Summary, folder: Path | None = None, *, is_running: bool = False
    ) -> None:
        """A running sweep has no answer yet, though its journal may hold an earlier one."""
        self._summary = summary
        self._folder = folder
        self._is_running = is_running
        self.name = summary.name

    @property
    def byline(self) -> str:
        summary = self._summary
        what = f"A {'sweep' if summary.command == 'run' else summary.command} of {summary.workload}"
        what = f"{what}, for a job of {summary.job_steps:,} steps."
        when = summary.date and datetime.fromisoformat(summary.date).strftime(" %Y-%m-%d %H:%M %Z.")
        return ("An Optuna study's trials." if summary.source == "study" else what) + (when or "")

    @property
    def opening(self) -> Opening:
        return Opening([]) if self._is_running else opening_of(self._summary, self._folder)

    @property
    def plots(self) -> list[Section]:
        summary = self._summary
        if summary.command == "rescue":
            return _sections(("The break, and each cure", [rescue_plot(summary)]))
        stable = ("Where the job is stable", [region_plot(summary)])
        if summary.forecast and summary.forecast.scale:
            stable = ("From the small models to yours", [sizes_plot(summary)])
        return _sections(("How each learning rate did", [race_plot(summary)]), stable)

    @property
    def details(self) -> list[Section]:
        """What needs no picture, and so is in the terminal too."""
        summary = self._summary
        if self._is_running:
            return []
        lines = [note for note in summary.notes if note not in summary.caveats]
        notes = Answer("Notes", "", "plain", lines) if lines else None
        causes = [explain(each, with_command=bool(self._folder)) for each in summary.diagnoses]
        return _sections(
            ("", [details.by_hand(summary)]),
            ("Changes that were tried", details.changes(summary)),
            ("Why runs failed", causes),
            ("Counts and forecasts", [*details.evidence(summary), notes]),
        )

    @property
    def sections(self) -> list[Section]:
        """All of a page, below its opening."""
        summary = self._summary
        versions = ", ".join(f"{name} {value}" for name, value in summary.environment.items())
        about = [self.byline, details.trials_line(summary)]
        records = [*about, tables.region(summary), tables.trials(summary), versions]
        return [*self.plots, *self.details, *_sections(("The runs", records))]


def _sections(*titled: tuple[str, Iterable[Part | None]]) -> list[Section]:
    """Those that have anything to show."""
    found = (Section(title, [part for part in parts if part]) for title, parts in titled)
    return [section for section in found if section.parts]
