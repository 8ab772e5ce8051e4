"""A framework's loader as a workload's data, with the framework's own accumulation windows."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from stabsearch.core.batching import groups_in
from stabsearch.instrument import ranks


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
        *,
        plain: bool,
        split: Callable[[], Any],
    ) -> None:
        """`plain` says that iterating the loader does no more than a DataLoader would. `loader` has
        all of the data, in batches for one rank, and `split` gives one with this rank's part."""
        # Samples are preferred, since a diagnosis can name them. The trial then splits them.
        self._as_samples = plain and _only_shuffles(loader)
        self._drop_last = self._as_samples and loader.batch_sampler.drop_last
        self._as_samples &= accumulation == 1 or not self._drop_last
        readers = ranks.world_size() if self._as_samples else 1
        self._loader = loader if readers == ranks.world_size() else split()
        self._accumulation, self._prepare, self._epoch = accumulation, prepare, 0
        # A loader without a length shows them just before its first epoch ends.
        self.batches_per_epoch: int | None = None
        with suppress(TypeError, NotImplementedError, RuntimeError):
            self.batches_per_epoch = groups_in(
                len(self._loader), readers, drop_last=self._drop_last
            )

    @property
    def steps_per_epoch(self) -> int | None:
        return self.batches_per_epoch and groups_in(self.batches_per_epoch, self._accumulation)

    def fields(self) -> dict[str, Any]:
        """Keywords for `Workload`."""
        if self._as_samples:
            data = self._loader.dataset
            return {"data": data, "collate": self._collate, "drop_last": self._drop_last}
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
