"""Numbers as logs print them, with a comma for thousands or for the decimal point."""

import math
import re
from typing import Any

_NOT_FINITE = {
    **dict.fromkeys(("nan.0", "nan(ind)", "1.#qnan"), math.nan),
    **dict.fromkeys(("inf.0", "1.#inf", "∞"), math.inf),
}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_DECIMAL = re.compile(r"[-+]?(?:\d{1,3}(?:[. \xa0\u202f]\d{3})+|\d+),\d+(?:[eE][-+]?\d+)?")


def to_number(value: Any) -> float | None:
    if type(value) is float:
        return value
    if value == "" or type(value) not in (str, int):
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except ValueError:  # Lightning's bar prints nan.0, and a spreadsheet #NUM!
        text = str(value).strip().lower().lstrip("-")
        return math.nan if text[:1] + text[-1:] == "#!" else _NOT_FINITE.get(text)


class Numerals:
    """One log's habit. "2,195" may be either, and is read as the log's other losses show."""

    def __init__(self) -> None:
        self._comma_is_decimal: bool | None = None
        # The first loss that had to be guessed at, while the guess stands.
        self.guessed: str | None = None
        # Set when it falls, and cleared by whoever corrects the earlier losses.
        self.has_guessed_wrong = False

    def read(self, text: str, *, is_loss: bool) -> float | None:
        if "," not in text:
            if is_loss and self._comma_is_decimal is None and ("." in text or _is_hundreds(text)):
                self._learn(is_decimal=False)
            return to_number(text)
        if _EITHER.fullmatch(text):
            if is_loss and self._comma_is_decimal is None:
                self.guessed = self.guessed or text
            is_decimal = self._comma_is_decimal is not False
        elif _THOUSANDS.fullmatch(text):
            is_decimal = False
            self._learn(is_decimal=False)
        elif _DECIMAL.fullmatch(text):
            is_decimal = True
            self._learn(is_decimal=True)
        else:
            return None
        if is_decimal:
            return float(re.sub(r"[.\s]", "", text).replace(",", "."))
        return float(text.replace(",", ""))

    def _learn(self, *, is_decimal: bool) -> None:
        if self._comma_is_decimal is not None:
            return
        self.has_guessed_wrong = self.guessed is not None and not is_decimal
        self._comma_is_decimal = is_decimal
        self.guessed = None


def _is_hundreds(text: str) -> bool:
    return len(text) == 3 and text.isdigit()
