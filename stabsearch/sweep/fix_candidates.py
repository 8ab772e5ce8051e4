"""The changes that might cure a baseline, on each axis but the learning rate."""

import itertools
import math
from typing import Any

from stabsearch.core.settings import OPTIMIZER_PREFIX, PARAM_PREFIX, Settings, nested
from stabsearch.core.summary import BaselineVerdict, Diagnosis
from stabsearch.core.trial import TrialResult
from stabsearch.diagnosis.causes.growth_faults import coming_break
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
    plan = sweep.plan
    facts = sweep.facts
    cell = baseline.cell
    listed = {name: values for name, values in plan.axes.items() if len(values) > 1}
    if plan.scale:  # a smaller model is no fix
        del listed[plan.scale.axis]
    symptoms = _symptoms(sweep, baseline, verdict)
    values = {cure.axis: cure.values(symptoms) for cure in CURES}
    ladders = {"precision": values["precision"]}
    own = cell.axes()
    options = {
        name: _nearest_first(values, own.get(name))
        for name, values in plan.axes.items()
        if name.startswith(OPTIMIZER_PREFIX)
    }
    if verdict.stalled and not verdict.failures:
        return ladders | options
    pointed = {each.axis: values[each.axis] for each in _pointed_to(sweep, baseline)}
    if not verdict.failures and pointed:  # nothing else stops what grows
        return pointed | ladders | options
    warmups = {*_doubled_warmups(sweep, baseline, verdict), *listed.get("warmup_steps", [])}
    sizes = listed.get("batch_size", [cell.batch_size * 2, cell.batch_size * 4])
    # A fault of chance grows rarer with the batch, and a size that is just enough only hides it.
    cleared = [each.evidence.get("batch_size_that_clears") for each in sweep.triage.diagnoses]
    if least := max(filter(None, cleared), default=0):
        sizes = [size for size in sizes if size >= least] or [least]
    ladders = {
        "warmup_steps": sorted(steps for steps in warmups if steps > cell.warmup_steps),
        **ladders,
        "batch_size": sorted(
            (size for size in sizes if size != cell.batch_size),
            key=lambda size: (size < cell.batch_size, abs(math.log(size / cell.batch_size))),
        ),
        "max_grad_norm": values["max_grad_norm"],
        "warmup_start": [float(f"{cell.warmup_start / 3:.2g}"), 0.0]
        if cell.warmup_start and cell.warmup_steps and not facts.own_scheduler
        else [],
    }
    for name, value in own.items():
        if name.startswith(PARAM_PREFIX):
            ladders[name] = [other for other in listed.get(name, []) if other != value]
    return pointed | ladders | options


def _own_diagnoses(sweep: Sweep, baseline: Settings) -> list[Diagnosis]:
    evidence = sweep.evidence
    if (coming := late_break(evidence, baseline)) and coming.step:
        return [coming_break(coming, sweep.plan.steps_of_job(baseline.cell))]
    own = {trial.number for trial in evidence.failures if trial.cell == baseline.cell}
    return [each for each in sweep.triage.diagnoses if each.trial in own]


def _pointed_to(sweep: Sweep, baseline: Settings) -> list[Cure]:
    """The rate has a search of its own, and so have the failures that are only its doing."""
    if sweep.plan.has_only_curves:
        return []
    causes = {each.cause for each in _own_diagnoses(sweep, baseline)}
    return [cure for cure in pointed_to_by(causes - {"learning_rate", "warmup"}) if not cure.slows]


def _symptoms(sweep: Sweep, baseline: Settings, verdict: BaselineVerdict) -> Symptoms:
    evidence = sweep.evidence
    found = _own_diagnoses(sweep, baseline)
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
    """None for a failure that came long after the warmup."""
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
    """Where a fault excludes the cell, a change on any other axis could only pass by luck."""
    faults = [dict(each.levels) for each in sweep.evidence.diagnosed if each.holds(baseline.cell)]
    return [
        axis
        for axis in [*filter(ladders.get, ladders), "lr"]
        if axis not in sweep.facts.ignored and all(axis in fault for fault in faults)
    ]


def change_of(axis: str, value: Any) -> dict[str, Any]:
    return nested({axis: value})
