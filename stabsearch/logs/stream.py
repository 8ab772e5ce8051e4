"""A job's output, in chunks as they come, read as events."""

import math
import re
from collections import defaultdict
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from stabsearch.logs.events import Event
from stabsearch.logs.generated import has_labelled_text, is_story, without_labelled_text
from stabsearch.logs.headings import Headings
from stabsearch.logs.labels import LOOKAHEAD, RunLabels
from stabsearch.logs.lines import SHAPES, LineSplitter, outline_of, shape_of
from stabsearch.logs.numerals import Numerals
from stabsearch.logs.pattern import UserPattern
from stabsearch.logs.records import LongRows
from stabsearch.logs.series import Series
from stabsearch.logs.signals import may_be_signal, read_signal
from stabsearch.logs.tables import IndentedJson, Table, may_be_header, read_json
from stabsearch.logs.text import BAR, may_hold_terms, read_text
from stabsearch.logs.trainer_bar import TrainerBar

_READ_CHARACTERS = 20_000
_EPOCH_HEADING = re.compile(r"\W*epoch:? *(\d{1,9})(?: ?/ ?\d+)?\W*$", re.IGNORECASE)
_MEMBER = re.compile(r'"\w+": "')
_CUT_ZERO = re.compile(r"(?<![\d.])0\.?0*$")


class _Hints(NamedTuple):
    """What the lines of one outline may hold."""

    has_labelled_text: bool
    is_signal: bool
    may_be_header: bool
    names_loss: bool
    has_terms: bool


@lru_cache(maxsize=SHAPES)
def _hints(outline: str) -> _Hints:
    lowered = "" if is_story(outline) else outline.lower()
    # A member of indented JSON may quote a message, as a guard's saved state does.
    is_signal = may_be_signal(lowered) and not _MEMBER.match(outline.strip())
    is_named = any(word in lowered for word in ("loss", "cost", "nll", "bpb", "bpc", "bpd"))
    return _Hints(
        has_labelled_text=("loss" in lowered or "nan" in lowered) and has_labelled_text(outline),
        is_signal=is_signal,
        may_be_header=not is_signal and may_be_header(outline),
        names_loss=is_named or "train, step" in outline or outline.startswith("s:"),
        has_terms=may_hold_terms(outline),
    )


class LogStream:
    """Reads a log's bytes as events.

    `pattern` is a regular expression with a group named loss, and maybe others.

    A log that counts samples has steps only where `batch_size` is known. Only a log that is
    `finished` is read ahead, as for a reverse order. With `by_run`, each run that the log names has
    steps of its own; without it, the log is of one job.
    """

    def __init__(
        self,
        pattern: str | None = None,
        batch_size: int | None = None,
        *,
        finished: bool = False,
        by_run: bool = False,
    ) -> None:
        self._numerals = Numerals()
        self._pattern = None if pattern is None else UserPattern(pattern, self._numerals)
        self._splitters: defaultdict[int, LineSplitter] = defaultdict(LineSplitter)
        self._indented = IndentedJson()
        self._table = Table(self._numerals)
        self._trainer_bar = TrainerBar()
        self._headings = Headings()
        self._long_rows = LongRows() if finished else None
        self._labels = RunLabels(LOOKAHEAD if finished else 1) if by_run else None
        self._series: defaultdict[str, Series] = defaultdict(
            lambda: Series(batch_size, finished=finished, is_exact=pattern is not None)
        )
        self._only_run: str | None = None
        self._epoch: float | None = None
        self._seen_loss = False
        self._seen_named_loss = False
        self._starts_at_inf = False

    def feed(self, chunk: bytes, channel: int = 0) -> list[Event]:
        """Return the events that a chunk completes. Give each pipe of a job its own `channel`."""
        events = []
        for number, line in self._splitters[channel].feed(chunk):
            events += self._read(number, line)
        return self._by_run(events)

    def close(self) -> list[Event]:
        events = []
        for splitter in self._splitters.values():
            number, line = splitter.close()
            events += self._read(number, _CUT_ZERO.sub("", line))  # it may have gone on to 0.53
        events += self._trainer_bar.release() + self._indented.close()
        events = self._by_run(events, ended=True)
        return events + [event for series in self._series.values() for event in series.close()]

    def notes(self) -> list[str]:
        """How the log was read."""
        if (text := self._numerals.guessed) is None:
            return []
        return [f"the comma in a loss such as {text} was read as a decimal point, not as thousands"]

    def place(self, events: list[Event]) -> list[Event]:
        """Return those that matter, with their steps."""
        if self._labels is None:
            return self._series[""].feed(list(filter(self._is_of_the_job, events)))
        placed = []
        for run, own in groupby(events, attrgetter("run")):
            placed += self._series[run].feed(list(own))
        return placed

    def _is_of_the_job(self, event: Event) -> bool:
        """Whether it counts. Ranks may each write a folder: from all but one, only a NaN does."""
        if event.loss is None or not math.isfinite(event.loss):
            return True
        if self._only_run is None:
            self._only_run = event.run
        return event.run == self._only_run

    def _by_run(self, events: list[Event], *, ended: bool = False) -> list[Event]:
        for stage in (self._long_rows, self._labels):
            if stage:
                events = stage.feed(events) + (stage.close() if ended else [])
        return self.place(events)

    def _read(self, number: int, line: str) -> list[Event]:
        stripped = line.strip()
        if not stripped:
            self._trainer_bar.see_blank(line)
            return []
        ready = self._trainer_bar.see_line(line) if "%|" in line else []
        events = self._parse(line, stripped)
        if not events:
            return ready
        for event in events:
            event.line = number
            event.text = stripped[:400]
            if event.loss is not None and event.has_position:
                self._seen_loss = True
                self._seen_named_loss |= not event.is_unnamed
        if self._numerals.has_guessed_wrong:
            self._numerals.has_guessed_wrong = False
            events[0].is_rescaled = True
        return ready + self._trainer_bar.place(events)

    def _parse(self, line: str, stripped: str) -> list[Event]:
        if self._pattern is None and stripped[0] in "{[" and (events := read_json(stripped)):
            return events
        whole = line
        line = line[:_READ_CHARACTERS]
        shape = shape_of(line)
        hints = _hints(outline_of(shape))
        if hints.has_labelled_text and not self._pattern:
            line = without_labelled_text(line)
            shape = shape_of(line)
            hints = _hints(outline_of(shape))
        signal = read_signal(line) if hints.is_signal else None
        if signal and "stabsearch: " in line:  # the numbers in a guard's message are no readings
            return [signal]
        if self._pattern:
            events = self._pattern.read(line)
        elif stripped[0] in '{}["' and (members := self._indented.read(stripped)) is not None:
            events = members
        elif (row := self._table.read(whole, may_be_header=hints.may_be_header)) is not None:
            if any(event.loss is not None for event in row):
                return row  # whatever text its other cells hold
            events = row
        elif hints.names_loss or (hints.has_terms and not self._seen_named_loss):
            events = self._read_text(line, shape)
        else:
            if heading := _EPOCH_HEADING.match(line):
                self._epoch = float(heading[1])
            self._headings.lines.append(line)
            events = []
        if signal is None:
            return events
        if events and events[-1].loss is not None and events[-1].count is not None:
            events[-1].signal = signal.signal
            return events
        return [signal]

    def _read_text(self, line: str, shape: str) -> list[Event]:
        events = read_text(line, shape, self._numerals)
        for event in events:
            if "train_runtime" in line:
                event.loss_name = "train_runtime"
            if event.epoch is None:
                event.epoch = self._epoch
            if event.loss is None:
                self._headings.lines.append(line)
            else:
                self._headings.apply(event)
        return self._without_stale_losses(line, events)

    def _without_stale_losses(self, line: str, events: list[Event]) -> list[Event]:
        """Drop what a progress bar shows before its first step."""
        if " 0/" in line and (bar := BAR.search(line)) and bar[1] == "0":
            if self._seen_loss:  # a bar that was reset still shows the last epoch's loss
                return [event for event in events if not math.isfinite(event.loss or 0)]
            # And a new one shows what its loss was initialised to.
            self._starts_at_inf = any(event.loss == math.inf for event in events)
            return [event for event in events if event.loss and math.isfinite(event.loss)]
        if self._starts_at_inf and " 1/" in line and not self._seen_loss:
            return [event for event in events if event.loss != math.inf]
        return events
