"""What is not finite after a step, on this rank."""

import math
from dataclasses import dataclass

from stabsearch.instrument.watcher import TensorWatcher, first_nonfinite


@dataclass(frozen=True, kw_only=True)
class AbortOn:
    nan_loss: bool
    inf_loss: bool
    bad_gradients: bool
    bad_parameters: bool
    divergence: bool


def find_fault(
    on: AbortOn,
    watcher: TensorWatcher,
    loss: float,
    grad_norm: float,
    *,
    scaled: bool,
    updated: bool,
) -> str | None:
    """Only those of a kind that stops the job."""
    if on.nan_loss and math.isnan(loss):
        return "the loss is NaN"
    if on.inf_loss and math.isinf(loss):
        return "the loss is infinite"
    # A scaler absorbs bad gradients, and a loss that is let through explains them.
    blames_gradients = on.bad_gradients and not scaled and math.isfinite(loss)
    suspect = blames_gradients and not math.isfinite(grad_norm)
    spoiled = first_spoiled(watcher) if on.bad_parameters or suspect else None
    # A bad gradient whose update was skipped has done no harm.
    applied = updated or not watcher.weights
    if blames_gradients and (spoiled or (suspect and applied)):
        gradients = watcher.gradients()
        if name := first_nonfinite(gradients):
            return f"the gradient of {name} is not finite"
        if suspect and (not gradients or math.isnan(grad_norm)):
            return "the gradients are not finite"
    return f"{spoiled} is not finite" if spoiled and on.bad_parameters else None


def first_spoiled(watcher: TensorWatcher) -> str | None:
    if math.isfinite(watcher.checksum()):
        return None
    return first_nonfinite(watcher.weights | watcher.frozen | watcher.buffers())
