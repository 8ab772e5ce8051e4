"""The first trials: step through learning rates in one cell until a run is seen to learn.

Until then a finite run cannot be judged, since it may be dead.
"""

import math
from collections.abc import Sequence
from statistics import median

from stabsearch.config.plan import WIDEST_RATES
from stabsearch.core.settings import PRECISIONS, Cell, Settings
from stabsearch.core.trial import Outcome, Trial
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.policy import SEARCH


def next_ladder_settings(
    evidence: Evidence, cells: Sequence[Cell], first_lr: float | None
) -> Settings | None:
    """A trial in the gentlest of the cells, or None when the ladder has done what it can."""
    if not cells or (evidence.learners and not evidence.space.plan.has_only_curves):
        return None
    plan = evidence.space.plan
    sizes = sorted({cell.batch_size for cell in cells})
    gentlest = min(
        cells,
        key=lambda cell: (
            PRECISIONS.index(cell.precision),
            cell.batch_size != sizes[len(sizes) // 2],
            plan.trial_length(cell),
            -cell.warmup_steps,
        ),
    )
    runs = [trial for trial in evidence.trials if trial.cell == gentlest]
    if not runs:
        return gentlest.at(
            plan.rates.nearest(first_lr or 2**evidence.space.trial_centre / SEARCH.ladder_factor)
        )
    if evidence.learners:
        lr = _below_the_best(evidence, runs) or _above_the_first(evidence, runs)
    else:
        lr = _next_lr(evidence, runs)
    return gentlest.at(lr) if lr else None


def _below_the_best(evidence: Evidence, runs: Sequence[Trial]) -> float | None:
    """A script's dead run looks like one that learns, until a lower rate is seen to do better."""
    lowest = min(runs, key=lambda trial: trial.lr)
    judged = evidence.judgements[lowest]
    outdone = any(evidence.judgements[trial].outdoes(judged) for trial in runs)
    deepest = runs[0].lr / SEARCH.ladder_factor ** (SEARCH.widest_span - 0.5)
    if outdone or judged.outcome is Outcome.STALLED or lowest.lr < deepest:
        return None
    lower = evidence.space.plan.scout_rate(lowest.lr / SEARCH.ladder_factor)
    return lower if judged.is_evidence and lower < lowest.lr else None


def _above_the_first(evidence: Evidence, runs: Sequence[Trial]) -> float | None:
    """Beside a slow best run, the level of the dead ones does not stand out."""
    first = runs[0]
    if first not in evidence.learners or any(trial.lr > first.lr for trial in runs):
        return None
    higher = evidence.space.plan.rates.nearest(first.lr * SEARCH.ladder_factor)
    return higher if higher > first.lr else None


def _next_lr(evidence: Evidence, runs: Sequence[Trial]) -> float | None:
    rates = evidence.space.plan.rates
    factor = SEARCH.ladder_factor
    alive = sorted((trial for trial in runs if trial in evidence.survivors), key=lambda t: t.lr)
    broke = {trial.lr for trial in runs if trial not in alive}
    if not alive:
        # Each failure widens the stride, so that a workload that never works is soon known.
        lower = rates.nearest(max(min(broke) / factor ** len(broke), evidence.floor))
        return lower if lower < min(broke) else None
    lowest, highest = alive[0], alive[-1]
    lower = evidence.space.plan.scout_rate(lowest.lr / factor)
    higher = rates.nearest(highest.lr * factor)
    # A script does not tell how far its weights moved, so it gets a fixed number of moves.
    unknown = math.inf if len({trial.lr for trial in alive}) <= SEARCH.widest_span else 0.0
    movement = unknown if lowest.result.movement is None else lowest.result.movement
    can_fall = movement > SEARCH.large_movement or _may_do_harm(evidence, runs, lowest)
    can_fall &= lower not in broke and WIDEST_RATES[0] < lower < lowest.lr
    judged = evidence.judgements
    can_fall &= not any(judged[trial].outdoes(judged[lowest]) for trial in alive)  # it is too slow
    can_rise = highest.lr < higher < min(broke, default=math.inf)
    can_rise &= higher < 1.1 * factor**SEARCH.widest_span * lowest.lr
    # A loss that fell most at the highest rate, which is below the usual limit, has further to go.
    is_best = min(alive, key=lambda trial: judged[trial].final_loss or 0.0) is highest
    fell = (reference := judged[highest].reference) is not None and reference.falls
    if can_rise and is_best and fell and higher <= 1.1 * 2**evidence.space.trial_centre:
        return higher
    return lower if can_fall else higher if can_rise else None


def _may_do_harm(evidence: Evidence, runs: Sequence[Trial], gentlest: Trial) -> bool:
    """The slightest movement can spoil a checkpoint, and then no run shows the loss it had.

    The signs are a loss that rose, and one that is still better than at the next rate up.
    """
    judged = evidence.judgements[gentlest]
    if judged.adversarial or judged.final_loss is None:
        return False
    slack = 2 * judged.final_error + 1e-3 * abs(judged.final_loss)
    start = median(trial.result.losses[0] for trial in runs if trial.result.losses)
    if judged.run and judged.run.reading.paired:
        start = judged.run.reading.first
    above = min((t for t in runs if t.lr > gentlest.lr), key=lambda t: t.lr, default=gentlest)
    ending = evidence.judgements[above].final_loss
    rose = judged.final_loss > start + 3 * slack  # a first loss is one batch's, and so noisier
    return rose or ending is None or ending > judged.final_loss + slack
