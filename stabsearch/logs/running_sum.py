"""A "loss" that is the sum of an epoch's losses so far, turned back into each step's."""

import re

_NAMED = re.compile(r"run|sum|cum|epoch", re.IGNORECASE)


def is_named_as_a_sum(name: str) -> bool:
    return bool(_NAMED.search(name))


class RunningSum:
    """Recognises a running sum at its start, where it grows in proportion to the steps."""

    def __init__(self, name: str) -> None:
        self._named = is_named_as_a_sum(name)
        self._last: tuple[int, float] | None = None
        self._rate = 0.0
        self._peak = 0.0
        self._readings = 0
        # The step before the first that the sum holds.
        self._origin = 0
        self._only_grows = True
        self._ruled_out = False
        self.found = False

    def read(self, step: int, count: int, value: float) -> float | None:
        """The loss of a step, or None where it cannot be known. `count` is the step as printed."""
        if self._ruled_out:
            return value
        last = self._last
        self._last = (step, value)
        self._readings += 1
        self._peak = max(self._peak, value)
        if last is None:
            self._rate = value / max(count, 1)
            self._origin = step - max(count, 1)
            return value
        gap = max(step - last[0], 1)
        rate = (value - last[1]) / gap
        if not self.found:
            slowest = self._rate / (10 if self._named else 2)
            self._ruled_out = not slowest < rate < 2.5 * self._rate
            self.found = not self._ruled_out and self._readings >= (3 if self._named else 4)
            return rate if self.found else value
        if value < last[1] / 2:  # a new epoch's
            self._origin = step - min(max(count, 1), gap)
            self._peak = value
            return None
        if rate < 0 and not (self._named and value > 0.7 * self._peak):
            self._ruled_out = True  # an average that had started from 0
            self.found = False
            return value
        # One that falls now and then is the steps so far times a mean.
        self._only_grows &= rate >= 0
        return rate if self._only_grows else value / (step - self._origin)
