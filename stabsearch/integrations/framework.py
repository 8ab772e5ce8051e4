"""What the adapters share: how they refuse, and what they note for the launch."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

import torch

from stabsearch.core.errors import StabsearchError, needing_extra
from stabsearch.instrument.tensors import is_half
from stabsearch.runners.factory.workload import TrialContext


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


def acting_callbacks(callbacks: Iterable[Any], base: type, hooks: Iterable[str]) -> dict[str, bool]:
    """Problems for `refuse`. Trials run no callbacks, so one that may change training is named."""
    return {
        f"callback {type(callback).__name__} ({', '.join(used)}): trials run no callbacks. Leave "
        "it out of the factory if it only looks on; else move its work into the model": True
        for callback in callbacks
        if not type(callback).__module__.startswith("stabsearch.")
        and (used := overridden(callback, base, hooks))
    }


def launch_facts(model: torch.nn.Module, trial: TrialContext) -> dict[str, Any]:
    """The part of a workload's `launch` that is the same for every framework."""
    weights = list(model.parameters())
    return {
        "job_steps": trial.job_steps,
        "ranks": trial.world_size,
        "half_weights": any(is_half(each) and each.requires_grad for each in weights),
        "frozen_half": any(each.element_size() < 4 and not each.requires_grad for each in weights),
    }
