"""Signs, in one run, of a fault that the learning rate may be innocent of."""

from collections.abc import Iterable
from statistics import fmean, median, stdev

from stabsearch.core.trial import TrialResult
from stabsearch.core.worker_reports import InputUse
from stabsearch.judging.curves import margin_of_error
from stabsearch.judging.policy import JUDGING

# A gain that is this many times less than a slight one is none.
SOME_GAIN = 3


def never_had_a_gradient(result: TrialResult) -> bool:
    norms = result.curves.get("grad_norm", [])
    return len(norms) > 1 and all(norm == 0 for norm in norms) and any(result.losses)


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
    surely_slight, some = [], False
    for gains in gains_by_layer:
        if len(gains) > 3:
            gain, error = fmean(gains), stdev(gains) / len(gains) ** 0.5
            if gain > max(slight, margin_of_error(error)):
                return "clear"
            some |= gain > max(slight / SOME_GAIN, margin_of_error(error))
            surely_slight.append(gain + 2 * error <= slight)
    if some:
        return "slight"
    return "none" if surely_slight and all(surely_slight) else None
