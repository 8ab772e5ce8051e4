"""The changes that might cure a baseline, on each axis but the learning rate."""

import itertools
import math
from typing import Any

import numpy as np

from stabsearch.core.settings import (
    OPTIMIZER_PREFIX,
    PARAM_PREFIX,
    PRECISIONS,
    Settings,
    nested,
    round_down,
)
from stabsearch.core.summary import BaselineVerdict
from stabsearch.mapping.evidence import Evidence
from stabsearch.sweep.context import Sweep

# Each warmup that is tried is this many times the last.
_LONGER = 2


def candidates(sweep: Sweep, baseline: Settings, verdict: BaselineVerdict) -> dict[str, list[Any]]:
    """Each axis's values, from the smallest change."""
    if verdict.verdict != "no_go":
        return {}
    plan, facts, cell, evidence = sweep.plan, sweep.facts, baseline.cell, sweep.evidence
    listed = {name: values for name, values in plan.axes.items() if len(values) > 1}
    if plan.scale:  # a smaller model is no fix
        del listed[plan.scale.axis]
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
    own = cell.axes()
    options = {
        name: _nearest_first(values, own.get(name))
        for name, values in plan.axes.items()
        if name.startswith(OPTIMIZER_PREFIX)
    }
    if verdict.stalled and not verdict.failures:
        return ladders | options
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
        "max_grad_norm": _clipping_levels(evidence, baseline, listed.get("max_grad_norm", [])),
        "warmup_start": [float(f"{cell.warmup_start / 3:.2g}"), 0.0]
        if cell.warmup_start and cell.warmup_steps and not facts.own_scheduler
        else [],
    }
    for name, value in own.items():
        if name.startswith(PARAM_PREFIX):
            ladders[name] = [other for other in listed.get(name, []) if other != value]
    return ladders | options


def _nearest_first(values: list[float], own: Any) -> list[float]:
    """The values other than the baseline's. If it gives none, they keep their listed order."""
    if own is None:
        return list(values)
    return sorted((value for value in values if value != own), key=lambda value: abs(value - own))


def _doubled_warmups(sweep: Sweep, baseline: Settings, verdict: BaselineVerdict) -> list[int]:
    """None for a failure that came long after the warmup."""
    warmup, plan = baseline.cell.warmup_steps, sweep.plan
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


def _clipping_levels(evidence: Evidence, baseline: Settings, listed: list[Any]) -> list[float]:
    """Downwards: those listed, or else from the 90th percentile of healthy gradient norms."""
    own = [trial.result for trial in evidence.survivors if trial.cell == baseline.cell]
    norms = [norm for result in own for norm in result.curves.get("grad_norm", []) if norm]
    usual = float(np.percentile(norms, 90)) if norms else 1.0
    levels = [round_down(usual / factor) for factor in (1, 3, 10)]
    levels = sorted(filter(None, listed), reverse=True) or levels
    return [level for level in levels if level < (baseline.cell.max_grad_norm or math.inf)]
