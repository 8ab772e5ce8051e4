"""The runs of a log, each with a judge of its own."""

from dataclasses import dataclass

from stabsearch.judging.alarm import Alarm
from stabsearch.logs.events import Event
from stabsearch.logs.health import LogJudge


@dataclass(eq=False)
class Run:
    judge: LogJudge
    # What the log calls it, and how often the step counter has begun under that label.
    label: str = ""
    part: int = 1
    is_last_part: bool = True

    @property
    def name(self) -> str | None:
        """None for the only run of a log that gives it no name."""
        if self.part == 1 and self.is_last_part:
            return None if self.label in ("", ".") else self.label
        return f"{self.label} (part {self.part})" if self.label.strip(".") else str(self.part)


class Runs:
    """Judges as a `LogJudge` does. `judge` is the first run's, and the pattern for the others."""

    def __init__(self, judge: LogJudge) -> None:
        self.all = [Run(judge)]
        self._latest = self.all[0]
        self._by_label = {"": self._latest}

    def run_of(self, event: Event) -> Run:
        """Return the event's run, which may begin with it. A message goes with the latest."""
        if event.run and event.run != self._latest.label:
            self._latest = self._by_label.get(event.run) or self._begin(event.run)
        run = self._latest
        if run.judge.ends_run(event):
            run.is_last_part = False
            self._add(Run(run.judge.next_run(event), run.label, run.part + 1))
        return self._latest

    def _begin(self, label: str) -> Run:
        first = self.all[0]
        if first.label or first.judge.losses:
            return self._add(Run(first.judge.fresh(), label))
        first.label = label
        self._by_label = {label: first}
        return first

    def _add(self, run: Run) -> Run:
        self.all.append(run)
        self._latest = run
        self._by_label[run.label] = run
        return run

    def see(self, event: Event) -> Alarm | None:
        if event.signal and event.signal.kind in ("rewinding", "rewound"):  # of the whole job
            for run in self._by_label.values():
                run.judge.see(event)
            return None
        return self.run_of(event).judge.see(event)

    def finish(self) -> Alarm | None:
        alarms = [run.judge.finish() for run in self.all]
        return next(filter(None, alarms), None)

    def run_with(self, alarm: Alarm) -> Run:
        return next(run for run in self.all if run.judge.alarm is alarm)

    def concerns(self, *, ended: bool) -> dict[str, str]:
        """Return every run's concerns, with its name where there are several."""
        found = {}
        for number, run in enumerate(self.all):
            prefix = f"in run {run.name or run.label or 1}, " if len(self.all) > 1 else ""
            for key, text in run.judge.concerns(ended=ended or not run.is_last_part).items():
                found[f"{number} {key}"] = text if text in run.judge.messages else prefix + text
        return found

    @property
    def losses(self) -> int:
        return sum(run.judge.losses for run in self.all)

    @property
    def messages(self) -> set[str]:
        return {message for run in self.all for message in run.judge.messages}
