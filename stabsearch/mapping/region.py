"""Each cell's entry in the report: its limit, or the reason that it has none."""

import itertools
from typing import Any

from stabsearch.core.settings import Cell, describe, format_rate, round_down
from stabsearch.core.summary import RegionEntry
from stabsearch.mapping.evidence import Z_95, Level, StabilityMap

# A pair of values that has failed this often and never survived is given no safe rate.
DOUBTFUL_FAILURES = 3


def region_of(stability: StabilityMap) -> dict[Cell, RegionEntry]:
    seen = {observation.failed for observation in stability.observations}
    return {
        cell: RegionEntry(
            warmup_steps=cell.warmup_steps,
            precision=cell.precision,
            batch_size=cell.batch_size,
            params=dict(cell.params),
            steps=stability.plan.trial_length(cell),
            trials=len(stability.by_cell.get(cell, [])),
            failures=len(stability.rates_in(cell, failed=True)),
            **_figures(stability, cell, seen),
        )
        for cell in stability.territory.reported
    }


def _figures(stability: StabilityMap, cell: Cell, seen: set[bool]) -> dict[str, Any]:
    if zone := stability.zone_of(cell):
        return {"state": zone.state, "reason": zone.reason}
    failures, survivors = (stability.rates_in(cell, failed=each) for each in (True, False))
    if False not in seen:
        if stability.nothing_has_learned and stability.survivors_by_level:
            reason = "no run has been seen to learn yet, so the finite ones may be dead"
            return {"state": "untested", "reason": reason}
        if failures:
            reason = f"every trial failed, down to lr {format_rate(min(failures))}"
            return {"state": "no_rate_works", "reason": reason}
        return {"state": "untested", "reason": "no trial has survived in any cell"}
    mean, deviation = stability.limit(cell)
    low, high = stability.plan.rates.bounds
    if 2**mean < low and not any(lr >= low for lr in survivors):
        reason = f"no rate works: the limit is below the lowest allowed, {format_rate(low)}"
        return {"state": "no_rate_works", "reason": reason}
    unproven = stability.unproven_levels(cell)[:1] or _doubted_levels(stability, cell)
    if True not in seen or (2**mean > high and not failures):
        if unproven:
            return {"state": "untested", "reason": _unproven(unproven)}
        top = f"lr {format_rate(max(survivors))}" if survivors else "the rates tried nearby"
        return {"state": "none_failed", "reason": f"none failed, up to {top}"}
    safe = min([2 ** stability.safe_limit(cell), high, *(lr / 1.2 for lr in failures)])
    if cell in stability.territory.stand_ins and not unproven:
        # Scouts place the limit, but only runs of the real schedule show a rate to be safe.
        real = stability.survivors_by_level["warmup_steps", cell.warmup_steps]
        safe = min(safe, max(trial.spec.settings.lr for trial in real))
    return {
        "lr_limit": _rounded(2**mean),
        "lr_limit_low": _rounded(2 ** (mean - Z_95 * deviation)),
        "lr_limit_high": _rounded(2 ** (mean + Z_95 * deviation)),
        "lr_safe": None if unproven else round_down(safe),
        "reason": _unproven(unproven) if unproven else None,
    }


def _doubted_levels(stability: StabilityMap, cell: Cell) -> list[Level]:
    levels = cell.axes().items()
    for pair in itertools.combinations(levels, 2):
        if len(stability.doubts.get(frozenset(pair), [])) >= DOUBTFUL_FAILURES:
            return list(pair)
    return []


def _unproven(levels: list[Level]) -> str:
    return f"no full trial with {describe(dict(levels))} has survived, so no rate is called safe"


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
