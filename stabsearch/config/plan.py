"""A config with every default filled in: what the sweep will do."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import PlainSerializer, PlainValidator

from stabsearch.config import lengths
from stabsearch.core.command import Command
from stabsearch.core.scale import Scale
from stabsearch.core.seeds import KeyPart, seed_for
from stabsearch.core.settings import PARAM_PREFIX, PRECISIONS, Cell, Settings
from stabsearch.core.template import Template
from stabsearch.core.trial import Kind, TrialSpec

# The rates that a search may reach when the user sets no bounds.
WIDEST_RATES = (1e-12, 1e4)
_FlatSettings = Annotated[
    Settings, PlainValidator(Settings.from_dict), PlainSerializer(Settings.to_dict)
]


@dataclass(frozen=True, kw_only=True)
class RateAxis:
    """Bounds that the user set are kept; missing ones widen until they hold the limit."""

    low: float | None = None
    high: float | None = None
    values: list[float] | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        if self.values:
            return min(self.values), max(self.values)
        low, high = self.low or WIDEST_RATES[0], self.high or WIDEST_RATES[1]
        return min(low, high), max(low, high)

    @property
    def is_swept(self) -> bool:
        return self.bounds[0] < self.bounds[1]

    def nearest(self, lr: float) -> float:
        if self.values:
            return min(self.values, key=lambda value: abs(math.log(value / lr)))
        return min(max(float(f"{lr:.3g}"), self.bounds[0]), self.bounds[1])

    def at_most(self, lr: float) -> float | None:
        """The highest allowed rate that is not above `lr`."""
        if self.values:
            return max((value for value in self.values if value <= lr), default=None)
        return min(lr, self.bounds[1]) if lr >= self.bounds[0] else None


@dataclass(frozen=True, kw_only=True)
class Plan:
    label: str
    rates: RateAxis
    # Each axis but the rate, with its values. `chosen` names those that the user gave.
    axes: dict[str, list[Any]]
    chosen: list[str]
    max_grad_norm: float | None
    warmup_start: float
    baseline: _FlatSettings | None
    trial_steps: int
    job_steps: int
    budget_steps: int | None
    budget_trials: int | None
    budget_seconds: float | None
    confirm_runs: int  # 0 for the map alone
    confirm_steps: int
    seed: int
    # A check judges the baseline and looks for no recommendation.
    check: bool = False
    # The time for scanning the data: None for no limit, 0 for no scan.
    scan_seconds: float | None = 0
    scan_forward: bool = False
    command: list[str] | None = None
    templates: tuple[Template, ...] = ()
    # With a share, trials are miniatures, and the lengths follow from it unless they are `chosen`.
    budget_share: float | None = None
    # The steps of a warmup that does not follow `warmup_steps`.
    own_warmup: int = 0
    # What a script's arguments or source say of it: steps, or below 1 a share of the job.
    stated_warmup: float = 0.0
    # Its sizes are an axis. The job, and so the baseline, is at its target.
    scale: Scale | None = None
    # What a step of the search costs on average, in steps of the job.
    cost_ratio: float = 1.0
    # The samples in a batch of a held-out loader, which is not split.
    held_out_unit: int = 1
    ranks: int = 1

    @property
    def placeholders(self) -> set[str]:
        return Command(argv=tuple(self.command or ()), templates=self.templates).placeholders

    @property
    def has_only_curves(self) -> bool:
        """Whether the model is out of reach, so that no ablation shows a dead run."""
        return bool(self.command)

    def scout_rate(self, lr: float) -> float:
        """A scout may go below the user's range, since all of the range may be dead."""
        return float(f"{lr:.3g}")

    @cached_property
    def cells(self) -> list[Cell]:
        rows = itertools.product(*self.axes.values())
        return [self.cell_at(dict(zip(self.axes, row, strict=True))) for row in rows]

    @property
    def has_budget(self) -> bool:
        return bool(self.budget_steps or self.budget_trials)

    @property
    def mapped_axes(self) -> dict[str, list[Any]]:
        """A check maps its baseline's cell alone."""
        if not (self.check and self.baseline):
            return self.axes
        sizes = {self.scale.axis: self.scale.sizes} if self.scale else {}
        return {name: [value] for name, value in self.baseline.cell.axes().items()} | sizes

    @property
    def mapped_cells(self) -> list[Cell]:
        return self.small_cells(self.baseline.cell) if self.check and self.baseline else self.cells

    def small_cells(self, cell: Cell) -> list[Cell]:
        """The cell at each size that is swept. Without `scale`, this and the next are the cell."""
        return (
            [self.scale.resized(cell, size) for size in self.scale.sizes] if self.scale else [cell]
        )

    def job_cell(self, cell: Cell) -> Cell:
        return self.scale.resized(cell, self.scale.target) if self.scale else cell

    @property
    def runs_job(self) -> bool:
        """Whether the job's own model may be built."""
        return not self.scale or self.scale.run_target

    def spec(self, settings: Settings, kind: Kind, steps: int, *seed_key: KeyPart) -> TrialSpec:
        seed, job_steps = seed_for(self.seed, kind, *seed_key), self.job_steps
        return TrialSpec(
            settings=settings,
            seed=seed,
            steps=steps,
            job_steps=job_steps,
            kind=kind,
            validation=self._validation(kind, steps),
        )

    def miniature(self, settings: Settings, kind: Kind, steps: int, *key: KeyPart) -> TrialSpec:
        spec = self.spec(settings, kind, min(steps, self.job_steps), *key)
        if steps >= self.job_steps:
            return spec
        scale = lengths.warmup_scale(settings.cell.warmup_steps, steps, self.job_steps)
        return replace(spec, job_steps=steps, miniature=True, warmup_scale=round(scale, 6))

    def trial(self, settings: Settings, kind: Kind, *seed_key: KeyPart) -> TrialSpec:
        """One of those that the map is drawn from."""
        make = self.miniature if self.budget_share else self.spec
        return make(settings, kind, self.trial_length(settings.cell), *seed_key)

    def _validation(self, kind: Kind, steps: int) -> tuple[int, int] | None:
        """The same batches for every cell, since a loss may depend on their size."""
        if not kind.is_trial:
            return (1, self._held_out_batch) if kind is Kind.PREFLIGHT else None
        if kind.is_search and not self.budget_share:
            return None
        wanted = max(lengths.HELD_OUT_SHARE * steps, lengths.MIN_HELD_OUT / self._held_out_batch)
        size, unit = self._held_out_batch, self.held_out_unit
        return math.ceil(math.ceil(math.ceil(wanted) * size / unit) * unit / size), size

    @property
    def _held_out_batch(self) -> int:
        own = [self.baseline.cell.batch_size] if self.baseline else []
        return int(min(*self.mapped_axes["batch_size"], *own, math.inf))

    def cell_at(self, values: Mapping[str, Any]) -> Cell:
        own = {name: value for name, value in values.items() if not name.startswith(PARAM_PREFIX)}
        params = [(name.removeprefix(PARAM_PREFIX), values[name]) for name in values.keys() - own]
        own.setdefault("max_grad_norm", self.max_grad_norm)
        return Cell(**own, params=tuple(sorted(params)), warmup_start=self.warmup_start)

    def trial_length(self, cell: Cell) -> int:
        """A run that ends inside its warmup proves nothing."""
        if self.budget_share:
            return self.trial_steps
        return max(self.trial_steps, 2 * cell.warmup_steps)

    def confirm_length(self, cell: Cell) -> int:
        least = max(self.confirm_steps, self.trial_length(cell))
        if not self.budget_share:
            return least
        past_warmup = math.ceil(lengths.PAST_WARMUP * max(cell.warmup_steps, self.own_warmup))
        return min(self.job_steps, max(least, past_warmup))

    @property
    def required_runs(self) -> int:
        """Of a confirmation. Under a share, one will do where no more can be paid for."""
        is_set = not self.budget_share or "confirm.runs" in self.chosen
        return self.confirm_runs if is_set else 1

    def confirm_count(self, cell: Cell) -> int:
        if not self.budget_share or "confirm.runs" in self.chosen:
            return self.confirm_runs
        steps = lengths.CONFIRMATION_SHARE * self.budget_share * self.job_steps
        return min(self.confirm_runs, max(1, int(steps / self.confirm_length(cell))))

    @property
    def search_share(self) -> float:
        """The search's part of `budget.share`."""
        if self.scale:
            return lengths.SIZES_SEARCH_SHARE
        warmup = max(min(self.mapped_axes["warmup_steps"]), self.own_warmup)
        return lengths.search_share(
            (self.budget_share or 1.0) * self.job_steps, warmup * self.required_runs
        )

    def with_share(self, share: float) -> Self:
        cells = math.prod(map(len, self.mapped_axes.values()))
        sized: dict[str, Any] = {"budget_share": share}
        if "trial_steps" not in self.chosen:
            steps = replace(self, **sized).search_share * share * self.job_steps / self.cost_ratio
            sized["trial_steps"] = lengths.trial_steps(steps, self.job_steps, cells)
            if self.scale and self.runs_job:
                most = lengths.target_trial_steps(share * self.job_steps)
                sized["trial_steps"] = min(sized["trial_steps"], most)
        if "confirm.steps" not in self.chosen:
            sized["confirm_steps"] = lengths.confirm_steps(
                share, self.job_steps, replace(self, **sized).required_runs
            )
        return replace(self, **sized)

    def with_axis(self, name: str, values: list[Any]) -> Self:
        return replace(self, axes={**self.axes, name: values})


def safest(precisions: list[str]) -> str:
    return min(precisions, key=PRECISIONS.index)
