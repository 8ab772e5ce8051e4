"""Tell dead runs from slow ones, by comparing finished trials with each other.

One curve cannot do it: a dead run and a slow one may end at the same loss. docs/method.md
explains the rules.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.curves import Reading, margin_of_error, read
from stabsearch.judging.policy import JUDGING
from stabsearch.judging.reference import Reference, Run


@dataclass(frozen=True, kw_only=True)
class Judgement:
    outcome: Outcome
    detail: str = ""
    # The step by which a failed run had failed.
    failed_step: int | None = None
    final_loss: float | None = None
    final_error: float = 0.0
    # The loss that learning is measured from: a constant guess, or the start if that is lower.
    constant_loss: float | None = None
    # Whether others can be judged by it: its loss fell, and it is known to use its input.
    learns: bool = False
    # Whether some comparable run's loss fell, so that not learning means something.
    progress_judged: bool = False
    # Whether its losses compete, as a GAN's do, so that lower is not better.
    adversarial: bool = False


# A finished trial's curve never changes, so judging again is cheap.
_READINGS = WeakKeyDictionary[Trial, Reading]()


def judge(trials: Sequence[Trial]) -> dict[Trial, Judgement]:
    judgements, finished = {}, []
    for trial in trials:
        result = trial.result
        if result.outcome is Outcome.STABLE:
            reading = _READINGS.get(trial) or _READINGS.setdefault(trial, read(result))
            finished.append(Run(trial, reading))
        else:
            step = result.steps if result.outcome.failed else None
            judgements[trial] = Judgement(
                outcome=result.outcome, detail=result.detail, failed_step=step
            )
    peers = _Peers(finished, [t for t in trials if t.result.outcome is Outcome.COLLAPSED])
    return judgements | {run.trial: _judge(run, peers.references_for(run)) for run in finished}


class _Peers:
    """Finds the runs to compare one with: the most alike first, and none that ran much longer."""

    def __init__(self, runs: Sequence[Run], dead: Sequence[Trial]) -> None:
        self._dead_losses: dict[Hashable, list[float]] = defaultdict(list)
        for trial in dead:
            for key in self._keys(trial):
                self._dead_losses[key].append(float(np.median(trial.result.losses[-10:])))
        self._groups: dict[Hashable, list[Run]] = defaultdict(list)
        self._references: dict[Hashable, Reference] = {}
        for run in runs:
            for key in self._keys(run.trial):
                self._groups[key].append(run)

    @staticmethod
    def _keys(trial: Trial) -> list[Hashable]:
        cell = trial.cell
        return [(cell.params, cell.batch_size), (cell.params,), ()]

    def references_for(self, run: Run) -> list[Reference]:
        steps = run.trial.spec.steps
        longest = JUDGING.longest_peer * steps
        for key in self._keys(run.trial):
            if (key, steps) not in self._references:
                alike = [peer for peer in self._groups[key] if peer.trial.spec.steps <= longest]
                self._references[key, steps] = Reference(alike, self._dead_losses[key])
        return [self._references[key, steps] for key in self._keys(run.trial)]


def _judge(run: Run, references: Sequence[Reference]) -> Judgement:
    reading, own = run.reading, references[0]
    least_gain = JUDGING.input_share * (own.first - reading.final)
    uses_input = run.gain is None or run.gain > max(margin_of_error(reading.error), least_gain)
    learns = (
        own.falls
        and uses_input
        and own.progress(reading.final) > JUDGING.good_progress
        and own.fell(run)
    )
    stable = Judgement(
        outcome=Outcome.STABLE,
        adversarial=reading.adversarial,
        final_loss=reading.final,
        final_error=reading.error,
        constant_loss=own.constant,
        progress_judged=any(reference.falls for reference in references),
    )
    # Losses of other batch sizes or params may be on another scale, so a run that is known to
    # learn is not held against them.
    behind = [each for each in ([own] if learns else references) if each.made_no_progress(run)]
    for reference in behind:
        if _had_learnt(run, reference):
            detail = f"the loss fell to {reading.lowest:.3g}, then went back to {reading.final:.3g}"
            step = reading.good_until
            return replace(stable, outcome=Outcome.COLLAPSED, detail=detail, failed_step=step)
        if _overshot(run, reference):
            detail = (
                f"the loss ended at {reading.final:.3g}, little better than a constant guess "
                f"or its start, where trial {reference.best.trial.number} reached "
                f"{reference.best.reading.final:.3g}"
            )
            return replace(stable, outcome=Outcome.COLLAPSED, detail=detail)
    if any(_too_slow(run, reference) for reference in behind):
        detail = "healthy, but too slow to learn in this many steps"
        return replace(stable, outcome=Outcome.STALLED, detail=detail)
    if (run.trial.result.unmoved_share or 0.0) > JUDGING.unmoved_share:
        return replace(stable, outcome=Outcome.STALLED, detail="the weights did not move")
    return replace(stable, learns=learns)


def _had_learnt(run: Run, reference: Reference) -> bool:
    reading = run.reading
    rose = reading.final - reading.lowest > 2 * margin_of_error(reading.error)
    return rose and reference.progress(reading.lowest) > JUDGING.good_progress


def _overshot(run: Run, reference: Reference) -> bool:
    """A gentler run learnt, and no much harsher one of this cell did."""
    return any(peer.is_gentler_than(run) for peer in reference.learners) and not any(
        peer.trial.cell == run.trial.cell
        and peer.trial.lr > 2 * run.trial.lr
        and run.is_gentler_than(peer)
        for peer in reference.learners
    )


def _too_slow(run: Run, reference: Reference) -> bool:
    """One stalled run turns a setting down, so its own noise must not be the reason."""
    final, error = run.reading.final, run.reading.error
    return (
        reference.falls
        and reference.progress(final) < JUDGING.no_progress
        and reference.progress(final - 2 * error) < JUDGING.little_progress
    )
