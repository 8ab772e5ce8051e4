"""All that a report says, in order. The terminal, the file and the page are drawn from this."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from stabsearch.core.summary import Summary
from stabsearch.report import tables, wording
from stabsearch.report.plots.chart import Plot
from stabsearch.report.plots.curves import curves_plot
from stabsearch.report.plots.forecast import forecast_plot
from stabsearch.report.plots.loss_by_rate import loss_by_rate_plot
from stabsearch.report.plots.rescue import rescue_plot
from stabsearch.report.plots.stability_map import map_plot
from stabsearch.report.tables import Table
from stabsearch.report.wording import Answer


@dataclass(frozen=True)
class Section:
    title: str
    parts: list[str | Plot | Table | Answer] = field(default_factory=list)


class Document:
    def __init__(self, summary: Summary, *, is_running: bool = False) -> None:
        """A running sweep has no answer yet, though its journal may hold an earlier one."""
        self._summary, self._is_running = summary, is_running
        self.name = summary.name

    @property
    def byline(self) -> str:
        summary = self._summary
        what = f"A {'sweep' if summary.command == 'run' else summary.command} of {summary.workload}"
        what = f"{what}, for a job of {summary.job_steps:,} steps."
        when = summary.date and datetime.fromisoformat(summary.date).strftime(" %Y-%m-%d %H:%M %Z.")
        return ("An Optuna study's trials." if summary.source == "study" else what) + (when or "")

    @property
    def lead(self) -> list[Answer]:
        """The answer, and whatever its reader must not miss."""
        summary = self._summary
        if self._is_running:
            return []
        return [
            *wording.answers(summary),
            *(self._causes if not summary.recommended else []),
            *(Answer("Warning", "", "warning", [line]) for line in summary.warnings),
            *wording.small_print(summary),
        ]

    @property
    def brief(self) -> list[Section]:
        """What needs no picture."""
        return _filled([Section("", [*self._safe_rates]), self._other_failures])

    @property
    def main_plot(self) -> Section:
        if self._summary.command == "rescue":
            plot = rescue_plot(self._summary)
            return Section("The loss from the checkpoint", [plot] if plot else [])
        parts = [map_plot(self._summary), *self._safe_rates, tables.region(self._summary)]
        return Section("Where training is stable", [*filter(None, parts)])

    @property
    def sections(self) -> list[Section]:
        summary = self._summary
        forecast = [] if self._is_running else [forecast_plot(summary), tables.horizon(summary)]
        versions = ", ".join(f"{name} {value}" for name, value in summary.environment.items())
        last = [
            Section("Trials", [wording.trials_line(summary), tables.trials(summary), versions]),
            Section("Next", [*self._next]),
        ]
        if summary.command == "rescue":
            return _filled([self.main_plot, *last])
        return _filled(
            [
                Section(
                    "Loss against learning rate", [*filter(None, [loss_by_rate_plot(summary)])]
                ),
                self.main_plot,
                Section("The forecast for the job", [*filter(None, forecast)]),
                self._other_failures,
                Section(
                    "Every attempt at confirmation", [*filter(None, [tables.attempts(summary)])]
                ),
                Section("Loss curves", [*filter(None, [curves_plot(summary)])]),
                *last,
            ]
        )

    @property
    def _next(self) -> list[str]:
        if self._is_running or self._summary.source != "sweep":
            return []
        command = wording.next_command(self._summary, Path("FOLDER"))  # which may be moved
        return [command, "FOLDER is the sweep's folder."] if "FOLDER" in command else [command]

    @property
    def _causes(self) -> list[Answer]:
        return [wording.explain(diagnosis) for diagnosis in self._summary.diagnoses]

    @property
    def _other_failures(self) -> Section:
        is_shown = self._summary.recommended and not self._is_running
        return Section("Why other settings failed", [*self._causes] if is_shown else [])

    @property
    def _safe_rates(self) -> list[str | Table]:
        return [*filter(None, [tables.safe_rates(self._summary), wording.band_line(self._summary)])]


def _filled(sections: list[Section]) -> list[Section]:
    return [section for section in sections if section.parts]
