"""What the adapters share: how they refuse, and what they read from a model and a loader."""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

import torch

from stabsearch.core.errors import StabsearchError, needing_extra
from stabsearch.instrument import patches
from stabsearch.instrument.tap import Tap
from stabsearch.instrument.tensors import is_half
from stabsearch.runners.factory.data import is_map_style
from stabsearch.runners.factory.workload import TrialContext, Workload

_HALVES = {torch.float16: "fp16-true", torch.bfloat16: "bf16-true"}


def import_extra(module: str, *, extra: str) -> Any:
    with needing_extra(extra):
        return import_module(module)


def refuse(caller: str, problems: Mapping[str, Any]) -> None:
    """Raise with every problem whose value is true, so that one edit can fix them all."""
    found = [f"  {problem}." for problem, present in problems.items() if present]
    if found:
        raise StabsearchError("\n".join([f"{caller} cannot honour this in a trial:", *found]))


def overridden(instance: Any, base: type, names: Iterable[str]) -> list[str]:
    """Those of the base's methods that the instance has replaced."""
    return [
        name
        for name in names
        if hasattr(base, name)
        and (name in vars(instance) or getattr(type(instance), name) is not getattr(base, name))
    ]


def precision_of(model: torch.nn.Module, setting: str) -> str:
    """The framework's precision `setting`, unless the trained weights are in half precision."""
    trained = [each for each in model.parameters() if each.requires_grad]
    kinds = {each.dtype for each in trained}
    return _HALVES.get(kinds.pop(), setting) if len(kinds) == 1 else setting


def adopt(tap: Tap, optimizers: Iterable[Any]) -> None:
    """Tap any of the optimizers that was built before the tap was there."""
    for optimizer in optimizers:
        if optimizer not in tap.optimizers:
            vars(optimizer).pop("step", None)  # a scheduler's wrapper, around the untapped step
            patches.tap_steps_of(type(optimizer))
            tap.adopt(optimizer)


def samples_behind(
    loader: Any, model: torch.nn.Module, loss: Callable[[Any, Any], Any], size: int | None
) -> Workload | None:
    """The loader's samples with their loss, so that they can be tried one by one."""
    data = getattr(loader, "dataset", None)
    collate = getattr(loader, "collate_fn", None)
    if not (size and collate and is_map_style(data)):
        return None
    drop_last = bool(getattr(loader.batch_sampler, "drop_last", False))
    return Workload(
        model=model,
        data=data,
        collate=collate,
        drop_last=drop_last,
        loss=loss,
        micro_batch_size=size,
    )


def launch_facts(model: torch.nn.Module, trial: TrialContext, precision: str) -> dict[str, Any]:
    """The part of a workload's `launch` that is the same for every framework."""
    weights = list(model.parameters())
    return {
        "job_steps": trial.job_steps,
        "ranks": trial.world_size,
        "own_precision": precision,
        "half_weights": any(is_half(each) and each.requires_grad for each in weights),
        "frozen_half": any(each.element_size() < 4 and not each.requires_grad for each in weights),
    }
