"""Rank a cell's rates by their losses, at each length that its runs show."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from stabsearch.core.trial import Trial
from stabsearch.judging.held_out import paired_error
from stabsearch.judging.rewards import rewards_of
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.policy import FORECAST
from stabsearch.stats import best_rate

# The highest and the lowest of a few equal losses lie up to this many standard errors apart.
NOISE_Z = 3.0


@dataclass(frozen=True)
class Ranking:
    """The losses of runs that differ in their rate, after `steps`. A failure's is infinite."""

    steps: int
    losses: dict[Trial, float]
    # Of a difference between two of its losses.
    error: float
    scatter: best_rate.Scatter
    held_out: bool = False

    @property
    def lowest(self) -> Trial:
        return min(self.losses, key=self.losses.__getitem__)

    @property
    def is_noise(self) -> bool:
        """Whether the runs that survived differ by no more than chance would have them."""
        finite = [loss for loss in self.losses.values() if math.isfinite(loss)]
        return len(finite) > 1 and max(finite) - min(finite) <= NOISE_Z * self.error

    def best(self, expected: float) -> tuple[float, float]:
        """The mean and the sd of the log rate with the lowest loss."""
        log_rates = [math.log2(trial.lr) for trial in self.losses]
        losses = list(self.losses.values())
        return best_rate.locate(log_rates, losses, self.error, expected, self.scatter)


def comparable_runs(evidence: Evidence, trials: Sequence[Trial]) -> list[list[Trial]]:
    """Groups of one cell, length and schedule. Where several rates share a seed, those alone."""
    groups = defaultdict(list)
    for trial in trials:
        if evidence.judgements[trial].is_evidence:
            spec = trial.spec
            groups[trial.cell, spec.steps, spec.warmup_scale].append(trial)
    found = []
    for group in groups.values():
        by_seed = defaultdict(list)
        for trial in group:
            by_seed[trial.spec.seed].append(trial)
        largest = max(by_seed.values(), key=len)
        found.append(largest if _spans_rates(largest) else group)
    return [group for group in found if _spans_rates(group)]


def by_held_out_loss(evidence: Evidence, runs: Sequence[Trial]) -> Ranking | None:
    alive = [trial for trial in runs if evidence.judgements[trial].outcome.survived]
    has_reward = evidence.loss_says_nothing and any(rewards_of(trial.result) for trial in alive)
    if has_reward or not all(trial.result.held_out_losses for trial in alive):
        return None
    finals = {t: loss for t in alive if (loss := t.result.held_out_loss) is not None}
    if not finals:
        return None
    lowest, *others = sorted(finals, key=finals.__getitem__)
    error = median([paired_error(lowest.result, each.result) for each in others[:2]] or [0.0])
    losses = {trial: finals.get(trial, math.inf) for trial in runs}
    return Ranking(runs[0].spec.steps, losses, error, best_rate.SHORT_RUNS, held_out=True)


def by_training_loss(evidence: Evidence, runs: Sequence[Trial]) -> Iterator[Ranking]:
    """At the runs' end. Runs of one seed saw the same batches, so they rank earlier steps too."""
    spec = runs[0].spec
    judged = evidence.judgements
    if evidence.loss_says_nothing or len({trial.spec.seed for trial in runs}) > 1:
        finals = {t: judged[t].final_loss for t in runs if judged[t].outcome.survived}
        losses = {t: math.inf if (loss := finals.get(t)) is None else loss for t in runs}
        if finals and None not in finals.values():
            error = judged[min(losses, key=losses.__getitem__)].final_error
            yield Ranking(spec.steps, losses, error, best_rate.SHORT_RUNS)
        return
    plan = evidence.space.plan
    steps = spec.steps
    shortest = max(plan.trial_steps, plan.warmup_of(spec))
    while steps == spec.steps or steps >= shortest:
        if ranking := _on_the_same_batches(evidence, runs, steps):
            yield ranking
        steps //= FORECAST.length_ratio


def _on_the_same_batches(evidence: Evidence, runs: Sequence[Trial], steps: int) -> Ranking | None:
    """By the mean over the last steps, which is calmer than any one evaluation."""
    windows = {}
    for trial in runs:
        judged = evidence.judgements[trial]
        if not judged.failed or (judged.failed_step or 0) > steps:
            end = min(steps, trial.result.steps)
            points = trial.result.points("loss")
            losses = [loss for step, loss in points if loss is not None and step <= end]
            if losses:
                windows[trial] = np.array(losses[-math.ceil(FORECAST.window * len(losses)) :])
    if not windows:
        return None
    lowest, *others = sorted(windows, key=lambda trial: windows[trial].mean())
    errors = [
        float(np.std(windows[lowest] - windows[other], ddof=1)) / len(windows[other]) ** 0.5
        for other in others[:2]
        if len(windows[other]) == len(windows[lowest]) > 2
    ]
    means = {
        trial: float(windows[trial].mean()) if trial in windows else math.inf for trial in runs
    }
    return Ranking(steps, means, median(errors or [0.0]), best_rate.SAME_BATCHES)


def _spans_rates(runs: Sequence[Trial]) -> bool:
    """Whether they differ enough to be ranked, and two are near enough to show a curve."""
    log_rates = np.log2(sorted({trial.lr for trial in runs}))
    is_wide = np.ptp(log_rates) >= math.log2(FORECAST.least_ratio)
    return bool(is_wide and np.diff(log_rates).min() <= best_rate.REACH)
