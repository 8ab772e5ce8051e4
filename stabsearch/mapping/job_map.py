"""Restate the map's safe rates for the whole job, since limits fall as runs get longer."""

from stabsearch.core.settings import Cell, round_down
from stabsearch.core.summary import Conclusion, Horizon, RegionEntry
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.outlook import Outlook
from stabsearch.mapping.policy import FORECAST

INFERRED = "it had no run of its own, so its figures are inferred from its neighbours"


def state_for_job(
    evidence: Evidence, region: dict[Cell, RegionEntry], conclusion: Conclusion
) -> None:
    """Cells with long runs have their own outlook. The others follow the best known of those."""
    safe = {cell: entry for cell, entry in region.items() if entry.lr_safe and entry.lr_limit}
    if not safe:
        return
    with_runs = {trial.cell for trial in evidence.trials}
    with_long_runs = {trial.cell for trial in evidence.trials if evidence.is_long(trial)}
    stated = [conclusion.horizon, conclusion.baseline and conclusion.baseline.horizon]
    horizons = {Cell.from_dict(each.cell): each for each in stated if each}
    horizons = {cell: each for cell, each in horizons.items() if cell in safe}
    for cell in [each for each in safe if each in with_long_runs] or list(safe)[:1]:
        if cell not in horizons:
            horizons[cell] = Outlook(evidence, cell).horizon()
    reference = next(iter(horizons))
    for cell, entry in safe.items():
        if own := horizons.get(cell):
            entry.lr_safe, entry.job_extrapolated = own.lr_safe_job, own.extrapolated
        else:
            shifted = _shifted(evidence, cell, reference, horizons[reference])
            entry.lr_safe, entry.job_extrapolated = min(entry.lr_safe or 0.0, shifted), True
        entry.lr_safe_job = entry.lr_safe
        if cell not in with_runs:
            entry.reason = INFERRED


def _shifted(evidence: Evidence, cell: Cell, reference: Cell, horizon: Horizon) -> float:
    octaves = evidence.limit(cell)[0] - evidence.limit(reference)[0]
    ceiling = 2 ** evidence.ceiling(cell, evidence.space.plan.steps_of_job(cell))
    return round_down(min(horizon.lr_safe_job * 2**octaves, ceiling / FORECAST.min_margin))
