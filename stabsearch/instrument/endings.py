"""Write how a run ended into its result, in the same words whichever loop it ran in."""

from stabsearch.core.trial import Outcome, TrialResult
from stabsearch.core.worker_reports import Phase
from stabsearch.instrument.failures import Failure
from stabsearch.judging.alarm import Alarm


def note_alarm(result: TrialResult, alarm: Alarm) -> None:
    result.outcome = alarm.outcome
    result.detail = alarm.detail
    result.loss_scale_collapsed = alarm.loss_scale_collapsed


def note_nonfinite(result: TrialResult, phase: Phase, where: str, rank: int | None = None) -> None:
    result.outcome = Outcome.NONFINITE
    result.phase = phase
    result.where = where
    result.rank = rank
    result.detail = describe_nonfinite(phase, where, rank)


def describe_nonfinite(phase: Phase, where: str, rank: int | None) -> str:
    what = f"the gradient of {where}" if phase == "backward" else where
    place = "" if rank is None else f" on rank {rank}"
    return f"NaN or Inf in {what}{place}"


def note_error(result: TrialResult, failure: Failure) -> None:
    result.outcome = Outcome.OOM if failure.out_of_memory else Outcome.ERROR
    result.detail = failure.detail
    result.message = failure.message


def blame_training(result: TrialResult, failure: Failure, *, has_trained: bool) -> None:
    """Refine an error that was raised inside the loop: it is a refused NaN, or may be a crash."""
    if failure.refused_nan:
        result.outcome = Outcome.NONFINITE
        result.phase = "forward"
    elif not failure.out_of_memory:
        result.crashed = has_trained
        result.where = failure.where
        result.phase = failure.phase
