"""The band of learning rates that learn well, and the degraded zone above it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stabsearch.core.settings import Cell
from stabsearch.core.summary import RegionEntry
from stabsearch.core.trial import Outcome, Trial
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.policy import SEARCH


@dataclass(frozen=True)
class _Band:
    low: float
    high: float
    degraded: float | None


def add_bands(evidence: Evidence, region: Mapping[Cell, RegionEntry]) -> None:
    """Only runs of one seed and length compare rates. Elsewhere the top moves with the limit."""
    ladders = defaultdict(list)
    for trial in evidence.trials:
        if trial.cell in region:
            ladders[trial.spec.steps, trial.cell, trial.spec.seed].append(trial)
    measured = {
        cell: band
        for (_, cell, _), runs in sorted(ladders.items(), key=lambda item: item[0][0])
        if len(runs) >= SEARCH.band_rates and (band := _band_of(evidence, runs))
    }
    for cell, entry in region.items():
        alike = [other for other in measured if other.params == cell.params]
        if not alike or entry.state not in ("mapped", "none_failed"):
            continue
        source = cell if cell in measured else alike[-1]
        shift = 2 ** (evidence.limit(cell)[0] - evidence.limit(source)[0])
        top = entry.lr_limit_low or math.inf
        band = measured[source]
        # A lower limit brings the top down, and does not make a slow rate any quicker.
        edges = band.low, band.high * shift, (band.degraded or 0.0) * shift
        low, high, degraded = (float(f"{lr:.2g}") for lr in edges)
        if low <= min(high, top):
            entry.lr_good_low, entry.lr_good_high = low, min(high, top)
        entry.lr_degraded = degraded if 0 < degraded < top else None
        entry.band_inferred = cell not in measured


def _band_of(evidence: Evidence, runs: Sequence[Trial]) -> _Band | None:
    judged = evidence.judgements
    good = [
        trial.lr
        for trial in runs
        if judged[trial].outcome is Outcome.STABLE and judged[trial].learns
        if not any(judged[other].outdoes(judged[trial]) for other in runs)
    ]
    if not good:
        return None
    low, high = min(good), max(good)
    below = max((trial.lr for trial in runs if trial.lr < low), default=low)
    worse = [
        trial.lr
        for trial in evidence.survivors
        if trial.cell == runs[0].cell and trial.lr > high and judged[trial].outdone_by
    ]
    degraded = _towards(min(worse), high) if worse else None
    return _Band(_towards(low, below), _towards(high, min(worse, default=high)), degraded)


def _towards(lr: float, other: float) -> float:
    """Half way, unless the other is so far off that little is known of what lies between."""
    return lr * min(max(math.sqrt(other / lr), 1 / SEARCH.band_reach), SEARCH.band_reach)
