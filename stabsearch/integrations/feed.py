"""A framework's loader as a workload's data, with the framework's own accumulation windows."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from stabsearch.core.batching import groups_in


class Window(list[Any]):
    """The micro-batches of one step."""


def micro_batches(batch: Any) -> list[Any]:
    return batch if isinstance(batch, Window) else [batch]


class Feed:
    """Gives each step one batch, or a window of them that never crosses the end of an epoch."""

    def __init__(
        self,
        loader: Any,
        accumulation: int,
        prepare: Callable[[Any], Any] = lambda batch: batch,
    ) -> None:
        self._loader, self._accumulation, self._prepare = loader, accumulation, prepare
        self._epoch = 0
        # A loader without a length shows them just before its first epoch ends.
        self.batches_per_epoch: int | None = None
        with suppress(TypeError, NotImplementedError, RuntimeError):
            self.batches_per_epoch = len(loader)

    @property
    def steps_per_epoch(self) -> int | None:
        return self.batches_per_epoch and groups_in(self.batches_per_epoch, self._accumulation)

    def fields(self, *, plain: bool) -> dict[str, Any]:
        """Keywords for `Workload`. Samples are preferred, since a diagnosis can name them.

        `plain` says that iterating the loader does no more than a DataLoader would.
        """
        loader = self._loader
        if plain and _only_shuffles(loader):
            drop_last = loader.batch_sampler.drop_last
            if not drop_last or self._accumulation == 1:
                return {"data": loader.dataset, "collate": self._collate, "drop_last": drop_last}
        return {"batches": self._one_epoch}

    def _collate(self, samples: list[Any]) -> Any:
        size, collate = self._loader.batch_sampler.batch_size, self._loader.collate_fn
        starts = range(0, len(samples), size)
        return self._packed([collate(samples[start : start + size]) for start in starts])

    def _one_epoch(self) -> Iterator[Any]:
        samplers = [getattr(self._loader, name, None) for name in ("sampler", "batch_sampler")]
        sources: list[Any] = [self._loader, *samplers]
        for source in sources:
            if hasattr(source, "set_epoch"):
                source.set_epoch(self._epoch)
        self._epoch += 1
        batches, served = (batch for batch in self._loader), 0
        window = list(itertools.islice(batches, self._accumulation))
        while window:
            following = list(itertools.islice(batches, self._accumulation))
            served += len(window)
            if not following:
                self.batches_per_epoch = served
            yield self._packed(window)
            window = following

    def _packed(self, batches: list[Any]) -> Any:
        window = Window(map(self._prepare, batches))
        return window if self._accumulation > 1 else window[0]


def _only_shuffles(loader: Any) -> bool:
    if not isinstance(loader, DataLoader) or type(loader.batch_sampler) is not BatchSampler:
        return False
    sampler = loader.batch_sampler.sampler
    # accelerate swaps in a subclass of its own, which only takes a seed.
    shuffles = type(sampler) is RandomSampler or type(sampler).__name__ == "SeedableRandomSampler"
    return (
        shuffles
        and isinstance(sampler, RandomSampler)
        and not sampler.replacement
        and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
        and not loader.num_workers
    )
