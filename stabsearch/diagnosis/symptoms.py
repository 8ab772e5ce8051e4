"""What is known of a break, from which each cure takes its values."""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import TYPE_CHECKING, Any

from stabsearch.core.facts import Facts
from stabsearch.core.settings import Settings
from stabsearch.core.trial import RATE, TrialResult

if TYPE_CHECKING:  # it imports SciPy, which a report need not wait for
    from stabsearch.mapping.space import Space

# An optimizer has forgotten the state that it started with after about this many steps.
EARLY_STEPS = 100
# A rate has risen once it is this many times its earlier self.
RISEN_RATE = 1.5


@dataclass(frozen=True, kw_only=True)
class Symptoms:
    space: "Space"
    settings: Settings
    # A run of the setting, and the step at which it broke or is forecast to.
    run: TrialResult
    step: int
    # The gradient norms of steps that went well.
    healthy_norms: list[float]
    # The steps whose batches are unlike the others.
    odd_steps: list[range] = field(default_factory=list)
    # The module in which the first value overflows.
    module: str | None = None
    carries_state: bool = False

    @property
    def facts(self) -> Facts:
        return self.space.facts

    @property
    def options(self) -> dict[str, float]:
        return self.run.optimizer_options

    @property
    def changed_options(self) -> dict[str, float]:
        """The options that the job had changed by the break, with their new values."""
        last = self.run.last_optimizer_options
        return {name: x for name, x in last.items() if x != self.options.get(name, x)}

    @property
    def is_early(self) -> bool:
        return self.step <= EARLY_STEPS

    @cached_property
    def rates(self) -> list[float]:
        """The highest rate of each step until the break. Only a rescue records them."""
        return [rate for step, rate in self.run.points(RATE) if step <= self.step and rate]

    @cached_property
    def held_rate(self) -> float:
        """The rate of the first part of the run."""
        if self.rates:
            return median(self.rates[: max(1, len(self.rates) // 3)])
        own = self.space.plan.own
        return self.settings.lr * (own.peak_ratio if own else 1.0)

    @cached_property
    def rate_rose(self) -> bool:
        return max(self.rates, default=0.0) > RISEN_RATE * self.held_rate

    def listed(self, axis: str) -> list[Any]:
        """The values that the user gave an axis to choose among."""
        values = self.space.plan.axes.get(axis, [])
        return values if len(values) > 1 else []
