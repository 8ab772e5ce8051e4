"""Tell dead runs from slow ones, by comparing finished trials with each other.

One curve cannot do it: a dead run and a slow one may end at the same loss. docs/method.md
explains the rules.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import median, stdev
from weakref import WeakKeyDictionary

import numpy as np

from stabsearch.core.settings import Cell, format_rate
from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.by_reward import judge_by_reward
from stabsearch.judging.curves import Reading, margin_of_error, read
from stabsearch.judging.held_out import are_comparable
from stabsearch.judging.judgement import Judgement as Judgement
from stabsearch.judging.paired import sharpened
from stabsearch.judging.policy import JUDGING
from stabsearch.judging.reference import Reference
from stabsearch.judging.rewards import loss_says_nothing
from stabsearch.judging.run import Run
from stabsearch.judging.signs import (
    loss_has_levelled,
    owes_much_to_its_input,
    owes_something_to_its_input,
)

# A finished trial's curve never changes, so judging again is cheap.
_READINGS = WeakKeyDictionary[Trial, Reading]()


def judge(trials: Sequence[Trial], *, has_sizes: bool = False) -> dict[Trial, Judgement]:
    """With `has_sizes`, the params hold models of which the best may be far behind another's."""
    judgements = {}
    finished = []
    for trial in trials:
        result = trial.result
        quit_early = result.ended_early and not result.stopped_early
        if quit_early and (further := _went_further(trial, trials)):
            detail = f"It exited at step {result.steps:,}, where other runs reached {further:,}."
            judgements[trial] = Judgement(
                outcome=Outcome.ERROR, crashed=True, detail=detail, failed_step=result.steps
            )
        elif result.outcome is Outcome.STABLE:
            reading = _READINGS.get(trial) or _READINGS.setdefault(trial, read(result))
            finished.append(Run(trial, reading))
        else:
            judgements[trial] = Judgement(
                outcome=result.outcome,
                crashed=result.crashed,
                detail=result.detail,
                failed_step=result.steps if result.failed else None,
            )
    if loss_says_nothing(trials):
        return judgements | judge_by_reward(finished)
    finished = sharpened(finished)
    peers = _Peers(finished, [t for t in trials if t.result.outcome is Outcome.COLLAPSED])
    typical = _pooled(finished)
    gentlest = _gentlest_learners(finished, peers)
    for run in finished:
        references = peers.references_for(run)
        learner = gentlest.get(run.trial.cell.params)
        is_on_its_way = bool(learner and _is_on_its_way(run, learner, peers.own_reference(learner)))
        judged = _judge(run, typical.get(run, run), references, is_on_its_way=is_on_its_way)
        if run.gain is None and not judged.failed:
            judged = _held_against(judged, run, references[1 : 2 if has_sizes else None])
            if not judged.failed and references[-1].is_one_plateau:
                judged = _on_the_plateau(judged, run, references[-1])
        judgements[run.trial] = judged
    _mark_shorter_runs_on_plateaus(judgements)
    _allow_for_the_seed(judgements)
    _mark_collapsed_features(judgements)
    return judgements


def _mark_shorter_runs_on_plateaus(judgements: dict[Trial, Judgement]) -> None:
    """Where longer runs all end alike, a shorter one has got no further, whatever its peers did."""
    longest: dict[Hashable, int] = defaultdict(int)
    for trial, judged in judgements.items():
        if judged.on_plateau:
            longest[trial.cell.params] = max(longest[trial.cell.params], trial.spec.steps)
    for trial, judged in judgements.items():
        if judged.run and trial.spec.steps < longest[trial.cell.params]:
            judgements[trial] = replace(judged, on_plateau=True)


def _allow_for_the_seed(judgements: dict[Trial, Judgement]) -> None:
    """A run is not degraded if its setting keeps up on the rival's own seed, and it ends nearby."""
    keeping_up = {
        (trial.spec.settings, trial.spec.steps, trial.spec.seed): judged
        for trial, judged in judgements.items()
        if judged.learns and not judged.outdone_by
    }
    for trial, judged in judgements.items():
        if judged.outdone_by:
            twin = keeping_up.get(
                (trial.spec.settings, trial.spec.steps, judged.outdone_by.spec.seed)
            )
            if twin and not twin.outdoes(judged):
                judgements[trial] = replace(judged, outdone_by=None, detail="")


def _mark_collapsed_features(judgements: dict[Trial, Judgement]) -> None:
    """Where a constant output has the lowest loss, it is the runs with a higher one that learn."""
    # For each cell, how far the runs that use their input went, and the lowest loss among them.
    furthest: dict[Cell, float] = defaultdict(lambda: -math.inf)
    lowest: dict[Cell, float] = defaultdict(lambda: math.inf)
    for trial, judged in judgements.items():
        if judged.learns and surely_uses_input(trial, judged):
            furthest[trial.cell] = max(furthest[trial.cell], _distance(trial))
            lowest[trial.cell] = min(lowest[trial.cell], judged.final_loss or 0.0)
    for trial, judged in judgements.items():
        result = trial.result
        if judged.outcome is not Outcome.STABLE or result.input_gain is None:
            continue
        if owes_something_to_its_input(result) or not loss_has_levelled(result):
            continue
        if furthest[trial.cell] < _distance(trial):
            continue  # they may only be on their way to where it is
        if (judged.final_loss or 0.0) < lowest[trial.cell]:
            detail = "the features collapsed: the loss is low, and owes nothing to the input"
            judgements[trial] = _collapsed(judged, detail)


def _distance(trial: Trial) -> float:
    """The sum of its rates, without regard to the schedule."""
    return trial.lr * trial.result.steps


def _pooled(runs: Sequence[Run]) -> dict[Run, Run]:
    """For the runs of a repeated setting: one that stands for them all, with their joint error."""
    repeats = defaultdict(list)
    pooled = dict[Run, Run]()
    for run in runs:
        spec = run.trial.spec
        repeats[spec.settings, spec.steps, spec.warmup_scale].append(run)
    for group in repeats.values():
        if len(finals := {run.reading.final for run in group}) >= JUDGING.pooled_runs:
            error = max(stdev(finals), median(run.reading.error for run in group))
            reading = replace(
                group[0].reading, final=median(finals), error=error / len(finals) ** 0.5
            )
            held_out = [loss for run in group if (loss := run.reading.held_out) is not None]
            reading = replace(reading, held_out=median(held_out) if held_out else None)
            pooled |= dict.fromkeys(group, Run(group[0].trial, reading))
    return pooled


def _went_further(trial: Trial, trials: Sequence[Trial]) -> int | None:
    """A script that ends by itself is a short job only if its other runs end there too."""
    own = trial.cell.params, trial.cell.batch_size
    furthest = max(t.result.steps for t in trials if (t.cell.params, t.cell.batch_size) == own)
    return furthest if furthest > JUDGING.further_ratio * trial.result.steps else None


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

    def own_reference(self, run: Run) -> Reference:
        return self.references_for(run)[0]


def _learns(run: Run, own: Reference) -> bool:
    return (
        own.falls
        and uses_input(run, own) is not False
        and own.progress(run.reading.final) > JUDGING.good_progress
        and own.fell(run)
    )


def _gentlest_learners(runs: Sequence[Run], peers: _Peers) -> dict[Hashable, Run]:
    """For each choice of params, the run of any length that learns at the lowest rate."""
    falling = sorted(runs, key=lambda run: run.trial.lr, reverse=True)
    return {run.trial.cell.params: run for run in falling if _learns(run, peers.own_reference(run))}


def _judge(
    run: Run, typical: Run, references: Sequence[Reference], *, is_on_its_way: bool
) -> Judgement:
    reading = run.reading
    own = references[0]
    learns = _learns(run, own)
    stable = Judgement(
        outcome=Outcome.STABLE,
        run=run,
        reference=own,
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
            return _dead(stable, run, reference)
    is_slow = any(_too_slow(run, reference) for reference in behind)
    if is_slow and not is_on_its_way:
        detail = "healthy, but too slow to learn in this many steps"
        if reading.final - reading.first > margin_of_error(reading.error):
            detail = f"the loss rose from {reading.first:.3g} to {reading.final:.3g}"
        return replace(stable, outcome=Outcome.STALLED, detail=detail)
    if (run.trial.result.unmoved_share or 0.0) > JUDGING.unmoved_share:
        return replace(stable, outcome=Outcome.STALLED, detail="the weights did not move")
    if better := own.better_lower_rate(typical):
        what = reading.final_name
        mine = reading.final
        theirs = better.reading.final
        if are_comparable(run.trial.result, better.trial.result):
            what = "held-out loss"
            mine = reading.held_out or 0
            theirs = better.reading.held_out or 0
        detail = (
            f"degraded: the {what} ended at {mine:.3g}, where trial {better.trial.number} "
            f"reached {theirs:.3g} at lr {format_rate(better.trial.lr)}"
        )
        stable = replace(stable, outdone_by=better.trial, detail=detail)
    return replace(stable, learns=learns, is_yet_to_learn=is_slow)


def _held_against(judged: Judgement, run: Run, wider: Sequence[Reference]) -> Judgement:
    """With no ablation, a dead run passes for the best of its group if the others are dead too.

    A character model's falls from 4.7 to 3.3 and seems to learn, until one of another batch size,
    which began at 4.7 too, is seen to reach 2.5.
    """
    for reference in wider:
        if reference.began_like(run) and reference.made_no_progress(run):
            has_gentler = JUDGING.clear_ratio * reference.lowest_learning_rate <= run.trial.lr
            if has_gentler and run.reading.was_jolted and not reference.has_harsher_learner(run):
                return _dead(judged, run, reference)
    return judged


def _on_the_plateau(judged: Judgement, run: Run, reference: Reference) -> Judgement:
    reading = run.reading
    if not reference.began_like(run):
        return judged
    if reading.peak < JUDGING.spike_ratio * reference.first:
        return replace(judged, on_plateau=True)
    detail = (
        f"the loss spiked to {reading.peak:.3g} and came back to {reading.curve_final:.3g}, where "
        "runs at all rates level off"
    )
    return _collapsed(judged, detail)


def _dead(judged: Judgement, run: Run, reference: Reference) -> Judgement:
    detail = (
        f"the {run.reading.final_name} ended at {run.reading.final:.3g}, little better than a "
        f"constant guess or its start, where trial {reference.best.trial.number} reached "
        f"{reference.best.reading.final:.3g}"
    )
    return _collapsed(judged, detail)


def _collapsed(judged: Judgement, detail: str) -> Judgement:
    return replace(judged, outcome=Outcome.COLLAPSED, detail=detail, learns=False, outdone_by=None)


def is_beyond_a_constant_guess(trial: Trial, judged: Judgement) -> bool:
    """By its ablation. Without one, by ending below the level that runs reach at any rate."""
    if trial.result.input_gain is None:
        return not judged.on_plateau
    return owes_much_to_its_input(trial.result)


def surely_uses_input(trial: Trial, judged: Judgement) -> bool:
    """By much, and by more than the noise of its ablation."""
    if not (judged.run and judged.reference and owes_much_to_its_input(trial.result)):
        return False
    return bool(uses_input(judged.run, judged.reference))


def uses_input(run: Run, reference: Reference) -> bool | None:
    """None where the ablation could not be made."""
    if run.gain is None:
        return None
    reading = run.reading
    fall = reference.first - run.reading.final
    noise = margin_of_error(reading.curve_error)
    if reading.paired:  # so is the ablation, and the curve's noise says little about it
        noise = min(noise, max(margin_of_error(reading.error), JUDGING.good_progress * fall))
    return run.gain > max(noise, JUDGING.input_share * fall)


def _had_learnt(run: Run, reference: Reference) -> bool:
    reading = run.reading
    rose = reading.final - reading.lowest > 2 * margin_of_error(reading.error)
    return rose and reference.progress(reading.lowest) > JUDGING.good_progress


def _overshot(run: Run, reference: Reference) -> bool:
    """A gentler run learnt, and no much harsher one of this cell did."""
    return reference.has_gentler_learner(run) and not reference.has_harsher_learner(run)


def _too_slow(run: Run, reference: Reference) -> bool:
    """One stalled run turns a setting down, so its own noise must not be the reason."""
    final = run.reading.final
    error = run.reading.error
    own = run.reading.held_out
    fastest = reference.best.reading.held_out
    if own is not None and fastest is not None and own < fastest:
        return False  # the other is only learning its data by heart
    return (
        reference.falls
        and reference.progress(final) < JUDGING.no_progress
        and reference.progress(final - 2 * error) < JUDGING.little_progress
        and reference.progress(_at_the_jobs_end(run, reference)) < JUDGING.good_progress
    )


def _is_on_its_way(run: Run, learner: Run, reference: Reference) -> bool:
    """Whether a slow run will learn in its job, to judge by a faster one and its reference.

    The faster one had not learnt either when its rates had added up to this run's, and it had when
    they added up to the job's.
    """
    own = run.trial
    if JUDGING.clear_ratio * _distance(own) >= _distance(learner.trial):
        return False
    by_now = reference.progress(_loss_after(learner, _distance(own)))
    by_the_end = reference.progress(_loss_after(learner, own.lr * own.spec.job_steps))
    return by_now < JUDGING.little_progress and by_the_end > JUDGING.good_progress


def _loss_after(run: Run, distance: float) -> float:
    """Its loss when its rates had added up to that, or at its end."""
    share = distance / _distance(run.trial)
    if share >= 1:
        return run.reading.final
    losses = run.trial.result.losses
    end = math.ceil(len(losses) * share)
    return median(losses[max(0, end - run.reading.window) : max(1, end)])


def _at_the_jobs_end(run: Run, reference: Reference) -> float:
    """Its loss if it keeps its pace: a rate that is slow in a trial may do in a long job.

    It gets no further than a faster run had after a far greater sum of rates than the job's.
    """
    reading = run.reading
    spec = run.trial.spec
    fall = reading.middle - reading.final
    if not (reading.paired or fall > margin_of_error(reading.error, reading.error)):
        return reading.final
    at_its_pace = reading.final - 2 * fall * max(0.0, spec.job_steps / spec.steps - 1)
    distance = JUDGING.further_job * run.trial.lr * spec.job_steps
    fast = reference.best.trial
    if distance < _distance(fast) and run.trial.cell.params == fast.cell.params:
        return max(at_its_pace, _loss_after(reference.best, distance))
    return at_its_pace
