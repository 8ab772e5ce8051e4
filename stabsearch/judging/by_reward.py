"""Compare the finished runs of a job whose loss says nothing of its quality."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from stabsearch.core.settings import format_rate
from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.curves import margin_of_error
from stabsearch.judging.judgement import Judgement
from stabsearch.judging.policy import JUDGING
from stabsearch.judging.rewards import Score, rewards_of, scores_of
from stabsearch.judging.run import Run

# A run has collapsed when it loses this share of the range that the job's rewards cover.
LOST_SHARE = 0.2
# Rewards swing more than losses do, so a run is degraded only this share of the range behind.
BEHIND_SHARE = 0.15
# A reward is worth keeping if it lies this many standard errors above a ruined run's.
CLEAR_Z = 8.0


def judge_by_reward(runs: Sequence[Run]) -> dict[Trial, Judgement]:
    """A run with no reward and no evaluation is stable, and is not seen to learn."""
    by_params = defaultdict(list)
    for run in runs:
        by_params[run.trial.cell.params].append(run)
    judgements: dict[Trial, Judgement] = {}
    for group in by_params.values():
        peers = _Peers(scores_of([run.trial for run in group]))
        judgements |= {run.trial: peers.judge(run) for run in group}
    return judgements


class _Peers:
    def __init__(self, scores: dict[Trial, Score]) -> None:
        self._scores = scores
        levels = [level for s in scores.values() for level in (s.start, s.final, s.peak)]
        self._range = max(levels, default=0.0) - min(levels, default=0.0)
        self._risers = [trial for trial, score in scores.items() if score.rose]
        self._ruined = [trial for trial, score in scores.items() if self._lost_its_start(score)]

    def judge(self, run: Run) -> Judgement:
        trial = run.trial
        score = self._scores.get(run.trial)
        if score is None:
            return Judgement(outcome=Outcome.STABLE, detail="its loss says nothing of its quality")
        reading = replace(run.reading, final=-score.final, error=score.error, held_out=None)
        stable = Judgement(
            outcome=Outcome.STABLE,
            run=Run(trial, replace(reading, adversarial=False)),
            progress_judged=bool(self._risers),
        )
        if self._lost_its_start(score) or self._lost_its_gain(score):
            top = score.start if self._lost_its_start(score) else score.peak
            detail = f"{_name(trial)} went from {_shown(trial, top)} to "
            detail += _shown(trial, score.final)
            return replace(
                stable, outcome=Outcome.COLLAPSED, detail=detail, failed_step=score.good_until
            )
        if better := self._better_lower_rate(trial):
            theirs = self._scores[better].final
            detail = (
                f"{_name(trial)} ended at {_shown(trial, score.final)}, where trial "
                f"{better.number} reached {_shown(trial, theirs)} at lr {format_rate(better.lr)}"
            )
            is_stuck = score.final - score.start < JUDGING.little_progress * (theirs - score.start)
            if is_stuck and better in self._risers:
                return replace(stable, outcome=Outcome.COLLAPSED, detail=detail)
            stable = replace(stable, outdone_by=better, detail=f"degraded: {detail}")
        if self._is_too_slow(trial):
            detail = "healthy, but too slow to learn in this many steps"
            return replace(stable, outcome=Outcome.STALLED, detail=detail)
        return replace(stable, learns=score.rose or self._holds(trial))

    def _lost_its_start(self, score: Score) -> bool:
        return score.fell and score.start - score.final > LOST_SHARE * self._range

    def _lost_its_gain(self, score: Score) -> bool:
        least = max(
            margin_of_error(score.error, score.error),
            LOST_SHARE * self._range,
            JUDGING.good_progress * (score.peak - score.start),
        )
        had_risen = replace(score, final=score.peak).rose
        return had_risen and score.peak - score.final > least

    def _better_lower_rate(self, trial: Trial) -> Trial | None:
        own = self._scores[trial]
        ahead = [
            peer
            for peer, score in self._scores.items()
            if JUDGING.clear_ratio * peer.lr <= trial.lr
            and peer.spec.steps <= trial.spec.steps
            and peer.cell.batch_size == trial.cell.batch_size
            and score.final - own.final
            > max(BEHIND_SHARE * self._range, margin_of_error(score.error, own.error))
        ]
        return max(ahead, key=lambda peer: self._scores[peer].final, default=None)

    def _is_too_slow(self, trial: Trial) -> bool:
        """It has not risen, and its whole job gets less far than any run that has."""
        least = min((peer.lr * peer.result.steps for peer in self._risers), default=0.0)
        whole_job = trial.lr * trial.spec.job_steps
        return not self._scores[trial].rose and JUDGING.further_job * whole_job < least

    def _holds(self, trial: Trial) -> bool:
        """It keeps a reward that can be lost, through more training than it took to lose it.

        A job that trains the wrong way also keeps its reward, but only while it has hardly moved.
        """
        if not self._ruined:
            return False
        own = self._scores[trial]
        gentlest = min(self._ruined, key=lambda each: each.lr)
        ruin = self._scores[gentlest]
        lowest = min(self._scores[each].final for each in self._ruined)
        is_kept = own.start - own.final < JUDGING.no_progress * (own.start - lowest)
        is_clear = own.final - lowest > CLEAR_Z * math.hypot(own.error, own.start_error)
        return (
            is_kept and is_clear and trial.lr * trial.result.steps > gentlest.lr * ruin.good_until
        )


def _name(trial: Trial) -> str:
    return "the reward" if rewards_of(trial.result) else "`evaluate`"


def _shown(trial: Trial, score: float) -> str:
    return f"{score if rewards_of(trial.result) else -score:.3g}"
