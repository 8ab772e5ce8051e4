"""What comparable runs say about the best loss, and about that of a constant guess."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import accumulate
from statistics import median_low

import numpy as np

from stabsearch.core.settings import Cell
from stabsearch.core.trial import Trial
from stabsearch.judging.alarm import wrecked_over
from stabsearch.judging.curves import margin_of_error
from stabsearch.judging.held_out import are_comparable, paired_error
from stabsearch.judging.plateaus import constant_from_plateaus, is_one_plateau
from stabsearch.judging.policy import JUDGING
from stabsearch.judging.run import Run


class Reference:
    def __init__(self, runs: Sequence[Run], dead_losses: Sequence[float]) -> None:
        """`dead_losses` are the last losses of runs that were stopped as dead."""
        # Beside paired readings, a curve's own is so noisy that the lowest is the luckiest.
        doubt = JUDGING.significant_z if any(run.reading.paired for run in runs) else 1.0
        self.best = min(runs, key=lambda run: run.reading.final + doubt * run.reading.error)
        starts = [run for run in runs if run.reading.paired] or runs
        self.first = float(np.median([run.reading.first for run in starts]))
        self._runs = runs
        self._by_cell = defaultdict[Cell, list[Run]](list)
        for run in runs:
            self._by_cell[run.trial.cell].append(run)
        self._lower_rates: dict[Hashable, _LowerRates] = {}
        # The data's own noise is that of the calmer runs: the rest add their instability to it.
        calm = [run for run in runs if not run.reading.blew_up] or runs
        self._noise = float(np.percentile([run.reading.start_noise for run in calm], 20))
        # A slower, calmer run's fall may be certain where the best run's is not.
        witnesses = [
            self.best,
            *(run for run in runs if run.reading.paired or not run.reading.is_too_noisy),
        ]
        self.falls = any(self._made_progress(run, len(runs)) for run in witnesses)
        levels = self._constant_guesses(runs, dead_losses)
        self._guess = min(levels, default=math.inf)
        self.constant = min([*levels, self.first] if self.falls else levels, default=None)
        self.learners = [
            run
            for run in runs
            if self.progress(run.reading.final) > JUDGING.good_progress
            and (self.fell(run) or not self.falls)
        ]

    @cached_property
    def is_one_plateau(self) -> bool:
        return self.falls and self.best.gain is None and is_one_plateau(self._runs, self.first)

    def has_gentler_learner(self, run: Run) -> bool:
        return any(peer.is_gentler_than(run) for peer in self._gentlest_learners)

    def has_harsher_learner(self, run: Run) -> bool:
        """Whether a run of its cell learnt at over twice its rate, and was no gentler."""
        return any(
            peer.trial.lr > 2 * run.trial.lr and run.is_gentler_than(peer)
            for peer in self._harshest_learners.get(run.trial.cell, [])
        )

    @cached_property
    def lowest_learning_rate(self) -> float:
        return min((run.trial.lr for run in self.learners), default=math.inf)

    @cached_property
    def _gentlest_learners(self) -> list[Run]:
        by_params = defaultdict(list)
        for run in self.learners:
            by_params[run.trial.cell.params].append(run)
        return [run for runs in by_params.values() for run in _frontier(runs, sign=1)]

    @cached_property
    def _harshest_learners(self) -> dict[Cell, list[Run]]:
        by_cell = defaultdict(list)
        for run in self.learners:
            by_cell[run.trial.cell].append(run)
        return {cell: _frontier(runs, sign=-1) for cell, runs in by_cell.items()}

    def progress(self, loss: float) -> float:
        """0 at the loss of a constant guess and 1 at the best loss."""
        if self.constant is None:
            return 1.0
        return (self.constant - loss) / max(self.constant - self.best.reading.final, 1e-12)

    def fell(self, run: Run) -> bool:
        """By its own curve, since a lucky initialisation is no progress."""
        reading = run.reading
        if reading.paired:
            return reading.first - reading.final > margin_of_error(reading.error)
        from_first = margin_of_error(self._noise, reading.error)
        from_early = margin_of_error(self._noise / reading.window**0.5, reading.error)
        return not reading.adversarial and (
            reading.first - reading.final > from_first or reading.early - reading.final > from_early
        )

    def began_like(self, run: Run) -> bool:
        """Whether its loss is on the same scale as the best run's."""
        own = run.reading.first
        theirs = self.best.reading.first
        slack = max((JUDGING.scale_ratio - 1) * abs(theirs), margin_of_error(self._noise))
        return abs(own - theirs) <= slack

    def made_no_progress(self, run: Run) -> bool:
        """It has learnt little, where the best run has."""
        reading = run.reading
        best = self.best.reading
        # Weights that a blow-up threw far off drift back to about a constant guess, and a little
        # below it by chance: from 1.5 up to 35 and down to 1.15, where a gentle run reaches 0.35.
        enough = JUDGING.good_progress if reading.blew_up else JUDGING.little_progress
        if self.progress(reading.final) >= enough or not self._is_clearly_worse(run):
            return False
        if self.constant == self._guess or self._ignores_input(run):
            return True
        # Measured from the start, which differs by seed: it may have begun high and come far.
        came_far = reading.first - reading.final > JUDGING.good_progress * (best.first - best.final)
        return not (self.fell(run) and came_far)

    def outdoes(self, run: Run, other: Run) -> bool:
        """Whether it got clearly further than the other, and by enough to matter."""
        if are_comparable(run.trial.result, other.trial.result):
            return self._generalises_better(run, other)
        best = self.best
        gap = other.reading.final - run.reading.final
        if not self.falls or self.constant is None or not self.fell(run):
            return False
        span = self.constant - best.reading.final
        if not self._ablation_works and self.constant == self.first:
            span = max(best.reading.early - best.reading.final, (1 - JUDGING.constant_share) * span)
        return gap > max(
            JUDGING.degraded_share * span,
            JUDGING.creep_share * (best.gain or 0.0),
            margin_of_error(run.reading.error, self._calm_error(other)),
        )

    def _generalises_better(self, run: Run, other: Run) -> bool:
        own = run.reading.held_out or 0.0
        theirs = other.reading.held_out or 0.0
        # `evaluate` may be on another scale than the loss, so no more than its own size counts.
        span = min(abs(self.first - self.best.reading.final), JUDGING.held_out_span * abs(own))
        return not run.reading.adversarial and theirs - own > max(
            JUDGING.degraded_share * span,
            JUDGING.held_out_share * abs(own),
            margin_of_error(paired_error(run.trial.result, other.trial.result)),
        )

    def better_lower_rate(self, run: Run) -> Run | None:
        """The run that makes this one degraded."""
        own = run.trial
        # A longer warmup or another precision may be what helps, so the cell's own runs come first.
        for cell in (own.cell, None):
            rates = self._lower_rates_for(own, cell)
            if peer := rates.best_below(own.lr):
                return peer if self.outdoes(peer, run) else None
        return None

    def _lower_rates_for(self, own: Trial, cell: Cell | None) -> "_LowerRates":
        result = own.result
        held_out = result.steps, len(result.held_out_losses), result.held_out_loss is None
        key = cell, own.spec.steps, own.spec.is_shortened, held_out
        if key not in self._lower_rates:
            peers = self._runs if cell is None else self._by_cell[cell]
            self._lower_rates[key] = _LowerRates(own, peers)
        return self._lower_rates[key]

    @property
    def _ablation_works(self) -> bool:
        """Not on a script, nor where the last layer is one expert of many."""
        fall = self.first - self.best.reading.final
        return (self.best.gain or 0.0) > JUDGING.no_progress * fall

    def _made_progress(self, run: Run, run_count: int) -> bool:
        reading = run.reading
        error_of_median = 0.0 if reading.paired else 1.25 * self._noise / run_count**0.5
        noise = margin_of_error(error_of_median, reading.error)
        # A converged checkpoint may still creep down, by nothing beside what it already knows.
        slight = (JUDGING.creep_share if reading.paired else 1e-4) * abs(self.first)
        least = max(noise, JUDGING.creep_share * (run.gain or 0.0), slight)
        return self.first - reading.final > least and self.fell(run)

    def _constant_guesses(self, runs: Sequence[Run], dead_losses: Sequence[float]) -> list[float]:
        """Each estimate that these runs give of the loss of a constant guess."""
        best = self.best.reading
        gain = self.best.gain or 0.0
        levels = self._level_without_input(runs)
        noise = margin_of_error(best.curve_error)
        if self.falls and gain > noise and dead_losses:
            dead = float(np.percentile(dead_losses, 25))
            levels += [dead] if dead - best.final > 2 * noise else []
        if self.falls and not self._ablation_works:
            worse = [run for run in runs if self._is_clearly_worse(run)]
            levels += constant_from_plateaus(worse, self.best, self.first)
        if not (self.falls or best.adversarial) and gain > max(noise, abs(best.final) / 4):
            levels.append(
                best.final + JUDGING.forgotten_share * gain
            )  # a converged model has only to keep it
        if not (self.falls or best.adversarial or levels):
            levels.append(wrecked_over(self.first) + max(0.0, best.final - self.first))
        return levels

    def _level_without_input(self, runs: Sequence[Run]) -> list[float]:
        """Where the runs that ignore their input end, if there are any.

        The lowest of many noisy readings would sink as trials are added, so take a middle one.
        Slow runs and wild ones lie above a constant guess, and count only failing others.
        """
        ends = [
            (run.reading.final, run.trial.lr)
            for run in runs
            # A gain far below zero is a wild run's noise, and no sign of a constant output.
            if self._ignores_input(run)
            and -(run.gain or 0.0) < (run.reading.final - self.best.reading.final) / 4
        ]
        dead = [final for final, lr in ends if lr > self.best.trial.lr and final < self.first]
        return [median_low(dead)] if dead else sorted(final for final, _ in ends)[:1]

    def _is_clearly_worse(self, run: Run) -> bool:
        reading = run.reading
        best = self.best.reading
        rose = reading.paired and reading.final > reading.first
        z = JUDGING.rose_z if rose else JUDGING.significant_z
        return reading.final - best.final > z * math.hypot(self._calm_error(run), best.error)

    def _calm_error(self, run: Run) -> float:
        """A wild run's swings are no excuse for it."""
        usual = max(self._noise / run.reading.window**0.5, self.best.reading.error)
        return min(run.reading.error, 2 * usual)

    def _ignores_input(self, run: Run) -> bool:
        best = self.best
        if run.gain is None or best.gain is None or best.reading.adversarial:
            return False
        gap = run.reading.final - best.reading.final
        # Where the ablation costs the best run little, its layer is not the one that counts.
        ablation_works = best.gain > max(gap / 4, margin_of_error(best.reading.curve_error))
        # The gain is noisy, so a run far better than the best one ablated must use its input.
        return (
            ablation_works
            and gap > JUDGING.no_progress * best.gain
            and self._is_clearly_worse(run)
            and run.gain < JUDGING.no_progress * min(gap, best.gain)
        )


def _frontier(runs: Sequence[Run], sign: int) -> list[Run]:
    """The runs that no other is below in both rate and movement; with a sign of -1, above.

    They are few, and stand for all the rest in a search for a gentler run or a harsher one.
    """
    in_order = sorted(runs, key=lambda run: sign * run.trial.lr)
    frontier = [run for run in in_order if run.trial.result.movement is None][:1]
    least = math.inf
    for run in in_order:
        movement = run.trial.result.movement
        if movement is not None and sign * movement < least:
            least = sign * movement
            frontier.append(run)
    return frontier


class _LowerRates:
    """The best run at a clearly lower rate than any given one, for trials like `own`."""

    def __init__(self, own: Trial, peers: Sequence[Run]) -> None:
        ranked = [
            (JUDGING.clear_ratio * peer.trial.lr, _rank(peer, own), position)
            for position, peer in enumerate(peers)
            if peer.trial.spec.steps <= own.spec.steps
            # A shortened warmup is long over where the job's own has just ended.
            and (own.spec.is_shortened or not peer.trial.spec.is_shortened)
        ]
        ranked.sort()
        self._bounds = [bound for bound, _, _ in ranked]
        best_so_far = accumulate(((rank, position) for _, rank, position in ranked), min)
        self._best = [peers[position] for _, position in best_so_far]

    def best_below(self, lr: float) -> Run | None:
        count = bisect_right(self._bounds, lr)
        return self._best[count - 1] if count else None


def _rank(peer: Run, own: Trial) -> tuple[int, float]:
    """Runs whose held-out loss can be compared with that of `own` come first."""
    reading = peer.reading
    if are_comparable(peer.trial.result, own.result):
        return 0, reading.held_out or 0.0
    return 1, reading.final + JUDGING.significant_z * reading.error
