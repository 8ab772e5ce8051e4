"""Give a LightningModule's training loader the trial's batch size and seed."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from stabsearch.integrations.framework import overridden

# Not `persistent_workers`: they would outlive the trial.
_KEPT_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "drop_last",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
)


def is_plain(loader: Any) -> bool:
    """Whether it is a DataLoader that batches by a size, and so can be built again with another."""
    return (
        isinstance(loader, DataLoader)
        and not overridden(loader, DataLoader, ["__iter__", "_get_iterator"])
        and loader.batch_size is not None
        and type(loader.batch_sampler) is BatchSampler
    )


def resized(loader: Any, batch_size: int) -> Any:
    options = {name: getattr(loader, name) for name in _KEPT_OPTIONS}
    if not isinstance(loader.dataset, IterableDataset):
        options["sampler"] = loader.sampler
    return DataLoader(loader.dataset, batch_size, **options)


def reseed(loader: Any, seed: int) -> None:
    """Seed the loaders' own generators, which would give every trial the same order."""
    several = list(loader.values()) if isinstance(loader, Mapping) else loader
    several = getattr(several, "flattened", several)
    for each in several if isinstance(several, list | tuple) else [loader]:
        for source in (each, getattr(each, "sampler", None)):
            generator: Any = getattr(source, "generator", None)
            if hasattr(generator, "manual_seed"):
                generator.manual_seed(seed)
            if isinstance(source, DistributedSampler):
                source.seed = seed
