"""A config with every default filled in: what the sweep will do."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import PlainSerializer, PlainValidator

from stabsearch.config import lengths
from stabsearch.config.values import steps_in
from stabsearch.core.attachment import Declared, Survey
from stabsearch.core.command import Command
from stabsearch.core.scale import Scale
from stabsearch.core.seeds import OWN_SEED, KeyPart, seed_for
from stabsearch.core.settings import PRECISIONS, Cell, Settings, nested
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
    # A rescue is the check of a job that broke within this many steps.
    within: int | None = None
    # The time for scanning the data: None for no limit, 0 for no scan.
    scan_seconds: float | None = 0
    scan_forward: bool = False
    command: list[str] | None = None
    templates: tuple[Template, ...] = ()
    # The user's cap on everything, or else the default. Lengths that are not `chosen` follow from
    # it. There is neither where the config sets lengths or counts, or gives no length for its job.
    budget_share: float | None = None
    default_share: float | None = None
    # The steps of a warmup that does not follow `warmup_steps`, and whether it ignores `job_steps`.
    own_warmup: int = 0
    fixed_warmup: bool = False
    # The shortest run that can be judged, where a script logs seldom.
    shortest_run: int = 0
    # What a script's arguments or templates say of it: steps, or below 1 a share of the job.
    stated_warmup: float = 0.0
    # Its sizes are an axis. The job, and so the baseline, is at its target.
    scale: Scale | None = None
    # What a step of the search costs on average, in steps of the job.
    cost_ratio: float = 1.0
    # The samples in a batch of a held-out loader, which is not split.
    held_out_unit: int = 1
    ranks: int = 1
    # In place of `job_steps`, which is then that of the largest batch size.
    job_samples: int | None = None
    # Under it, the warmups that were given as percentages, by their steps at that batch size.
    warmup_percentages: dict[str, str] = field(default_factory=dict)
    # The own settings of a script that is attached to. The plan is provisional until it has them.
    own: Survey | None = None
    # Those of a framework's Trainer, once a factory has turned out to give one.
    declared: Declared | None = None

    @property
    def placeholders(self) -> set[str]:
        return Command(argv=tuple(self.command or ()), templates=self.templates).placeholders

    @property
    def is_attached(self) -> bool:
        return Command(argv=tuple(self.command or ()), templates=self.templates).is_attached

    @property
    def ignores_seeds(self) -> bool:
        return self.has_only_curves and "seed" not in self.placeholders

    @cached_property
    def has_only_curves(self) -> bool:
        """Whether the model is out of reach, so that no ablation shows a dead run."""
        return bool(self.command) and not self.is_attached

    @property
    def start_steps(self) -> int:
        """What starting a run costs, in steps."""
        return self.own.start_steps if self.own else 0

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

    def steps_of_job(self, cell: Cell) -> int:
        return math.ceil(self.job_samples / cell.batch_size) if self.job_samples else self.job_steps

    def spec(self, settings: Settings, kind: Kind, steps: int, *seed_key: KeyPart) -> TrialSpec:
        seed = self._own_seed if self.within else seed_for(self.seed, kind, *seed_key)
        job_steps = self.steps_of_job(settings.cell)
        return TrialSpec(
            settings=settings,
            seed=seed,
            steps=steps,
            job_steps=job_steps,
            kind=kind,
            validation=self._validation(kind, steps),
            own=self.own,
            is_rescue=bool(self.within),
        )

    @property
    def _own_seed(self) -> int:
        """That of the job itself, as `launch` runs it."""
        if not self.command:
            return seed_for(self.seed, Kind.CONFIRM, "the job")
        return self.seed if "seed" in self.placeholders else OWN_SEED

    def run(self, settings: Settings, kind: Kind, steps: int, *seed_key: KeyPart) -> TrialSpec:
        """The job's first steps, with its warmup shortened only if they would end inside it."""
        spec = self.spec(settings, kind, steps, *seed_key)
        return spec if steps >= self.past_warmup(settings.cell) else self._shortened(spec)

    def trial(self, settings: Settings, kind: Kind, *seed_key: KeyPart) -> TrialSpec:
        """One of the short runs that the map is drawn from."""
        return self._shortened(
            self.spec(settings, kind, self.trial_length(settings.cell), *seed_key)
        )

    def trial_cell(self, cell: Cell) -> Cell:
        """The cell with the warmup that its trials have."""
        return replace(cell, warmup_steps=min(cell.warmup_steps, self.trial_length(cell) // 2))

    def _shortened(self, spec: TrialSpec) -> TrialSpec:
        """With a warmup of at most half of the run. The workload's own shrinks with its job."""
        warmup = self.real_warmup(spec.settings.cell)
        if warmup <= spec.steps // 2 or self.fixed_warmup:
            return spec
        scale = spec.steps // 2 / warmup
        job_steps = math.ceil(scale * spec.job_steps) if self.own_warmup else spec.job_steps
        return replace(
            spec, warmup_scale=math.floor(scale * 1e9) / 1e9, job_steps=max(job_steps, spec.steps)
        )

    def warmup_of(self, spec: TrialSpec) -> int:
        """The steps that the run warms up for, by either kind of warmup."""
        if self.fixed_warmup:
            return self.own_warmup
        return max(spec.warmup_steps, self.own_warmup * spec.job_steps // self.job_steps)

    def octaves_below_peak(self, spec: TrialSpec) -> float:
        """How far short of its rate a run stays, if it ends inside its warmup."""
        return math.log2(max(1.0, self.warmup_of(spec) / spec.steps))

    def past_warmup(self, cell: Cell) -> int:
        """The shortest run that shows the job at its peak rate."""
        past_warmup = math.ceil(lengths.RUN_PAST_WARMUP * self.real_warmup(cell))
        return min(self.steps_of_job(cell), past_warmup)

    def real_warmup(self, cell: Cell) -> int:
        """The steps that the job warms up for."""
        return self.warmup_of(self.spec(cell.at(1.0), Kind.LONGER, 1))

    def _validation(self, kind: Kind, steps: int) -> tuple[int, int] | None:
        """The same batches for every cell, since a loss may depend on their size."""
        if not kind.is_trial:
            return (1, self._held_out_batch) if kind is Kind.PREFLIGHT else None
        if kind.is_search:
            return None
        wanted = max(lengths.HELD_OUT_SHARE * steps, lengths.MIN_HELD_OUT / self._held_out_batch)
        if own := self.own:
            # A script's own evaluation is taken whole, unless it costs more than the run.
            if not own.evaluates or own.evaluation_steps > steps:
                return None
            wanted = 3 * own.evaluation_steps or wanted
        size = self._held_out_batch
        unit = self.held_out_unit
        return math.ceil(math.ceil(math.ceil(wanted) * size / unit) * unit / size), size

    @property
    def _held_out_batch(self) -> int:
        own = [self.baseline.cell.batch_size] if self.baseline else []
        return int(min(*self.mapped_axes["batch_size"], *own, math.inf))

    def cell_at(self, values: Mapping[str, Any]) -> Cell:
        fixed = {"max_grad_norm": self.max_grad_norm, "warmup_start": self.warmup_start}
        cell = Cell.from_dict(fixed | nested(values))
        if percentage := self.warmup_percentages.get(str(cell.warmup_steps)):
            return replace(cell, warmup_steps=steps_in(percentage, self.steps_of_job(cell)))
        return cell

    def values_of(self, cell: Cell) -> dict[str, Any]:
        """The inverse of `cell_at`: each of its values as the axis lists it."""
        for listed, percentage in self.warmup_percentages.items():
            if steps_in(percentage, self.steps_of_job(cell)) == cell.warmup_steps:
                return cell.axes() | {"warmup_steps": int(listed)}
        return cell.axes()

    @property
    def share(self) -> float | None:
        """The budget for everything, as a share of the job."""
        return self.budget_share or self.default_share

    @property
    def steps_on_top(self) -> float:
        """What a slow start or a failure may add. Nothing is added to the user's own budget."""
        if self.budget_share or self.within or not self.default_share:
            return 0.0
        share = min(lengths.MOST_ON_TOP * self.default_share, lengths.MOST_JOBS)
        return max(lengths.SOUND_STEPS, share * self.job_steps)

    def trial_length(self, cell: Cell) -> int:
        """A trial is lengthened for its warmup only a little, and not at all within a share."""
        steps = max(self.trial_steps, math.ceil(lengths.TRIAL_PAST_WARMUP * cell.warmup_steps))
        longest = self.trial_steps if self.share else lengths.LONGEST_TRIAL * self.trial_steps
        return steps if steps <= longest else self.trial_steps

    def confirm_length(self, cell: Cell) -> int:
        """It reaches past the warmup, unless that would take too much of the budget."""
        if not self.share:
            past_warmup = math.ceil(lengths.TRIAL_PAST_WARMUP * cell.warmup_steps)
            return max(self.confirm_steps, self.trial_steps, past_warmup)
        past_warmup = self.past_warmup(cell)
        allowed = lengths.REAL_WARMUP_SHARE * self.share * self.steps_of_job(cell)
        if self.fixed_warmup or past_warmup * self.required_runs <= allowed:
            return max(self.confirm_steps, past_warmup)
        return self.confirm_steps

    @property
    def required_runs(self) -> int:
        """Of a confirmation. Within a share, one will do unless more were asked for."""
        is_set = not self.share or "confirm.runs" in self.chosen
        return self.confirm_runs if is_set else min(1, self.confirm_runs)

    def confirm_count(self, cell: Cell) -> int:
        if not self.share or "confirm.runs" in self.chosen:
            return self.confirm_runs
        steps = lengths.CONFIRMATION_SHARE * self.share * self.steps_of_job(cell)
        return min(self.confirm_runs, max(1, int(steps / self.confirm_length(cell))))

    @property
    def needed_share(self) -> float:
        """What a sound answer costs, as a share of the job."""
        if self.within:
            return lengths.RESCUE_RUNS * max(self.within, lengths.SHORTEST_BREAK) / self.job_steps
        listed = (
            values
            for name, values in self.mapped_axes.items()
            if name in self.chosen and not (self.scale and name == self.scale.axis)
        )
        further = sum(min(len(values) - 1, lengths.MOST_RIVALS) for values in listed)
        if self.baseline and not (self.check or self.own or self.declared):
            further += 1
        steps = lengths.needed_steps(
            self.job_steps,
            further,
            fixed_warmup=self.own_warmup if self.fixed_warmup else 0,
            shortest=self.shortest_run,
        )
        if self.budget_share:  # the default budget leaves room for start-ups beside it
            steps += lengths.USUAL_RUNS * self.start_steps
        return round(steps / self.job_steps, 9)

    def with_lengths(self) -> Self:
        """Settle the default budget, and the lengths that follow from the budget."""
        if not self.share:
            return self
        starts = lengths.USUAL_RUNS * self.start_steps / self.job_steps
        share = self.budget_share or max(lengths.DEFAULT_SHARE - starts, self.needed_share)
        if self.within and not self.budget_share:
            share = self.needed_share
        steps = share * self.job_steps
        sized: dict[str, Any] = {} if self.budget_share else {"default_share": share}
        if "trial_steps" not in self.chosen:
            trial_steps = lengths.trial_steps(steps / self.cost_ratio, self.job_steps)
            sized["trial_steps"] = max(trial_steps, self.shortest_run)
        if "confirm.steps" not in self.chosen:
            confirm_steps = lengths.confirm_steps(steps, self.job_steps, self.required_runs)
            sized["confirm_steps"] = max(confirm_steps, self.shortest_run)
        return replace(self, **sized)

    def with_axis(self, name: str, values: list[Any]) -> Self:
        return replace(self, axes={**self.axes, name: values})


def safest(precisions: list[str]) -> str:
    return min(precisions, key=PRECISIONS.index)
