"""What became of each trial of a study, as far as its state and its reports tell."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from optuna.trial import TrialState
from scipy.stats import mannwhitneyu

from stabsearch.core.settings import Cell
from stabsearch.core.trial import Outcome, Trial, TrialResult
from stabsearch.integrations.optuna.policy import STUDY
from stabsearch.integrations.optuna.reports import Curve, Start, far_above, usual_start
from stabsearch.judging.alarm import Alarm, ceiling_over, wrecked_over
from stabsearch.judging.policy import JUDGING


def results_of(curves: Sequence[Curve], lr: str) -> dict[int, TrialResult]:
    """Each trial's result, by its number."""
    start = usual_start(curves, lr)
    results = {}
    for curve in curves:
        is_higher = start and curve.trial.params[lr] > start.lr
        results[curve.trial.number] = _result_of(curve, start if is_higher else None)
    return results


def _result_of(curve: Curve, start: Start | None) -> TrialResult:
    """Judge one trial. `start` is given for one at a higher rate than the best."""
    trial = curve.trial
    watch = curve.watched(start.loss if start else None)
    is_complete = trial.state is TrialState.COMPLETE
    alarm = watch.alarm
    losses = curve.losses[: watch.count]
    recorded: list[float | None] = [*losses]
    if losses and not math.isfinite(losses[-1]):  # no report is read after such a one
        recorded[-1] = None
    result = TrialResult(
        steps=watch.step,
        curves={"loss": recorded},
        logged_steps=curve.steps[: watch.count],
        seconds=trial.duration.total_seconds() if trial.duration else 0.0,
    )
    if not alarm and watch.first is not None and losses[-1] > ceiling_over(watch.first):
        alarm = Alarm(Outcome.DIVERGED, f"the loss rose from {watch.first:.3g} to {losses[-1]:.3g}")
    if not alarm and is_complete:
        sparse = losses if curve.is_sparse else []
        alarm = _alarm_at_the_end(curve.value, sparse, start)
    if alarm:
        result.outcome = alarm.outcome
        result.detail = alarm.detail
    elif is_complete and start and STUDY.short_ratio * watch.step < start.steps:
        # It may have stopped early for want of progress, or have broken off at a NaN.
        has_learnt = losses[-1] < start.best + JUDGING.good_progress * (start.loss - start.best)
        result.outcome = Outcome.STALLED if has_learnt else Outcome.ERROR
        result.detail = (
            f"it ended at step {watch.step:,}, and lower rates ran {start.steps:,} or more"
        )
    elif is_complete:
        result.stopped_early = True  # its parameters may make it shorter than others
    elif trial.state is TrialState.PRUNED and losses:
        result.outcome = Outcome.STALLED
        result.detail = "pruned, with no sign of a failure"
    else:
        result.outcome = Outcome.ERROR
        result.detail = f"{trial.state.name}, for a reason that the study does not record"
    return result


def _alarm_at_the_end(value: float, sparse: Sequence[float], start: Start | None) -> Alarm | None:
    """Judge what the objective returned. It may catch its own NaN, and return a penalty."""
    if not math.isfinite(value):
        return Alarm(Outcome.NONFINITE, "it returned an infinite value")
    if start and value > far_above(start.value):
        detail = f"it ended at {value:.3g}, where lower rates reach {start.value:.3g}"
        return Alarm(Outcome.DIVERGED, detail)
    # With no untrained loss on record, only a run far above the others is known to be dead.
    if start and sparse and sparse[-1] > wrecked_over(start.loss):
        fell = sparse[0] - sparse[-1] > JUDGING.little_progress * (sparse[0] - start.loss)
        detail = f"the loss stayed at {sparse[-1]:.3g}, where lower rates reach {start.loss:.3g}"
        return None if fell else Alarm(Outcome.COLLAPSED, detail)
    return None


def counting_crashes(trials: Sequence[Trial]) -> list[Trial]:
    """Count the trials that ended for no known reason as crashes, if they keep to high rates.

    A NaN that is returned and never reported leaves a bare FAIL, as Ctrl-C does. Only the rate can
    tell them apart.
    """
    lost = [trial.lr for trial in trials if not trial.result.is_evidence]
    others = [trial.lr for trial in trials if trial.result.is_evidence]
    if not (lost and others):
        return list(trials)
    if mannwhitneyu(lost, others, alternative="greater").pvalue >= STUDY.significance:
        return list(trials)
    alive = sorted((t for t in trials if t.result.outcome is Outcome.STABLE), key=lambda t: t.lr)
    highest = {trial.cell: trial.lr for trial in alive}
    return [_as_crash(trial, highest) for trial in trials]


def _as_crash(trial: Trial, highest: Mapping[Cell, float]) -> Trial:
    if trial.result.is_evidence or STUDY.harmless_ratio * trial.lr <= highest.get(trial.cell, 0):
        return trial
    return replace(trial, result=replace(trial.result, crashed=True))
