"""Say where a job that learns nothing is broken.

Training is a loop. The input gives features, those give a loss, the loss gives a gradient, and an
update moves the weights. A replay measures each link, and the broken one names the fault.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from stabsearch.core.trial import TrialResult
from stabsearch.core.worker_reports import LayerSpread
from stabsearch.judging.signs import loss_has_levelled

# Weights are still if their root mean square change is no more than this.
STILL = 1e-9
# Features are alike when their spread over a batch, as a share of their size, is under this.
ALIKE = 1e-4
# They have narrowed at this share of their first spread.
NARROWED = 0.2
SUSPECTS = (
    "inputs that do not match their targets or are scaled to nothing, a loss or a reshape over the "
    "wrong dimension, or a layer that passes nothing on"
)


@dataclass(frozen=True)
class Fault:
    finding: str
    advice: str
    where: str | None = None
    cause: str = "not_learning"


def loss_cannot_move(result: TrialResult) -> Fault | None:
    if not (result.replay and result.replay.loss_responds is False):
        return None
    return Fault(
        f"The loss cannot move: it is the same, about {result.losses[-1]:.3g}, whatever the model "
        "outputs. It did not change when each layer's output was replaced by noise.",
        "Look at how the loss is computed: for a softmax over one class or the wrong dimension, an "
        "output that is compared with itself, or a mask, weight or clamp that removes every term.",
        "the loss",
    )


def weights_are_still(result: TrialResult) -> Fault | None:
    if result.movement is None or result.movement > STILL:
        return None
    if result.replay and result.replay.last_rate == 0:
        return Fault(
            f"The schedule gives a learning rate of 0: in {result.steps:,} steps no weight moved.",
            "Look for a schedule that is already past its end, as one from a checkpoint may be.",
            "the scheduler",
            "bad_schedule",
        )
    return Fault(
        f"The weights do not move: they get a gradient, and {result.steps:,} steps left them where "
        "they began.",
        "Look for an update that is skipped or undone, or for gradients that are scaled to nothing "
        "before it.",
    )


def features_collapse(result: TrialResult) -> Fault | None:
    """Find the layer from which training has made all samples look alike."""
    if not result.replay:
        return None
    spreads = result.replay.spreads
    layer = _first_of_the_last(spreads, _is_alike)
    # A model that only guesses has a constant output too, but its loss still differs by batch.
    if layer is None and result.replay.loss_is_self_made and loss_has_levelled(result):
        layer = _first_of_the_last(spreads, lambda each: each.after < NARROWED * each.before)
    if layer is None or layer.before < ALIKE:
        return None
    return Fault(
        f"The features collapse: after {result.steps:,} steps, layer {layer.layer} gives nearly "
        f"the same output for every sample. Its spread over a batch fell from {layer.before:.2g} "
        f"to {layer.after:.2g} of its size.",
        "If the loss compares the model's outputs with each other, a constant satisfies it: look "
        "for a missing stop-gradient, predictor, negatives or variance term. Otherwise look for "
        "units that die, or a weight decay or penalty that outweighs the loss.",
        layer.layer,
    )


def ignores_input(result: TrialResult, loss: float) -> Fault:
    finding = (
        f"After {result.steps:,} steps the model ignores its input: the loss, {loss:.3g} at best, "
        "does not rise when samples are given each other's activations."
    )
    layer = _first_of_the_last(result.replay.spreads if result.replay else [], _is_alike)
    if layer is None:
        return Fault(finding, f"Look for {SUSPECTS}.")
    return Fault(
        f"{finding} From the first step, every sample looks the same at layer {layer.layer}.",
        "Look at that layer and at what it is given: for inputs that are constant or scaled to "
        "nothing, a norm over one feature, or a dropout or mask that removes everything.",
        layer.layer,
    )


def _is_alike(spread: LayerSpread) -> bool:
    return spread.after < ALIKE


def _first_of_the_last(
    spreads: list[LayerSpread], holds: Callable[[LayerSpread], bool]
) -> LayerSpread | None:
    """The layer from which on it holds for all."""
    last = list(takewhile(holds, reversed(spreads)))
    return last[-1] if last else None
