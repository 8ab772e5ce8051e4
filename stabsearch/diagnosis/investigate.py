"""Establish why one trial failed, by running it again with one thing changed at a time."""

from stabsearch.core.settings import format_rate
from stabsearch.core.summary import Diagnosis, Fix
from stabsearch.core.trial import Outcome, TrialResult
from stabsearch.core.worker_reports import Replay, ScanReport
from stabsearch.diagnosis.case import TINY, TINY_RATE, Case, is_nonfinite, is_sudden
from stabsearch.diagnosis.causes import (
    batch_faults,
    growth_faults,
    learning_faults,
    precision_faults,
    rate_faults,
    workload_faults,
)
from stabsearch.diagnosis.findings import known_flaw


def investigate(case: Case, scan: ScanReport, fixes: list[Fix] | None = None) -> Diagnosis:
    result = case.trial.result
    if result.phase == "init":
        return workload_faults.bad_start(case, result.where, "holds NaN before the first step")
    if case.judgement.crashed:
        return workload_faults.exception(case)
    control = _replay_beside_a_control(case)
    # A loss that only rises at a tiny rate may be one that a real rate would have brought down.
    broke = is_nonfinite(control)
    sudden = is_sudden(result)
    self_evident = broke and known_flaw(case.replay.origin)
    if not case.reproduced or (sudden and not self_evident):
        # One replay can agree by chance, and then every later experiment would mislead.
        again = [case.spec(steps=case.latest_step)] * (workload_faults.REPLAYS - 1)
        case.count_replays(case.judged(*again))
    if case.reproduced < case.replays and (sudden or broke):
        return workload_faults.nondeterministic(case, control_failed=broke)
    if broke:
        return _cause_at_any_rate(case, scan)
    if not control.is_evidence:
        more = f"The control at a tiny learning rate ended in {control.outcome}."
        return workload_faults.unknown(case, more, None)
    return _cause_at_this_rate(case, scan, fixes)


def _replay_beside_a_control(case: Case) -> TrialResult:
    """Replay the trial with its last step traced, and return the same run at a tiny rate."""
    is_traced = case.trial.result.failed or case.cell.precision.startswith("fp16")
    trace_step = case.step if is_traced else None
    (judged, replay), (_, control) = case.judged(
        case.spec(steps=case.step, trace_step=trace_step, peaks=True), case.spec(TINY)
    )
    failed_alike = replay.failed and replay.steps == case.step
    if case.has_drifted(replay) and not failed_alike:
        nearby = case.spec(
            steps=case.latest_step, peaks=True, trace_step=trace_step, trace_around=case.drift
        )
        judged, replay = case.judged(nearby)[0]
    case.count_replays([(judged, replay)])
    case.replay = replay.replay or Replay()
    return control


def _cause_at_any_rate(case: Case, scan: ScanReport) -> Diagnosis:
    case.ruled_out.append(f"the learning rate (it fails at lr {format_rate(TINY_RATE)} too)")
    return (
        precision_faults.at_any_rate(case)
        or workload_faults.garbage_weights(case)
        or workload_faults.stale_state(case, TINY)
        or batch_faults.batch_remainder(case)
        or batch_faults.bad_samples(case, scan)
        or workload_faults.unsafe_operation(case)
        or workload_faults.unexplained(case)
    )


def _cause_at_this_rate(case: Case, scan: ScanReport, fixes: list[Fix] | None) -> Diagnosis:
    sudden = is_sudden(case.trial.result)
    collapsed = case.judgement.outcome is Outcome.COLLAPSED
    return (
        workload_faults.stale_state(case, {})
        or batch_faults.outliers(case, scan)
        or precision_faults.at_this_rate(case)
        or (growth_faults.grew_until_it_broke(case) if sudden else None)
        or workload_faults.singularity_reached_late(case)
        or (learning_faults.dead_seed(case) if collapsed else None)
        or rate_faults.attention_growth(case)
        or rate_faults.short_warmup(case, fixes)
        or rate_faults.high_rate(case)
    )
