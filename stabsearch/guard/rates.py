"""The guard's hold on the learning rate: a factor, and caps."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from stabsearch.instrument.rates import RateSwap, rate_of
from stabsearch.judging.policy import LONG_JOB


class Rates:
    def __init__(self) -> None:
        self._optimizers: Sequence[Optimizer] = []
        self._schedulers: list[Any] = []
        # The last step whose rate none of the schedulers had set.
        self._set_by_hand = -1
        self.factor = 1.0
        # For each group of weights, the most that it may leap to, and the most that it may be.
        self.caps: list[float] = []
        self.ceilings: list[float] = []
        self._swap = RateSwap()
        self.put_back = self._swap.put_back

    def watch(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        # Wrappers, such as accelerate's, hold the real scheduler.
        inner = [getattr(each, "scheduler", each) for each in schedulers]
        self._schedulers = [e for e in inner if hasattr(e, "_last_lr") and hasattr(e, "optimizer")]

    @property
    def is_lowered(self) -> bool:
        return self.factor < 1 or bool(self.caps or self.ceilings)

    @property
    def exist(self) -> bool:
        """False where an optimizer works out its own rate, as Hugging Face's Adafactor can."""
        return all(group.get("lr") is not None for group in self._groups())

    def scheduled(self) -> list[float]:
        """Return the rates within their caps, before the factor."""
        rates = list(map(rate_of, self._groups()))
        for most in (self.caps, self.ceilings):
            rates = [*map(min, rates, most), *rates[len(most) :]]
        return rates

    def were_set_by_hand(self, *, after: int) -> bool:
        return self._set_by_hand > after or self._are_set_by_hand()

    def _are_set_by_hand(self) -> bool:
        """Whether a scheduler's group has a rate that none of the schedulers gave."""
        given = {float(rate) for each in self._schedulers for rate in each._last_lr}
        return any(
            rate_of(group) not in given
            for each in self._schedulers
            for group in each.optimizer.param_groups[: len(each._last_lr)]
        )

    def stop_climbing(self, earlier: list[float]) -> None:
        """Cap rates that have risen since `earlier`, and would soon make up for being halved."""
        pairs = list(zip(earlier, self.scheduled(), strict=False))
        if any(now > 1.2 * then for then, now in pairs):
            self.ceilings = [max(then, now / 2) for then, now in pairs]

    def hold(self, earlier: list[float], held: float) -> None:
        """Keep each rate to what it was `earlier`, or to its share of `held` if that is more.

        `held` is a rate that the fastest group has trained at, after the factor.
        """
        rates = self.scheduled()
        highest = max(rates, default=0.0)
        shares = [rate / highest if rate else 1.0 for rate in rates]
        pairs = zip(earlier, shares, strict=False)
        self.ceilings = [max(then, share * held / self.factor) for then, share in pairs]

    def stop_lowering(self) -> None:
        self.factor = 1.0
        self.caps = []
        self.ceilings = []

    def intended(self) -> list[float]:
        """Return the peak that each group was given, which a warmup or a restart may come to."""
        keys = ("lr", "initial_lr", "max_lr")
        return [max(float(group.get(key) or 0) for key in keys) for group in self._groups()]

    def lower(self, step: int) -> list[float]:
        """Lower the rates for one update, and return the scheduled ones."""
        if self._are_set_by_hand():
            self._set_by_hand = step
        groups = self._groups()
        if not self.is_lowered:
            return list(map(rate_of, groups))
        # A cap is for leaps. It follows a rate that comes up to it by degrees, as in a warmup.
        for number, (cap, group) in enumerate(zip(self.caps, groups, strict=False)):
            rate = rate_of(group)
            if cap < rate <= LONG_JOB.surge_factor * cap:
                self.caps[number] = rate
        rates = self.scheduled()
        for group, rate in zip(groups, rates, strict=True):
            if rate:
                own = group["lr"]
                self._swap.put_in(group, own * (self.factor * rate / float(own)))
        return rates

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]
