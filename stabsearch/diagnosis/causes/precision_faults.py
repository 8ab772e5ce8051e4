"""Causes of a failure that fp32 avoids, and the fastest precision that avoids it too."""

from statistics import median
from typing import Any

from stabsearch.core.summary import Diagnosis
from stabsearch.core.trial import Outcome, TrialResult
from stabsearch.diagnosis.case import Case, scale_collapsed
from stabsearch.diagnosis.findings import first_bad_value, is_unsafe, name_samples
from stabsearch.judging.trends import FP16_MAX

LARGER_EPS = 1e-4
# Weights are losing updates when this share of them never moved.
LOST_SHARE = 0.3


def precision_fault(
    case: Case, in_fp32: TrialResult, control: dict[str, Any], rules_out: dict[str, Any] | None
) -> Diagnosis:
    """`control` is the change under which the trial still fails, and fp32 does not."""
    result, origin = case.trial.result, case.origin
    fields: dict[str, Any] = {"rules_out": rules_out, "samples": case.seen.get("samples", [])}
    if scale_collapsed(result):
        return loss_scale(case, _fastest_cure(case), **fields)
    if result.phase == "update" and case.cell.precision == "fp16-true":
        eps, advice = case.seen.get("eps"), _fastest_cure(case)
        why = "The optimizer's arithmetic underflows in fp16"
        if isinstance(eps, float) and eps < 6e-8:
            why = f"The optimizer's eps of {eps:g} is zero in fp16, so it divides by zero"
            cured = case.survives(case.spec(control, eps=LARGER_EPS))
            advice += (
                f" An eps of {LARGER_EPS:g} {'also stayed finite' if cured else 'did not help'}."
            )
        finding = f"Update {case.step} made the weights NaN from finite gradients. {why}."
        return case.diagnosis("optimizer_underflow", finding, advice, **fields)
    if is_unsafe(origin):
        finding = f"{first_bad_value(origin)} In fp32 its input stays off the pole."
        advice = f"{_fastest_cure(case)} Or compute that line in fp32, which was not tried."
        return case.diagnosis("unsafe_operation", finding, advice, **fields)
    sizes = in_fp32.findings.get("activations", {})
    finding = first_bad_value(origin) or f"It fails in {case.cell.precision}, and not in fp32."
    if size := sizes.get(origin.get("module")):
        finding = f"{origin['module']} overflows first: in fp32 its output reaches {size:,.0f}"
        finding += f", and fp16 ends at {FP16_MAX:,.0f}."
        case.evidence["fp32_magnitude"] = size
    if sizes and max(sizes.values()) > max(size or 0.0, FP16_MAX):
        largest = max(sizes, key=sizes.__getitem__)
        finding += f" The largest activation in fp32 is {sizes[largest]:,.0f}, in {largest}."
        case.evidence["largest_fp32_activation"] = sizes[largest]
    if len(fields["samples"]) > case.seen.get("batch_rows", 0) / 4:
        fields["samples"] = []
    elif fields["samples"]:
        finding += f" {name_samples(case.seen)}"
    cause = "overflow" if origin and case.cell.precision.startswith("fp16") else "unknown"
    return case.diagnosis(cause, finding.strip(), _fastest_cure(case), **fields)


def loss_scale(case: Case, advice: str, **fields: Any) -> Diagnosis:
    result = case.trial.result
    skipped, applied = result.skipped_updates, result.steps - result.skipped_updates
    case.evidence |= {"applied_updates": applied, "skipped_updates": skipped}
    finding = (
        f"The loss scale fell without end: {applied} updates were applied and {skipped} skipped."
    )
    finding += f" {first_bad_value(case.origin)}"
    return case.diagnosis("loss_scale", finding.strip(), advice, phase="backward", **fields)


def lost_updates(case: Case) -> Diagnosis | None:
    share = case.trial.result.unmoved_share or 0.0
    mixed = case.cell.precision.replace("-true", "-mixed")
    steps = min(case.trial.spec.steps, case.runner.plan.trial_length(case.cell))
    other = case.run(case.spec({"precision": mixed}, steps=steps))[0].unmoved_share
    if other is None or share - other < LOST_SHARE / 2:
        return None
    case.evidence |= {"unmoved_share": round(share, 3), "unmoved_share_mixed": round(other, 3)}
    return case.diagnosis(
        "lost_updates",
        f"{share:.0%} of the weights never moved in {case.trial.result.steps} steps: "
        f"{case.cell.precision} rounds small updates away. In {mixed}, {other:.0%} did not.",
        _fastest_cure(case),
        phase=None,
        step=None,
    )


def _fastest_cure(case: Case) -> str:
    stability, plan = case.stability, case.runner.plan
    names = dict.fromkeys(["bf16-mixed", "fp16-mixed", "fp32", *plan.axes["precision"]])
    unusable = {
        case.cell.precision,
        "fp16-true",
        *(["tf32"] if stability.territory.facts.on_cpu else []),
    }
    others = [name for name in names if name not in unusable]
    # The trial's own rate may be the search's probe, too high or too low to learn at.
    usual = [trial.spec.settings.lr for trial in stability.learners]
    lr = median(usual) if usual else plan.rates.nearest(2**stability.territory.centre / 16)
    if plan.baseline and (case.settings == plan.baseline or not usual):
        lr = plan.baseline.lr
    steps = plan.trial_length(case.cell)
    specs = [case.spec({"precision": name, "lr": lr}, steps=steps) for name in others]
    measured: dict[str, dict[str, Any]] = {
        name: {
            "outcome": outcome.value,
            "step_ms": result.step_seconds and round(1000 * result.step_seconds, 2),
            "peak_memory_mb": result.peak_memory_mb,
        }
        for name, (outcome, result) in zip(others, case.outcomes(*specs), strict=True)
    }
    case.evidence["precisions"] = measured
    sound = [name for name in others if measured[name]["outcome"] == Outcome.STABLE]
    if not sound:
        return "Keep the weights in fp32, which stayed finite on the same seed."
    sound.sort(key=lambda name: measured[name]["step_ms"])

    def cost(name: str) -> str:
        memory, ms = measured[name]["peak_memory_mb"], measured[name]["step_ms"]
        return f"{name} ({ms:,.1f} ms a step" + (f", {memory:,.0f} MB)" if memory else ")")

    also = f" Also stable: {', '.join(map(cost, sound[1:]))}." if sound[1:] else ""
    device = "this CPU" if stability.territory.facts.on_cpu else case.trial.result.device
    return f"Use {cost(sound[0])}, the fastest on {device} that was stable and learnt.{also}"
