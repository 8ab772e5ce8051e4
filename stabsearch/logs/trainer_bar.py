"""Steps for Hugging Face's Trainer, whose records have none, from its progress bar.

To print a record it wipes the bar, and then redraws it at the record's step. The bar goes to
standard error and the record to standard output, which a buffer may hold back for minutes.
"""

import re
from collections import deque

from stabsearch.logs.events import Event

_PLAIN_BAR = re.compile(r"\s*\d+%\|[^|]*\| *(\d{1,15})/(\d{1,15}) \[")

Position = tuple[int, int]


class TrainerBar:
    def __init__(self) -> None:
        self._bar: Position | None = None
        self._wiped = False
        self._in_use = False
        self._unbuffered = False
        self._evaluating = False
        self._held: list[Event] = []
        # Redraws whose records have not come yet.
        self._owed: deque[Position] = deque(maxlen=4096)

    def see_blank(self, line: str) -> None:
        self._wiped = self._bar is not None and len(line) > 20

    def see_line(self, line: str) -> list[Event]:
        """Follow the bar, and return the records that were waiting for this line."""
        if not (found := _PLAIN_BAR.match(line)):
            return []
        position = (int(found[1]), int(found[2]))
        wiped = self._wiped
        self._wiped = False
        if self._bar and self._bar[0] < self._bar[1] != position[1]:
            self._evaluating |= position[0] == 0
            return []  # an evaluation's bar, inside the training's
        self._bar = position
        evaluating = self._evaluating
        self._evaluating = False
        # The bar is redrawn for an evaluation's record too, which needs no step.
        if wiped and not (self._unbuffered or evaluating):
            self._owed.append(position)
        return self.release()

    def place(self, events: list[Event]) -> list[Event]:
        """Return the events that are ready. Trainer's own may have to wait for the redraw."""
        ready = self.release()
        first = events[0]
        bar = self._bar
        if first.validation_loss is not None and not self._owed:
            self._wiped = False
        if not (bar and first.hides_nan and first.count is None):
            return ready + events
        if self._owed:
            return ready + self._at(self._owed.popleft(), events)
        if self._wiped:
            self._held = events
            self._unbuffered = True
            return ready
        # A finished bar that was never redrawn for a record is something else's.
        return ready + (self._at(bar, events) if self._in_use or bar[0] < bar[1] else events)

    def release(self) -> list[Event]:
        held = self._held
        self._held = []
        return self._at(self._bar, held) if held and self._bar else held

    def _at(self, position: Position, events: list[Event]) -> list[Event]:
        self._in_use = True
        for event in events:
            event.count, event.total = position
        return events
