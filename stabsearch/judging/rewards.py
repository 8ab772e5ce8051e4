"""Read a run by its reward, or by `evaluate`, where its loss says nothing of its quality."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean, stdev

import numpy as np
from numpy.typing import NDArray

from stabsearch.core.trial import Trial, TrialResult
from stabsearch.judging.curves import margin_of_error, window_for

_REWARDS = {"reward", "rewards", "rew", "return", "returns"}
# Any other word makes it something else, such as `reward_std` or DPO's `rewards/chosen`.
_QUALIFIERS = {
    *("mean", "avg", "average", "running", "total", "last", "batch", "train", "training"),
    *("ep", "episode", "episodic", "rollout", "charts", "env"),
}
# A loss this near to 0 is rounding. With a gradient this large, it is 0 by construction.
ROUNDING, REAL_GRADIENT = 1e-6, 1e-3
LEAST_READINGS = 3
# The share of a run's readings that gives its end.
FINAL_SHARE = 0.25
# A job's start is shown by up to so many readings, taken within this share of a run's training.
START_READINGS, START_SHARE = 16, 0.01


@dataclass(frozen=True, kw_only=True)
class Score:
    """Higher is better. Each level comes with its standard error."""

    start: float
    start_error: float
    final: float
    error: float
    # The highest level that it held, and the last step at which it was nearer to that or its start.
    peak: float
    good_until: int

    @property
    def rose(self) -> bool:
        return self.final - self.start > margin_of_error(self.start_error, self.error)

    @property
    def fell(self) -> bool:
        return self.start - self.final > margin_of_error(self.start_error, self.error)


def is_reward(name: str) -> bool:
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    return bool(words & _REWARDS) and words <= _REWARDS | _QUALIFIERS


def rewards_of(result: TrialResult) -> list[tuple[int, float]]:
    """Each with its step."""
    name = next(filter(is_reward, result.curves), "")
    return [(step, value) for step, value in result.points(name) if value is not None]


def has_surrogate_loss(result: TrialResult) -> bool:
    """Whether the loss was seen to be a policy gradient's, or stays at 0 while it trains."""
    if result.surrogate_loss:
        return True
    losses = result.curves.get("loss", [])
    if len(losses) < LEAST_READINGS or any(each is None or abs(each) > ROUNDING for each in losses):
        return False
    return any(norm and norm > REAL_GRADIENT for norm in result.curves.get("grad_norm", []))


def loss_says_nothing(trials: Iterable[Trial]) -> bool:
    """So it is in any job whose reward follows its training, as one of Q-learning does."""
    results = [trial.result for trial in trials]
    return any(map(has_surrogate_loss, results)) or any(map(_reward_moves, results))


def _reward_moves(result: TrialResult) -> bool:
    values = [value for _, value in rewards_of(result)]
    count = int(FINAL_SHARE * len(values))
    if count < LEAST_READINGS:
        return False
    (early, early_error), (late, late_error) = _level(values[:count]), _level(values[-count:])
    return abs(late - early) > 2 * margin_of_error(early_error, late_error)


def scores_of(trials: Sequence[Trial]) -> dict[Trial, Score]:
    """Of those runs of one model that have a reward or an evaluation to go by."""
    curves = {trial: rewards_of(trial.result) for trial in trials}
    # Runs of one seed begin alike, which is one reading and not several.
    earliest = {
        (trial.lr * (step - 1), value, trial.spec.seed)
        for trial, curve in curves.items()
        for step, value in curve[:START_READINGS]
    }
    by_training = sorted((trained, value) for trained, value, _ in earliest)
    scores = {}
    for trial, curve in curves.items():
        if len(curve) >= LEAST_READINGS:
            scores[trial] = _by_reward(trial, curve, by_training)
        elif trial.result.surrogate_loss and trial.result.losses_before:
            scores[trial] = _by_evaluation(trial.result)
    return scores


def _by_reward(
    trial: Trial, curve: list[tuple[int, float]], by_training: list[tuple[float, float]]
) -> Score:
    """A high rate may ruin a policy in one step, so its start is read from all the runs."""
    values = [value for _, value in curve]
    window = max(2, round(FINAL_SHARE * len(values)))
    noise = float(np.sqrt(np.mean(np.diff(values[1:]) ** 2) / 2))
    final, error = _level(values[-window:])
    if window < 2 * LEAST_READINGS:  # so few may agree by chance
        error = max(error, noise / window**0.5)
    most = max(START_SHARE * trial.lr * trial.result.steps, by_training[0][0])
    firsts = [value for trained, value in by_training if trained <= most][:START_READINGS]
    spread = stdev(firsts) if len(firsts) >= LEAST_READINGS else noise
    start = fmean(firsts)
    peak = float(_running_mean(values, window).max())
    halfway = (max(start, peak) + final) / 2
    good = np.flatnonzero(_running_mean(values, window_for(len(values))) > halfway)
    return Score(
        start=start,
        start_error=spread / len(firsts) ** 0.5,
        final=final,
        error=error,
        peak=peak,
        good_until=curve[good.max(initial=0)][0],
    )


def _by_evaluation(result: TrialResult) -> Score:
    """It is of the same batches before and after training, and lower is better."""
    before, after = result.losses_before, result.losses_after
    changes = np.subtract(after, before)
    error = float(changes.std(ddof=1)) / len(changes) ** 0.5 if len(changes) > 1 else 0.0
    final = -fmean(after)
    return Score(
        start=-fmean(before),
        start_error=0.0,
        final=final,
        error=error,
        peak=final,
        good_until=result.steps,
    )


def _running_mean(values: list[float], window: int) -> NDArray[np.float64]:
    sums = np.cumsum([0.0, *values])
    return np.asarray((sums[window:] - sums[:-window]) / window)


def _level(values: list[float]) -> tuple[float, float]:
    """The mean and its error. Steps that train on one rollout repeat its reward, and count once."""
    count = len(list(groupby(values)))
    return fmean(values), float(np.std(values, ddof=1)) / count**0.5
