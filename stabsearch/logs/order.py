"""A table that was saved with its newest row first."""

from itertools import pairwise

from stabsearch.core.errors import StabsearchError
from stabsearch.logs.events import Event

MAX_ROWS = 300_000
_TELLING_ROWS = 4


class OldestFirst:
    """Holds a table's first rows back until their order is known, and all if they descend."""

    def __init__(self) -> None:
        self._held: list[Event] = []
        self._positions: list[tuple[float, int]] = []
        self._ascends = False

    def feed(self, events: list[Event]) -> list[Event]:
        if self._ascends:
            return events
        self._held += events
        for event in events:
            if event.loss is not None or event.blank:
                self._see_row(event)
        self._ascends |= any(b > a for a, b in pairwise(self._positions))
        if len(self._held) > MAX_ROWS and len(self._positions) == _TELLING_ROWS:
            raise StabsearchError(
                f"This table has its newest row first, and over {MAX_ROWS:,} rows. Sort it by step."
            )
        return self.close() if self._ascends or not self._positions else []

    def _see_row(self, event: Event) -> None:
        if event.record is None:
            self._ascends |= not self._positions  # text is written as it happens
        elif len(self._positions) < _TELLING_ROWS:
            self._ascends |= not event.has_position
            if event.position not in self._positions:
                self._positions.append(event.position)

    def close(self) -> list[Event]:
        held = self._held
        self._held = []
        return held if self._ascends or len(self._positions) < 3 else held[::-1]
