"""Whether a trained model uses its input at all."""

import math
from statistics import fmean, stdev

from stabsearch.core.experiment import ABLATED_LAYERS, ABLATION_BATCHES
from stabsearch.core.trial import TrialResult
from stabsearch.core.worker_reports import InputUse
from stabsearch.judging.curves import margin_of_error
from stabsearch.judging.signs import slight_gain
from stabsearch.training.data import steps_of
from stabsearch.training.fixed_batches import draw, finite_pairs, losses_of
from stabsearch.training.head import layers_of
from stabsearch.training.stepper import Stepper


def use_of_input(stepper: Stepper, result: TrialResult) -> InputUse | None:
    """None where noise leaves it open.

    A trial ablates the last layer that runs. That may be one expert, so here others are tried too.
    """
    assembly, layers = stepper.assembly, layers_of(stepper.assembly.workload.model)
    size, seed = assembly.spec.settings.cell.batch_size, assembly.spec.seed
    try:
        batches = draw(steps_of(assembly.workload, size, seed + 1), ABLATION_BATCHES)
    except Exception:
        return None
    intact = losses_of(stepper, batches)
    slight = slight_gain(result)
    spaced = layers[:: -math.ceil(len(layers) / ABLATED_LAYERS)] if layers else []
    head, surely_slight, some = [x for x in layers if x is stepper.head.module], [], False
    for layer in dict.fromkeys([*head, *layers[:1], *spaced]):
        pairs = finite_pairs(intact, losses_of(stepper, batches, layer))
        if len(gains := [worse - loss for loss, worse in pairs]) > 3:
            gain, error = fmean(gains), stdev(gains) / len(gains) ** 0.5
            if gain > max(slight, margin_of_error(error)):
                return "clear"
            some |= gain > max(slight / 3, margin_of_error(error))
            surely_slight.append(gain + 2 * error <= slight)
    if some:
        return "slight"
    return "none" if surely_slight and all(surely_slight) else None
