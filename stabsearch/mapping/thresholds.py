"""How far two sweeps' limits differ only because they drew the line of collapse differently.

Each estimates the loss of a constant guess from its own runs. Where the loss worsens slowly with
the rate, one may call a run dead from 3.05 and the other from 3.18, an octave further up.
"""

import math
from dataclasses import dataclass
from statistics import fmean, median

from stabsearch.core.settings import Settings
from stabsearch.core.summary import Summary, TrialRow
from stabsearch.core.trial import Outcome
from stabsearch.judging.policy import JUDGING
from stabsearch.mapping.policy import COMPARISON
from stabsearch.stats.kernel import CellPrior
from stabsearch.stats.limits import LimitModel, Observation


@dataclass(frozen=True)
class _Losses:
    first: float
    best: float
    # The rates and the final losses of the runs that passed as alive, from the best one's rate up.
    alive: list[tuple[float, float]]

    def accepted(self, up_to: float = math.inf) -> float:
        return max((final for lr, final in self.alive if lr <= up_to), default=-math.inf)


def threshold_gap(old: Summary, new: Summary) -> float:
    """In octaves: how much higher the stricter sweep's limits lie by the other's line."""
    before, after = _losses(old), _losses(new)
    if not (before and after):
        return 0.0
    slack = COMPARISON.same_losses * (before.first - before.best)
    if abs(before.first - after.first) > slack or abs(before.best - after.best) > slack:
        return 0.0  # their losses are on different scales, or the model has really changed
    strict, other = (old, after) if before.accepted() < after.accepted() else (new, before)
    luck = JUDGING.equal_share * (before.first - before.best)
    # Only a run that did as well as the other sweep's do near its rate. One that fell off a cliff
    # may land where theirs end at a far higher one.
    rows = [trial for trial in strict.trials if trial.failed_on_map is not None]
    spared = [
        trial.failed
        and trial.final_loss is not None
        and trial.final_loss <= other.accepted(COMPARISON.like_rates * trial.lr) + luck
        for trial in rows
    ]
    return min(_rise(strict, rows, spared), COMPARISON.widest_gap)


def _losses(summary: Summary) -> _Losses | None:
    alive = [
        (trial.final_loss, trial.lr, trial.first_loss)
        for trial in summary.trials
        if trial.failed_on_map is False and trial.outcome is Outcome.STABLE
        if trial.final_loss is not None and trial.first_loss is not None
    ]
    if not alive:
        return None
    best, best_lr, _ = min(alive)
    upper = [(lr, final) for final, lr, _ in alive if lr >= best_lr]
    return _Losses(median(first for *_, first in alive), best, upper)


def _rise(summary: Summary, rows: list[TrialRow], spared: list[bool]) -> float:
    limits = [math.log2(entry.lr_limit) for entry in summary.region if entry.lr_limit]
    if not (any(spared) and limits):
        return 0.0
    cells = [Settings.from_dict(trial.job_settings).cell for trial in rows]
    position = {cell: index for index, cell in enumerate(dict.fromkeys(cells))}

    def mean_limit(alive: list[bool]) -> float:
        seen = [
            Observation(
                position[cell], math.log2(trial.lr), bool(trial.failed_on_map) and not is_alive
            )
            for trial, cell, is_alive in zip(rows, cells, alive, strict=True)
        ]
        return float(LimitModel(CellPrior(list(position)), fmean(limits), seen).marginals[0].mean())

    return max(0.0, mean_limit(spared) - mean_limit([False] * len(rows)))
