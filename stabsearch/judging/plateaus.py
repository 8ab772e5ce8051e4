"""The loss of a constant guess where no ablation shows it: runs at high rates level off there.

A noise floor rises with the learning rate, and the loss of a constant guess hardly does. A
character model's runs at 0.1 and 0.5 stop at 3.38 and 3.48, where 0.002 is at 2.84 and falling.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from statistics import median_low

from stabsearch.judging.policy import JUDGING
from stabsearch.judging.run import Run


def constant_from_plateaus(worse: Sequence[Run], best: Run, first: float) -> list[float]:
    """One estimate, or none. `worse` are the runs that ended clearly above the best."""
    floor = best.reading.final

    def gap(run: Run) -> float:
        return run.reading.final - floor

    def is_level(run: Run) -> bool:
        # A shorter run's gap is mostly the steps that it lacks.
        as_long = run.trial.spec.steps >= best.trial.spec.steps
        slack = max(JUDGING.plateau_fall * gap(run) * as_long, 2 * run.reading.error)
        return run.reading.middle - run.reading.final < slack

    def end_alike(low: Run, high: Run) -> bool:
        same = gap(high) - gap(low) < max(JUDGING.plateau_tolerance * gap(low), low.reading.error)
        return same and abs(math.log(low.trial.lr / high.trial.lr)) > math.log(
            JUDGING.plateau_lr_ratio
        )

    def barely_rises(low: Run, high: Run) -> bool:
        allowed = (high.trial.lr / low.trial.lr) ** JUDGING.plateau_exponent
        is_high = gap(low) > JUDGING.plateau_height * (first - floor)
        return is_high and 1 / allowed < gap(high) / gap(low) < allowed

    # A classifier's dead runs end where they began, and must outrank two that met by chance.
    highest = (1 + JUDGING.plateau_tolerance) * (first - floor)
    level = [
        run
        for run in worse
        if run.trial.lr > best.trial.lr
        and JUDGING.plateau_tolerance * (first - floor) < gap(run) < highest
        and is_level(run)
    ]
    gaps = [gap(a) for a, b in itertools.pairwise(sorted(level, key=gap)) if end_alike(a, b)]
    level.sort(key=lambda run: run.trial.lr)
    for low in level:
        above = bisect.bisect(level, 2 * low.trial.lr, key=lambda run: run.trial.lr)
        gaps += [gap(low) for high in level[above : above + 1] if barely_rises(low, high)]
    # Dead runs at wild rates sit a little above it, and runs near the limit meet by chance below.
    near = [each for each in gaps if each > JUDGING.plateau_nearness * max(gaps)]
    return [floor + median_low(near)] if near else []


def is_one_plateau(runs: Sequence[Run], first: float) -> bool:
    """Whether even the best run ends near its start, where those at far higher rates do.

    A small language model's runs at 0.015 and at 4 all go from 6.2 to 5.1, the loss of the tokens'
    frequencies. None has got beyond a constant guess, so none shows that the others are dead.
    """
    lowest = min(run.reading.curve_final for run in runs)

    def span_within(share: float) -> float:
        top = lowest + share * (first - lowest)
        rates = [run.trial.lr for run in runs if run.reading.curve_final <= top]
        return max(rates) / min(rates)

    if not first > lowest > JUDGING.flat_plateau_level * first:
        return False
    best = min(runs, key=lambda run: run.reading.curve_final).reading
    has_stopped = best.middle - best.curve_final < JUDGING.flat_share * (first - lowest)
    if has_stopped and span_within(JUDGING.flat_share) >= JUDGING.flat_plateau_span:
        return True
    is_shallow = lowest > JUDGING.one_plateau_level * first
    return is_shallow and span_within(JUDGING.no_progress) > JUDGING.one_plateau_span
