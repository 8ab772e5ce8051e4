"""Find a LightningModule's training loader, and give it the trial's batch size."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from stabsearch.core.errors import StabsearchError
from stabsearch.integrations.framework import overridden
from stabsearch.runners.factory.data import is_map_style
from stabsearch.runners.factory.workload import TrialContext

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


class _Combined:
    """Several loaders, served together as Lightning serves them."""

    def __init__(self, combined: Any) -> None:
        self._combined = combined

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, *_ in self._combined)

    def __len__(self) -> int:
        return max(map(len, self._combined.flattened)) if self._cycles else len(self._combined)

    @property
    def _cycles(self) -> bool:
        return bool(self._combined._mode == "max_size_cycle")


def find_loader(pl: Any, module: Any, data: Any) -> Any:
    if data is None or isinstance(data, pl.LightningDataModule):
        owner = module if data is None else data
        if not overridden(owner, pl.core.hooks.DataHooks, ["train_dataloader"]):
            raise StabsearchError(
                f"{type(owner).__name__} has no `train_dataloader`. Pass the data too, as in "
                "`ss.from_lightning(module, trial, loader_or_datamodule)`."
            )
        data = owner.train_dataloader()
    members = list(data.values()) if isinstance(data, Mapping) else data
    if isinstance(members, list | tuple) and any(isinstance(m, DataLoader) for m in members):
        data = pl.utilities.CombinedLoader(data, "max_size_cycle")
    if isinstance(data, pl.utilities.CombinedLoader):
        return _Combined(data)
    if isinstance(data, Iterable):
        return data
    fix = "Wrap it in a DataLoader" if is_map_style(data) else "Pass a DataLoader or a DataModule"
    raise StabsearchError(f"from_lightning cannot draw batches from {type(data).__name__}. {fix}.")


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


def split(pl: Any, loader: Any, trial: TrialContext) -> Any:
    """This rank's part, by the sampler that Lightning itself would put in."""
    if isinstance(loader, _Combined):
        combined = copy.copy(loader._combined)
        combined.flattened = [split(pl, each, trial) for each in combined.flattened]
        return _Combined(combined)
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if not is_indexed or isinstance(loader.sampler, DistributedSampler):
        return loader
    connector = import_module(f"{pl.__name__}.trainer.connectors.data_connector")
    sampler = connector._get_distributed_sampler(
        loader,
        shuffle=not isinstance(loader.sampler, SequentialSampler),
        overfit_batches=0,
        mode=pl.trainer.states.RunningStage.TRAINING,
        num_replicas=trial.world_size,
        rank=trial.rank,
        seed=trial.seed,
    )
    return connector._update_dataloader(
        loader, sampler, mode=pl.trainer.states.RunningStage.TRAINING
    )


def reseed(loader: Any, seed: int) -> None:
    """A loader with a seeded generator of its own would give every trial the same order."""
    for each in loader._combined.flattened if isinstance(loader, _Combined) else [loader]:
        for source in (each, getattr(each, "sampler", None)):
            if hasattr(generator := getattr(source, "generator", None), "manual_seed"):
                generator.manual_seed(seed)  # type: ignore[union-attr]
            if isinstance(source, DistributedSampler):
                source.seed = seed
