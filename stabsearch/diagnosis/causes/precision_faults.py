"""Causes of a failure that fp32 avoids, and the fastest precision that avoids it too."""

from statistics import median
from typing import Any

from stabsearch.core.settings import format_rate
from stabsearch.core.summary import Diagnosis
from stabsearch.core.trial import Outcome
from stabsearch.core.worker_reports import Origin
from stabsearch.diagnosis.case import TINY, Case, Scope, is_sudden
from stabsearch.diagnosis.causes.scope import scope_of, scope_text
from stabsearch.diagnosis.findings import (
    first_bad_value,
    is_unsafe,
    name_samples,
    swallowed_finding,
)
from stabsearch.judging.dangers import FP16_MAX

FP32 = {"precision": "fp32"}
FP16_SMALLEST = 6e-8
LARGER_EPS = 1e-4
# Weights are losing updates when this share of them never moved.
LOST_SHARE = 0.3
_FAILS_IN_FP32 = "the precision (it fails in fp32 too)"


def at_any_rate(case: Case) -> Diagnosis | None:
    """Test the precision, for a trial that fails at a tiny rate too."""
    precision = case.cell.precision
    if precision not in ("fp32", "tf32") and case.replay.origin.phase != "input":
        if not case.facts.can_test("fp32"):
            return _overflow_by_trace(case, {"precision": precision})
        (in_fp32,) = case.run(case.spec(TINY | FP32))
        if in_fp32.outcome.survived:
            sizes = _sizes_in_fp32(case, TINY)
            scope = {"precision": precision} | scope_of(case, params_only=True)
            return _cured_by_fp32(case, sizes, TINY, scope)
        if in_fp32.is_evidence:
            case.ruled_out.append(_FAILS_IN_FP32)
        else:
            case.in_doubt["precision"] = precision
    if not case.trial.result.loss_scale_collapsed:
        return None
    scope = scope_of(case, params_only=True)
    advice = f"{scope_text(scope)} Repair that operation's gradient; that was not tried."
    return _loss_scale(case, advice, scope, [])


def at_this_rate(case: Case) -> Diagnosis | None:
    """Test fp16, for a trial that a tiny rate cures."""
    sudden = is_sudden(case.trial.result)
    swallowed = case.replay.swallowed
    if not (case.cell.precision.startswith("fp16") and (sudden or swallowed)):
        return None
    if not case.facts.can_test("fp32"):
        return _overflow_by_trace(case, None)
    in_fp32 = case.spec(FP32, steps=case.trial.spec.steps)
    if not case.is_cured_by(in_fp32, else_rules_out=_FAILS_IN_FP32):
        return None
    if swallowed and not sudden:
        case.replay.origin = swallowed
        return case.diagnosis("overflow", swallowed_finding(swallowed), _fastest_cure(case))
    return _cured_by_fp32(case, _sizes_in_fp32(case, {}), {}, None)


def _overflow_by_trace(case: Case, scope: Scope | None) -> Diagnosis | None:
    """Judge by the trace alone, for a script with half-precision weights and no fp32 run."""
    origin = case.replay.origin
    if origin.dtype != "float16" or (is_unsafe(origin) and origin.phase != "update"):
        return None
    return case.diagnosis(
        "optimizer_underflow" if origin.phase == "update" else "overflow",
        first_bad_value(origin),
        "Keep the weights in fp32 and use autocast with bf16; that was not tried.",
        scope,
    )


def learns_only_in_fp32(case: Case, lr: float) -> Diagnosis:
    """Explain a half precision in which no run learnt, where one in fp32 did at `lr`."""
    precision = case.cell.precision
    if lost := lost_updates(case):
        return lost.model_copy(update={"rules_out": {"precision": precision}})
    (traced,) = case.run(case.spec(steps=1, trace_step=1))
    finding = (
        f"No run learnt in {precision}, and the same seed does in fp32 at lr {format_rate(lr)}."
    )
    cause = "not_learning"
    advice = "Use fp32. The other half precisions were not tried."
    if swallowed := traced.replay and traced.replay.swallowed:
        case.replay.origin = swallowed
        cause = "overflow"
        finding += f" {swallowed_finding(swallowed)}"
    return case.diagnosis(cause, finding, advice, {"precision": precision})


def _sizes_in_fp32(case: Case, control: dict[str, Any]) -> dict[str, float]:
    replay = case.run(case.spec(control | FP32, steps=case.step, peaks=True))[0].replay
    return replay.activations if replay else {}


def _cured_by_fp32(
    case: Case, sizes: dict[str, float], control: dict[str, Any], scope: Scope | None
) -> Diagnosis:
    """Say what fp32 cures. `control` is the change under which the trial still fails."""
    result = case.trial.result
    origin = case.replay.origin
    batch = case.replay.batch
    advice = _fastest_cure(case)
    if result.loss_scale_collapsed:
        return _loss_scale(case, advice, scope, batch.samples)
    if result.phase == "update" and case.cell.precision == "fp16-true":
        why = "The optimizer's arithmetic underflows in fp16"
        eps = case.replay.eps
        if eps is not None and eps < FP16_SMALLEST:
            why = f"The optimizer's eps of {eps:g} is zero in fp16, so it divides by zero"
            spec = case.spec(control | {"optimizer.eps": LARGER_EPS})
            effect = case.tried(spec, "it also stayed finite", "it did not help")
            advice += f" An eps of {LARGER_EPS:g} was tried: {effect}."
        finding = f"Update {case.step} made the weights NaN from finite gradients. {why}."
        return case.diagnosis("optimizer_underflow", finding, advice, scope, samples=batch.samples)
    if is_unsafe(origin):
        finding = f"{first_bad_value(origin)} In fp32 its input stays where it is defined."
        advice += " Or compute that line in fp32, which was not tried."
        return case.diagnosis("unsafe_operation", finding, advice, scope, samples=batch.samples)
    finding = first_bad_value(origin) or f"It fails in {case.cell.precision}, and not in fp32."
    if size := origin.module is not None and sizes.get(origin.module):
        finding = f"{origin.module} overflows first: in fp32 its output reaches {size:,.0f}"
        finding += f", and fp16 ends at {FP16_MAX:,.0f}."
        case.figures["fp32_magnitude"] = size
    if sizes and max(sizes.values()) > max(size or 0.0, FP16_MAX):
        largest = max(sizes, key=sizes.__getitem__)
        finding += f" The largest activation in fp32 is {sizes[largest]:,.0f}, in {largest}."
        case.figures["largest_fp32_activation"] = sizes[largest]
    if batch.rare_samples:
        finding += f" {name_samples(batch)}"
    overflows = origin != Origin() and case.cell.precision.startswith("fp16")
    cause = "overflow" if overflows else "unknown"
    return case.diagnosis(cause, finding, advice, scope, samples=batch.rare_samples)


def _loss_scale(case: Case, advice: str, scope: Scope | None, samples: list[int]) -> Diagnosis:
    result = case.trial.result
    skipped = result.skipped_updates
    applied = result.steps - skipped
    case.figures |= {"applied_updates": applied, "skipped_updates": skipped}
    finding = (
        f"The loss scale fell without end: {applied} updates were applied and {skipped} skipped. "
        + first_bad_value(case.replay.origin)
    )
    return case.diagnosis("loss_scale", finding, advice, scope, phase="backward", samples=samples)


def lost_updates(case: Case) -> Diagnosis | None:
    share = case.trial.result.unmoved_share or 0.0
    mixed = case.cell.precision.replace("-true", "-mixed")
    steps = min(case.trial.spec.steps, case.plan.trial_length(case.cell))
    other = case.run(case.spec({"precision": mixed}, steps=steps))[0].unmoved_share
    if other is None or share - other < LOST_SHARE / 2:
        return None
    case.figures |= {"unmoved_share": round(share, 3), "unmoved_share_mixed": round(other, 3)}
    return case.diagnosis(
        "lost_updates",
        f"{share:.0%} of the weights never moved in {case.trial.result.steps} steps: "
        f"{case.cell.precision} rounds small updates away. In {mixed}, {other:.0%} did not.",
        _fastest_cure(case),
        phase=None,
        step=None,
    )


def _fastest_cure(case: Case) -> str:
    """Try the other precisions, and advise the fastest that is stable and learns."""
    evidence = case.evidence
    plan = case.plan
    names = dict.fromkeys(["bf16-mixed", "fp16-mixed", "fp32", *plan.axes["precision"]])
    unusable = case.cell.precision, "fp16-true"
    others = [name for name in names if name not in unusable and case.facts.can_test(name)]
    # The trial's own rate may be the search's probe, too high or too low to learn at.
    usual = [trial.lr for trial in evidence.learners]
    lr = median(usual) if usual else plan.rates.nearest(2**evidence.space.centre / 16)
    if plan.baseline and (case.settings == plan.baseline or not usual):
        lr = plan.baseline.lr
    steps = plan.trial_length(case.cell)
    specs = [case.spec({"precision": name, "lr": lr}, steps=steps) for name in others]
    measured: dict[str, dict[str, Any]] = {
        name: {
            "outcome": judged.outcome.value,
            "step_ms": result.step_seconds and round(1000 * result.step_seconds, 2),
            "peak_memory_mb": result.peak_memory_mb,
        }
        for name, (judged, result) in zip(others, case.judged(*specs), strict=True)
    }
    case.figures["precisions"] = measured
    sound = [name for name in others if measured[name]["outcome"] == Outcome.STABLE]
    if not sound:
        return "Keep the weights in fp32, which stayed finite on the same seed."
    if any(measured[name]["step_ms"] is None for name in sound):  # a script's log came at once
        also = f" Also stable: {', '.join(sound[1:])}." if sound[1:] else ""
        return f"Use {sound[0]}, which was stable and learnt.{also}"
    sound.sort(key=lambda name: measured[name]["step_ms"])

    def cost(name: str) -> str:
        memory = measured[name]["peak_memory_mb"]
        ms = measured[name]["step_ms"]
        return f"{name} ({ms:,.1f} ms a step" + (f", {memory:,.0f} MB)" if memory else ")")

    also = f" Also stable: {', '.join(map(cost, sound[1:]))}." if sound[1:] else ""
    device = "this CPU" if case.facts.on_cpu else case.trial.result.device
    return f"Use {cost(sound[0])}, the fastest on {device} that was stable and learnt.{also}"
