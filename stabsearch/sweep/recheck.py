"""Run one stored trial again. Its curve shows a change to anything that training depends on."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from statistics import fmean

from stabsearch.core.settings import PRECISIONS
from stabsearch.core.trial import Trial, TrialResult, TrialSpec
from stabsearch.store.journal import Journal

# As a share of the losses' size. Another processor's rounding moves a calm run by less.
SAME_CURVE = 1e-3
# Where a seed does not fix the run: how many show its scatter, and how far beyond it is a change.
FEWEST_REPEATS = 4
MOST_REPEATS = 8
SCATTERS = 3.0
LAST_LOSSES = 10
# Curves are compared by the means of this many stretches, in which the batches' noise is less.
STRETCHES = 8


def changed_behaviour(journal: Journal, run: Callable[[TrialSpec], TrialResult]) -> str | None:
    """How the workload differs from the one whose trials are stored, if it does."""
    trials = [t for t in journal.trials if t.number >= journal.changed_at and t.result.is_evidence]
    if not (trials and journal.plan):
        return None
    trial = min(trials, key=_unfitness)
    spec = trial.spec
    validation = journal.plan.spec(spec.settings, spec.kind, spec.steps).validation
    runs: list[TrialResult] = []
    while len(runs) < MOST_REPEATS:
        result = run(replace(spec, validation=validation))
        if not result.is_evidence:
            return f"trial {trial.number} can no longer be run ({result.headline})"
        runs.append(result)
        if _is_among(trial.result, runs):
            return None
        if len(runs) == 2 and _distance(*runs) == 0:
            break
    return (
        f"trial {trial.number} now gives other losses, so the code, its settings or the data "
        "have changed"
    )


def _is_among(stored: TrialResult, runs: list[TrialResult]) -> bool:
    if _distance(stored, runs[-1]) <= SAME_CURVE:
        return True
    if len(runs) < FEWEST_REPEATS:
        return False
    scatter = fmean(_distance(*pair) for pair in combinations(runs, 2))
    return fmean(_distance(stored, each) for each in runs) <= SCATTERS * scatter


def _unfitness(trial: Trial) -> tuple[bool, int, int, float]:
    """A short run that learnt well feels every change, and is far from a chaotic rate."""
    result = trial.result
    final_loss = fmean(result.losses[-LAST_LOSSES:] or [0.0])
    precision = PRECISIONS.index(trial.cell.precision)
    return not result.outcome.survived, precision, trial.spec.steps, final_loss


def _distance(one: TrialResult, other: TrialResult) -> float:
    """The mean gap between two runs' losses, in training or held out, as a share of their size."""
    if not (one.losses and other.losses):
        return float(bool(one.losses) != bool(other.losses))
    pairs = list(zip(one.losses, other.losses, strict=False))
    gaps = [_relative_gap(pairs), float(one.failed != other.failed)]
    has_held_out = one.held_out_loss is not None and other.held_out_loss is not None
    if has_held_out and len(one.held_out_losses) == len(other.held_out_losses):
        # Beside the first loss, since a held-out loss near zero is mostly rounding.
        gap = abs((one.held_out_loss or 0.0) - (other.held_out_loss or 0.0))
        gaps.append(gap / (max(abs(one.losses[0]), abs(one.held_out_loss or 0.0)) or 1.0))
    return max(gaps)


def _relative_gap(pairs: list[tuple[float, float]]) -> float:
    size = sum(max(abs(a), abs(b)) for a, b in pairs)
    length = math.ceil(len(pairs) / STRETCHES)
    stretches = [pairs[start : start + length] for start in range(0, len(pairs), length)]
    gap = sum(abs(sum(a - b for a, b in stretch)) for stretch in stretches)
    return gap / size if size else 0.0
