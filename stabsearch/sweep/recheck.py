"""Run stored trials again. Their curves show a change to anything that training depends on."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from statistics import fmean

from stabsearch.core.settings import PRECISIONS, Settings
from stabsearch.core.trial import Trial, TrialResult, TrialSpec
from stabsearch.store.journal import Journal

# As a share of the losses' size. Another processor's rounding moves a calm run by less.
SAME_CURVE = 1e-3
# Where a seed does not fix the run: how many show its scatter, and how far beyond it is a change.
FEWEST_REPEATS = 4
MOST_REPEATS = 8
SCATTERS = 3.0
# Rounding grows in a long run, and quickly at a high rate. So those are compared more roughly.
SIMILAR_CURVE = 0.05
FIRST_LOSSES = 10
LAST_LOSSES = 10
# Curves are compared by the means of this many stretches, in which the batches' noise is less.
STRETCHES = 8


class _CannotRun(Exception):
    pass


def changed_behaviour(
    journal: Journal, run: Callable[[TrialSpec], TrialResult], *, for_launch: bool = False
) -> str | None:
    """How the workload differs from the one whose trials are stored, if it does."""
    plan = journal.plan
    trials = [t for t in journal.trials if t.number >= journal.changed_at and t.result.is_evidence]
    if not (trials and plan):
        return None

    def again(trial: Trial) -> TrialResult:
        spec = trial.spec
        planned = plan.spec(spec.settings, spec.kind, spec.steps)
        result = run(replace(spec, validation=planned.validation, own=planned.own))
        if not result.is_evidence:
            raise _CannotRun(f"trial {trial.number} can no longer be run ({result.headline})")
        return result

    recommended = [each.conclusion.recommended for each in journal.answers]
    settings = [Settings.from_dict(each) for each in recommended if each]
    try:
        if plan.within:
            # A run that failed has only the losses of the rank that failed first.
            held = (trial for trial in trials if for_launch and trial.result.outcome.survived)
            changed = _changed_rescue(next(held, trials[0]), again, is_brief=for_launch)
        else:
            changed = _changed_trial(trials, settings, again)
    except _CannotRun as error:
        return str(error)
    if changed is None:
        return None
    return (
        f"trial {changed.number} now gives other losses, so the code, its settings or the data "
        "have changed"
    )


def _changed_rescue(
    stored: Trial, again: Callable[[Trial], TrialResult], *, is_brief: bool
) -> Trial | None:
    """Each of its runs is long. A launch only has to start from the same checkpoint and batches."""
    steps = min(FIRST_LOSSES, stored.spec.steps) if is_brief else stored.spec.steps
    now = again(replace(stored, spec=replace(stored.spec, steps=steps)))
    first = stored.result.losses[:FIRST_LOSSES]
    has_moved = bool(first or now.losses) and _relative_gap(first, now.losses) > SIMILAR_CURVE
    return stored if has_moved or not (is_brief or now.failed == stored.result.failed) else None


def _changed_trial(
    trials: list[Trial], recommended: list[Settings], again: Callable[[Trial], TrialResult]
) -> Trial | None:
    calm = min(trials, key=_unfitness)
    runs = [again(calm)]
    while not _is_among(calm.result, runs):
        if len(runs) == MOST_REPEATS or (len(runs) == 2 and _distance(*runs) == 0):
            return calm
        runs.append(again(calm))
    is_repeatable = len(runs) == 1

    # Only a high rate feels a safeguard such as clipping.
    survivors = [trial for trial in trials if trial.result.outcome.survived]
    hottest = max(survivors, key=lambda trial: (trial.lr, -trial.spec.steps), default=calm)
    if is_repeatable and hottest is not calm:
        first = hottest.result.losses[:FIRST_LOSSES]
        if _relative_gap(first, again(hottest).losses) > SIMILAR_CURVE:
            return hottest

    # Only a long run feels what comes late.
    for settings in dict.fromkeys(recommended):
        own = [trial for trial in survivors if trial.spec.settings == settings]
        longest = max(own, key=lambda trial: trial.spec.steps, default=calm)
        if longest is not calm:
            now = again(longest)
            if now.failed or (is_repeatable and _distance(longest.result, now) > SIMILAR_CURVE):
                return longest
    return None


def _is_among(stored: TrialResult, runs: list[TrialResult]) -> bool:
    if _distance(stored, runs[-1]) <= SAME_CURVE:
        return True
    if len(runs) < FEWEST_REPEATS or all(each.failed != stored.failed for each in runs):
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
    gaps = [_relative_gap(one.losses, other.losses), float(one.failed != other.failed)]
    has_held_out = one.held_out_loss is not None and other.held_out_loss is not None
    if has_held_out and len(one.held_out_losses) == len(other.held_out_losses):
        # Beside the first loss, since a held-out loss near zero is mostly rounding.
        gap = abs((one.held_out_loss or 0.0) - (other.held_out_loss or 0.0))
        gaps.append(gap / (max(abs(one.losses[0]), abs(one.held_out_loss or 0.0)) or 1.0))
    return max(gaps)


def _relative_gap(one: list[float], other: list[float]) -> float:
    pairs = list(zip(one, other, strict=False))
    if not pairs:
        return 1.0
    size = sum(max(abs(a), abs(b)) for a, b in pairs)
    length = math.ceil(len(pairs) / STRETCHES)
    stretches = [pairs[start : start + length] for start in range(0, len(pairs), length)]
    gap = sum(abs(sum(a - b for a, b in stretch)) for stretch in stretches)
    return gap / size if size else 0.0
