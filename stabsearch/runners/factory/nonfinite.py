"""Notice a NaN or an Inf in a trial, and name the tensor that holds it."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stabsearch.core.worker_reports import Phase
from stabsearch.instrument import ranks
from stabsearch.instrument.endings import describe_nonfinite
from stabsearch.instrument.head import Head
from stabsearch.instrument.tensors import has_nan_or_overflow, is_finite, joint_norm, named_tensors
from stabsearch.instrument.watcher import TensorWatcher, first_nonfinite, first_with_nan
from stabsearch.runners.factory.assembly import Assembly
from stabsearch.runners.factory.data import MicroBatch

# A weight that is not finite nearly always spoils the next loss, and is found then. So after the
# first steps, all of them are read only this often.
WEIGHTS_EVERY = 8


class NonFinite(ranks.Unanimous):
    def __init__(
        self, phase: Phase, where: str, rank: int | None = None, *, steps_ago: int = 0
    ) -> None:
        super().__init__(describe_nonfinite(phase, where, rank))
        self.phase = phase
        self.where = where
        self.rank = rank
        self.steps_ago = steps_ago


class FiniteChecks:
    """Finds NaN and Inf. Every rank must make the same calls: bad on one is bad on all."""

    def __init__(self, assembly: Assembly) -> None:
        self._parameters = assembly.parameters
        self.watcher = TensorWatcher(
            [assembly.workload.model], assembly.optimizers, frozen_too=False
        )
        # The latest tensor found not finite on this rank, for a replay to trace back.
        self.culprit: Tensor | None = None
        self._steps = 0

    def end_step(self) -> Tensor | None:
        """Check the weights and buffers now, if that is free.

        Otherwise it gives their checksum, to be read with the next step's values.
        """
        self._steps += 1
        if self._steps <= WEIGHTS_EVERY or not self._steps % WEIGHTS_EVERY:
            checksum = self.watcher.checksum()
        elif buffers := self.watcher.buffers():
            checksum = joint_norm(buffers.values())
        else:
            return None
        if ranks.world_size() > 1 or not getattr(checksum, "is_cpu", True):
            return torch.as_tensor(checksum)
        if not math.isfinite(checksum):
            self.check_weights()
        return None

    def check_weights(self, *, steps_ago: int = 0) -> None:
        finite = math.isfinite(self.watcher.checksum())
        if name := self._find({} if finite else self.watcher.weights | self.watcher.buffers()):
            phase: Phase = "update" if name in self.watcher.weights else "buffer"
            raise NonFinite(phase, name, steps_ago=steps_ago)

    def check_last_update(self) -> None:
        """Check the weights. Not the buffers: this step's own pass may have spoilt those."""
        if name := self._find(self.watcher.weights):
            raise NonFinite("update", name, steps_ago=1)

    def first_bad_gradient(self, weights: Sequence[Tensor]) -> str | None:
        named = self._parameters.items()
        updated = set(weights)
        return self._find({n: w.grad for n, w in named if w in updated and w.grad is not None})

    def bad_loss(
        self, losses: Sequence[Tensor], micro_batches: Sequence[MicroBatch], head: Head
    ) -> NonFinite:
        self.culprit = next((each for each in losses if not is_finite(each)), None)
        place, rank = ranks.first(None if self.culprit is None else _locate(micro_batches, head))
        return NonFinite(*place or ("loss", "the loss"), rank)

    def _find(self, tensors: Mapping[str, Tensor]) -> str | None:
        """The name of one that is not finite, on any rank."""
        if own := first_nonfinite(tensors):
            self.culprit = tensors[own]
        return ranks.first(own)[0]


def _locate(micro_batches: Sequence[MicroBatch], head: Head) -> tuple[Phase, str]:
    """Where a bad loss began, from what is at hand. A diagnosis replays the step to be exact."""
    for micro_batch in micro_batches:
        for name, tensor in named_tensors(micro_batch.batch):
            if has_nan_or_overflow(tensor):
                return "input", name
    return ("loss", "the loss") if head.is_finite() else ("forward", "the model's output")


def nan_at_start(assembly: Assembly) -> str | None:
    """The name of a weight or buffer that holds a NaN before training, on any rank."""
    named = assembly.parameters | dict(assembly.workload.model.named_buffers())
    return ranks.first(first_with_nan(named))[0]
