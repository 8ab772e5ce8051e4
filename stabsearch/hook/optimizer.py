"""Set weight decay, betas, eps and momentum in optimizers' groups, for a factory or a script."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from .imports import patch_on_import

# Holds the arguments of `install`, as JSON.
VARIABLE = "STABSEARCH_OPTIMIZER"
OPTIONS = ("weight_decay", "beta1", "beta2", "eps", "momentum")
_PLACE_IN_BETAS = {"beta1": 0, "beta2": 1}


class Overrides:
    """Values for the options of optimizers. Each goes to the groups that have that option.

    Call `apply` before every update, since a scheduler or a checkpoint may rewrite a group.
    """

    def __init__(self, values: Mapping[str, float]) -> None:
        self.values = dict(values)
        # The options that were set once, and that other code has changed since.
        self.rewritten: set[str] = set()
        self._applied: set[tuple[int, str]] = set()

    def apply(self, optimizers: Iterable[Any]) -> None:
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for name, value in self.values.items():
                    self._set(group, name, value)

    def _set(self, group: dict[str, Any], name: str, value: float) -> None:
        current = _read(group, name)
        if current is None:
            return
        if (id(group), name) in self._applied and not math.isclose(current, value, rel_tol=1e-6):
            self.rewritten.add(name)
        self._applied.add((id(group), name))
        if name in group:
            group[name] = _replaced(group[name], value)
        else:
            betas = list(group["betas"])
            betas[_PLACE_IN_BETAS[name]] = _replaced(betas[_PLACE_IN_BETAS[name]], value)
            group["betas"] = tuple(betas)


def values_of(optimizers: Iterable[Any]) -> dict[str, float]:
    """The options that can be set, each with its value in the first group that has it."""
    groups = [group for each in optimizers for group in each.param_groups if group["params"]]
    found = ((name, _read(group, name)) for name in OPTIONS for group in reversed(groups))
    return {name: value for name, value in found if value is not None}


def options_of(optimizers: Iterable[Any]) -> list[str]:
    return list(values_of(optimizers))


def _read(group: Mapping[str, Any], name: str) -> float | None:
    """The group's value, or None where it has none to set. A weight decay of 0 is none."""
    value: Any = group.get(name)
    if name in _PLACE_IN_BETAS and name not in group:
        betas = group.get("betas") or ()
        value = betas[_PLACE_IN_BETAS[name]] if len(betas) > _PLACE_IN_BETAS[name] else None
    if not (isinstance(value, Real) or _is_tensor(value)):  # Adafactor's eps is a pair
        return None
    if name == "weight_decay" and not value:
        return None
    return float(value)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "fill_")


def _replaced(old: Any, value: float) -> Any:
    """Return the value to store. A tensor is filled in place: a compiled update may hold it."""
    return old.fill_(value) if _is_tensor(old) else value


def install(values: dict[str, float], log: str) -> None:
    """Apply the values before each step of every torch optimizer in this process.

    `log` gains a line of JSON whenever there is more to say of the optimizers.
    """
    overrides = Overrides(values)
    logged: set[str] = set()

    def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        options = options_of([optimizer])
        overrides.apply([optimizer])
        line = json.dumps(
            {
                "classes": [type(optimizer).__name__],
                "options": options,
                "rewritten": sorted(overrides.rewritten),
            }
        )
        if line not in logged:
            logged.add(line)
            with open(log, "a") as file:
                file.write(line + "\n")

    def register(module: Any) -> None:
        if hasattr(module, "register_optimizer_step_pre_hook"):  # from torch 2.0
            module.register_optimizer_step_pre_hook(before_step)

    patch_on_import({"torch.optim.optimizer": register})


def install_from_environment() -> None:
    if VARIABLE in os.environ:
        install(**json.loads(os.environ[VARIABLE]))
