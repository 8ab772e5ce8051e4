"""Each cell's entry in the report: its limit, or the reason that it has none."""

import itertools
from typing import Any

from stabsearch.core.axes import AXES
from stabsearch.core.settings import Cell, describe, format_rate, round_down
from stabsearch.core.summary import RegionEntry
from stabsearch.mapping.evidence import Z_95, Evidence
from stabsearch.mapping.exclusions import Level
from stabsearch.mapping.policy import SEARCH


def region_of(evidence: Evidence) -> dict[Cell, RegionEntry]:
    seen = {observation.failed for observation in evidence.observations}
    return {
        cell: RegionEntry(
            **{name: getattr(cell, name) for name in AXES},
            params=dict(cell.params),
            optimizer=dict(cell.optimizer),
            max_grad_norm=cell.max_grad_norm,
            warmup_start=cell.warmup_start,
            steps=evidence.space.plan.trial_length(cell),
            trials=len(evidence.by_cell.get(cell, [])),
            failures=len(evidence.rates_in(cell, failed=True)),
            **_figures(evidence, cell, seen),
        )
        for cell in evidence.space.plan.mapped_cells
    }


def _figures(evidence: Evidence, cell: Cell, seen: set[bool]) -> dict[str, Any]:
    if exclusion := evidence.exclusion_of(cell):
        return {"state": exclusion.state, "reason": exclusion.reason}
    failures, survivors = (evidence.rates_in(cell, failed=each) for each in (True, False))
    if False not in seen:
        if evidence.nothing_has_learned and evidence.highest_survivor:
            reason = "no run has been seen to learn yet, so the finite ones may be dead"
            return {"state": "untested", "reason": reason}
        if failures:
            reason = f"every trial failed, down to lr {format_rate(min(failures))}"
            return {"state": "no_rate_works", "reason": reason}
        return {"state": "untested", "reason": "no run has passed a whole trial"}
    mean, limit_sd = evidence.limit(cell)
    low, high = evidence.space.plan.rates.bounds
    if 2**mean < low and not any(lr >= low for lr in survivors):
        reason = (
            f"no learning rate works: the limit is below the lowest allowed, {format_rate(low)}"
        )
        return {"state": "no_rate_works", "reason": reason}
    unproven = evidence.unproven_levels(cell)[:1] or _doubted_levels(evidence, cell)
    if True not in seen or (2**mean > high and not failures):
        if unproven:
            return {"state": "untested", "reason": _unproven(unproven)}
        top = (
            f"lr {format_rate(max(survivors))}" if survivors else "the learning rates tried nearby"
        )
        return {"state": "none_failed", "reason": f"none failed, up to {top}"}
    safe = min(
        [2 ** evidence.safe_limit(cell), high, *(lr / SEARCH.below_failures for lr in failures)]
    )
    return {
        "lr_limit": as_printed(mean),
        "lr_limit_low": as_printed(mean - Z_95 * limit_sd),
        "lr_limit_high": as_printed(mean + Z_95 * limit_sd),
        "lr_safe": None if unproven else round_down(safe),
        "reason": _unproven(unproven) if unproven else None,
    }


def _doubted_levels(evidence: Evidence, cell: Cell) -> list[Level]:
    levels = cell.axes().items()
    for pair in itertools.combinations(levels, 2):
        if len(evidence.doubts.get(frozenset(pair), [])) >= SEARCH.doubtful_failures:
            return list(pair)
    return []


def _unproven(levels: list[Level]) -> str:
    return f"too few runs with {describe(dict(levels))} have passed to call a rate safe"


def as_printed(log_rate: float) -> float:
    return float(f"{2**log_rate:.3g}")
