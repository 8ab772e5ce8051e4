"""Refuse a factory that would give a false map, before the search spends anything on it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from stabsearch.config.plan import Plan, safest
from stabsearch.core.attachment import Declared
from stabsearch.core.errors import StabsearchError
from stabsearch.core.experiment import Experiment
from stabsearch.core.facts import Facts
from stabsearch.core.settings import OPTIMIZER_PREFIX, PARAM_PREFIX, Cell, Settings, describe
from stabsearch.core.torch_warnings import once_each
from stabsearch.core.trial import Kind, Outcome, TrialResult
from stabsearch.core.worker_reports import DryRun, ScheduleReport
from stabsearch.diagnosis.case import Probe
from stabsearch.diagnosis.causes.silent_faults import is_spent_from_the_start
from stabsearch.sweep.budget import Prices
from stabsearch.sweep.optimizer_preflight import (
    refuse_idle_option,
    refuse_missing_options,
    rewritten_notes,
)

DRY_RUN_STEPS = 3
GENTLE_RATE, USUAL_RATE = 1e-5, 1e-3
# At the gentle rate, weight decay may be lost to rounding.
BRISK_RATE = 1e-2
# A param that leaves the numbers alone is still an axis if it changes the speed this much.
SPEED_EFFECT = 1.3
# A schedule shrinks with the job if half the job gets to this share of its peak, and sooner.
SQUEEZED_PEAK = 0.8

_FIXES = {
    "lr": "Build the optimizer with `lr=trial.lr`. If you load its state from a checkpoint, that "
    "overwrites the learning rate: set each group's 'lr' (and 'initial_lr') again afterwards.",
    "warmup_steps": "Pass `trial.warmup_steps` to your scheduler, or leave `scheduler` out for a "
    "linear warmup. A job whose `start_step` is past its warmup has none. Or list one value.",
    "batch_size": "Build your loader with `batch_size=trial.batch_size`, or pass samples as "
    "`data`, with more of them than one batch. Or list one value.",
}


class HasOwnSettings(Exception):
    """The factory gives a framework's Trainer. The plan is to be made again, with its settings."""

    def __init__(self, declared: Declared) -> None:
        self.declared = declared


def preflight(plan: Plan, probe: Probe, *, asks_what_is_declared: bool = False) -> Facts:
    axes = dict(plan.mapped_axes)
    if plan.baseline and plan.baseline.cell.precision not in axes["precision"]:
        axes["precision"] = [*axes["precision"], plan.baseline.cell.precision]
    cell = safest_cell(plan, axes)
    base = cell.at(GENTLE_RATE)
    variants = [
        base.changed({name: value})
        for name, values in axes.items()
        for value in (
            values if name in ("precision", plan.scale and plan.scale.axis) else values[-1:]
        )
    ]
    dry_runs = _DryRuns(plan, probe)
    first = plan.spec(base, Kind.PREFLIGHT, DRY_RUN_STEPS)
    (result,) = probe([replace(first, asks_what_is_declared=asks_what_is_declared)])
    if result.declared:
        raise HasOwnSettings(result.declared)
    dry_runs.results[base] = result
    dry_runs.run([base.changed({"lr": 2 * GENTLE_RATE}), *variants])
    base = next((each for each in [base, *variants] if dry_runs.of(each)), base)
    seen = dry_runs.of(base)
    if not seen:
        raise refuse_unrunnable(base, dry_runs.results[base])
    if seen.shared_weights:
        raise StabsearchError(
            f"Trials would share trained weights ({seen.shared_weights[0]}), so each would "
            "start where the last one ended. Build the model inside the factory, or "
            "`copy.deepcopy` the one that you load once."
        )
    if seen.own_scheduler and cell.warmup_start:
        raise StabsearchError(
            "warmup_start has no effect, since the workload's own scheduler owns the warmup. "
            "Leave it out, or make the starting learning rate one of the factory's params."
        )
    ignored = [name for name in _FIXES if dry_runs.ignores(base, name, axes.get(name, []))]
    if "lr" in ignored and seen.own_scheduler and _is_spent(plan, probe, base):
        ignored = [name for name in ignored if name == "batch_size"]  # the audit names the fault
    ignored += dry_runs.idle_params(base, axes)
    for name in ignored:
        swept = plan.rates.is_swept if name == "lr" else name in plan.chosen and len(axes[name]) > 1
        if swept:
            fix = _FIXES.get(name, "Use the argument in the factory, or list one value.")
            raise StabsearchError(
                f"The factory ignores {name}: changing it changed nothing, so the map would be "
                f"false. {fix}"
            )
    optimizers = dry_runs.results[base].optimizers
    refuse_missing_options(plan, optimizers)
    for name, values in axes.items():
        if name.startswith(OPTIMIZER_PREFIX) and dry_runs.is_idle_option(base, name, values):
            raise refuse_idle_option(name, values)
    is_whole = seen.batch_size == plan.ranks * base.cell.batch_size
    if plan.ranks > 1 and is_whole and "batch_size" not in ignored:
        raise StabsearchError(
            f"Each rank's batch has {base.cell.batch_size} samples, but batch_size is the total "
            "over all ranks. Build the loader with `trial.batch_size // trial.world_size`."
        )
    screened = {name: base.changed({"precision": name}) for name in axes["precision"]}
    dry_runs.run(list(screened.values()))
    if seen.validation_error:
        raise StabsearchError(
            "The held-out loss could not be computed. `validation` takes samples, as `data` does, "
            f"or a DataLoader, or a function that returns ready batches:\n{seen.validation_error}"
        )
    own_size = seen.batch_size_if_fixed or seen.batch_size
    timed = [result for result in dry_runs.results.values() if result.step_seconds]
    return Facts(
        **_schedule(plan, probe, base, follows_warmup="warmup_steps" not in ignored),
        **_target(plan, probe, base),
        data_size=seen.data_size,
        pretrained=seen.pretrained,
        normalised=seen.normalised,
        shrinkage=seen.shrinkage,
        has_validation=seen.has_validation,
        held_out_unit=seen.held_out_unit,
        # A worker's first run also loads the data, which it does only once.
        step_seconds=median([result.step_seconds or 0.0 for result in timed] or [0.0]),
        startup_seconds=min((result.startup_seconds for result in timed), default=0.0),
        environment=seen.environment | ({"ranks": str(plan.ranks)} if plan.ranks > 1 else {}),
        optimizer=seen.optimizer,
        own_scheduler=seen.own_scheduler,
        ignored=ignored,
        suspect_precisions=[
            name for name, each in screened.items() if not dry_runs.results[each].outcome.survived
        ],
        loader_batch_size=own_size if "batch_size" in ignored else None,
        launch=seen.launch,
        notes=_notes(ignored, seen)
        + _frozen_notes(screened, dry_runs)
        + rewritten_notes(optimizers),
        warnings=once_each(line for each in dry_runs.results.values() for line in each.warnings),
    )


def adapt_plan(plan: Plan, facts: Facts, prices: Prices) -> Plan:
    """Drop the default values of axes that the workload ignores, and allow for its warmup."""
    baseline = plan.baseline
    if "warmup_steps" in facts.ignored and "warmup_steps" not in plan.chosen:
        plan = plan.with_axis("warmup_steps", [baseline.cell.warmup_steps if baseline else 0])
    if facts.loader_batch_size and "batch_size" not in plan.chosen:
        plan = plan.with_axis("batch_size", [facts.loader_batch_size])
        if plan.job_samples:
            plan = replace(plan, job_steps=plan.steps_of_job(plan.cells[0]))
        if baseline:
            plan = replace(plan, baseline=baseline.changed({"batch_size": facts.loader_batch_size}))
    if plan.scale and facts.target_too_large:
        plan = replace(plan, scale=replace(plan.scale, run_target=False))
    if plan.share:
        cells = plan.mapped_cells
        ratio = fmean(map(prices.of_step, cells)) / prices.of_job_step(prices.middle_cell(cells))
        plan = replace(
            plan,
            own_warmup=facts.own_warmup,
            fixed_warmup=facts.fixed_warmup,
            shortest_run=facts.shortest_run,
            held_out_unit=facts.held_out_unit,
            cost_ratio=round(ratio, 9),
        ).with_lengths()
    return plan


def safest_cell(plan: Plan, axes: dict[str, list[Any]]) -> Cell:
    first = {name: values[0] for name, values in axes.items()}
    return plan.cell_at(first | {"precision": safest(axes["precision"])})


def refuse_unrunnable(
    base: Settings, result: TrialResult, unswept: Sequence[str] = ()
) -> StabsearchError:
    problem = {Outcome.OOM: "ran out of memory", Outcome.TIMEOUT: "hung"}.get(result.outcome)
    given = describe({name: v for name, v in base.to_dict().items() if name not in unswept})
    where = f"the preflight ({given})" if given else "the preflight"
    return StabsearchError(f"The workload {problem or 'failed'} in {where}:\n{result.detail}")


def _schedule(plan: Plan, probe: Probe, base: Settings, *, follows_warmup: bool) -> dict[str, Any]:
    """The schedule's shape, played without training, and whether a shorter job warms up sooner."""
    spec = replace(plan.spec(base, Kind.PREFLIGHT, 1), experiment=Experiment(audit_for=1))

    def schedule_of(job_steps: int) -> ScheduleReport:
        (result,) = probe([replace(spec, job_steps=job_steps)])
        return result.audit.schedule if result.audit else ScheduleReport()

    job = schedule_of(spec.job_steps)
    own_warmup = 0 if follows_warmup or job.warm_step <= 1 else job.warm_step
    is_fixed = False
    if own_warmup and plan.share:
        half = schedule_of(spec.job_steps // 2)
        is_sooner = half.warm_step < SQUEEZED_PEAK * own_warmup
        is_fixed = not (is_sooner and half.peak_rate >= SQUEEZED_PEAK * job.peak_rate)
    if not is_fixed:  # it is stated for a job of `plan.job_steps`
        own_warmup = round(own_warmup * plan.job_steps / spec.job_steps)
    return {
        "own_warmup": own_warmup,
        "fixed_warmup": is_fixed,
        "peak_share": job.peak_share,
        "schedule": job.shape,
    }


def _is_spent(plan: Plan, probe: Probe, base: Settings) -> bool:
    """Whether the schedule leaves nothing of the rate, so that changing that changes nothing."""
    settings = base.changed({"lr": plan.baseline.lr if plan.baseline else USUAL_RATE})
    spec = plan.spec(settings, Kind.PREFLIGHT, 1)
    (result,) = probe([replace(spec, experiment=Experiment(audit_for=1))])
    return result.audit is not None and is_spent_from_the_start(result.audit.schedule)


def _target(plan: Plan, probe: Probe, base: Settings) -> dict[str, Any]:
    if not (plan.scale and plan.runs_job):
        return {}
    target = plan.job_cell(base.cell).at(base.lr)
    (result,) = probe([replace(plan.spec(target, Kind.PREFLIGHT, 2), validation=None)])
    # Where memory ends on a CPU, the kernel may kill the worker before it can raise.
    too_large = result.outcome is Outcome.OOM or result.killed
    if not (too_large or result.is_evidence):
        raise refuse_unrunnable(target, result)
    return {"target_step_seconds": result.step_seconds, "target_too_large": too_large}


def _notes(ignored: list[str], seen: DryRun) -> list[str]:
    reasons = {
        "lr": "The factory sets its own learning rate, whatever lr says.",
        "warmup_steps": "The workload's schedule ignores warmup_steps, so warmup was not swept.",
        "batch_size": "The workload's batches keep their own size, whatever batch_size says.",
    }
    notes = [reasons[name] for name in ignored if name in reasons]
    if seen.ranks_share_batches:
        notes.append(
            "Every rank's first batch was the same. If the data is meant to be split, give the "
            "loader a DistributedSampler, or pass samples as `data`."
        )
    return notes


def _frozen_notes(screened: dict[str, Settings], dry_runs: "_DryRuns") -> list[str]:
    seen = {name: each for name in screened if (each := dry_runs.of(screened[name]))}
    kept = ", ".join(name for name, each in seen.items() if each.kept_frozen_half)
    widened = ", ".join(name for name, each in seen.items() if each.widened_frozen_half)
    notes = []
    if kept:
        notes.append(f"In {kept}, frozen weights kept the type that the factory gave them.")
    if widened:
        notes.append(
            f"In {widened}, frozen half-precision weights were widened to fp32, since the model "
            "does not run with both types. Do the same in the job."
        )
    return notes


class _DryRuns:
    def __init__(self, plan: Plan, probe: Probe) -> None:
        self._plan = plan
        self._probe = probe
        self.results: dict[Settings, TrialResult] = {}

    def run(self, settings: list[Settings]) -> None:
        new = [each for each in dict.fromkeys(settings) if each not in self.results]
        self.results.update(zip(new, self._run_dry(new, DRY_RUN_STEPS), strict=True))

    def of(self, settings: Settings) -> DryRun | None:
        """None where the dry run did not get to its end."""
        self.run([settings])
        return self.results[settings].dry_run

    def ignores(self, base: Settings, name: str, values: list[Any]) -> bool:
        current = base.to_dict()[name]
        others = [value for value in values if value != current]
        if name == "warmup_steps":  # one of a single step is none
            others = [value for value in others if max(value, current) > 1]
        other = others[-1] if others else 2 * current or 5
        mine, theirs = self.of(base), self.of(base.changed({name: other}))
        if not mine or not theirs:
            return False
        if name == "batch_size":
            return bool(mine.shapes and mine.shapes == theirs.shapes)
        return mine.rates == theirs.rates

    def idle_params(self, base: Settings, axes: dict[str, list[Any]]) -> list[str]:
        seen = self.of(base)
        unread = seen.unread_params if seen else []
        return [
            name
            for name, values in axes.items()
            if name.startswith(PARAM_PREFIX)
            and len(values) > 1
            and (name.removeprefix(PARAM_PREFIX) in unread or self._is_idle(base, name, values))
        ]

    def _is_idle(self, base: Settings, name: str, values: list[Any]) -> bool:
        variants = [base.changed({name: value}) for value in values]
        for variant in reversed(variants):
            if not _alike([self.of(base), self.of(variant)]):
                return False
        # It may act only later, or at a real rate. Before refusing, give it a whole trial.
        low, high = self._plan.rates.bounds
        change = {"lr": min(max(USUAL_RATE, low), high)}
        ends = [variants[0].changed(change), variants[-1].changed(change)]
        results = self._run_dry(ends, self._plan.trial_steps)
        speeds = [result.step_seconds or 1.0 for result in results]
        same_speed = abs(math.log(speeds[0] / speeds[1])) < math.log(SPEED_EFFECT)
        return same_speed and _alike([result.dry_run for result in results])

    def is_idle_option(self, base: Settings, name: str, values: list[float]) -> bool:
        """Whether training is the same at its least and its greatest value, even in a trial."""
        if len(values) < 2:
            return False
        ends = [base.changed({name: value}) for value in (min(values), max(values))]
        self.run(ends)
        if not _trained_alike(*(self.results[each] for each in ends)):
            return False
        brisk = [each.changed({"lr": BRISK_RATE}) for each in ends]
        lengths = (DRY_RUN_STEPS, self._plan.trial_steps)
        return all(_trained_alike(*self._run_dry(brisk, steps)) for steps in lengths)

    def _run_dry(self, settings: list[Settings], steps: int) -> list[TrialResult]:
        specs = [self._plan.spec(each, Kind.PREFLIGHT, steps) for each in settings]
        # One look at the held-out data is enough, and its batches may be large.
        has_looked = any(each.dry_run for each in self.results.values())
        return self._probe([replace(s, validation=None) if has_looked else s for s in specs])


def _trained_alike(one: TrialResult, other: TrialResult) -> bool:
    survived = one.outcome.survived and other.outcome.survived
    return survived and one.curves == other.curves and one.movement == other.movement


def _alike(dry_runs: list[DryRun | None]) -> bool:
    behaviours = {each and each.behaviour for each in dry_runs}
    return len(behaviours) == 1 and None not in behaviours
