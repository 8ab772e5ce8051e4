"""What the lines above a loss say about it: its step, or that a new stage has begun."""

import re
from collections import Counter, deque

from stabsearch.logs.events import Event

_STEP = re.compile(
    r"(?<![\w/-])(?:(?:global|train|training)[_/])?(?:step|iter|iteration|update|batch(?=\W+\d+/))"
    r"[\s:=#|\[\"']{1,40}(\d[\d,]{0,18})(?![\d.]\d|[\da-z])(?: ?/ ?(\d[\d,]{0,18}))?"
)
_EPOCH = re.compile(r"\bepoch\W{1,3}(\d{1,9})\b")
_ABOUT_OTHER_THINGS = re.compile(
    r"\b(?:sav|resum|load|restor|checkpoint|eval|valid|test"
    r"|warmup|every|until|max|total|decay)"
)
_STAGE = re.compile(
    r"\b(?:stage|phase|fold|run|trial|seed|task)[\W_]{0,3}(?:\d|i{2,3}\b|two\b)|\bfine-?tun"
)
# So many losses under one step, or before the first step, show that steps do not head them.
_MOST_LOSSES = 8


class Headings:
    def __init__(self) -> None:
        # Since the last loss.
        self.lines: deque[str] = deque(maxlen=200)
        self._position: tuple[float, int] = (0, 0)
        self._has_own_steps = False
        self._heading: Event | None = None
        # How often each loss has come under that heading.
        self._losses: Counter[str] = Counter()
        self._gave_up = False

    def apply(self, event: Event) -> None:
        """Complete a loss's event from the lines above it."""
        if event.count is not None:
            self._has_own_steps = True
        elif not (self._has_own_steps or event.hides_nan):
            self._take_step(event)
        if event.has_position:
            goes_back = event.position < self._position
            event.opens_stage = goes_back and any(map(_names_stage, self.lines))
            self._position = event.position
        self.lines.clear()

    def _take_step(self, event: Event) -> None:
        heading = None if self._gave_up else self._last_heading(event.epoch)
        if heading and heading != self._heading:
            self._heading = heading
            self._losses.clear()
        if self._heading is None and self._gave_up:
            return
        self._losses[event.loss_name] += 1
        seen = self._losses[event.loss_name]
        self._gave_up |= seen > _MOST_LOSSES
        if self._heading is None or self._heading.count is None:
            return
        if seen == 1:
            event.count = self._heading.count
            event.total = self._heading.total
            event.epoch = self._heading.epoch
        elif self._gave_up:  # without a step, they would not be judged beside one that has it
            event.count = self._heading.count + seen - 1

    def _last_heading(self, epoch: float | None) -> Event | None:
        for line in map(str.lower, reversed(self.lines)):
            step = _STEP.search(line)
            if step and not _ABOUT_OTHER_THINGS.search(line, 0, step.start()):
                count, total = (int(text.replace(",", "")) for text in step.groups("0"))
                if named := _EPOCH.search(line):
                    epoch = float(named[1])
                return Event(count=count, total=total or None, epoch=epoch)
        return None


def _names_stage(line: str) -> bool:
    """Whether the line announces a stage, and is neither about ZeRO's nor an epoch's heading."""
    lowered = line.lower()
    return bool(_STAGE.search(lowered)) and not re.search(r"zero|epoch|checkpoint|sav", lowered)
