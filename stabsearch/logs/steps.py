"""One count of steps from counters that start again each epoch."""

from stabsearch.logs.events import Event

# How many printed lines one rank may lag behind another before it looks like a new epoch.
_LAG = 8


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

    def place(self, event: Event) -> int | None:
        count = event.count
        if count is None or event.hides_nan:
            if (
                event.loss is not None
                and (at := event.epoch if count is None else count) is not None
            ):
                event.restarts, self._latest = at < self._latest - (count is None) * 0.5, at
            return count  # Trainer's count runs on across epochs
        if event.loss is None and not event.blank:
            # A message may quote either count. An evaluation's own batches are not steps.
            if event.signal is None:
                return None
            return count if count >= self._offset + self._highest else self._offset + count
        epoch = None if event.epoch is None else int(event.epoch)
        if self._lowest is None:
            self._lowest, self._highest, self._first_epoch = count, count, epoch
        elif epoch is not None and self._epoch is not None:
            lags = count > self._highest if self._restarts else not self._has_fallen(count)
            if epoch == self._epoch - 1 and lags:
                return self._earlier_offset + count
            if epoch < self._epoch or (epoch == self._epoch and self._has_fallen(count)):
                self._go_back(event, count, epoch)
            repeats = count == self._highest and count in (event.total, self._lowest)
            if epoch > self._epoch and (self._restarts or count < self._highest or repeats):
                self._restart(count, epoch - self._epoch)
        elif self._looks_restarted(count):
            self._restart(count, 1)
            event.restarts = True
        elif self._has_fallen(count):
            self._go_back(event, count, None)
        if count > self._highest:
            self._stride, self._highest = count - self._highest, count
        self._lowest = min(self._lowest, count)
        self._epoch, self._total = epoch, event.total
        return self._offset + count

    def _has_fallen(self, count: int) -> bool:
        return self._highest - count > _LAG * self._stride

    def _go_back(self, event: Event, count: int, epoch: int | None) -> None:
        """A job that began again, or resumed from an earlier checkpoint."""
        first = self._first_epoch
        if first is not None and epoch is not None and (self._epoch or 0) > first:
            self._offset = self._offset * max(0, epoch - first) // ((self._epoch or 0) - first)
        self._earlier_offset, self._highest, event.restarts = self._offset, count, True

    def _looks_restarted(self, count: int) -> bool:
        if count >= self._highest or count > (self._lowest or 0) + 2 * self._stride:
            return False
        near_end = self._total is not None and self._highest + 2 * self._stride >= self._total
        return near_end or self._has_fallen(count)

    def _restart(self, count: int, epochs: int) -> None:
        length = self._total or self._highest + (self._stride if self._lowest == 0 else 0)
        self._earlier_offset = self._offset
        self._offset += max(length, self._highest) * epochs
        self._highest, self._restarts = count, True
