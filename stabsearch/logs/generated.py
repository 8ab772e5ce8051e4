"""Text that a model wrote, which may say anything, "loss: nan" included."""

import math
import re
from itertools import pairwise

from stabsearch.logs.events import Event

_WRITTEN = r"sample|generated|generation|prompt|completion|decoded|caption|transcript"
# These also label other things, so they must begin the line or be followed by a quotation.
_MAYBE_WRITTEN = (
    r"prediction|hyp|hypothesis|ref|reference|response|text|output|question|answer|assistant|user"
)
_LABEL_END = r"""s?(?: text)?(?: at)?(?: step)?(?: \d+)?['"]?\s*+[:=]\s*+\[?"""
_THREE_WORDS = r"""(?=[a-z])(?:[\w'",.!?]++ ){3}[^|]*"""
_LABELLED = re.compile(
    rf"""\b(?:{_WRITTEN}|{_MAYBE_WRITTEN}){_LABEL_END}(["']).*?\1(?=\s*(?:[,|\]}}]|$))"""
    rf"|(?:\b(?:{_WRITTEN})|^(?:{_MAYBE_WRITTEN})){_LABEL_END}{_THREE_WORDS}"
    rf"|[\[<](?:{_WRITTEN}|{_MAYBE_WRITTEN})s?[\]>]:?\s*+(?!step|iter|epoch){_THREE_WORDS}",
    re.IGNORECASE,
)
_HINT = re.compile(rf"{_WRITTEN}|{_MAYBE_WRITTEN}")  # quicker than the search
_SMALL_WORDS = frozenset(
    re.findall(
        r"\w+",
        "the a an is was are were be will has had he she we you they his her my that this of to "
        "and so then what how if",
    )
)
_OF_TRAINING = re.compile(
    r"\d|step|iter|batch|epoch|train|model|grad|rate|error|exception|warn|detect|check|memory"
    r"|stop|abort|exit|terminat|quit|\b(?:end|run|job|lr)\b"
)
_WORD = re.compile(r"[A-Za-z]+")
_MAX_SHAPES = 100

# The name of a line's loss, and the words before it.
Shape = tuple[str, frozenset[str]]


def is_story(line: str) -> bool:
    """Whether the line is a long sentence with no word of training in it, beside `loss`."""
    lowered = line.lower()
    return len(_SMALL_WORDS.intersection(lowered.split())) >= 4 and not _OF_TRAINING.search(lowered)


def has_labelled_text(line: str) -> bool:
    return bool(_HINT.search(line.lower()) and _LABELLED.search(line))


def without_labelled_text(line: str) -> str:
    """Remove what follows a label such as `sample:` or `[response]`."""
    return _LABELLED.sub("", line)


class UnlabelledText:
    """Drops the finite losses of lines that are no part of the job's own series.

    A job prints one shape of line again and again, with a count that goes on. So a line of a new
    shape, which reads as a sentence or takes the count back, is held until that shape does so too.
    """

    def __init__(self) -> None:
        self._last: Event | None = None
        self._placed = 0
        self._proven: set[Shape] = set()
        self._held: dict[Shape, list[Event]] = {}

    def feed(self, event: Event) -> list[Event]:
        if event.loss is None or event.record is not None or event.signal:
            return [event]
        if not (math.isfinite(event.loss) and self._is_doubtful(event)):
            return self._accept([event])
        shape = _shape(event)
        if shape in self._proven or (self._last and shape == _shape(self._last)):
            return self._accept([event])
        if shape not in self._held and len(self._held) >= _MAX_SHAPES:
            self._held.clear()
        needed = 3 if self._placed >= 2 else 2
        held = [*self._held.get(shape, []), event][-needed:]
        self._held[shape] = held
        if len(held) < needed or not all(self._goes_on(*pair) for pair in pairwise(held)):
            return []
        self._proven.add(shape)
        return self._accept(held)

    def close(self) -> list[Event]:
        """Return what is held, if the log has nothing better."""
        return [] if self._last else [events[-1] for events in self._held.values()]

    def _accept(self, events: list[Event]) -> list[Event]:
        self._last = events[-1]
        if self._last.has_position:
            self._placed += len(events)
            self._held.clear()
        return events

    def _is_doubtful(self, event: Event) -> bool:
        last = self._last
        if last and event.count is not None and event.count < (last.count or 0):
            return (event.epoch or 0) <= (last.epoch or 0)
        return len(_SMALL_WORDS.intersection(event.text.lower().split())) >= 2

    def _goes_on(self, earlier: Event, later: Event) -> bool:
        if not later.has_position:
            return self._placed < 2 and later.text != earlier.text
        return later.position > earlier.position


def _shape(event: Event) -> Shape:
    opening = event.text.partition(event.loss_name.partition("+")[0])[0]
    return event.loss_name, frozenset(_WORD.findall(opening))
