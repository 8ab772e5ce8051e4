"""A whole log, read once: its verdict, what led up to it, and a curve small enough to plot."""

import gzip
import math
import re
import sys
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stabsearch.core.errors import StabsearchError
from stabsearch.judging.alarm import Alarm
from stabsearch.logs import event_files
from stabsearch.logs.events import Event
from stabsearch.logs.fields import meaning
from stabsearch.logs.health import LogJudge
from stabsearch.logs.lines import EndlessLine
from stabsearch.logs.pattern import EXAMPLE
from stabsearch.logs.records import is_one_scalar
from stabsearch.logs.runs import Run, Runs
from stabsearch.logs.stream import LogStream

SERIES = ("loss", "grad_norm", "lr", "loss_scale")
_TRAINER_STATE = "trainer_state.json"
_CHUNK = 2**16
_LEAD_UP = 8
_REMEMBERED = 5000
_CURVE_POINTS = 2000
MAX_RUNS = 2000
_OF_EACH_RUN = (
    *("run", "healthy", "first_bad_step", "reason", "outcome", "line"),
    *("losses_read", "last_step", "warnings"),
)
_DOWNLOAD = re.compile(r"run[-_](?P<run>.*?)[-_]tag[-_](?P<tag>.*)\.\w+")

Reading = tuple[int, Event]


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """What was found in one run. That of a log is of its first broken run, and lists them all."""

    run: str | None
    runs: list["Inspection"] = field(default_factory=list)
    alarm: Alarm | None
    # The record at the first bad step, and the few before it.
    culprit: Event | None
    lead_up: list[Reading]
    curve: list[Reading]
    losses: int
    last_step: int | None
    has_steps: bool
    # What may be broken or may be intended, and how the log was read.
    warnings: list[str]
    notes: list[str]

    @property
    def reason(self) -> str:
        return self.alarm.detail if self.alarm else "no step was bad"

    def to_json(self) -> dict[str, Any]:
        culprit = self.culprit or Event()
        return {
            "format": 1,
            "healthy": self.alarm is None,
            "run": self.run,
            "first_bad_step": self.alarm and self.alarm.step,
            "reason": self.reason,
            "outcome": self.alarm.outcome.value if self.alarm else "stable",
            "line": culprit.line or None,
            "epoch": culprit.epoch,
            "logged_step": culprit.count,
            "steps_are_counted": not self.has_steps,
            "losses_read": self.losses,
            "last_step": self.last_step,
            "lead_up": [
                {"step": step, **{name: _strict(getattr(event, name)) for name in SERIES}}
                for step, event in self.lead_up
            ],
            "trends": self.trends(),
            "warnings": self.warnings,
            "notes": self.notes,
            "runs": [
                {name: fields[name] for name in _OF_EACH_RUN}
                for fields in map(Inspection.to_json, self.runs)
            ],
        }

    def trends(self) -> list[str]:
        """How each series moved from its usual level to the last healthy reading."""
        if self.alarm is None:
            return []
        end = self.alarm.step or 0
        found = []
        for name, words in zip(SERIES, ("loss", "gradient norm", "lr", "loss scale"), strict=True):
            values = _finite(name, [pair for pair in self.curve if pair[0] < end])
            last = _finite(name, [pair for pair in self.lead_up if pair[0] < end])[-1:]
            if len(values) < 3 or not last:
                continue
            recent = sorted(values[len(values) // 2 :])
            usual = recent[len(recent) // 2]
            if name == "lr" and last[0] >= max(values) and last[0] > usual:
                found.append(f"The learning rate was still rising, and had reached {last[0]:.3g}.")
            elif name == "loss_scale" and last[0] < usual / 4:
                found.append(f"The {words} had fallen from about {usual:.3g} to {last[0]:.3g}.")
            elif name in ("loss", "grad_norm") and last[0] > 2 * usual > 0:
                found.append(f"The {words} had risen from about {usual:.3g} to {last[0]:.3g}.")
        return found


def _finite(name: str, readings: list[Reading]) -> list[float]:
    values = (getattr(event, name) for _, event in readings)
    return [value for value in values if value is not None and math.isfinite(value)]


def _strict(value: float | None) -> float | str | None:
    return value if value is None or math.isfinite(value) else str(value)


class _Trace:
    """A run's latest readings, and a thinned curve of all of them."""

    def __init__(self) -> None:
        self._recent: deque[Reading] = deque(maxlen=_REMEMBERED)
        self._curve: list[Reading] = []
        self._stride = 1

    def add(self, event: Event, judge: LogJudge) -> None:
        if event.loss is not None and judge.losses == 1:  # what came before were settings
            self._recent.clear()
            self._curve.clear()
        if event.loss is not None or event.signal or event.blank:
            self._recent.append((judge.step or 0, event))
        if event.loss is not None and (judge.losses - 1) % self._stride == 0:
            self._curve.append(self._recent[-1])
            if len(self._curve) == _CURVE_POINTS:
                self._curve = self._curve[::2]
                self._stride *= 2

    def inspection(self, run: Run) -> Inspection:
        judge = run.judge
        recent = list(self._recent)
        alarm = judge.finish()
        # The curve is thinned, but its end is what matters.
        oldest = recent[-200:][0][0] if recent else 0
        tail = [pair for pair in recent if pair[0] >= oldest and pair[1].loss is not None]
        curve = [pair for pair in self._curve if pair[0] < oldest] + tail
        culprit, lead_up = _around(alarm, recent, curve) if alarm else (None, [])
        return Inspection(
            run=run.name,
            alarm=alarm,
            culprit=culprit,
            lead_up=lead_up,
            curve=curve,
            losses=judge.losses,
            last_step=judge.step,
            has_steps=judge.has_steps,
            warnings=list(judge.concerns(ended=True).values()),
            notes=judge.notes(),
        )


def inspect_log(path: Path, judge: LogJudge, pattern: str | None = None) -> Inspection:
    """Judge each run up to its first failure. `path` may be "-" for standard input."""
    runs = Runs(judge)
    stream = LogStream(pattern, finished=True, by_run=True)
    traces = _trace(_events(path, stream), runs)
    found = [trace.inspection(run) for run, trace in traces.items()]
    found = [each for each in found if each.losses or each.alarm]
    if not found:
        raise StabsearchError(_no_loss_found(path, pattern))
    if len(found) > 1:
        found = [replace(each, run=each.run or ".") for each in found]
    elif found[0].curve and is_one_scalar(tuple(found[0].curve[0][1].record or ())):
        found = [_of_one_scalar(found[0], path)]
    return replace(
        next((each for each in found if each.alarm), found[-1]),
        runs=found,
        losses=runs.losses,
        warnings=list(runs.concerns(ended=True).values()),
        notes=[*dict.fromkeys(note for each in found for note in each.notes), *stream.notes()],
    )


def _trace(events: Iterator[Event], runs: Runs) -> dict[Run, _Trace]:
    traces: defaultdict[Run, _Trace] = defaultdict(_Trace)
    try:
        for event in events:
            run = runs.run_of(event)
            if run.judge.alarm is None:
                run.judge.see(event)
                traces[run].add(event, run.judge)
            if len(traces) > MAX_RUNS:
                raise StabsearchError(f"This log holds over {MAX_RUNS:,} runs. Give fewer at once.")
    except EndlessLine:
        if not any(run.judge.alarm for run in traces):
            raise
    return traces


def _of_one_scalar(found: Inspection, path: Path) -> Inspection:
    """Name or refuse TensorBoard's download by its file name, which alone says what it holds."""
    named = _DOWNLOAD.fullmatch(path.name)
    if named is None:
        note = "the column Value was taken for the training loss"
        return replace(found, notes=[note, *found.notes])
    if meaning(named["tag"])[0] not in ("loss", "validation_loss", "term"):
        raise StabsearchError(
            f"By its name, {path} holds {named['tag']}, so it was not judged. Download the loss, "
            "or rename the file if it is one."
        )
    return replace(found, run=named["run"].strip("._") or None)


def _no_loss_found(path: Path, pattern: str | None) -> str:
    if _is_tensorboard(path):
        tags = ", ".join(event_files.tags_in(path)[:12]) or "none"
        return (
            f"No scalar in {path} is named as a training loss, so it was not judged. Its "
            f"scalars are: {tags}. Log the loss under a name such as train/loss."
        )
    name = "standard input" if str(path) == "-" else path
    problem = f"No training loss was found in {name}, so it was not judged."
    if pattern:
        return f"{problem} Check --pattern against a line of the log."
    return f"{problem} If it has one, give --pattern, as in {EXAMPLE}."


def _around(
    alarm: Alarm, recent: list[Reading], curve: list[Reading]
) -> tuple[Event | None, list[Reading]]:
    step = alarm.step or 0
    readings = [pair for pair in curve if recent and pair[0] < recent[0][0]] + recent
    at = len(readings) - 1
    if readings and readings[-1][0] > step:
        while at > 0 and readings[at - 1][0] >= step:
            at -= 1
    before = [pair for pair in readings[: at + 1] if pair[1].loss is not None]
    return readings[at][1] if readings else None, before[-_LEAD_UP:]


def _is_tensorboard(path: Path) -> bool:
    return not (path / _TRAINER_STATE).is_file() and bool(event_files.event_files_in(path))


def _events(path: Path, stream: LogStream) -> Iterator[Event]:
    if _is_tensorboard(path):
        files = event_files.EventFiles(path)
        for event in files.read(ended=True):
            yield from stream.place([event])
        files.refuse_damage()
    elif not path.is_dir():
        yield from _events_in_file(path, stream)
    elif (path / _TRAINER_STATE).is_file():
        yield from _events_in_file(path / _TRAINER_STATE, stream)
    else:
        raise StabsearchError(f"{path} is a folder. Name the log in it.")
    yield from stream.close()


def _events_in_file(path: Path, stream: LogStream) -> Iterator[Event]:
    with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
        source: Any = file
        if source.peek(2)[:2] == b"\x1f\x8b":
            source = gzip.GzipFile(fileobj=file)
        try:
            while chunk := source.read1(_CHUNK):
                yield from stream.feed(chunk)
        except EndlessLine:
            yield from stream.close()
            raise
        except EOFError:
            pass  # a compressed log that is still being written
        except (zlib.error, gzip.BadGzipFile) as error:
            raise StabsearchError(f"{path} is a damaged gzip file: {error}.") from None
