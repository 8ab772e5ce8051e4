"""A job's output, in chunks as they come, read as events."""

import math
import re
from collections import defaultdict

from stabsearch.logs.events import Event
from stabsearch.logs.fields import PART, meaning
from stabsearch.logs.lines import LineSplitter
from stabsearch.logs.numerals import Numerals
from stabsearch.logs.order import OldestFirst
from stabsearch.logs.pattern import UserPattern
from stabsearch.logs.signals import read_signal
from stabsearch.logs.steps import StepCounter
from stabsearch.logs.tables import IndentedJson, Table, read_json
from stabsearch.logs.text import BAR, may_hold_terms, read_text, without_generated_text
from stabsearch.logs.trainer_bar import TrainerBar

_READ_CHARACTERS = 20_000
_EPOCH_HEADING = re.compile(r"\W*epoch:? *(\d{1,9})(?: ?/ ?\d+)?\W*$")
_LABEL = re.compile(r"[:=]\s*+[a-z\"'\[]")  # quicker than the search for generated text
_MEMBER = re.compile(r'"\w+": "')
_CUT_ZERO = re.compile(r"(?<![\d.])0\.?0*$")


class LogStream:
    """`pattern` is a regular expression with a group named loss, and maybe others.

    A log that counts samples has steps only where `batch_size` is known. Only a log that is
    `finished` may be in reverse order.
    """

    def __init__(
        self, pattern: str | None = None, batch_size: int | None = None, *, finished: bool = False
    ) -> None:
        self._batch_size = batch_size
        self._numerals, self._wrong_guesses = Numerals(), 0
        self._order = OldestFirst() if finished else None
        self._pattern = None if pattern is None else UserPattern(pattern, self._numerals)
        self._splitters: defaultdict[int, LineSplitter] = defaultdict(LineSplitter)
        self._indented, self._table = IndentedJson(), Table(self._numerals)
        self._counter = StepCounter()
        self._epoch: float | None = None
        self._seen_loss = self._seen_named_loss = self._starts_at_inf = False
        self._seen_total_loss = False
        self._last: tuple[object, ...] = ()
        self._lone_parts: dict[str, float | None] = {}
        self._trainer_bar = TrainerBar()

    def feed(self, chunk: bytes, channel: int = 0) -> list[Event]:
        """Give each pipe of one job its own `channel`, so that their half lines do not mix."""
        events = []
        for number, line in self._splitters[channel].feed(chunk):
            events += self._read(number, line)
        return events

    def close(self) -> list[Event]:
        events = []
        for splitter in self._splitters.values():
            number, line = splitter.close()
            events += self._read(number, _CUT_ZERO.sub("", line))  # it may have gone on to 0.53
        events += self._in_order(self._trainer_bar.release() + self._indented.close())
        return events + (self.place(self._order.close()) if self._order else [])

    def notes(self) -> list[str]:
        """How the log was read."""
        if (text := self._numerals.guessed) is None:
            return []
        return [f"the comma in a loss such as {text} was read as a decimal point, not as thousands"]

    def _in_order(self, events: list[Event]) -> list[Event]:
        return self.place(self._order.feed(events) if self._order else events)

    def _read(self, number: int, line: str) -> list[Event]:
        stripped = line.strip()
        if not stripped:
            self._trainer_bar.see_blank(line)
            return []
        ready = self._trainer_bar.see_line(line)
        if events := self._parse(line, stripped):
            for event in events:
                event.line, event.text = number, stripped[:400]
            if self._wrong_guesses < self._numerals.wrong_guesses:
                self._wrong_guesses, events[0].is_rescaled = self._numerals.wrong_guesses, True
            ready += self._trainer_bar.place(events)
        return ready and self._in_order(ready)

    def _parse(self, line: str, stripped: str) -> list[Event]:
        if self._pattern is None and stripped[0] in "{[" and (events := read_json(stripped)):
            return events
        line = line[:_READ_CHARACTERS]
        lowered = line.lower()
        if not self._pattern and ("loss" in lowered or "nan" in lowered) and _LABEL.search(lowered):
            line = without_generated_text(line)
            lowered = line.lower()
        # A member of indented JSON may quote a message, as a guard's saved state does.
        signal = None if _MEMBER.match(stripped) else read_signal(line, lowered)
        if signal and "stabsearch: " in lowered:  # the numbers in a guard's message are no readings
            return [signal]
        events = self._pattern.read(line) if self._pattern else self._known_forms(line, lowered)
        if signal is None:
            return events
        if events and events[-1].loss is not None and events[-1].count is not None:
            events[-1].signal = signal.signal
            return events
        return [signal]

    def _known_forms(self, line: str, lowered: str) -> list[Event]:
        if (events := self._indented.read(line.strip() or " ")) is not None:
            return events
        if (events := self._table.read(line, lowered)) is not None:
            return events
        is_named = "loss" in lowered or "cost" in lowered or "nll" in lowered
        has_terms = not self._seen_named_loss and may_hold_terms(line)
        if not (is_named or has_terms or "train, step" in line or line.startswith("s:")):
            if "epoch" in lowered and (heading := _EPOCH_HEADING.match(lowered)):
                self._epoch = float(heading[1])
            return []
        events = read_text(line, lowered, self._numerals)
        for event in events:
            if "train_runtime" in line:
                event.loss_name = "train_runtime"
            if event.epoch is None:
                event.epoch = self._epoch
        if " 0/" in line and (bar := BAR.search(line)) and bar[1] == "0":
            if self._seen_loss:  # a bar that was reset still shows the last epoch's loss
                return [event for event in events if not math.isfinite(event.loss or 0)]
            # And a new one shows what its loss was initialised to.
            self._starts_at_inf = any(event.loss == math.inf for event in events)
            return [event for event in events if event.loss and math.isfinite(event.loss)]
        if self._starts_at_inf and " 1/" in line and not self._seen_loss:
            return [event for event in events if event.loss != math.inf]
        return events

    def place(self, events: list[Event]) -> list[Event]:
        """Those that matter, with their steps."""
        kept = []
        for event in events:
            if event.loss is not None and not self._is_training_loss(event):
                event.loss = None
            if event.loss is None and not (event.signal or event.blank):
                if event.validation_loss is None:
                    continue
                event.loss_scale = None
            if event.in_samples:
                self._count_in_steps(event)
            if event.step is None:
                event.step = self._counter.place(event)
            self._seen_loss |= event.loss is not None
            if event.step is not None and event.signal is None:
                identity = (event.step, repr(event.loss), repr(event.validation_loss))
                if identity == self._last:
                    continue  # a bar's redraw, or another rank's copy
                self._last = identity
            kept.append(event)
        return kept

    def _count_in_steps(self, event: Event) -> None:
        if self._batch_size and event.count is not None and event.total:
            event.count //= self._batch_size
            event.total = math.ceil(event.total / self._batch_size)
        else:
            event.count = event.total = None

    def _is_training_loss(self, event: Event) -> bool:
        name, finite = event.loss_name, math.isfinite(event.loss or 0)
        if event.is_unnamed:
            return not self._seen_named_loss
        if name == "train_runtime":
            # Trainer's closing average matters only where it logged nothing else.
            event.loss_name, event.hides_nan = "loss", True
            return not self._seen_loss
        placed = event.count is not None or event.epoch is not None
        self._seen_named_loss |= placed
        if "+" not in name and meaning(name)[1] != PART:
            self._seen_total_loss |= placed
            return True
        if not placed and "+" not in name and len(self._lone_parts) < 100:
            # A lone "z_loss: 0.0001" is a setting until its value changes.
            placed = repr(self._lone_parts.setdefault(name, event.loss)) != repr(event.loss)
        # A part says little once the total is known.
        return (placed or "+" in name) and not (finite and self._seen_total_loss)
