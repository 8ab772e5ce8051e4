"""Override a learning rate, whatever sets it.

Schedulers and users' loops compute the next rate from the last, and would scale a scaled one again.
So another rate stands in `param_groups` only for the length of an update.
"""

from collections.abc import Iterable
from typing import Any

Group = dict[str, Any]


class RateSwap:
    """Puts other rates in groups, until `put_back`. A rate that was set meanwhile stays."""

    def __init__(self) -> None:
        # Each group, with its own rate and the one that stands in its place.
        self._swapped: list[tuple[Group, Any, Any]] = []

    def put_in(self, group: Group, rate: Any) -> None:
        self._swapped.append((group, group["lr"], rate))
        group["lr"] = rate

    def put_back(self, *hook_arguments: object) -> None:
        while self._swapped:
            group, own, standing = self._swapped.pop()
            if group["lr"] is standing:
                group["lr"] = own


def rate_of(group: Group) -> float:
    return float(group.get("lr") or 0)


def highest_rate(optimizers: Iterable[Any]) -> float:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return max(map(rate_of, groups), default=0.0)


def warmup_factor(step: int, warmup_steps: int, start: float) -> float:
    """The share of its peak that a linear warmup gives a step, counted from 1."""
    progress = step / warmup_steps if step < warmup_steps else 1.0
    return start + (1 - start) * progress
