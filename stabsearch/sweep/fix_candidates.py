"""The changes that might cure a baseline, on each axis but the learning rate."""

import itertools
from typing import Any

from stabsearch.core.settings import OPTIMIZER_PREFIX, Cell, Settings
from stabsearch.core.summary import BaselineVerdict, Diagnosis
from stabsearch.core.trial import TrialResult
from stabsearch.diagnosis.causes.growth_faults import coming_break
from stabsearch.diagnosis.causes.scope import params_of
from stabsearch.diagnosis.cures import CURES, Cure, pointed_to_by
from stabsearch.diagnosis.symptoms import Symptoms
from stabsearch.mapping.late_breaks import late_break
from stabsearch.sweep.context import Sweep

# Each warmup that is tried is this many times the last.
_LONGER = 2


def candidates(sweep: Sweep, baseline: Settings, verdict: BaselineVerdict) -> dict[str, list[Any]]:
    """Each axis's values, from the smallest change."""
    if verdict.verdict != "no_go":
        return {}
    cell = baseline.cell
    own = cell.axes()
    diagnoses = _own_diagnoses(sweep, baseline)
    symptoms = _symptoms(sweep, baseline, verdict, diagnoses)
    values = {cure.axis: cure.values(symptoms) for cure in CURES}
    precisions = {"precision": values["precision"]}
    options = {
        axis: _nearest_first(listed, own.get(axis))
        for axis, listed in sweep.plan.axes.items()
        if axis.startswith(OPTIMIZER_PREFIX)
    }
    if verdict.stalled and not verdict.failures:
        return precisions | options
    pointed = {cure.axis: values[cure.axis] for cure in _pointed_to(sweep, diagnoses)}
    if pointed and not verdict.failures:  # nothing else stops what grows
        return pointed | precisions | options
    warmups = {*_doubled_warmups(sweep, baseline, verdict), *symptoms.listed("warmup_steps")}
    ladders = {
        "warmup_steps": sorted(steps for steps in warmups if steps > cell.warmup_steps),
        **precisions,
        "batch_size": _batch_sizes(sweep, cell.batch_size, symptoms.listed("batch_size")),
        "max_grad_norm": values["max_grad_norm"],
        "warmup_start": _warmup_starts(sweep, cell),
    }
    size_axis = sweep.plan.scale and sweep.plan.scale.axis
    for axis, value in params_of(cell).items():
        if axis != size_axis:  # a smaller model is no fix
            ladders[axis] = [other for other in symptoms.listed(axis) if other != value]
    return pointed | ladders | options


def _batch_sizes(sweep: Sweep, own: int, listed: list[int]) -> list[int]:
    """The larger sizes and then the smaller, each from the nearest."""
    sizes = listed or [2 * own, 4 * own]
    # A fault of chance grows rarer with the batch, and a size that is just enough only hides it.
    cleared = [each.evidence.get("batch_size_that_clears") for each in sweep.triage.diagnoses]
    if least := max(filter(None, cleared), default=0):
        sizes = [size for size in sizes if size >= least] or [least]
    larger = sorted(size for size in sizes if size > own)
    smaller = sorted((size for size in sizes if size < own), reverse=True)
    return larger + smaller


def _warmup_starts(sweep: Sweep, cell: Cell) -> list[float]:
    if sweep.facts.own_scheduler or not (cell.warmup_start and cell.warmup_steps):
        return []
    return [float(f"{cell.warmup_start / 3:.2g}"), 0.0]


def _own_diagnoses(sweep: Sweep, baseline: Settings) -> list[Diagnosis]:
    evidence = sweep.evidence
    if (coming := late_break(evidence, baseline)) and coming.step:
        return [coming_break(coming, sweep.plan.steps_of_job(baseline.cell))]
    own = {trial.number for trial in evidence.failures if trial.cell == baseline.cell}
    return [each for each in sweep.triage.diagnoses if each.trial in own]


def _pointed_to(sweep: Sweep, diagnoses: list[Diagnosis]) -> list[Cure]:
    """The cures that the causes point to, but for the rate's, which has a search of its own."""
    if sweep.plan.has_only_curves:
        return []
    causes = {each.cause for each in diagnoses}
    return [cure for cure in pointed_to_by(causes - {"learning_rate", "warmup"}) if not cure.slows]


def _symptoms(
    sweep: Sweep, baseline: Settings, verdict: BaselineVerdict, found: list[Diagnosis]
) -> Symptoms:
    evidence = sweep.evidence
    own = [trial.result for trial in evidence.trials if trial.spec.settings == baseline]
    healthy = [trial.result for trial in evidence.survivors if trial.cell == baseline.cell]
    # Only an fp16 value's place is a module: the others may be lines of a loss.
    modules = [
        each.where if each.evidence.get("quantity") == "fp16_value" else each.evidence.get("module")
        for each in found
    ]
    steps = [*verdict.failed_steps, *(each.step for each in found if each.step)]
    return Symptoms(
        space=evidence.space,
        settings=baseline,
        run=own[0] if own else TrialResult(),
        step=min(steps, default=verdict.steps),
        healthy_norms=[x for run in healthy for x in run.curves.get("grad_norm", []) if x],
        module=next(filter(None, modules), None),
        carries_state=any(each.cause == "stale_state" for each in found),
    )


def _nearest_first(values: list[float], own: Any) -> list[float]:
    """The values other than the baseline's. If it gives none, they keep their listed order."""
    if own is None:
        return list(values)
    return sorted((value for value in values if value != own), key=lambda value: abs(value - own))


def _doubled_warmups(sweep: Sweep, baseline: Settings, verdict: BaselineVerdict) -> list[int]:
    """Ever longer warmups, or none for a failure that came long after the warmup."""
    warmup = baseline.cell.warmup_steps
    plan = sweep.plan
    if min(verdict.failed_steps, default=0) > 3 * warmup + plan.trial_steps:
        return []
    first = max(_LONGER * warmup, plan.trial_steps // 4, _LONGER)
    longest = min(plan.steps_of_job(baseline.cell) // 2, max(16 * warmup, 4 * plan.trial_steps))
    lengths = (first * _LONGER**n for n in itertools.count())
    return list(itertools.takewhile(lambda steps: steps <= longest, lengths))


def axes_that_may_help(
    sweep: Sweep, baseline: Settings, ladders: dict[str, list[Any]]
) -> list[str]:
    """The axes to try. Where a fault excludes the cell, any other could only pass by luck."""
    faults = [dict(each.levels) for each in sweep.evidence.diagnosed if each.holds(baseline.cell)]
    return [
        axis
        for axis in [*filter(ladders.get, ladders), "lr"]
        if axis not in sweep.facts.ignored and all(axis in fault for fault in faults)
    ]
