"""One count of steps from counters that start again each epoch."""

import math

from stabsearch.logs.events import Event

# How many printed lines one rank may lag behind another before it looks like a new epoch.
_LAG = 8
# A counter that stands still for so many losses, while the other goes on, counts something else.
_STALL = 32


class TwoCounters:
    """Takes the counter that is named as the optimizer's, unless it shows itself not to be."""

    def __init__(self) -> None:
        self._last = (0, 0)
        self._stalled = 0
        self._takes_other = False

    def choose(self, event: Event) -> None:
        count = event.count or 0
        other = event.other_count or 0
        last, last_other = self._last
        if event.loss is not None and other > last_other:
            self._stalled = self._stalled + 1 if count == last else 0
            cycles = count < last <= other - 1  # as a position within an accumulation does
            self._takes_other |= cycles or self._stalled >= _STALL
        if event.loss is not None:
            self._last = count, other
        if self._takes_other:
            event.count = other
            event.total = None


class StepCounter:
    def __init__(self) -> None:
        self._offset = 0
        self._earlier_offset = 0
        self._epoch: int | None = None
        self._total: int | None = None
        self._lowest: int | None = None
        self._highest = 0
        self._stride = 1
        self._restarts = False
        self._first_epoch: int | None = None
        self._latest = 0.0
        self._first_loss: float | None = None
        self._has_ranks = False

    def place(self, event: Event) -> int | None:
        count = event.count
        if count is None or event.hides_nan:
            self._note_restart(event)
            return count  # Trainer's count runs on across epochs
        if event.loss is None and not event.blank:
            # A message may quote either count. An evaluation's own batches are not steps.
            if event.signal is None:
                return None
            return count if count >= self._offset + self._highest else self._offset + count
        epoch = None if event.epoch is None else int(event.epoch)
        if self._lowest is None:
            self._lowest = count
            self._highest = count
            self._first_epoch = epoch
            self._first_loss = event.loss
        elif event.opens_stage and epoch is not None:
            self._go_back(event, count, epoch)
        elif epoch is not None and self._epoch is not None:
            lags = count > self._highest if self._restarts else not self._has_fallen(count)
            if epoch == self._epoch - 1 and lags:
                return self._earlier_offset + count
            if epoch < self._epoch or (epoch == self._epoch and self._has_fallen(count)):
                self._go_back(event, count, epoch)
            repeats = count == self._highest and count in (event.total, self._lowest)
            if epoch > self._epoch and (self._restarts or count < self._highest or repeats):
                self._restart(count, epoch - self._epoch)
        elif event.opens_stage or self._looks_restarted(count) or self._follows_short_run(event):
            self._restart(count, 1)
            event.restarts = True
        elif self._has_fallen(count):
            self._go_back(event, count, None)
        elif count <= self._highest:
            self._has_ranks = True
        if count > self._highest:
            self._stride = count - self._highest
            self._highest = count
        self._lowest = min(self._lowest, count)
        self._epoch = epoch
        self._total = event.total
        return self._offset + count

    def _note_restart(self, event: Event) -> None:
        """Mark where a count that is not ours to carry on goes back, or else the epoch."""
        at = event.epoch if event.count is None else event.count
        if event.loss is None or at is None:
            return
        lag = min(0.5, self._latest / 2) if event.count is None else 0
        event.restarts = at < self._latest - lag
        self._latest = at

    def _has_fallen(self, count: int) -> bool:
        return self._highest - count > _LAG * self._stride

    def _go_back(self, event: Event, count: int, epoch: int | None) -> None:
        """A job that began again, or resumed from an earlier checkpoint."""
        first = self._first_epoch
        if first is not None and epoch is not None and (self._epoch or 0) > first:
            self._offset = self._offset * max(0, epoch - first) // ((self._epoch or 0) - first)
        self._earlier_offset = self._offset
        self._highest = count
        event.restarts = True

    def _looks_restarted(self, count: int) -> bool:
        if count >= self._highest or count > (self._lowest or 0) + 2 * self._stride:
            return False
        near_end = self._total is not None and self._highest + 2 * self._stride >= self._total
        return near_end or self._has_fallen(count)

    def _follows_short_run(self, event: Event) -> bool:
        """Whether a new run begins. A rank that lags goes back too, but to about the first loss."""
        if self._has_ranks or event.count != self._lowest or not (event.loss and self._first_loss):
            return False
        is_back = self._highest - (event.count or 0) >= 2 * self._stride
        return is_back and not math.isclose(event.loss, self._first_loss, rel_tol=0.25)

    def _restart(self, count: int, epochs: int) -> None:
        length = self._total or self._highest + (self._stride if self._lowest == 0 else 0)
        self._earlier_offset = self._offset
        self._offset += max(length, self._highest) * epochs
        self._highest = count
        self._restarts = True
