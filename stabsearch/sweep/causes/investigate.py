"""Establish why one trial failed, by running it again with one thing changed at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from stabsearch.core.settings import PARAM_PREFIX, describe
from stabsearch.core.summary import Diagnosis, Fix
from stabsearch.core.trial import Outcome, TrialSpec
from stabsearch.sweep.causes import precision_faults, rate_faults
from stabsearch.sweep.causes.case import (
    TINY_RATE,
    Case,
    came_unannounced,
    first_bad_value,
    scale_collapsed,
)
from stabsearch.sweep.causes.data_faults import (
    is_unsafe,
    known_flaw,
    name_samples,
    remainder_finding,
    sample_finding,
)

TINY = {"lr": TINY_RATE}
REPLAYS = 4
GARBAGE_WEIGHT = 1e8
NO_SETTING = "No setting will help."


def investigate(case: Case, scan: dict[str, Any], fixes: list[Fix] | None = None) -> Diagnosis:
    """`scan` is what the survey of the data found."""
    result = case.trial.result
    if result.phase == "init":
        return _bad_start(
            case, result.detail.partition(" in ")[2], "holds NaN before the first step"
        )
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
        return _nondeterministic(case, control_failed=broke)
    if broke:
        case.ruled_out.append(f"the rate (it fails at lr {TINY_RATE:g} too)")
        return _at_any_rate(case, scan)
    if not control.outcome.is_evidence:
        return _unknown(case, f"The control at a tiny rate ended in {control.outcome}.", None)
    return _at_this_rate(case, scan, fixes)


def _scope_over(
    case: Case, spec_for: Callable[[dict[str, Any]], TrialSpec], axes: Sequence[str]
) -> dict[str, Any]:
    """The values of the case's cell without which it no longer fails: {} if it fails with any."""
    conditions = {}
    for axis in axes:
        own = case.cell.axes().get(axis)
        others = [value for value in case.runner.plan.axes[axis] if value not in (own, "tf32")]
        others = others if len(others) <= 3 else [others[0], others[-1]]
        results = case.run(*(spec_for({axis: value}) for value in others))
        if any(result.outcome.survived for result in results):
            conditions[axis] = own
    return conditions


def _scope(case: Case, *, params_only: bool = False) -> dict[str, Any]:
    """Another batch size may dodge a bad sample by luck, so there only params are tried."""
    axes = [a for a in case.runner.plan.axes if a.startswith(PARAM_PREFIX) or not params_only]
    steps = 0 if params_only else case.trial.spec.steps
    axes = [axis for axis in axes if axis in case.cell.axes()]
    return _scope_over(case, lambda change: case.spec(TINY | change, steps=steps), axes)


def _verdict(rules_out: dict[str, Any]) -> str:
    return f"It happens with {describe(rules_out)}, at any rate." if rules_out else NO_SETTING


def _at_this_rate(case: Case, scan: dict[str, Any], fixes: list[Fix] | None) -> Diagnosis:
    result, unannounced = case.trial.result, came_unannounced(case.trial.result)
    if found := _stale_state(case, {}):
        return found
    extreme = scan.get("extreme") or {}
    met = sorted(set(extreme.get("samples", [])) & set(case.seen.get("samples_seen", [])))
    if met and case.survives(case.spec(without_samples=tuple(extreme["samples"]))):
        return case.diagnosis(
            "bad_sample",
            f"{extreme['field']} reaches {extreme['largest']:.3g} where {extreme['typical']:.3g} "
            f"is usual. {name_samples(extreme)}",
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
        in_fp32 = case.run(case.spec(TINY | {"precision": "fp32"}))[0]
        if in_fp32.outcome.survived:
            sized = case.run(case.spec(TINY | {"precision": "fp32"}, steps=case.step, peaks=True))[
                0
            ]
            rules_out = {"precision": case.cell.precision} | _scope(case, params_only=True)
            return precision_faults.precision_fault(case, sized, TINY, rules_out)
        case.ruled_out.append("the precision (it fails in fp32 too)")
    if scale_collapsed(result):
        rules_out = _scope(case, params_only=True)
        advice = f"{_verdict(rules_out)} Repair that operation's gradient; that was not tried."
        return precision_faults.loss_scale(case, advice, rules_out=rules_out)
    name, size = case.seen.get("largest_weight") or ("", 0.0)
    if origin.get("phase") == "init" or (case.step == 1 and GARBAGE_WEIGHT < size < float("inf")):
        return _bad_start(case, origin.get("name") or name, f"starts with values up to {size:.3g}")
    return (
        _stale_state(case, TINY)
        or _batch_remainder(case)
        or _bad_samples(case, scan)
        or _unsafe_operation(case)
        or _unexplained(case)
    )


def _bad_start(case: Case, name: str, flaw: str) -> Diagnosis:
    rules_out = _scope(case, params_only=True)
    return case.diagnosis(
        "bad_initial_state",
        f"{name} {flaw}.",
        f"{_verdict(rules_out)} Initialise it, or load a sound checkpoint; neither was tried.",
        phase="init",
        where=name,
        rules_out=rules_out,
    )


def _stale_state(case: Case, control: dict[str, Any]) -> Diagnosis | None:
    if not case.seen.get("carries_state"):
        return None
    if not case.survives(case.spec(control, steps=case.trial.spec.steps, fresh_optimizer=True)):
        case.ruled_out.append("carried-over optimizer state (it fails with fresh state too)")
        return None
    rules_out = _scope(case, params_only=True) if control else None
    return case.diagnosis(
        "stale_state",
        "It fails with the optimizer state that the factory carries over. With fresh state and "
        "the same weights, seed and data it is stable.",
        "Start from a fresh optimizer, keeping the weights.",
        rules_out=rules_out,
    )


def _batch_remainder(case: Case) -> Diagnosis | None:
    if "short_batch" not in case.seen:
        return None
    cured = case.survives(case.spec(TINY, drop_last=True))
    case.evidence |= {key: case.seen[key] for key in ("short_batch", "data_size")}
    return case.diagnosis(
        "batch_remainder",
        remainder_finding(case.seen, case.cell.batch_size),
        f"Set `drop_last=True` (tried: it {'was stable' if cured else 'still failed'}), or use a "
        "batch size that leaves another remainder.",
        rules_out={"batch_size": case.cell.batch_size} | _scope(case, params_only=True),
    )


def _bad_samples(case: Case, scan: dict[str, Any]) -> Diagnosis | None:
    seen, origin, in_buffer = dict(case.seen), case.origin, case.trial.result.phase == "buffer"
    if not (in_buffer or known_flaw(origin) or _belongs_to_samples(case)):
        return None
    found = scan.get("fault") or {}
    for key in ("samples", "files"):  # the scan may know more of the same kind
        seen[key] = sorted({*seen.get(key, []), *found.get(key, [])})
    if case.seen.get("samples"):
        cured = case.survives(case.spec(TINY, without_samples=tuple(seen["samples"])))
        tried = "without them the same trial was stable" if cured else "there are more than these"
    else:
        cured = case.survives(case.spec(TINY, without_step=case.step))
        tried = (
            "without that batch the same trial was stable" if cured else "later batches fail too"
        )
    rules_out = _scope(case, params_only=True)
    if seen.get("whole_batch") and origin.get("details", {}).get("no_supervised_token"):
        # One supervised token saves a batch, so a larger one really does help.
        larger = case.cell.batch_size < max(case.runner.plan.axes["batch_size"])
        rules_out |= {"batch_size": case.cell.batch_size} if larger else {}
    case.evidence |= {"files": seen["files"]} if seen["files"] else {}
    fields: dict[str, Any] = {"samples": seen["samples"], "rules_out": rules_out}
    advice = f"{_verdict(rules_out)} Repair or remove the samples: {tried}."
    if not in_buffer:
        return case.diagnosis("bad_sample", sample_finding(seen), advice, **fields)
    buffer = case.trial.result.detail.partition(" in ")[2]
    finding = f"{buffer} was spoilt while the training loss stayed finite. {name_samples(seen)}"
    if not seen.get("rows"):
        advice = f"{_verdict(rules_out)} Look at how that buffer is updated; no fix was tried."
    return case.diagnosis(
        "bad_buffer", finding.strip(), advice, phase="buffer", where=buffer, **fields
    )


def _belongs_to_samples(case: Case) -> bool:
    """A few samples fail, and still do under other initial weights."""
    seen = case.seen
    few = 0 < len(seen.get("rows", [])) <= max(1, seen.get("batch_rows", 0) // 4)
    if not few or (case.origin.get("phase") == "backward" and is_unsafe(case.origin)):
        return False
    if seen["data_size"] is None:
        return not is_unsafe(case.origin) or case.survives(case.spec(TINY, without_step=case.step))
    batch = tuple(seen["batch_samples"])
    specs = [case.spec(TINY, steps=1, seed=s, first_batch=batch, trace_step=1) for s in (1, 2)]
    return all(result.findings.get("samples") == seen["samples"] for result in case.run(*specs))


def _unsafe_operation(case: Case) -> Diagnosis | None:
    if not is_unsafe(case.origin):
        return None
    sound = {"backward": "The forward pass was finite.", "loss": "The model's outputs were finite."}
    rules_out = _scope(case)
    few = len(case.seen.get("samples", [])) <= case.seen.get("batch_rows", 0) / 4
    return case.diagnosis(
        "unsafe_operation",
        f"{sound.get(case.origin['phase'], '')} {first_bad_value(case.origin)}".strip(),
        f"{_verdict(rules_out)} Keep that operation's input off its pole, with an epsilon or a "
        "clamp; that was not tried.",
        samples=case.seen.get("samples", []) if few else [],
        rules_out=rules_out,
    )


def _unexplained(case: Case) -> Diagnosis:
    if case.seen.get("samples_seen"):
        other_order = case.spec(
            TINY, steps=case.trial.spec.steps, order_seed=case.trial.spec.seed + 1
        )
        if not case.survives(other_order):
            case.ruled_out.append("the order of the data (it fails in another too)")
    return _unknown(case, _on_the_cpu(case), _scope(case))


def _unknown(case: Case, more: str, rules_out: dict[str, Any] | None) -> Diagnosis:
    what = first_bad_value(case.origin) or f"{case.stability.judgements[case.trial].detail}."
    advice = "" if rules_out is None else _verdict(rules_out)
    advice += " No fix was found; start from the place named above."
    return case.diagnosis("unknown", f"{what} {more}".strip(), advice.strip(), rules_out=rules_out)


def _nondeterministic(case: Case, *, control_failed: bool) -> Diagnosis:
    steps = case.trial.spec.steps
    # Now any failure counts, at whichever step it comes.
    specs = [case.spec(steps=steps)] * REPLAYS + [case.spec(TINY, steps=steps)] * REPLAYS
    failed = [result.outcome.failed for result in case.run(*specs)]
    case.reproduced, case.replays = sum(failed[:REPLAYS]), REPLAYS
    at_tiny_rate = sum(failed[REPLAYS:]) + control_failed
    if at_tiny_rate:
        case.ruled_out.append(
            f"the rate ({at_tiny_rate} of {REPLAYS + 1} fail at lr {TINY_RATE:g})"
        )
    verdict = "it did not reproduce" if not case.reproduced else "not all alike"
    return case.diagnosis(
        "nondeterministic",
        f"The same seed gives different results: {case.reproduced} of {REPLAYS} replays failed "
        f"({verdict}). {first_bad_value(case.origin)} {_on_the_cpu(case)}".replace("  ", " "),
        f"{NO_SETTING if at_tiny_rate else ''} Look for randomness that the seed does not set, "
        "state kept between runs, or a nondeterministic kernel; no fix was tried.".strip(),
        rules_out={} if at_tiny_rate else None,
        fixable_by_settings=False,
    )


def _on_the_cpu(case: Case) -> str:
    if case.runner.plan.command:
        return "A script cannot be traced: a factory would show where the first bad value arises."
    if case.stability.territory.facts.on_cpu:
        return "No other device was at hand to compare with."
    outcome = case.run(case.spec(device="cpu"))[0].outcome
    case.evidence["on_cpu"] = outcome.value
    return f"On the CPU the same trial was {outcome}."
