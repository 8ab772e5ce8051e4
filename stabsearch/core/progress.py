"""What a running sweep tells whoever is watching."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Progress:
    stage: str
    trials: int
    failures: int
    steps: int
    # A forecast, which changes as the sweep learns more.
    total_steps: int
    seconds_left: float | None
    # The failures that were stopped early. The rest collapsed, which only comparing runs shows.
    pruned: int


OnProgress = Callable[[Progress], None]
