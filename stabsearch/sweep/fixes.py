"""For a failing baseline, the smallest change on each axis alone that is confirmed to cure it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stabsearch.core.settings import PARAM_PREFIX, PRECISIONS, Settings, round_down
from stabsearch.core.summary import BaselineVerdict, Fix
from stabsearch.core.trial import Kind
from stabsearch.mapping.evidence import Evidence
from stabsearch.sweep.confirm import confirm
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.policy import CONFIRMATION

_ROUND_NUMBERS = [n * 10**power for power in range(6) for n in (10, 15, 20, 30, 50, 75)]
_WARMUPS = [2, 3, 5, 7, *_ROUND_NUMBERS]


def find_fixes(sweep: Sweep, baseline: Settings, verdict: BaselineVerdict) -> BaselineVerdict:
    plan, fixes, no_fix = sweep.plan, [], []
    # Where a fault excludes the cell, a change on any other axis could only pass by luck.
    faults = [dict(each.levels) for each in sweep.evidence.diagnosed if each.holds(baseline.cell)]
    ladders = {
        axis: values
        for axis, values in _ladders(sweep.evidence, baseline, verdict).items()
        if values and axis not in sweep.facts.ignored and all(axis in fault for fault in faults)
    }
    for done, (axis, values) in enumerate(ladders.items()):
        steps_left = (len(ladders) - done) * plan.confirm_runs * plan.confirm_steps // 2
        sweep.meter.begin(f"Looking for a fix: {axis}", steps_left)
        if fix := _first_cure(sweep, baseline, axis, values):
            fixes.append(fix)
        else:
            no_fix.append(axis)
    return verdict.model_copy(update={"fixes": fixes, "no_fix": no_fix})


def _first_cure(sweep: Sweep, baseline: Settings, axis: str, values: Sequence[Any]) -> Fix | None:
    plan, waiting, confirmations = sweep.plan, list(values), 0
    screening_runs = min(CONFIRMATION.screening_runs, 2 * plan.confirm_runs)
    while waiting and confirmations < CONFIRMATION.max_fix_confirmations:
        change = {axis: waiting.pop(0)}
        settings = baseline.changed(change)
        if sweep.evidence.diagnosed_in(settings.cell):
            continue
        short, long = plan.trial_length(settings.cell), plan.confirm_length(settings.cell)
        run = partial(confirm, sweep, settings, Kind.FIX)
        if short < long and not run(runs=screening_runs, steps=short).passed:
            continue
        if (attempt := run(runs=plan.confirm_runs, steps=long)).passed:
            if axis.startswith(PARAM_PREFIX):
                change = {"params": {axis.removeprefix(PARAM_PREFIX): change[axis]}}
            return Fix(**dict(attempt), change=change)
        if short < long:
            confirmations += 1
            if axis == "lr":  # a late failure means that the next rung down is no cure either
                del waiting[: 2 * confirmations - 1]
    return None


def _ladders(
    evidence: Evidence, baseline: Settings, verdict: BaselineVerdict
) -> dict[str, list[Any]]:
    """On each axis, the changes to try, from the smallest."""
    plan, facts, cell = evidence.space.plan, evidence.space.facts, baseline.cell
    listed = {name: values for name, values in plan.axes.items() if len(values) > 1}
    precisions = listed.get("precision", ["bf16-mixed", "fp32"])
    ladders: dict[str, list[Any]] = {
        # The most like the baseline's first: a half precision keeps most of its speed.
        "precision": [
            name
            for name in sorted(precisions, key=PRECISIONS.index, reverse=True)
            if name != cell.precision and facts.can_test(name)
            if "precision" in listed or cell.precision != "fp32"
        ]
    }
    ceiling = verdict.horizon.lr_limit_tested if verdict.horizon else None
    if verdict.stalled and not verdict.failures:  # it stalls, so the cure is a larger step
        higher = [round_down(baseline.lr * 3.2**power) for power in range(1, 14)]
        return ladders | {"lr": [lr for lr in higher if lr < (ceiling or 1.0)]}
    longest = min(plan.job_steps // 2, max(8 * cell.warmup_steps, 2 * plan.trial_steps))
    warmups = {*(steps for steps in _WARMUPS if steps <= longest), *listed.get("warmup_steps", [])}
    top = min(baseline.lr, ceiling or math.inf)
    sizes = listed.get("batch_size", [cell.batch_size * 2, cell.batch_size * 4])
    ladders = {
        "warmup_steps": sorted(steps for steps in warmups if steps > cell.warmup_steps),
        "lr": [round_down(top / 1.3**power) for power in (1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25)],
        **ladders,
        "batch_size": sorted(
            (size for size in sizes if size != cell.batch_size),
            key=lambda size: (size < cell.batch_size, abs(math.log(size / cell.batch_size))),
        ),
        "max_grad_norm": _clipping_levels(evidence, baseline),
        "warmup_start": [float(f"{cell.warmup_start / 3:.2g}"), 0.0]
        if cell.warmup_start and cell.warmup_steps and not facts.own_scheduler
        else [],
    }
    for name, value in cell.axes().items():
        if name.startswith(PARAM_PREFIX):
            ladders[name] = [other for other in listed.get(name, []) if other != value]
    return ladders


def _clipping_levels(evidence: Evidence, baseline: Settings) -> list[float]:
    """From the 90th percentile of healthy gradient norms, downwards."""
    own = [trial.result for trial in evidence.survivors if trial.cell == baseline.cell]
    norms = [norm for result in own for norm in result.curves.get("grad_norm", []) if norm]
    usual = float(np.percentile(norms, 90)) if norms else 1.0
    levels = [round_down(usual / factor) for factor in (1, 3, 10)]
    return [level for level in levels if level < (baseline.cell.max_grad_norm or math.inf)]
