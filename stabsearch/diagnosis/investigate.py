"""Establish why one trial failed, by running it again with one thing changed at a time."""

from typing import Any

from stabsearch.core.summary import Diagnosis, Fix
from stabsearch.core.trial import Outcome
from stabsearch.diagnosis.case import TINY, TINY_RATE, Case, came_unannounced, scale_collapsed
from stabsearch.diagnosis.causes import batch_faults, precision_faults, rate_faults, workload_faults
from stabsearch.diagnosis.causes.scope import scope_of, scope_text
from stabsearch.diagnosis.causes.workload_faults import REPLAYS
from stabsearch.diagnosis.findings import (
    extreme_finding,
    first_bad_value,
    is_unsafe,
    known_flaw,
    name_samples,
)

GARBAGE_WEIGHT = 1e8


def investigate(case: Case, scan: dict[str, Any], fixes: list[Fix] | None = None) -> Diagnosis:
    """`scan` is what the survey of the data found."""
    result = case.trial.result
    if result.phase == "init":
        name = result.detail.partition(" in ")[2]
        return workload_faults.bad_start(case, name, "holds NaN before the first step")
    trace_step = case.step if result.outcome.failed else None
    replay, control = case.run(
        case.spec(steps=case.step, trace_step=trace_step, peaks=True), case.spec(TINY)
    )
    case.count_replays([replay])
    case.seen = replay.findings
    unannounced = came_unannounced(result)
    # A loss that only rises at a tiny rate may be one that a real rate would have brought down.
    broke = control.outcome is Outcome.NONFINITE or scale_collapsed(control)
    self_evident = case.reproduced and broke and known_flaw(case.origin)
    if not case.reproduced or (unannounced and not self_evident):
        # One replay can agree by chance, and then every later experiment would mislead.
        case.count_replays(case.run(*[case.spec(steps=case.step)] * (REPLAYS - 1)))
    if case.reproduced < case.replays and (unannounced or broke):
        return workload_faults.nondeterministic(case, control_failed=broke)
    if broke:
        case.ruled_out.append(f"the rate (it fails at lr {TINY_RATE:g} too)")
        return _at_any_rate(case, scan)
    if not control.outcome.is_evidence:
        more = f"The control at a tiny rate ended in {control.outcome}."
        return workload_faults.unknown(case, more, None)
    return _at_this_rate(case, scan, fixes)


def _at_this_rate(case: Case, scan: dict[str, Any], fixes: list[Fix] | None) -> Diagnosis:
    result, unannounced = case.trial.result, came_unannounced(case.trial.result)
    if found := workload_faults.stale_state(case, {}):
        return found
    extreme = scan.get("extreme") or {}
    met = sorted(set(extreme.get("samples", [])) & set(case.seen.get("samples_seen", [])))
    if met and case.survives(case.spec(without_samples=tuple(extreme["samples"]))):
        return case.diagnosis(
            "bad_sample",
            f"{extreme_finding(extreme)} {name_samples(extreme)}",
            "Repair or remove them: without them the same trial was stable.",
            phase="input",
            where=extreme["field"],
            samples=extreme["samples"],
        )
    if case.cell.precision.startswith("fp16") and unannounced:
        ((outcome, in_fp32),) = case.outcomes(
            case.spec({"precision": "fp32"}, steps=case.trial.spec.steps)
        )
        if outcome.survived:
            in_fp32 = case.run(case.spec({"precision": "fp32"}, steps=case.step, peaks=True))[0]
            return precision_faults.precision_fault(case, in_fp32, {}, None)
        case.ruled_out.append("the precision (it fails in fp32 too)")
    if unannounced and is_unsafe(case.origin) and not scale_collapsed(result):
        return case.diagnosis(
            "unsafe_operation",
            f"{first_bad_value(case.origin)} Training had shown no sign of trouble before.",
            "Keep that operation's input off its pole, with an epsilon or a clamp; that was not "
            "tried. A tiny rate avoided it, but perhaps only by not getting that far.",
        )
    return (
        rate_faults.attention_growth(case)
        or rate_faults.short_warmup(case, fixes)
        or rate_faults.high_rate(case)
    )


def _at_any_rate(case: Case, scan: dict[str, Any]) -> Diagnosis:
    result, origin = case.trial.result, case.origin
    if case.cell.precision not in ("fp32", "tf32") and origin.get("phase") != "input":
        in_fp32 = TINY | {"precision": "fp32"}
        if case.run(case.spec(in_fp32))[0].outcome.survived:
            (sized,) = case.run(case.spec(in_fp32, steps=case.step, peaks=True))
            rules_out = {"precision": case.cell.precision} | scope_of(case, params_only=True)
            return precision_faults.precision_fault(case, sized, TINY, rules_out)
        case.ruled_out.append("the precision (it fails in fp32 too)")
    if scale_collapsed(result):
        rules_out = scope_of(case, params_only=True)
        advice = f"{scope_text(rules_out)} Repair that operation's gradient; that was not tried."
        return precision_faults.loss_scale(case, advice, rules_out=rules_out)
    name, size = case.seen.get("largest_weight") or ("", 0.0)
    if origin.get("phase") == "init" or (case.step == 1 and GARBAGE_WEIGHT < size < float("inf")):
        flaw = f"starts with values up to {size:.3g}"
        return workload_faults.bad_start(case, origin.get("name") or name, flaw)
    return (
        workload_faults.stale_state(case, TINY)
        or batch_faults.batch_remainder(case)
        or batch_faults.bad_samples(case, scan)
        or workload_faults.unsafe_operation(case)
        or workload_faults.unexplained(case)
    )
