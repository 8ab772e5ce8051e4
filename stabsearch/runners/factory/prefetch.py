"""Load the next step's batch while the device works on this one's.

It is done in the training thread, just before the step waits for the device. A thread of its own
would race with the model for random numbers, and the same seed would no longer give the same run.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from stabsearch.instrument.tensors import map_tensors
from stabsearch.runners.factory.data import MicroBatch

# Freeing pinned memory after a CUDA error aborts the process, before it can say what happened. So
# batches are held until the device is known to be sound. A replay still uses the last few.
_held: list[list[MicroBatch]] = []
_IN_USE = 3


def release_batches(*, keep: int = _IN_USE) -> None:
    """Let go of the older batches. Call it only when the device has just answered."""
    del _held[: max(0, len(_held) - keep)]


class Prefetcher:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._source: Iterator[list[MicroBatch]] | None = None
        self._next: list[MicroBatch] | BaseException | None = None

    def over(self, steps: Iterator[list[MicroBatch]]) -> Iterator[list[MicroBatch]]:
        if self._device.type == "cpu":
            return steps
        self._source = steps
        return iter(self._take, None)

    def fetch(self) -> None:
        if self._source is None or self._next is not None:
            return
        try:
            self._next = [
                replace(each, batch=map_tensors(self._pinned, each.batch))
                for each in next(self._source)
            ]
            _held.append(self._next)
        except (Exception, SystemExit) as error:
            self._next = error  # it belongs to the next step, which may never be taken

    def _take(self) -> list[MicroBatch] | None:
        self.fetch()
        taken = self._next
        self._next = None
        if isinstance(taken, BaseException):
            raise taken
        return taken

    def _pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """Pin a tensor for a GPU, since only then does its copy leave the host free."""
        if not (self._device.type == "cuda" and tensor.is_cpu and tensor.layout is torch.strided):
            return tensor
        # Pinning keeps the strides: a slice would take its whole span, and an expansion overlap.
        return (tensor if tensor.is_contiguous() else tensor.clone()).pin_memory()
