"""The parts that a report is made of, besides its plots."""

from dataclasses import dataclass, field
from typing import Literal

Tone = Literal["good", "bad", "unsure", "warning", "plain"]


@dataclass(frozen=True)
class Answer:
    """One thing that a report says: a label, a headline, and the sentences behind it."""

    title: str
    subject: str
    tone: Tone
    lines: list[str] = field(default_factory=list)
    # Text to copy as it is.
    code: str | None = None


@dataclass(frozen=True)
class Opening:
    """The few lines with which the terminal, the file and the page all begin."""

    rows: list[Answer]


@dataclass(frozen=True)
class Table:
    heads: list[str]
    rows: list[list[str]]
    caption: str = ""
    # A long table is folded away, under these words.
    fold: str = ""
    # Whether each row is a trial, which its first cell numbers.
    of_trials: bool = False
