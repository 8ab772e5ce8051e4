"""Bring a short run's batch statistics up to date before it is evaluated.

Running statistics trail the weights by tens of steps, and by more at a higher rate. After 20 steps
that gave a held-out loss of 32 beside a training loss of 2.4. A long job ends with no such lag.
"""

import math
from collections.abc import Iterator
from contextlib import suppress

from torch.nn.modules.batchnorm import _BatchNorm

from stabsearch.runners.factory.data import MicroBatch, pass_size
from stabsearch.runners.factory.fixed_batches import draw, loss_of
from stabsearch.runners.factory.stepper import Stepper

SAMPLES = 128
MAX_BATCHES = 4
# A run is short if it is under this many times the steps that the statistics average over.
SHORT_RUN = 50


def refresh_batch_norm(stepper: Stepper, steps: Iterator[list[MicroBatch]]) -> None:
    workload = stepper.assembly.workload
    spec = stepper.assembly.spec
    is_the_job = spec.steps >= spec.job_steps and not spec.is_shortened
    layers = {
        layer: layer.momentum
        for layer in workload.model.modules()
        if isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats
        if layer.momentum and layer.momentum * spec.steps < SHORT_RUN
    }
    if is_the_job or not (layers and spec.validation and workload.validation is not None):
        return
    count = math.ceil(SAMPLES / pass_size(workload, spec.settings.cell.batch_size))
    with suppress(Exception, SystemExit):  # these batches lie beyond the trial
        for seen, batch in enumerate(draw(steps, min(count, MAX_BATCHES)), 1):
            for layer in layers:
                layer.momentum = 1 / seen
            loss_of(stepper, batch, spec.seed, gradients=False)
    for layer, momentum in layers.items():
        layer.momentum = momentum
