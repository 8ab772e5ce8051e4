"""Tell dead runs from slow ones, by comparing finished trials with each other.

One curve cannot do it: a dead run and a slow one may end at the same loss. docs/method.md
explains the rules.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from stabsearch.core.settings import Cell
from stabsearch.core.trial import Outcome, Trial
from stabsearch.guard.curves import Reading, read

# A run has learnt nothing when it made less than this share of the best run's progress.
NO_PROGRESS = 0.1
# Above a rate that learns the bar is higher, since the best run that a hunt for the boundary
# meets is well short of the best there is.
LITTLE_PROGRESS = 0.2
# Standard errors that two losses must differ by before the difference is believed.
CLEARLY = 3.5
# A converged model has collapsed when it loses this share of its advantage over a blind guess.
FORGOTTEN = 0.1
# Two rates, or two distances that weights moved, differ when one is this many times the other.
CLEAR_RATIO = 1.4
# Weights have not moved when this share of them ended exactly where they began.
UNMOVED = 0.9


@dataclass(frozen=True, kw_only=True)
class Judgement:
    outcome: Outcome
    detail: str = ""
    # The step by which a failed run had failed.
    failed_step: int | None = None
    final_loss: float | None = None
    final_error: float = 0.0
    # The loss that learning is measured from: a constant guess, or the start if that is lower.
    idle_loss: float | None = None
    # Whether it is a yardstick: its loss fell, and it is known to use its input.
    learns: bool = False
    # Whether some comparable run's loss fell, so that not learning means something.
    progress_judged: bool = False
    # Whether its losses compete, as a GAN's do, so that lower is not better.
    contested: bool = False


@dataclass(frozen=True)
class _Run:
    trial: Trial
    reading: Reading

    @property
    def lr(self) -> float:
        return self.trial.spec.settings.lr

    @property
    def cell(self) -> Cell:
        return self.trial.spec.settings.cell

    @property
    def gain(self) -> float | None:
        return self.trial.result.input_gain

    def is_gentler_than(self, other: "_Run") -> bool:
        """The other's rate is higher or its weights went further, so it is not merely slower."""
        mine, theirs = self.trial.result.movement, other.trial.result.movement
        lower_rate = self.cell.params == other.cell.params and CLEAR_RATIO * self.lr <= other.lr
        if mine is None or theirs is None:
            return lower_rate
        return CLEAR_RATIO * mine < theirs or (lower_rate and mine < 2 * theirs)


class _Yardstick:
    """What a group of comparable runs says about the best loss and that of a constant guess."""

    def __init__(self, runs: Sequence[_Run], dead_losses: Sequence[float]) -> None:
        """`dead_losses` are the last losses of runs that were stopped as dead."""
        self.best = min(runs, key=lambda run: run.reading.final + run.reading.error)
        best = self.best.reading
        self.first = float(np.median([run.reading.first for run in runs]))
        # The data's own noise is that of the calmer runs: the rest add their instability to it.
        self._noise = float(np.percentile([run.reading.start_noise for run in runs], 20))
        error = math.hypot(1.25 * self._noise / len(runs) ** 0.5, best.error)
        # A converged checkpoint may still creep down, by nothing beside what it already knows.
        least = max(CLEARLY * error, 0.01 * (self.best.gain or 0.0), 1e-4 * abs(self.first))
        self.falls = self.first - best.final > least and self.fell(self.best)
        levels = [run.reading.final for run in runs if self._ignores_input(run)]
        if self.falls and (self.best.gain or 0.0) > CLEARLY * best.error and dead_losses:
            dead = float(np.percentile(dead_losses, 25))
            levels += [dead] if dead - best.final > 2 * CLEARLY * best.error else []
        if self.falls and self.best.gain is None:
            levels += self._plateaus(runs)[-1:]
        knows = self.best.gain or 0.0
        if not (self.falls or best.contested) and knows > max(
            CLEARLY * best.error, abs(best.final) / 4
        ):
            levels.append(best.final + FORGOTTEN * knows)
        self._guess = min(levels, default=math.inf)
        self.constant = min([*levels, self.first] if self.falls else levels, default=None)
        self.learners = [
            run
            for run in runs
            if self.share(run.reading.final) > 0.5 and (self.fell(run) or not self.falls)
        ]

    def share(self, loss: float) -> float:
        """0 at the loss of a constant guess and 1 at the best loss."""
        if self.constant is None:
            return 1.0
        return (self.constant - loss) / (self.constant - self.best.reading.final)

    def fell(self, run: _Run) -> bool:
        """By its own curve, since a lucky initialisation is no progress."""
        reading = run.reading
        from_first = CLEARLY * math.hypot(self._noise, reading.error)
        from_early = CLEARLY * math.hypot(self._noise / reading.window**0.5, reading.error)
        return not reading.contested and (
            reading.first - reading.final > from_first or reading.early - reading.final > from_early
        )

    def is_idle(self, run: _Run) -> bool:
        """It has learnt little, where the best run has."""
        reading, best = run.reading, self.best.reading
        if self.share(reading.final) >= LITTLE_PROGRESS or not self._is_clearly_worse(run):
            return False
        if self.constant == self._guess or self._ignores_input(run):
            return True
        # Measured from the start, which differs by seed: it may have begun high and come far.
        return not (
            self.fell(run) and reading.first - reading.final > (best.first - best.final) / 2
        )

    def _plateaus(self, runs: Sequence[_Run]) -> list[float]:
        """Without a probe: the levels at which unlike rates above the best came to the same rest.

        A noise floor rises with the rate, and the loss of a constant guess does not.
        """
        best = self.best.reading.final
        resting = sorted(
            (
                run
                for run in runs
                if run.lr > self.best.lr
                and best + 0.05 * (self.first - best) < run.reading.final < self.first
                and run.reading.middle - run.reading.final < 0.15 * (run.reading.final - best)
                and self._is_clearly_worse(run)
            ),
            key=lambda run: run.reading.final,
        )
        levels = [
            low.reading.final
            for low, high in itertools.pairwise(resting)
            if high.reading.final - low.reading.final < 0.05 * (low.reading.final - best)
            and abs(math.log(low.lr / high.lr)) > math.log(1.2)
        ]
        # Of those near the highest plateau, the lowest: dead runs at wild rates sit a little above.
        return [level for level in levels[::-1] if level - best > 0.75 * (levels[-1] - best)]

    def _is_clearly_worse(self, run: _Run) -> bool:
        reading, best = run.reading, self.best.reading
        # A wild run's swings are no excuse for it.
        error = min(reading.error, 2 * max(self._noise / reading.window**0.5, best.error))
        return reading.final - best.final > CLEARLY * math.hypot(error, best.error)

    def _ignores_input(self, run: _Run) -> bool:
        if run.gain is None or self.best.gain is None or self.best.reading.contested:
            return False
        gap = run.reading.final - self.best.reading.final
        # Where blinding the best run costs it little, the probed layer is not the one that counts.
        probe_works = self.best.gain > max(0.25 * gap, CLEARLY * self.best.reading.error)
        # The gain is noisy, so a run far better than the best one blinded is not taken for blind.
        return (
            probe_works
            and gap > 0.1 * self.best.gain
            and self._is_clearly_worse(run)
            and run.gain < NO_PROGRESS * min(gap, self.best.gain)
        )


class Judge:
    """Judges trials together. It keeps each curve's reading, so judging again is cheap."""

    def __init__(self) -> None:
        self._runs: dict[Trial, _Run] = {}

    def __call__(self, trials: Sequence[Trial]) -> dict[Trial, Judgement]:
        judgements = {}
        finished = []
        for trial in trials:
            result = trial.result
            if result.outcome is Outcome.STABLE:
                if trial not in self._runs:
                    self._runs[trial] = _Run(trial, read(result))
                finished.append(self._runs[trial])
            else:
                judgements[trial] = Judgement(
                    outcome=result.outcome,
                    detail=result.detail,
                    failed_step=result.steps if result.outcome.failed else None,
                )
        peers = _Peers(finished, [t for t in trials if t.result.outcome is Outcome.COLLAPSED])
        for run in finished:
            judgements[run.trial] = _judge(run, peers.yardsticks_for(run))
        return judgements


class _Peers:
    """Finds the runs to compare one with: the most alike first, and none that ran much longer."""

    def __init__(self, runs: Sequence[_Run], dead: Sequence[Trial]) -> None:
        self._dead_losses: dict[Hashable, list[float]] = defaultdict(list)
        for trial in dead:
            for key in self._keys(trial):
                self._dead_losses[key].append(float(np.median(trial.result.losses[-10:])))
        self._groups: dict[Hashable, list[_Run]] = defaultdict(list)
        self._yardsticks: dict[Hashable, _Yardstick] = {}
        for run in runs:
            for key in self._keys(run.trial):
                self._groups[key].append(run)

    @staticmethod
    def _keys(trial: Trial) -> list[Hashable]:
        cell = trial.spec.settings.cell
        return [(cell.params, cell.batch_size), (cell.params,), ()]

    def yardsticks_for(self, run: _Run) -> list[_Yardstick]:
        steps = run.trial.spec.steps
        for key in self._keys(run.trial):
            if (key, steps) not in self._yardsticks:
                alike = [peer for peer in self._groups[key] if peer.trial.spec.steps <= 1.5 * steps]
                self._yardsticks[key, steps] = _Yardstick(alike, self._dead_losses[key])
        return [self._yardsticks[key, steps] for key in self._keys(run.trial)]


def _judge(run: _Run, yardsticks: Sequence[_Yardstick]) -> Judgement:
    reading, own = run.reading, yardsticks[0]
    outcome, detail, failed_step = Outcome.STABLE, "", None
    uses_input = run.gain is None or run.gain > max(
        CLEARLY * reading.error, 0.02 * (own.first - reading.final)
    )
    learns = own.falls and uses_input and own.share(reading.final) > 0.5 and own.fell(run)
    # Losses of other batch sizes or params may be on another scale, so a run that is known to
    # learn is not held against them.
    for yardstick in [own] if learns else yardsticks:
        if not yardstick.is_idle(run):
            continue
        overshot = any(peer.is_gentler_than(run) for peer in yardstick.learners) and not any(
            peer.cell == run.cell and peer.lr > 2 * run.lr and run.is_gentler_than(peer)
            for peer in yardstick.learners
        )
        had_learnt = yardstick.share(reading.lowest) > 0.5 and (
            reading.final - reading.lowest > 2 * CLEARLY * reading.error
        )
        if overshot or had_learnt:
            outcome = Outcome.COLLAPSED
            failed_step = reading.good_until if had_learnt else None
            detail = (
                f"the loss fell to {reading.lowest:.3g}, then went back to {reading.final:.3g}"
                if had_learnt
                else f"the loss ended at {reading.final:.3g}, little better than a constant guess "
                f"or its start, where trial {yardstick.best.trial.number} reached "
                f"{yardstick.best.reading.final:.3g}"
            )
            break
        # One stalled run turns a setting down, so its own noise must not be the reason.
        at_best = yardstick.share(reading.final - 2 * reading.error)
        if (
            yardstick.falls
            and yardstick.share(reading.final) < NO_PROGRESS
            and at_best < LITTLE_PROGRESS
        ):
            outcome, detail = Outcome.STALLED, "healthy, but too slow to learn in this many steps"
    if outcome is Outcome.STABLE and (run.trial.result.unmoved_share or 0.0) > UNMOVED:
        outcome, detail = Outcome.STALLED, "the weights did not move"
    return Judgement(
        outcome=outcome,
        detail=detail,
        failed_step=failed_step,
        contested=reading.contested,
        final_loss=reading.final,
        final_error=reading.error,
        idle_loss=own.constant,
        learns=learns and outcome is Outcome.STABLE,
        progress_judged=any(yardstick.falls for yardstick in yardsticks),
    )
