"""The rules that judge one run as it goes. Plain numbers in, an alarm out."""

from collections import deque
from dataclasses import dataclass
from statistics import median

from stabsearch.core.trial import Outcome
from stabsearch.judging.policy import JUDGING


@dataclass(frozen=True)
class Alarm:
    outcome: Outcome
    detail: str
    # The first bad step, where it is known. A divergence is recognised some steps after it.
    step: int | None = None
    loss_scale_collapsed: bool = False


def ceiling_over(loss: float) -> float:
    # A loss may start near zero or below it, so its scale is never taken as less than 1.
    return loss + JUDGING.blow_up_factor * max(abs(loss), 1.0)


def wrecked_over(loss: float) -> float:
    """Where no run learns, one that ends this far above the usual loss has collapsed."""
    return loss + max(JUDGING.wrecked_share * abs(loss), 1.0)


def collapsed_scale(scale: float) -> Alarm | None:
    if scale < JUDGING.min_loss_scale:
        detail = "the loss scale collapsed: every update overflows"
        return Alarm(Outcome.DIVERGED, detail, loss_scale_collapsed=True)
    return None


class RunMonitor:
    """Watches for failures that stay finite, in constant memory."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._recent: deque[float] = deque(maxlen=JUDGING.patience)
        self._blown_steps = 0
        self._was_alive = False
        self._dead_readings = 0

    def see_loss(self, loss: float) -> Alarm | None:
        if self._first is None:
            self._first = loss
        self._recent.append(loss)
        self._blown_steps = self._blown_steps + 1 if loss > ceiling_over(self._first) else 0
        if self._blown_steps < 3:
            return None
        recent = list(self._recent)
        if min(recent[-3:]) > JUDGING.beyond_return * max(abs(self._first), 1.0):
            return self._blow_up()
        if self._blown_steps >= JUDGING.patience:
            earlier, later = recent[: JUDGING.patience // 2], recent[JUDGING.patience // 2 :]
            if median(later) > JUDGING.recovery_ratio * median(earlier):
                return self._blow_up()
        return None

    @property
    def looks_dead(self) -> bool:
        return self._dead_readings > 0

    def see_output_spread(self, spread: float) -> Alarm | None:
        """`spread` is the output's variation across the batch, as a share of its size."""
        self._was_alive |= spread > JUDGING.live_spread
        self._dead_readings = self._dead_readings + 1 if spread < JUDGING.dead_spread else 0
        if self._was_alive and self._dead_readings >= JUDGING.dead_readings:
            return Alarm(Outcome.COLLAPSED, "the output became the same for every input")
        return None

    def finish(self) -> Alarm | None:
        """A run that ends blown up has not shown that it recovers."""
        if self._first is not None and median(list(self._recent)[-5:]) > ceiling_over(self._first):
            return self._blow_up()
        return None

    def _blow_up(self) -> Alarm:
        first, last = self._first, self._recent[-1]
        return Alarm(Outcome.DIVERGED, f"the loss rose from {first:.3g} to {last:.3g}")
