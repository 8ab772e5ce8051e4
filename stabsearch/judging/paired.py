"""Sharpen a noisy curve's reading, by the same batches' losses before and after training.

Batches may differ far more than training changes them: a fine-tune goes from 5.1 to 4.8 on
batches that range from 4 to 6. Each batch's own change shows what the curve cannot.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from stabsearch.judging.curves import margin_of_error
from stabsearch.judging.policy import JUDGING
from stabsearch.judging.run import Run

MIN_PAIRS = 4
Pairs = tuple[Sequence[float], Sequence[float]]


def sharpened(runs: Sequence[Run]) -> list[Run]:
    """Each sharpened run starts at its group's level, so that their changes can be compared."""
    groups: dict[Hashable, list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.trial.cell.params, run.trial.cell.batch_size].append(run)
    better: dict[Run, Run] = {}
    for group in groups.values():
        twins = defaultdict(list)
        for run in group:
            twins[run.reading.first].append(run)
        pairs = {
            run: found
            for run in group
            if run.reading.is_too_noisy
            and (found := _own(run) or _by_twin(run, twins[run.reading.first]))
        }
        start = median([float(np.mean(before)) for before, _ in pairs.values()] or [0.0])
        better |= {run: _from_pairs(run, *found, start) for run, found in pairs.items()}
    return [better.get(run, run) for run in runs]


def _own(run: Run) -> Pairs | None:
    result = run.trial.result
    enough = len(result.losses_before) >= MIN_PAIRS
    return (result.losses_before, result.losses_after) if enough else None


def _by_twin(run: Run, same_seed: Sequence[Run]) -> Pairs | None:
    """For a script: a run on the same batches at a far lower rate is the untrained model."""
    losses = run.trial.result.losses
    steps = run.trial.spec.steps
    twins = [each for each in same_seed if each.trial.spec.steps == steps]
    gentlest = min(twins, key=lambda each: each.trial.lr)
    count = len(losses) // 2
    untrained = np.array(gentlest.trial.result.losses)
    is_far = JUDGING.untrained_ratio * gentlest.trial.lr <= max(each.trial.lr for each in twins)
    if not is_far or len(untrained) != len(losses) or count < MIN_PAIRS:
        return _by_shorter_twin(run, same_seed)
    # What even that run has plainly learnt is added back.
    learnt = 0.0 if gentlest.reading.is_too_noisy else untrained[0] - untrained[-count:].mean()
    return (untrained[-count:] + learnt).tolist(), losses[-count:]


def _by_shorter_twin(run: Run, same_seed: Sequence[Run]) -> Pairs | None:
    """Its batches are others, but they are many: they show the start better than the first does."""
    gentlest = min(same_seed, key=_distance)
    untrained = gentlest.trial.result.losses
    losses = run.trial.result.losses
    count = min(len(untrained), len(losses) // 2)
    is_far = JUDGING.untrained_ratio * _distance(gentlest) <= _distance(run)
    if not (is_far and gentlest.reading.is_too_noisy) or count < MIN_PAIRS:
        return None
    return untrained[:count], losses[-count:]


def _distance(run: Run) -> float:
    return run.trial.lr * run.trial.spec.steps


def _from_pairs(run: Run, before: Sequence[float], after: Sequence[float], start: float) -> Run:
    reading = run.reading
    root = len(before) ** 0.5
    changes = np.subtract(after, before)
    error = float(changes.std(ddof=1)) / root
    final = start + float(changes.mean())
    # A seed with a start of its own has further to go, or less far, than the others.
    spread = max(float(np.std(before, ddof=1)), reading.curve_error * reading.window**0.5)
    unusual = abs(np.mean(before) - start) > margin_of_error(spread / root)
    if unusual:
        return run
    # Only a plain dip shows that it learnt and lost it again.
    dipped = min(start, reading.final) - reading.lowest > 2 * margin_of_error(spread)
    sharper = replace(
        reading,
        paired=True,
        first=start,
        early=start,
        middle=(start + final) / 2,
        final=final,
        error=error,
        lowest=reading.lowest if dipped else final,
    )
    return Run(run.trial, sharper)
