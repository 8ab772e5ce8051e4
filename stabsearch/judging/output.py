"""Notice a model whose output has become the same for every input."""

from stabsearch.core.trial import Outcome
from stabsearch.judging.alarm import Alarm
from stabsearch.judging.policy import JUDGING


class OutputSpread:
    def __init__(self, *, is_trained: bool) -> None:
        """Unless it `is_trained`, a model may begin with a constant output."""
        self._was_alive = is_trained
        self._dead_readings = 0

    @property
    def looks_dead(self) -> bool:
        return self._dead_readings > 0

    def see(self, spread: float) -> Alarm | None:
        """`spread` is the output's variation across the batch, as a share of its size."""
        self._was_alive |= spread > JUDGING.live_spread
        self._dead_readings = self._dead_readings + 1 if spread < JUDGING.dead_spread else 0
        if self._was_alive and self._dead_readings >= JUDGING.dead_readings:
            return Alarm(Outcome.COLLAPSED, "the output became the same for every input")
        return None
