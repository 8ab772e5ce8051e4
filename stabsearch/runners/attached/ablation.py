"""How much a model owes to its input, from steps of a loop that is not ours."""

import math
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor, nn

from stabsearch.core.experiment import ABLATION_BATCHES, SCRAMBLED_BATCHES
from stabsearch.instrument.head import (
    ABLATED_BATCHES,
    Head,
    ablated_count,
    layers_to_ablate,
    scrambled,
)
from stabsearch.instrument.passes import batch_size_of
from stabsearch.instrument.tape import Tape
from stabsearch.judging.signs import input_use, is_self_made, loss_responds
from stabsearch.runners.attached.run import Run


class Ablation:
    """Each step that runs inside `around` adds one batch, once the head is known."""

    def __init__(self, run: Run, head: Head) -> None:
        self._run = run
        self._head = head
        self._tries_layers = bool(run.spec.experiment and run.spec.experiment.ablate_layers)
        self._tape: Tape | None = None
        self._layers: list[nn.Module] = []
        # For each batch, the rise in the loss as each layer is ablated.
        self._gains: list[list[float]] = []
        self._intact: list[float] = []
        # A batch's loss as it is, and with one layer's output scrambled.
        self._scrambled: list[tuple[float, float]] = []

    @property
    def steps_wanted(self) -> int:
        size = self._head.batch_size
        batches = ablated_count(size) if size else ABLATED_BATCHES
        wanted = ABLATION_BATCHES if self._tries_layers else batches
        if self._head.module is None:  # finding it takes a step
            wanted += 1
        return wanted - len(self._gains)

    def around(self, inputs: Any) -> AbstractContextManager[Any]:
        size = batch_size_of(inputs)
        head = self._head.module
        if head is None:  # it is the last layer that a gradient comes back to
            return self._head.recording(size)
        self._layers = layers_to_ablate(self._run.model, head) if self._tries_layers else [head]
        self._tape = Tape(self._layers, size)
        return self._tape.recording()

    def see_loss(self, loss: Tensor) -> None:
        if self._tape:
            self._tape.end_at(loss)

    def before_update(self) -> None:
        tape = self._tape
        if tape is None:
            return
        self._tape = None
        tap = self._run.tap
        passes = sum(map(len, tap.losses.values())) / tap.loss_scale
        intact = tape.loss()
        self._intact.append(passes * intact)
        self._gains.append([passes * (tape.loss(each) - intact) for each in self._layers])
        if self._tries_layers:
            self._run.result.extra_steps += len(self._layers) / 3
            if len(self._gains) <= SCRAMBLED_BATCHES:
                self._scrambled += [(intact, tape.loss(each, scrambled)) for each in self._layers]

    def sum_up(self) -> None:
        result = self._run.result
        by_layer = [[*filter(math.isfinite, gains)] for gains in zip(*self._gains, strict=False)]
        if by_layer and by_layer[0]:
            result.input_gain = fmean(by_layer[0])
        if self._tries_layers and result.replay:
            result.replay.input_use = input_use(by_layer, result)
            result.replay.loss_responds = loss_responds(self._scrambled)
            ablated = (
                np.add(self._intact, gains).tolist() for gains in zip(*self._gains, strict=False)
            )
            result.replay.loss_is_self_made = is_self_made(self._intact, ablated)
