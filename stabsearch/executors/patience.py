"""How long a silence must last to count as a hang."""

from dataclasses import dataclass
from typing import Literal

# Between steps; from a call of the factory to the next step; and while a new worker may be
# downloading and loading.
Wait = Literal["step", "setup", "loading"]

# The least silence that counts. Each grows with what has been seen.
STEP_STALL_SECONDS = 30.0
SETUP_STALL_SECONDS = 60.0
LOADING_STALL_SECONDS = 1800.0
STALL_FACTOR = 20


@dataclass
class Patience:
    """Learns from every worker of a sweep."""

    chosen: float | None
    step: float = 0.0
    setup: float = 0.0
    loading: float = 0.0

    def saw(self, wait: Wait, seconds: float) -> None:
        setattr(self, wait, max(getattr(self, wait), seconds))

    def learn_from(self, other: "Patience") -> None:
        self.saw("step", other.step)
        self.saw("setup", other.setup)
        self.saw("loading", other.loading)

    def limit(self, wait: Wait) -> float:
        if wait == "step":
            first_steps = 0.0 if self.step else 2 * self.loading
            # A loader starts again at each epoch, and a new shape is compiled again.
            repeated = 2 * self.setup
            usual = max(STEP_STALL_SECONDS, STALL_FACTOR * self.step, first_steps, repeated)
            return self.chosen or usual
        if wait == "setup":
            return max(self.chosen or SETUP_STALL_SECONDS, 5 * self.setup, 3 * self.loading)
        if not self.loading:
            return max(LOADING_STALL_SECONDS, self.chosen or 0.0)
        return max(SETUP_STALL_SECONDS, 5 * self.loading, self.chosen or 0.0)
