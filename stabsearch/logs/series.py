"""One run's events as a series: the training loss picked out, and each reading given its step."""

import math
from collections import Counter

from stabsearch.logs.events import Event
from stabsearch.logs.fields import PART, meaning
from stabsearch.logs.generated import UnlabelledText
from stabsearch.logs.labels import is_of_another_stage
from stabsearch.logs.order import OldestFirst
from stabsearch.logs.steps import StepCounter, TwoCounters

_MAX_LONE_PARTS = 100


class Series:
    """Picks out one run's training loss, and gives each reading its step.

    `batch_size` and `finished` are as for `LogStream`. With `is_exact`, no line is doubted.
    """

    def __init__(self, batch_size: int | None, *, finished: bool, is_exact: bool) -> None:
        self._batch_size = batch_size
        self._order = OldestFirst() if finished else None
        self._text = None if is_exact else UnlabelledText()
        self._two_counters = TwoCounters()
        self._counter = StepCounter()
        self._seen_named_loss = False
        self._last_loss: Event | None = None
        self._last_total: Event | None = None
        self._last_reading: tuple[object, ...] = ()
        self._lone_parts: dict[str, float | None] = {}
        # How often each part has come since the last total, at a far earlier step.
        self._early_parts: Counter[str] = Counter()

    def feed(self, events: list[Event]) -> list[Event]:
        """Return the events that matter, with their steps."""
        return self._read(self._order.feed(events) if self._order else events)

    def close(self) -> list[Event]:
        events = self._read(self._order.close()) if self._order else []
        return events + list(filter(self._place, self._text.close() if self._text else []))

    def _read(self, events: list[Event]) -> list[Event]:
        if self._text:
            events = [each for event in events for each in self._text.feed(event)]
        return list(filter(self._place, events))

    def _place(self, event: Event) -> bool:
        """Give the event its step, and say whether it matters."""
        if event.loss is not None and not self._is_training_loss(event):
            event.loss = None
        if event.loss is None and not (event.signal or event.blank):
            if event.validation_loss is None:
                return False
            event.loss_scale = None
        if event.in_samples:
            self._count_in_steps(event)
        if event.other_count is not None:
            self._two_counters.choose(event)
        if event.loss is not None:
            last = self._last_loss
            self._last_loss = event
            if last and (event.count or 0) < (last.count or 0):
                event.opens_stage |= is_of_another_stage(event, last)
        if event.step is None:
            event.step = self._counter.place(event)
        if event.step is None or event.signal:
            return True
        # A bar's redraw, or another rank's copy, says nothing new.
        last_reading = self._last_reading
        self._last_reading = (event.step, _alike(event.loss), _alike(event.validation_loss))
        return self._last_reading != last_reading

    def _count_in_steps(self, event: Event) -> None:
        if self._batch_size and event.count is not None and event.total:
            event.count //= self._batch_size
            event.total = math.ceil(event.total / self._batch_size)
        else:
            event.count = event.total = None

    def _is_training_loss(self, event: Event) -> bool:
        name = event.loss_name
        if event.is_unnamed:
            return not self._seen_named_loss
        if name == "train_runtime":
            # Trainer's closing average matters only where it logged nothing else.
            event.loss_name = "loss"
            event.hides_nan = True
            return self._last_loss is None
        is_placed = event.has_position
        self._seen_named_loss |= is_placed
        is_lone = "+" not in name
        if is_lone and meaning(name)[1] != PART:
            if is_placed:
                self._last_total = event
                self._early_parts.clear()
            return True
        if is_lone and not is_placed and not self._has_changed(event):
            return False
        return not (math.isfinite(event.loss or 0) and self._has_total(event))

    def _has_changed(self, part: Event) -> bool:
        """Whether the part differs from its first value. Until then it may be a setting."""
        if len(self._lone_parts) >= _MAX_LONE_PARTS:
            return False
        first = self._lone_parts.setdefault(part.loss_name, part.loss)
        return _alike(first) != _alike(part.loss)

    def _has_total(self, part: Event) -> bool:
        """Whether the log has a total loss beside this part. A later stage may have none."""
        total = self._last_total
        if total and part.record is None and 2 * (part.count or math.inf) < (total.count or 0):
            self._early_parts[part.loss_name] += 1
            if self._early_parts[part.loss_name] > 2:
                self._last_total = None
        return self._last_total is not None


def _alike(loss: float | None) -> float | str | None:
    """Return a value that equals itself, as NaN does not."""
    return loss if loss == loss else "nan"
