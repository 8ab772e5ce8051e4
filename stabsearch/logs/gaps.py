"""Cells that hold no number. Between readings they are filler, and at a log's end they are NaN."""

from dataclasses import dataclass

from stabsearch.core.trial import Outcome
from stabsearch.judging.alarm import Alarm
from stabsearch.logs.events import Event
from stabsearch.logs.records import MISSING


@dataclass
class _Column:
    values: int = 0
    longest_gap: int = 0
    missing: int = 0
    since: int | None = None

    def see(self, step: int | None, *, is_missing: bool) -> None:
        if is_missing:
            self.since = self.since if self.missing else step
            self.missing += 1
        else:
            self.values += 1
            self.longest_gap = max(self.longest_gap, self.missing)
            self.missing = 0

    def has_ended(self, least: int) -> bool:
        return self.values > 0 and self.missing >= max(least, 2 * self.longest_gap + 1)


class Gaps:
    def __init__(self) -> None:
        self._loss = _Column()
        self._validation = _Column()
        self._last_loss = Event()
        # Rows that hold other metrics, as after a test, are no sign that the loss is missing.
        self._rows_are_alike = True

    def see(self, event: Event, step: int | None) -> None:
        if event.blank:
            self._loss.see(step, is_missing=True)
            self._rows_are_alike &= _filled(event) <= _filled(self._last_loss)
        elif event.loss is not None:
            self._loss.see(step, is_missing=False)
            self._last_loss = event
            self._rows_are_alike = True
        if event.validation_is_nan or event.validation_loss is not None:
            self._validation.see(step, is_missing=event.validation_is_nan)

    def finish(self) -> Alarm | None:
        if self._loss.has_ended(2 if self._rows_are_alike else 3):
            detail = "the loss is empty from here on, which is how many writers save NaN"
            return Alarm(Outcome.NONFINITE, detail, self._loss.since)
        # One reading may be a job's only evaluation, at its start.
        is_sure = self._validation.values > 1 or not self._is_table
        if self._validation_has_ended and is_sure and not self._validation.longest_gap:
            detail = "the validation loss stopped being finite"
            return Alarm(Outcome.NONFINITE, detail, self._validation.since)
        return None

    def warnings(self) -> list[str]:
        found = []
        if self._loss.missing == 1 and self._loss.has_ended(1) and self._rows_are_alike:
            found.append("the last row's loss is empty: it was NaN, or the row was cut off")
        if self._validation_has_ended:
            found.append("the validation loss ends in NaN: it broke, or evaluations became rarer")
        elif self._validation.missing and not self._validation.values and not self._is_table:
            found.append("a validation loss was not finite")
        return found

    @property
    def _is_table(self) -> bool:
        return self._last_loss.record is not None

    @property
    def _validation_has_ended(self) -> bool:
        return self._validation.values > 0 and self._validation.has_ended(1)


def _filled(event: Event) -> set[str]:
    return {name for name, cell in (event.record or {}).items() if cell not in MISSING}
