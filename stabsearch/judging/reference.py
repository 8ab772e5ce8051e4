"""What comparable runs say about the best loss, and about that of a constant guess."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from stabsearch.core.settings import Cell
from stabsearch.core.trial import Trial
from stabsearch.judging.curves import Reading

# A run has learnt nothing when it made less than this share of the best run's progress.
NO_PROGRESS = 0.1
# Above a rate that learns the bar is higher, since the best run that a hunt for the boundary
# meets is well short of the best there is.
LITTLE_PROGRESS = 0.2
# A run learns when it makes this share. One that blew up has recovered only if it does.
GOOD_PROGRESS = 0.5
# Standard errors that two losses must differ by before the difference is believed.
CLEARLY = 3.5
# A converged model has collapsed when it loses this share of its advantage over a blind guess.
FORGOTTEN = 0.1
# Two rates, or two distances that weights moved, differ when one is this many times the other.
CLEAR_RATIO = 1.4


@dataclass(frozen=True)
class Run:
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

    def is_gentler_than(self, other: "Run") -> bool:
        """The other's rate is higher or its weights went further, so it is not merely slower."""
        mine, theirs = self.trial.result.movement, other.trial.result.movement
        lower_rate = self.cell.params == other.cell.params and CLEAR_RATIO * self.lr <= other.lr
        if mine is None or theirs is None:
            return lower_rate
        return CLEAR_RATIO * mine < theirs or (lower_rate and mine < 2 * theirs)


class Reference:
    def __init__(self, runs: Sequence[Run], dead_losses: Sequence[float]) -> None:
        """`dead_losses` are the last losses of runs that were stopped as dead."""
        self.best = min(runs, key=lambda run: run.reading.final + run.reading.error)
        best = self.best.reading
        self.first = float(np.median([run.reading.first for run in runs]))
        # The data's own noise is that of the calmer runs: the rest add their instability to it.
        calm = [run for run in runs if not run.reading.blew_up] or runs
        self._noise = float(np.percentile([run.reading.start_noise for run in calm], 20))
        error = math.hypot(1.25 * self._noise / len(runs) ** 0.5, best.error)
        # A converged checkpoint may still creep down, by nothing beside what it already knows.
        least = max(CLEARLY * error, 0.01 * (self.best.gain or 0.0), 1e-4 * abs(self.first))
        self.falls = self.first - best.final > least and self.fell(self.best)
        levels = self._blind_level(runs)
        if self.falls and (self.best.gain or 0.0) > CLEARLY * best.error and dead_losses:
            dead = float(np.percentile(dead_losses, 25))
            levels += [dead] if dead - best.final > 2 * CLEARLY * best.error else []
        if self.falls and self.best.gain is None:
            levels += self._plateaus(runs)[-1:]
        knows = self.best.gain or 0.0
        if not (self.falls or best.adversarial) and knows > max(
            CLEARLY * best.error, abs(best.final) / 4
        ):
            levels.append(best.final + FORGOTTEN * knows)
        self._guess = min(levels, default=math.inf)
        self.constant = min([*levels, self.first] if self.falls else levels, default=None)
        self.learners = [
            run
            for run in runs
            if self.share(run.reading.final) > GOOD_PROGRESS and (self.fell(run) or not self.falls)
        ]

    def share(self, loss: float) -> float:
        """0 at the loss of a constant guess and 1 at the best loss."""
        if self.constant is None:
            return 1.0
        return (self.constant - loss) / (self.constant - self.best.reading.final)

    def fell(self, run: Run) -> bool:
        """By its own curve, since a lucky initialisation is no progress."""
        reading = run.reading
        from_first = CLEARLY * math.hypot(self._noise, reading.error)
        from_early = CLEARLY * math.hypot(self._noise / reading.window**0.5, reading.error)
        return not reading.adversarial and (
            reading.first - reading.final > from_first or reading.early - reading.final > from_early
        )

    def made_no_progress(self, run: Run) -> bool:
        """It has learnt little, where the best run has."""
        reading, best = run.reading, self.best.reading
        # Weights that a blow-up threw far off drift back to about a constant guess, and a little
        # below it by chance: from 1.5 up to 35 and down to 1.15, where a gentle run reaches 0.35.
        enough = GOOD_PROGRESS if reading.blew_up else LITTLE_PROGRESS
        if self.share(reading.final) >= enough or not self._is_clearly_worse(run):
            return False
        if self.constant == self._guess or self._ignores_input(run):
            return True
        # Measured from the start, which differs by seed: it may have begun high and come far.
        return not (
            self.fell(run) and reading.first - reading.final > (best.first - best.final) / 2
        )

    def _blind_level(self, runs: Sequence[Run]) -> list[float]:
        """Where the runs that ignore their input end, if there are any.

        The lowest of many noisy readings would sink as trials are added, so take a middle one.
        Slow runs and wild ones lie above a constant guess, and count only failing others.
        """
        blind = [run for run in runs if self._ignores_input(run)]
        dead = [
            r.reading.final for r in blind if r.lr > self.best.lr and r.reading.final < self.first
        ]
        return [median_low(dead)] if dead else sorted(run.reading.final for run in blind)[:1]

    def _plateaus(self, runs: Sequence[Run]) -> list[float]:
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

    def _is_clearly_worse(self, run: Run) -> bool:
        reading, best = run.reading, self.best.reading
        # A wild run's swings are no excuse for it.
        error = min(reading.error, 2 * max(self._noise / reading.window**0.5, best.error))
        return reading.final - best.final > CLEARLY * math.hypot(error, best.error)

    def _ignores_input(self, run: Run) -> bool:
        if run.gain is None or self.best.gain is None or self.best.reading.adversarial:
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
