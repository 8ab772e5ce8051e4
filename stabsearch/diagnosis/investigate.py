"""Establish why one trial failed, by running it again with one thing changed at a time."""

from stabsearch.core.settings import format_rate
from stabsearch.core.summary import Diagnosis, Fix
from stabsearch.core.trial import Outcome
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
    judged = case.evidence.judgements[case.trial]
    if result.phase == "init":
        return workload_faults.bad_start(case, result.where, "holds NaN before the first step")
    if judged.crashed:
        return workload_faults.exception(case)
    traced = result.failed or case.cell.precision.startswith("fp16")
    trace_step = case.step if traced else None
    replay, (_, control) = case.judged(
        case.spec(steps=case.step, trace_step=trace_step, peaks=True), case.spec(TINY)
    )
    if case.has_drifted(replay[1]) and not (replay[1].failed and replay[1].steps == case.step):
        nearby = case.spec(
            steps=case.latest_step, peaks=True, trace_step=trace_step, trace_around=case.drift
        )
        (replay,) = case.judged(nearby)
    case.count_replays([replay])
    case.replay = replay[1].replay or Replay()
    # A loss that only rises at a tiny rate may be one that a real rate would have brought down.
    sudden = is_sudden(result)
    broke = is_nonfinite(control)
    self_evident = case.reproduced and broke and known_flaw(case.replay.origin)
    if not case.reproduced or (sudden and not self_evident):
        # One replay can agree by chance, and then every later experiment would mislead.
        case.count_replays(
            case.judged(*[case.spec(steps=case.latest_step)] * (workload_faults.REPLAYS - 1))
        )
    if case.reproduced < case.replays and (sudden or broke):
        return workload_faults.nondeterministic(case, control_failed=broke)
    if broke:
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
    if not control.is_evidence:
        more = f"The control at a tiny learning rate ended in {control.outcome}."
        return workload_faults.unknown(case, more, None)
    return (
        workload_faults.stale_state(case, {})
        or batch_faults.outliers(case, scan)
        or precision_faults.at_this_rate(case)
        or (growth_faults.grew_until_it_broke(case) if sudden else None)
        or workload_faults.singularity_reached_late(case)
        or (learning_faults.dead_seed(case) if judged.outcome is Outcome.COLLAPSED else None)
        or rate_faults.attention_growth(case)
        or rate_faults.short_warmup(case, fixes)
        or rate_faults.high_rate(case)
    )
