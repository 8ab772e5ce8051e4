"""From the search's survivors, guess which cells deserve longer runs."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from stabsearch.core.settings import PRECISIONS, Cell
from stabsearch.core.trial import Trial
from stabsearch.judging.quality import Quality
from stabsearch.mapping.evidence import Evidence
from stabsearch.stats.kernel import Floats
from stabsearch.sweep.policy import PLANNING


def by_promise(evidence: Evidence, cells: Sequence[Cell]) -> list[Cell]:
    """The cells, from those whose trials learnt best and whose limits are highest."""
    survivors = evidence.survivors
    limits = np.array([mean - limit_sd for mean, limit_sd in map(evidence.limit, cells)])
    ranks = _ranks(survivors, Quality(evidence.judgements, survivors))
    # Runs near their limit learn worse whatever their cell, so that distance is accounted for.
    depth = np.array([_depth(evidence, trial) for trial in survivors])
    learning = _level_effects(survivors, ranks, cells, np.c_[depth, depth**2 / 4], ridge=3.0)
    score = PLANNING.limit_weight * limits + (learning if evidence.progress_judged else 0.0)
    score -= [0.01 * PRECISIONS.index(cell.precision) for cell in cells]
    # A value with which no trial has survived comes last.
    score -= [10.0 if evidence.unproven_levels(cell) else 0.0 for cell in cells]
    return [cells[position] for position in np.argsort(-score, kind="stable")]


def _ranks(trials: Sequence[Trial], quality: Quality) -> Floats:
    """Among those with the same params, whose losses alone are on one scale."""
    ranks = np.zeros(len(trials))
    for params in {trial.cell.params for trial in quality.equals_of_best(trials)}:
        rows = [row for row, trial in enumerate(trials) if trial.cell.params == params]
        ranks[rows] = (rankdata([quality.of(trials[row]) for row in rows]) - 0.5) / len(rows)
    return ranks


def _depth(evidence: Evidence, trial: Trial) -> float:
    if trial.cell not in evidence.space.cells:
        return -2.0
    return max(-6.0, math.log2(trial.lr) - evidence.limit(trial.cell)[0])


def _level_effects(
    trials: Sequence[Trial], values: Floats, cells: Sequence[Cell], others: Floats, *, ridge: float
) -> Floats:
    """An additive ridge regression on the axes' values, read off at each cell."""
    known = [trial.cell for trial in trials]
    levels = list(dict.fromkeys(level for cell in known for level in cell.axes().items()))

    def indicators(rows: Sequence[Cell]) -> Floats:
        held = [cell.axes().items() for cell in rows]
        return np.array([[level in each for level in levels] for each in held], dtype=float)

    design = np.c_[indicators(known), others]
    design -= design.mean(0)
    gram = design.T @ design + ridge * np.eye(design.shape[1])
    effects = np.linalg.solve(gram, design.T @ (values - values.mean()))
    predicted: Floats = indicators(cells) @ effects[: len(levels)]
    return predicted
