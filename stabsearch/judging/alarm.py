"""What a run is stopped with, and the levels at which a loss has blown up."""

from dataclasses import dataclass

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
    """Return the level of a blow-up. A loss may be near 0, so its size counts as at least 1."""
    return loss + JUDGING.blow_up_factor * max(abs(loss), 1.0)


def wrecked_over(loss: float) -> float:
    """Return the level above the usual loss that is a collapse, where no run learns."""
    return loss + max(JUDGING.wrecked_share * abs(loss), 1.0)


def collapsed_scale(scale: float) -> Alarm | None:
    if scale < JUDGING.min_loss_scale:
        detail = "the loss scale collapsed: every update overflows"
        return Alarm(Outcome.DIVERGED, detail, loss_scale_collapsed=True)
    return None
