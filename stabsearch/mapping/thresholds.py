"""How far two sweeps' limits differ only because they drew the line of collapse differently.

Each estimates the loss of a constant guess from its own runs. Where the loss worsens slowly with
the rate, one may call a run dead from 3.05 and the other from 3.18, an octave further up.
"""

import math
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from stabsearch.core.settings import Cell
from stabsearch.core.summary import Summary
from stabsearch.core.trial import Outcome
from stabsearch.judging.policy import JUDGING
from stabsearch.mapping.policy import COMPARISON
from stabsearch.stats.kernel import CellPrior
from stabsearch.stats.limits import LimitModel, Observation


@dataclass(frozen=True)
class _Losses:
    first: float
    best: float
    # The worst that passed as alive, above the best run's rate.
    accepted: float


def threshold_gap(old: Summary, new: Summary) -> float:
    """In octaves: how much higher the stricter sweep's limits lie by the other's line."""
    before, after = _losses(old), _losses(new)
    if not (before and after):
        return 0.0
    slack = COMPARISON.same_losses * (before.first - before.best)
    if abs(before.first - after.first) > slack or abs(before.best - after.best) > slack:
        return 0.0  # their losses are on different scales, or the model has really changed
    strict, own, other = (
        (old, before, after) if before.accepted < after.accepted else (new, after, before)
    )
    luck = JUDGING.equal_share * (before.first - before.best)
    return _rise(strict, own.accepted, other.accepted + luck)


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
    accepted = max(final for final, lr, _ in alive if lr >= best_lr)
    return _Losses(median(first for *_, first in alive), best, accepted)


def _rise(summary: Summary, own: float, other: float) -> float:
    rows = [trial for trial in summary.trials if trial.failed_on_map is not None]
    spared = [t.final_loss is not None and own < t.final_loss <= other for t in rows]
    limits = [math.log2(entry.lr_limit) for entry in summary.region if entry.lr_limit]
    if not (any(spared) and limits):
        return 0.0
    cells = [_cell(vars(trial) | {"warmup_steps": trial.job_warmup_steps}) for trial in rows]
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


def _cell(fields: dict[str, Any]) -> Cell:
    return Cell.from_dict({name: fields[name] for name in Cell.__dataclass_fields__})
