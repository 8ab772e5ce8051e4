"""What a sweep has spent, as samples times parameters, and what its budget leaves."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from stabsearch.config.plan import Plan
from stabsearch.core.errors import OutOfBudget
from stabsearch.core.experiment import ABLATED_LAYERS, ABLATION_BATCHES
from stabsearch.core.scale import Scale
from stabsearch.core.settings import Cell
from stabsearch.core.trial import Kind, Trial, TrialResult, TrialSpec
from stabsearch.sweep.policy import PLANNING

# Forward passes of the intact model, and without the first, the last and each other layer.
ABLATION_STEPS = math.ceil(ABLATION_BATCHES * (3 + ABLATED_LAYERS) / 3)


class Prices:
    """The cost of a step in each cell. A model that is not yet built counts as the largest."""

    def __init__(self, scale: Scale | None = None) -> None:
        self._scale = scale
        self._parameters = dict[object, int]()
        self._by_size: dict[float, int] = {}
        # What starting a run is charged, in steps.
        self.start_steps = 0

    def learn(self, spec: TrialSpec, result: TrialResult) -> None:
        if result.parameters:
            self._parameters[spec.settings.cell.params] = result.parameters
            size = self._size_of(spec.settings.cell)
            self._by_size[size] = max(result.parameters, self._by_size.get(size, 0))

    def of_step(self, cell: Cell) -> float:
        known = self._parameters.get(cell.params)
        return cell.batch_size * (known or self._at_size(self._size_of(cell)))

    def of_job_step(self, cell: Cell) -> float:
        return self.of_step(self._scale.resized(cell, self._scale.target) if self._scale else cell)

    def _size_of(self, cell: Cell) -> float:
        return self._scale.size_of(cell) if self._scale else 1.0

    def _at_size(self, size: float) -> float:
        """Parameters are quadratic in a width, and linear in a depth. A script's are not known."""
        if size in self._by_size or not self._by_size:
            return self._by_size.get(size, size)
        from scipy.optimize import nnls  # the workers start before SciPy is imported

        powers = [[(each / size) ** power for power in range(3)] for each in self._by_size]
        return float(nnls(powers, list(self._by_size.values()))[0].sum())

    def of_run(self, spec: TrialSpec, result: TrialResult) -> float:
        steps = self.start_steps + result.steps + result.extra_steps
        return steps * self.of_step(spec.settings.cell)

    def middle_cell(self, cells: Iterable[Cell]) -> Cell:
        ranked = sorted(cells, key=self.of_step)
        return ranked[(len(ranked) - 1) // 2]


def most_steps(spec: TrialSpec) -> float:
    """With its evaluation, and the passes that follow any run."""
    if spec.kind in (Kind.PREFLIGHT, Kind.SEEDS):
        return spec.steps + 1
    ablation = ABLATION_STEPS if spec.experiment and spec.experiment.ablate_layers else 0
    return spec.steps + (spec.validation or (0, 0))[0] / 3 + PLANNING.extra_steps + ablation


class Budget:
    """A stored trial is charged when a stage asks for it, so a resumed sweep decides as before."""

    def __init__(self, scale: Scale | None = None) -> None:
        self.prices = Prices(scale)
        self.spent = 0.0
        self._charged: set[TrialSpec] = set()
        self._plan: Plan | None = None
        self._reserved = 0.0
        # The trials that the folder holds, and the cost of interrupted work that is yet to count.
        self._stored: set[TrialSpec] = set()
        self._lost = 0.0
        # The share of the job that may come on top, the cost that has, and whether more may now.
        self._share_on_top = 0.0
        self._added = 0.0
        self._is_on_top = False
        # The cell whose job the share is of.
        self.job: Cell | None = None

    def open(self, plan: Plan) -> None:
        """Until a cell is chosen, the job is one of middling cost."""
        self.job = self.prices.middle_cell(plan.mapped_cells)
        # The default budget has had the usual start-ups taken off it already.
        self.prices.start_steps = plan.start_steps if plan.budget_share else 0
        self._plan = plan
        self._share_on_top = plan.steps_on_top / plan.job_steps

    def resume(self, stored: Sequence[Trial], lost: float) -> None:
        """Interrupted work counts only once the stored trials have been asked for again.

        So does a longer run that hung or could not be run, since it will be run again.
        """
        again = [t for t in stored if not (t.result.is_evidence or t.spec.kind.is_search)]
        self._stored = {trial.spec for trial in stored if trial not in again}
        self.lose(lost + sum(self.prices.of_run(trial.spec, trial.result) for trial in again))

    def lose(self, cost: float) -> None:
        """It counts against a share that the user set, and comes on top of the default."""
        if self._plan and self._plan.budget_share:
            self._lost += cost

    def leave_out(self, trials: Iterable[Trial]) -> None:
        """Do not charge for these, which were run to answer another question."""
        for trial in trials:
            self._charged.add(trial.spec)
            self.prices.learn(trial.spec, trial.result)

    def charge(self, spec: TrialSpec, result: TrialResult) -> float:
        self.prices.learn(spec, result)
        cost = self.prices.of_run(spec, result)
        self.spent += cost
        return cost

    def charge_trials(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            if trial.spec not in self._charged:
                self._charged.add(trial.spec)
                self.charge(trial.spec, trial.result)
                if trial.spec not in self._stored:
                    self.spent += self._lost
                    self._lost = 0.0

    def total(self, job: Cell | None = None) -> float:
        job = job or self.job
        if not (job and self._plan and self._plan.share):
            return math.inf
        return PLANNING.usable * self._plan.share * self._price_of_job(job)

    def _price_of_job(self, job: Cell) -> float:
        return self._plan.steps_of_job(job) * self.prices.of_job_step(job) if self._plan else 0.0

    @property
    def left(self) -> float:
        added = self._most_added if self._is_on_top else self._added
        return self.total() + added - self.spent - self._reserved

    @property
    def _most_added(self) -> float:
        return self._share_on_top * self._price_of_job(self.job) if self.job else 0.0

    def extend(self, cost: float) -> None:
        """Add to the default budget, as far as may be, so that this much is left."""
        if self._share_on_top:
            self._added = min(self._most_added, self._added + max(0.0, cost - self.left))

    def guarantee(self, cost: float) -> None:
        """Within `on_top`: let more come on top of the default, until this much is left."""
        if self._share_on_top and self.job:
            lacking = max(0.0, cost - self.left) / PLANNING.usable
            self._share_on_top += lacking / self._price_of_job(self.job)

    def start_again(self) -> None:
        """For a race in another cell, after a fault has ruled out the first."""
        self.extend((1 - PLANNING.wide_search_share) * self.total())

    @contextmanager
    def on_top(self, applies: bool = True) -> Iterator[None]:
        """What is spent here, but for a little, comes on top of the default budget."""
        if self._is_on_top or not (applies and self._share_on_top):
            yield
            return
        before = self.spent
        self._is_on_top = True
        try:
            yield
        finally:
            self._is_on_top = False
            beyond = self.spent - before - PLANNING.explaining_share * self.total()
            overdrawn = min(-self.left, self.spent - before)
            self._added = min(self._most_added, self._added + max(0.0, beyond, overdrawn))

    def steps_left(self, cell: Cell) -> float:
        return self.left / self.prices.of_step(cell)

    def price(self, specs: Iterable[TrialSpec]) -> float:
        new = (spec for spec in specs if spec not in self._charged)
        return sum(self.most_steps(spec) * self.prices.of_step(spec.settings.cell) for spec in new)

    def most_steps(self, spec: TrialSpec) -> float:
        return self.prices.start_steps + most_steps(spec)

    def affords(self, specs: Iterable[TrialSpec]) -> bool:
        specs = list(specs)
        lost = 0.0 if self._stored.issuperset(specs) else self._lost
        price = self.price(specs)
        return not price or price + lost <= self.left

    def require(self, specs: Iterable[TrialSpec]) -> None:
        if not self.affords(specs):
            raise OutOfBudget

    @contextmanager
    def keeping(self, cost: float) -> Iterator[None]:
        """Hold some back for a later stage."""
        self._reserved += cost
        try:
            yield
        finally:
            self._reserved -= cost
