"""How well runs learnt, on one scale."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.comparison import Judgement
from stabsearch.judging.held_out import have_same_batches, paired_error
from stabsearch.judging.policy import JUDGING
from stabsearch.stats.groups import differ


class Quality:
    def __init__(self, judgements: Mapping[Trial, Judgement], among: Iterable[Trial] = ()) -> None:
        """The held-out loss decides if all the stable runs `among` these have one."""
        self._judgements = judgements
        stable = [trial.result for trial in among if judgements[trial].outcome is Outcome.STABLE]
        self.held_out = bool(stable) and all(have_same_batches(stable[0], each) for each in stable)
        firsts = defaultdict(list)
        for trial in judgements:
            if trial.result.first_loss is not None:
                firsts[trial.cell.batch_size].append(trial.result.first_loss)
        self._scales = _loss_scales(firsts)

    def of(self, trial: Trial) -> float:
        """Higher is better, among runs with the same params. A failed or stalled run is worst."""
        judged = self._judgements[trial]
        if judged.outcome is not Outcome.STABLE or judged.final_loss is None:
            return -math.inf
        if self.held_out:
            return -(trial.result.held_out_loss or 0.0)
        return -judged.final_loss / self._scale(trial)

    def equals_of_best(self, trials: Sequence[Trial]) -> list[Trial]:
        """The stable runs that learnt as well as the best of those with their params.

        Params such as dropout or label smoothing raise the training loss of a better model. So
        without held-out data they are compared only by how far each loss fell, and only a gross
        difference counts.
        """
        if self.held_out:
            return self._equals_on_held_out_data(trials)
        groups = defaultdict(list)
        for trial in trials:
            if self.of(trial) > -math.inf:
                groups[trial.cell.params].append(trial)
        falls = {params: self._fall(max(group, key=self.of)) for params, group in groups.items()}
        equals = {
            trial
            for params, group in groups.items()
            if not any(_is_far_behind(falls[params], other) for other in falls.values())
            for trial in self._equals(group)
        }
        return [trial for trial in trials if trial in equals]

    def _equals_on_held_out_data(self, trials: Sequence[Trial]) -> list[Trial]:
        best = max(trials, key=self.of)
        least = JUDGING.equal_held_out * abs(self.of(best))
        return [
            trial
            for trial in trials
            if self.of(best) - self.of(trial)
            <= max(least, JUDGING.equal_z * paired_error(best.result, trial.result))
        ]

    def _equals(self, stable: Sequence[Trial]) -> Sequence[Trial]:
        best = max(stable, key=self.of)
        judged = self._judgements[best]
        if judged.adversarial or judged.final_loss is None or judged.reference is None:
            return stable
        # What the best run has learnt, or else, for a converged one, what it already knew.
        progress = best.result.input_gain or 0.0
        if judged.reference.constant is not None:
            progress = judged.reference.constant - judged.final_loss
        slack = max(JUDGING.equal_share * progress, JUDGING.equal_z * judged.final_error)
        return [t for t in stable if self.of(t) >= self.of(best) - slack / self._scale(best)]

    def _fall(self, trial: Trial) -> tuple[float, float]:
        """How far the loss fell: by difference, which ignores an offset, and as a share."""
        judged = self._judgements[trial]
        if not (judged.learns and judged.reference and judged.final_loss is not None):
            return 0.0, 0.0
        fall = judged.reference.first - judged.final_loss
        return fall, fall / max(abs(judged.reference.first), fall)

    def _scale(self, trial: Trial) -> float:
        return self._scales.get(trial.cell.batch_size, 1.0)


def _is_far_behind(fall: tuple[float, float], other: tuple[float, float]) -> bool:
    return all(
        own < JUDGING.good_progress * theirs for own, theirs in zip(fall, other, strict=True)
    )


def _loss_scales(firsts: Mapping[int, list[float]]) -> dict[int, float]:
    """A contrastive or summed loss grows with the batch, and is compared relative to its start."""
    levels = {size: median(values) for size, values in firsts.items()}
    apart = levels and 0 < JUDGING.scale_ratio * min(levels.values()) < max(levels.values())
    return levels if apart and differ(list(firsts.values()), 0.003) else {}
