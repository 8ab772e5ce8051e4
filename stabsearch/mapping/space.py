"""The cells of a sweep, and what is known of them before any trial."""

import math
from dataclasses import dataclass
from functools import cached_property

from stabsearch.config.plan import Plan
from stabsearch.core.facts import Facts
from stabsearch.core.settings import Cell
from stabsearch.mapping.policy import FORECAST, SEARCH
from stabsearch.stats.kernel import CellPrior
from stabsearch.stats.scaling import Job


def usual_limit(optimizer: str) -> float:
    return SEARCH.usual_sgd_limit if "SGD" in optimizer else SEARCH.usual_adaptive_limit


@dataclass(frozen=True)
class Space:
    plan: Plan
    facts: Facts
    # In place of the optimizer's usual limit, where the optimizer is not known.
    expected_limit: float | None = None

    @cached_property
    def targets(self) -> list[Cell]:
        """The cells whose limits are wanted."""
        baseline = self.plan.small_cells(self.plan.baseline.cell) if self.plan.baseline else []
        return list(dict.fromkeys([*self.plan.mapped_cells, *baseline]))

    @cached_property
    def scouts(self) -> dict[Cell, Cell]:
        """For each costly cell, the one with a short warmup that stands in for it."""
        return {
            cell: cell.changed({"warmup_steps": self.plan.trial_steps // 2})
            for cell in self.targets
            if self.plan.trial_length(cell) > SEARCH.costly_length * self.plan.trial_steps
        }

    @cached_property
    def cells(self) -> dict[Cell, int]:
        """The targets and their scouts, each with its position in the model."""
        cells = dict.fromkeys([*self.targets, *self.scouts.values()])
        return {cell: position for position, cell in enumerate(cells)}

    def is_target(self, cell: Cell) -> bool:
        return self.cells[cell] < len(self.targets)

    @cached_property
    def prior(self) -> CellPrior:
        return CellPrior(list(self.cells))

    def job_of(self, cell: Cell, steps: float) -> Job:
        scale = self.plan.scale
        return Job(steps, scale.size_of(cell) if scale else 1.0, cell.batch_size)

    def epochs(self, cell: Cell, steps: int) -> float:
        """0 where the data's size is not known."""
        return steps * cell.batch_size / self.facts.data_size if self.facts.data_size else 0.0

    def needs_real_length(self, cell: Cell) -> bool:
        """A short job that repeats its data may overfit, and no shorter run would show it."""
        steps = self.plan.job_steps
        repeats = self.epochs(cell, steps) >= FORECAST.repeating_epochs
        return self.facts.has_validation and repeats and steps <= FORECAST.short_job

    @property
    def centre(self) -> float:
        return math.log2(self.expected_limit or usual_limit(self.facts.optimizer))
