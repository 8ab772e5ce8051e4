"""What a running sweep tells whoever is watching."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    stage: str
    trials: int = 0
    failures: int = 0
    steps: int = 0
    # A forecast, which changes as the sweep learns more.
    total_steps: int = 0
    seconds_left: float | None = None


OnProgress = Callable[[Progress], None]
