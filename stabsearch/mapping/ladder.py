"""The first trials: step through rates in one cell until a run is seen to learn.

Until then a finite run cannot be judged, since it may be dead.
"""

import math
from collections.abc import Sequence
from statistics import median

from stabsearch.config.plan import WIDEST_RATES
from stabsearch.core.settings import Cell
from stabsearch.core.trial import Trial
from stabsearch.mapping.evidence import BRISK_MOVEMENT, StabilityMap

RUNG = 8.0
# Rates are raised in search of learning only until the survivors span this factor.
WIDEST_SPAN = RUNG**3


def next_rung(stability: StabilityMap, cell: Cell, trials: Sequence[Trial]) -> float | None:
    """The next rate to try, or None when the ladder has done what it can."""
    if stability.learners:
        return None
    plan, rungs = stability.plan, [t for t in trials if t.spec.settings.cell == cell]
    outcomes = {trial: stability.judgements[trial].outcome for trial in rungs}
    alive = sorted((t for t in rungs if outcomes[t].survived), key=lambda t: t.spec.settings.lr)
    broke = {trial.spec.settings.lr for trial in rungs if not outcomes[trial].survived}
    if not rungs:
        first = (
            plan.baseline.lr if plan.baseline and plan.check else 2**stability.territory.centre / 8
        )
        return plan.rates.nearest(first)
    if not alive:
        # Each failure widens the stride, so that a hopeless workload is known in a few trials.
        lower = plan.rates.nearest(max(min(broke) / RUNG ** len(broke), stability.floor))
        return lower if lower < min(broke) else None
    lowest, highest = alive[0], alive[-1]
    # Below the user's range if need be: all of the range may be dead.
    lower = float(f"{lowest.spec.settings.lr / RUNG:.3g}")
    higher = plan.rates.nearest(highest.spec.settings.lr * RUNG)
    # A script does not tell how far its weights moved, so it gets a fixed number of rungs.
    unknown = math.inf if len({trial.spec.settings.lr for trial in alive}) < 4 else 0.0
    movement = unknown if lowest.result.movement is None else lowest.result.movement
    can_fall = movement > BRISK_MOVEMENT or _may_do_harm(stability, rungs, lowest)
    can_fall &= lower not in broke and lower > WIDEST_RATES[0]
    can_rise = highest.spec.settings.lr < higher < min(broke, default=math.inf)
    can_rise &= higher < 1.1 * WIDEST_SPAN * lowest.spec.settings.lr
    return lower if can_fall else higher if can_rise else None


def _may_do_harm(stability: StabilityMap, rungs: Sequence[Trial], gentlest: Trial) -> bool:
    """The slightest movement can spoil a checkpoint, and then no run shows the loss it had.

    The signs are a loss that rose, and one that is still better than at the rung above.
    """
    judged, lr = stability.judgements[gentlest], gentlest.spec.settings.lr
    if judged.adversarial or judged.final_loss is None:
        return False
    slack = 2 * judged.final_error + 1e-3 * abs(judged.final_loss)
    start = median(trial.result.losses[0] for trial in rungs if trial.result.losses)
    harsher = [trial for trial in rungs if trial.spec.settings.lr > lr]
    above = min(harsher, key=lambda trial: trial.spec.settings.lr, default=gentlest)
    ending = stability.judgements[above].final_loss
    rose = judged.final_loss > start + 3 * slack  # a first loss is one batch's, and so noisier
    return rose or ending is None or ending > judged.final_loss + slack
