"""A LightningModule's validation loader and step, as a workload's held-out data."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader

from stabsearch.core.errors import StabsearchError
from stabsearch.integrations.framework import overridden
from stabsearch.integrations.lightning.trainer import MetricLog


def held_out(
    pl: Any, owners: list[Any], given: Any, metrics: MetricLog, prepare: Callable[[Any], Any]
) -> dict[str, Any]:
    """Keywords for `Workload`. As in `fit`, it takes a loader and a `validation_step`."""
    module = owners[-1]
    sources = [
        each for each in owners if overridden(each, pl.core.hooks.DataHooks, ["val_dataloader"])
    ]
    has_step = overridden(module, pl.LightningModule, ["validation_step"])
    if not has_step or (given is None and not sources):
        return {}

    def load() -> Any:
        loader = sources[0].val_dataloader() if given is None else given
        module.on_validation_start()
        module.on_validation_epoch_start()
        members = list(loader.values()) if isinstance(loader, Mapping) else loader
        several = isinstance(members, list | tuple) and isinstance(members[0], DataLoader)
        return members[0] if several else loader

    def evaluate(model: Any, batch: Any) -> Any:
        indices = len(inspect.signature(module.validation_step).parameters) - 1
        metrics.take()
        returned = module.validation_step(prepare(batch), *[0] * min(indices, 2))
        named = metrics.take() | (dict(returned) if isinstance(returned, Mapping) else {})
        # What it returns may be its predictions, so a loss by name comes first.
        if losses := sorted((name for name in named if "loss" in name.lower()), key=len):
            return named[losses[0]]
        if getattr(returned, "ndim", None) == 0:
            return returned
        raise StabsearchError("`validation_step` logs no loss. Add `self.log('val_loss', loss)`.")

    return {"validation": load, "evaluate": evaluate}
