"""The cells of a sweep, and what is known of them before any trial."""

import math
from dataclasses import dataclass
from functools import cached_property

from stabsearch.config.plan import Plan
from stabsearch.core.facts import Facts
from stabsearch.core.settings import Cell
from stabsearch.core.trial import Kind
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
    def cells(self) -> dict[Cell, int]:
        """Each cell's position in the model. Cells whose trials are alike share one."""
        positions = {cell: position for position, cell in enumerate(self._as_tried)}
        return {cell: positions[self.plan.trial_cell(cell)] for cell in self.targets} | positions

    @cached_property
    def _as_tried(self) -> list[Cell]:
        return list(dict.fromkeys(map(self.plan.trial_cell, self.targets)))

    @cached_property
    def prior(self) -> CellPrior:
        return CellPrior(self._as_tried)

    def job_of(self, cell: Cell, steps: float) -> Job:
        scale = self.plan.scale
        return Job(steps, scale.size_of(cell) if scale else 1.0, cell.batch_size)

    def epochs(self, cell: Cell, steps: int) -> float:
        """0 where the data's size is not known."""
        return steps * cell.batch_size / self.facts.data_size if self.facts.data_size else 0.0

    def needs_real_length(self, cell: Cell) -> bool:
        """A short job that repeats its data may overfit, and no shorter run would show it."""
        steps = self.plan.steps_of_job(cell)
        repeats = self.epochs(cell, steps) >= FORECAST.repeating_epochs
        return self.facts.has_validation and repeats and steps <= FORECAST.short_job

    @property
    def centre(self) -> float:
        expected = self.expected_limit or self.facts.expected_limit
        return math.log2(expected or usual_limit(self.facts.optimizer))

    @cached_property
    def trial_centre(self) -> float:
        """Trials that end inside the warmup need a higher peak to fail."""
        trial = self.plan.trial(self.targets[0].at(1.0), Kind.SEARCH)
        return self.centre + self.plan.octaves_below_peak(trial)
