"""Signs, in one run, of a fault that the learning rate may be innocent of."""

import math
from collections.abc import Iterable
from statistics import fmean, median, stdev

import numpy as np

from stabsearch.core.trial import TrialResult
from stabsearch.core.worker_reports import InputUse
from stabsearch.judging.curves import margin_of_error, noise, window_for
from stabsearch.judging.policy import JUDGING
from stabsearch.judging.rewards import ROUNDING

# A gain that is this many times less than a slight one is none.
SOME_GAIN = 3
FLAT_STEPS = 10
# A loss has levelled at this share of its first step-to-step noise.
LEVELLED = 0.1
# A loss has no targets if an ablation leaves this share of its noise.
SELF_MADE = 0.4


def never_had_a_gradient(result: TrialResult) -> bool:
    norms = result.curves.get("grad_norm", [])
    return len(norms) > 1 and all(norm == 0 for norm in norms) and any(result.losses)


def loss_never_moved(result: TrialResult) -> bool:
    """By more than rounding, from one batch to another or through training."""
    losses = result.losses
    return len(losses) >= FLAT_STEPS and is_rounding(max(losses) - min(losses), losses[0])


def loss_has_levelled(result: TrialResult) -> bool:
    """Whether it no longer differs between batches, as it did at first."""
    losses = np.array(result.losses)
    window = window_for(len(losses))
    return noise(losses[-window:]) < LEVELLED * noise(losses[: min(window, FLAT_STEPS)])


def is_rounding(change: float, loss: float) -> bool:
    return abs(change) <= ROUNDING * max(1.0, abs(loss))


def loss_responds(pairs: Iterable[tuple[float, float]]) -> bool | None:
    """From a batch's loss as it is, and with a layer's output scrambled. None with no such pair."""
    responds = None
    for loss, other in pairs:
        if math.isfinite(loss) and math.isfinite(other):
            if not is_rounding(other - loss, loss):
                return True
            responds = False
    return responds


def is_self_made(intact: list[float], ablated_by_layer: Iterable[list[float]]) -> bool:
    """Whether batches' losses stop differing as a layer is ablated. Targets keep them apart."""

    def spread(losses: list[float]) -> float:
        finite = [*filter(math.isfinite, losses)]
        return noise(np.array(finite)) if len(finite) > 3 else math.nan

    return any(spread(each) <= SELF_MADE * spread(intact) for each in ablated_by_layer)


def depth_of(result: TrialResult) -> float:
    """How far below both zero and its start the loss ended, in units of its first size."""
    if not (losses := result.losses):
        return 0.0
    return (min(losses[0], 0.0) - median(losses[-5:])) / max(abs(losses[0]), 1.0)


def ran_away(result: TrialResult) -> bool:
    return depth_of(result) > JUDGING.runaway_factor


def owes_much_to_its_input(result: TrialResult) -> bool:
    return result.input_gain is not None and result.input_gain > slight_gain(result)


def owes_something_to_its_input(result: TrialResult) -> bool:
    return result.input_gain is not None and result.input_gain > slight_gain(result) / SOME_GAIN


def slight_gain(result: TrialResult) -> float:
    """A model whose loss an ablation raises by less than this has learnt next to nothing."""
    final = median(result.losses[-10:])
    return JUDGING.slight_share * max(final, abs(result.losses[0] - final))


def input_use(gains_by_layer: Iterable[list[float]], result: TrialResult) -> InputUse | None:
    """From the rise in each batch's loss as each layer is ablated. None if noise leaves it open."""
    slight = slight_gain(result)
    surely_slight = []
    some = False
    for gains in gains_by_layer:
        if len(gains) > 3:
            gain = fmean(gains)
            error = stdev(gains) / len(gains) ** 0.5
            if gain > max(slight, margin_of_error(error)):
                return "clear"
            some |= gain > max(slight / SOME_GAIN, margin_of_error(error))
            surely_slight.append(gain + 2 * error <= slight)
    if some:
        return "slight"
    return "none" if surely_slight and all(surely_slight) else None
