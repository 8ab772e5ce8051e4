"""Lower the learning rate, whatever sets it.

A scheduler must only ever see its own rates: most of torch's compute the next from the last, and
would lower a lowered one again. So the scheduled rate is put back after each update.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from stabsearch.judging.policy import LONG_JOB


class Rates:
    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
        self._optimizers, self._schedulers = optimizers, schedulers
        self.factor = 1.0
        # For each group of weights, the most that it may leap to, and the most that it may be.
        self.caps: list[float] = []
        self.ceilings: list[float] = []
        # By group: the scheduled rate, and the one that stands in its place.
        self._swapped: dict[int, tuple[Any, Any]] = {}
        # The schedulers', at this step's update.
        self._positions: list[Any] = []

    @property
    def is_lowered(self) -> bool:
        return self.factor < 1 or bool(self.caps)

    def scheduled(self) -> list[float]:
        """Within their caps."""
        rates = list(map(_rate_of, self._groups()))
        for most in (self.caps, self.ceilings):
            rates = [*map(min, rates, most), *rates[len(most) :]]
        return rates

    def stop_climbing(self, earlier: list[float]) -> None:
        """A rate that has risen since `earlier` would soon make up for being halved."""
        self.put_back()
        pairs = list(zip(earlier, self.scheduled(), strict=False))
        if any(now > 1.2 * then for then, now in pairs):
            self.ceilings = [max(then, now / 2) for then, now in pairs]

    def intended(self) -> list[float]:
        """The peak that each group was given, which a warmup or a restart may come to."""
        keys = ("lr", "initial_lr", "max_lr")
        return [max(float(group.get(key) or 0) for key in keys) for group in self._groups()]

    def before_update(self) -> list[float]:
        """Lowers them. It gives the scheduled ones."""
        if not self.is_lowered:
            return list(map(_rate_of, self._groups()))
        self.put_back()
        self._positions = [position_of(each) for each in self._schedulers]
        # A cap is for leaps. It follows a rate that comes up to it by degrees, as in a warmup.
        for number, (cap, group) in enumerate(zip(self.caps, self._groups(), strict=False)):
            if cap < (rate := _rate_of(group)) <= LONG_JOB.surge_factor * cap:
                self.caps[number] = rate
        rates = self.scheduled()
        self.lower()
        return rates

    def lower(self) -> None:
        self.put_back()
        for number, (group, rate) in enumerate(zip(self._groups(), self.scheduled(), strict=True)):
            if rate:
                own = group["lr"]
                group["lr"] = own * (self.factor * rate / float(own))
                self._swapped[number] = own, group["lr"]

    def put_back(self, *hook_arguments: object) -> None:
        if not self._swapped:
            return
        for number, group in enumerate(self._groups()):
            if number in self._swapped and group["lr"] is self._swapped[number][1]:
                group["lr"] = self._swapped[number][0]
        self._swapped = {}

    def after_step(self) -> None:
        """Show the lowered rate to the user's logging, unless a scheduler may come to read it."""
        groups = self._groups()
        if self._schedulers:
            positions = [position_of(each) for each in self._schedulers]
            earlier, self._positions = self._positions, []
            self._undo_second_lowering(groups)
            has_stepped = bool(earlier) and all(map(_has_advanced, positions, earlier))
        else:
            has_stepped = not any("initial_lr" in group for group in groups)
        if has_stepped:
            self.lower()

    def in_checkpoint(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        """A checkpoint holds the scheduled rates. The guard's own state lowers them again."""
        swapped = {id(lowered): own for own, lowered in self._swapped.values()}
        for group in state["param_groups"]:
            if id(group.get("lr")) in swapped:
                group["lr"] = swapped[id(group["lr"])]

    def _undo_second_lowering(self, groups: list[dict[str, Any]]) -> None:
        """Where an update was skipped, the scheduler may have gone on from the lowered rate."""
        for number, (own, lowered) in self._swapped.items():
            rate = groups[number]["lr"]
            if rate is not lowered and 0 < rate < math.sqrt(own * lowered):
                groups[number]["lr"] = rate * (own / lowered)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]


def position_of(scheduler: Any) -> Any:
    return getattr(getattr(scheduler, "scheduler", scheduler), "last_epoch", None)  # accelerate's


def _rate_of(group: dict[str, Any]) -> float:
    return float(group.get("lr") or 0)


def _has_advanced(position: Any, earlier: Any) -> bool:
    return position is not None and position > earlier
