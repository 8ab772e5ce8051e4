"""Find a job's model, schedulers and loaders among the objects of its process."""

import gc
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stabsearch.instrument.watcher import weights_of

_WRAPPERS = ("DistributedDataParallel", "DataParallel", "OptimizedModule")


def instances_of(base: type) -> list[Any]:
    objects = gc.get_objects()
    # By type alone: `isinstance` would wake lazy modules and proxies.
    kinds = {kind for kind in set(map(type, objects)) if base in kind.__mro__}
    return [each for each in objects if type(each) in kinds]


class Modules:
    """The outermost modules that exist now."""

    def __init__(self) -> None:
        gc.collect()  # or a model that was dropped may be taken for part of the job
        modules = [each for each in instances_of(nn.Module) if "_modules" in vars(each)]
        self.has_deepspeed = any(type(each).__name__ == "DeepSpeedEngine" for each in modules)
        modules = [each for each in modules if type(each).__name__ not in _WRAPPERS]
        inner = {id(part) for each in modules for part in list(each.modules())[1:]}
        self._roots = [each for each in modules if id(each) not in inner]

    def trained_by(self, optimizers: Sequence[Optimizer]) -> list[nn.Module]:
        """The modules with a weight that an optimizer holds, or that has a gradient."""
        held = {weight for each in optimizers for weight in weights_of(each)}
        trained = [
            root
            for root in self._roots
            if any(w in held or (w.is_leaf and w.grad is not None) for w in root.parameters())
        ]
        # By name, since the collector lists objects in no fixed order.
        trained.sort(key=lambda root: (-len(list(root.parameters())), type(root).__name__))
        kept: list[nn.Module] = []
        seen: set[nn.Parameter] = set()
        for root in trained:
            if not seen.issuperset(root.parameters()):
                kept.append(root)
                seen.update(root.parameters())
        return kept

    def copies_of(self, models: Sequence[nn.Module]) -> list[nn.Module]:
        """The modules with a model's shapes and weights of their own, such as its average."""
        shapes = [_shapes(each) for each in models]
        own = {weight for each in models for weight in each.parameters()}
        alike = [root for root in self._roots if _shapes(root) in shapes]
        return [root for root in alike if not own.issuperset(root.parameters())]


def _shapes(module: nn.Module) -> list[Any]:
    return [None if nn.parameter.is_lazy(each) else each.shape for each in module.parameters()]


def as_one(models: Sequence[nn.Module]) -> nn.Module:
    """Join several models into one module, in which each is named by its class."""
    if len(models) == 1:
        return models[0]
    named: dict[str, nn.Module] = {}
    for model in models:
        name = type(model).__name__
        named[f"{name}{len(named)}" if name in named else name] = model
    return nn.ModuleDict(named)


def schedulers_of(optimizers: Sequence[Optimizer]) -> list[Any]:
    """Find the optimizers' schedulers, without those that another scheduler steps."""
    found = [
        each
        for each in instances_of(LRScheduler)
        if _unwrapped(vars(each).get("optimizer")) in optimizers
    ]
    inner = {id(part) for each in found for part in vars(each).get("_schedulers", ())}
    return [each for each in found if id(each) not in inner]


def _unwrapped(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)
