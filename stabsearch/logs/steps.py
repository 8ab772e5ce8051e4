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

    def place(self, event: Event) -> int | None:
        count = event.count
        if count is None or event.hides_nan:
            return count  # Trainer's count never starts again
        if event.loss is None and not event.blank:
            # A message may quote either count. An evaluation's own batches are not steps.
            if event.signal is None:
                return None
            return count if count >= self._offset + self._highest else self._offset + count
        epoch = None if event.epoch is None else int(event.epoch)
        if self._lowest is None:
            self._lowest = self._highest = count
        elif epoch is not None and self._epoch is not None:
            if epoch < self._epoch:
                return self._earlier_offset + count
            repeats = count == self._highest and count in (event.total, self._lowest)
            if epoch > self._epoch and (self._restarts or count < self._highest or repeats):
                self._restart(count, epoch - self._epoch)
        elif self._looks_restarted(count):
            self._restart(count, 1)
        if count > self._highest:
            self._stride, self._highest = count - self._highest, count
        self._lowest = min(self._lowest, count)
        self._epoch, self._total = epoch, event.total
        return self._offset + count

    def _looks_restarted(self, count: int) -> bool:
        if count >= self._highest or count > (self._lowest or 0) + 2 * self._stride:
            return False
        near_end = self._total is not None and self._highest + 2 * self._stride >= self._total
        return near_end or self._highest - count > _LAG * self._stride

    def _restart(self, count: int, epochs: int) -> None:
        length = self._total or self._highest + (self._stride if self._lowest == 0 else 0)
        self._earlier_offset = self._offset
        self._offset += max(length, self._highest) * epochs
        self._highest, self._restarts = count, True
