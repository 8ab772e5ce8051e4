"""Notice updates that run no optimizer hooks, as a CUDA graph's replays do."""

from collections.abc import Sequence

from torch.optim import Optimizer

from stabsearch.instrument.stored_values import fingerprint, stored_parts
from stabsearch.instrument.tensors import holds_values
from stabsearch.instrument.watcher import weights_of

_SAMPLE = 1024


class UnhookedUpdates:
    """A step without hooks may also be a skipped update. Only then do the weights stand still."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self.found = False
        self._hooked: set[Optimizer] = set()
        # For each optimizer whose hooks did not run in the last step, its weights' fingerprints.
        self._fingerprints: dict[Optimizer, list[int]] = {}

    def see_hook(self, optimizer: Optimizer) -> None:
        self._hooked.add(optimizer)

    def end_step(self) -> None:
        if self.found:
            return
        now = {each: _sample(each) for each in self._optimizers if each not in self._hooked}
        self.found = any(now[each] != self._fingerprints.get(each, now[each]) for each in now)
        self._fingerprints = now
        self._hooked.clear()

    def forget(self) -> None:
        """Drop the fingerprints, since the weights have been replaced."""
        self._fingerprints = {}


def _sample(optimizer: Optimizer) -> list[int]:
    weights = [each for each in weights_of(optimizer) if each.requires_grad]
    chosen = weights[:: 1 + len(weights) // 4] + weights[-1:]
    parts = [part for weight in chosen for part in stored_parts("", weight).values()]
    return [
        fingerprint(part.detach().reshape(-1)[:_SAMPLE]) for part in parts if holds_values(part)
    ]
