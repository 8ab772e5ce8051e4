"""Restate the map's safe rates for the whole job, since limits fall as runs get longer."""

import math

from stabsearch.core.settings import Cell, round_down
from stabsearch.core.summary import Conclusion, Horizon, RegionEntry
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.outlook import Outlook
from stabsearch.mapping.policy import FORECAST
from stabsearch.mapping.region import as_printed

INFERRED = "it had no run of its own, so its figures are inferred from its neighbours"
NOTHING_LEARNT = "no run was seen to learn, so nothing is called safe"


def state_for_job(
    evidence: Evidence, region: dict[Cell, RegionEntry], conclusion: Conclusion
) -> None:
    """Cells with long runs have their own outlook. The others follow the best known of those."""
    safe = {cell: entry for cell, entry in region.items() if entry.lr_safe and entry.lr_limit}
    if not safe:
        return
    forecast = conclusion.forecast
    if forecast and not (forecast.lr_safe or evidence.shows_learning):
        for entry in safe.values():
            entry.lr_safe = None
            entry.reason = NOTHING_LEARNT
        return
    with_runs = {trial.cell for trial in evidence.trials}
    with_long_runs = {trial.cell for trial in evidence.trials if evidence.is_long(trial)}
    if forecast:
        with_long_runs.add(Cell.from_dict(forecast.cell))
    horizons = {cell: each for cell, each in conclusion.horizons.items() if cell in safe}
    for cell in [each for each in safe if each in with_long_runs] or list(safe)[:1]:
        if cell not in horizons:
            horizons[cell] = Outlook(evidence, cell).horizon()
    reference = next(iter(horizons))
    for cell, entry in safe.items():
        if own := horizons.get(cell):
            entry.lr_safe = own.lr_safe_job
            entry.lr_limit_job = own.lr_limit_job
            entry.job_extrapolated = own.extrapolated
        else:
            _follow(evidence, entry, horizons[reference])
        entry.lr_safe_job = entry.lr_safe
        if cell not in with_runs:
            entry.reason = INFERRED


def _follow(evidence: Evidence, entry: RegionEntry, reference: Horizon) -> None:
    """Move the reference's rates by as much as the two cells' limits differ in a trial."""
    cell = entry.cell
    ratio = 2 ** (evidence.limit(cell)[0] - evidence.limit(Cell.from_dict(reference.cell))[0])
    ceiling = 2 ** evidence.ceiling(cell, evidence.space.plan.steps_of_job(cell))
    if entry.lr_safe and reference.lr_safe_job:
        safe = round_down(min(ratio * reference.lr_safe_job, ceiling / FORECAST.min_margin))
        entry.lr_safe = min(entry.lr_safe, safe)
    else:
        entry.lr_safe = None
    if reference.lr_limit_job:
        entry.lr_limit_job = as_printed(math.log2(min(ratio * reference.lr_limit_job, ceiling)))
    entry.job_extrapolated = True
