"""How well runs learnt, on one scale."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.comparison import Judgement
from stabsearch.judging.policy import JUDGING
from stabsearch.stats.groups import differ


class Quality:
    def __init__(self, judgements: Mapping[Trial, Judgement]) -> None:
        self._judgements = judgements
        firsts = defaultdict(list)
        for trial in judgements:
            if trial.result.curves.get("loss", [None])[0] is not None:
                firsts[trial.cell.batch_size].append(trial.result.losses[0])
        self._scales = _loss_scales(firsts)

    def of(self, trial: Trial) -> float:
        """Higher is better. A run that failed or stalled is the worst."""
        judged = self._judgements[trial]
        if judged.outcome is not Outcome.STABLE or judged.final_loss is None:
            return -math.inf
        return -judged.final_loss / self._scale(trial)

    def equals_of_best(self, trials: Sequence[Trial]) -> list[Trial]:
        """The stable runs that learnt as well as the best of them."""
        stable = [trial for trial in trials if self.of(trial) > -math.inf]
        if not stable:
            return []
        best = max(stable, key=self.of)
        judged = self._judgements[best]
        if judged.adversarial or judged.final_loss is None:
            return stable
        # What the best run has learnt, or else, for a converged one, what it already knew.
        known = best.result.input_gain or 0.0
        progress = (
            known if judged.constant_loss is None else judged.constant_loss - judged.final_loss
        )
        slack = max(JUDGING.equal_share * progress, JUDGING.equal_z * judged.final_error)
        return [t for t in stable if self.of(t) >= self.of(best) - slack / self._scale(best)]

    def _scale(self, trial: Trial) -> float:
        return self._scales.get(trial.cell.batch_size, 1.0)


def _loss_scales(firsts: Mapping[int, list[float]]) -> dict[int, float]:
    """A contrastive or summed loss grows with the batch, and is compared relative to its start."""
    levels = {size: median(values) for size, values in firsts.items()}
    apart = levels and 0 < JUDGING.scale_ratio * min(levels.values()) < max(levels.values())
    return levels if apart and differ(list(firsts.values()), 0.003) else {}
