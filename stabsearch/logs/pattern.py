"""The user's own regular expression, for a form of log that is not known."""

import math
import re
from collections.abc import Mapping

from stabsearch.core.errors import StabsearchError
from stabsearch.logs.events import Event
from stabsearch.logs.fields import to_event
from stabsearch.logs.numerals import Numerals, to_number

EXAMPLE = r"'it (?P<step>\d+) L=(?P<loss>\S+)'"
_GROUPS = ("loss", "step", "lr", "grad_norm", "val_loss")
_NOT_FINITE = re.compile(r"-?\b(?:(?P<nan>nan)|inf|infinity)\b(?:\.0)?", re.IGNORECASE)
# Digits that take the place of those words, for a pattern such as [\d.]+ that allows no letters.
_NAN, _INF = "7.0707", "8.0808"


class UserPattern:
    def __init__(self, pattern: str, numerals: Numerals) -> None:
        self._numerals = numerals
        try:
            self._regex = re.compile(pattern)
        except re.error as error:
            raise StabsearchError(
                f"The pattern is not a regular expression: {error}. Write it as in {EXAMPLE}."
            ) from None
        names = set(self._regex.groupindex)
        if "loss" not in names or not names <= set(_GROUPS):
            raise StabsearchError(
                "The pattern needs a group named loss, and may have step, lr, grad_norm and "
                f"val_loss, as in {EXAMPLE}. It has: {', '.join(sorted(names)) or 'none'}."
            )

    def read(self, line: str) -> list[Event]:
        events = self._events(line, {})
        if events or not _NOT_FINITE.search(line):
            return events
        # Or else the very line that matters would go by.
        in_digits = _NOT_FINITE.sub(lambda word: _NAN if word["nan"] else _INF, line)
        events = self._events(in_digits, {_NAN: math.nan, _INF: math.inf})
        return [event for event in events if not math.isfinite(event.loss or 0)]

    def _events(self, line: str, stand_ins: Mapping[str, float]) -> list[Event]:
        events = []
        for match in self._regex.finditer(line):
            texts = match.groupdict().items()
            values = {name: self._number(name, text, stand_ins) for name, text in texts if text}
            events.append(to_event((k, v) for k, v in values.items() if v is not None))
        return events

    def _number(self, name: str, text: str, stand_ins: Mapping[str, float]) -> float | None:
        text = text.strip(" '\",;|)]}")
        if text in stand_ins:
            return stand_ins[text]
        if name == "step":
            return to_number(text.replace(",", ""))
        return self._numerals.read(text, is_loss=name == "loss")
