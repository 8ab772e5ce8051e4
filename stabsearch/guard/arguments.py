"""What users hand to the guard, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from stabsearch.core.errors import StabsearchError

Number = Tensor | float
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class AbortOn:
    nan_loss: bool
    inf_loss: bool
    bad_gradients: bool
    bad_parameters: bool
    divergence: bool


@dataclass(frozen=True, kw_only=True)
class RewindOptions:
    max_rewinds: int
    snapshot_every: int | None
    snapshot_gb: float | None
    snapshot_dir: str | Path | None

    def __post_init__(self) -> None:
        _require_positive("max_rewinds", self.max_rewinds, int)
        if self.snapshot_every is not None:
            _require_positive("snapshot_every", self.snapshot_every, int)
        if self.snapshot_gb is not None:
            _require_positive("snapshot_gb", self.snapshot_gb, float)


def _require_positive(name: str, value: Any, kind: type) -> None:
    is_positive = isinstance(value, int | float) and 0 < value < float("inf")
    if not (is_positive and isinstance(value, int | kind)):
        words = "integer" if kind is int else "number"
        raise StabsearchError(f"Guard's {name} must be a positive {words}, not {value!r}.")


def as_number(value: Number) -> float:
    try:
        if isinstance(value, Tensor):
            return float(value.item() if value.numel() == 1 else value.detach().float().mean())
        return float(value)
    except (TypeError, ValueError):
        raise StabsearchError(
            f"Guard.step takes a number, a tensor or a dict of them, not a {type(value).__name__}."
        ) from None


def several(given: Any, kind: type[T], name: str) -> list[T]:
    items = _as_list(given)
    for item in items:
        if not isinstance(item, kind):
            raise StabsearchError(
                f"Guard's {name} must be a torch {kind.__name__} or a list of them, not a "
                f"{type(item).__name__}. Write ss.Guard(model, optimizer)."
            )
    return items


def averages_in(given: Any) -> list[nn.Module]:
    """Return the modules, and one more that shares the memory of any bare tensors."""
    items = list(given.values()) if isinstance(given, Mapping) else _as_list(given)
    for item in items:
        if not isinstance(item, nn.Module | Tensor):
            raise StabsearchError(
                f"Guard's averages must be torch Modules or tensors, not a {type(item).__name__}. "
                "Give what holds the averaged weights, such as ema.module or ema.shadow_params."
            )
    modules = [each for each in items if isinstance(each, nn.Module)]
    bare = [nn.Parameter(each, requires_grad=False) for each in items if isinstance(each, Tensor)]
    return [*modules, nn.ParameterList(bare)] if bare else modules


def schedulers_in(given: Any) -> list[Any]:
    items = _as_list(given)
    for item in items:
        if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
            raise StabsearchError(
                f"Guard's scheduler needs state_dict and load_state_dict, and a "
                f"{type(item).__name__} has none. Leave it out: its rate can still be lowered."
            )
    return items


def _as_list(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]
