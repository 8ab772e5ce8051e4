"""Causes that lie in the workload itself: its starting state, its arithmetic, its randomness."""

import math
from typing import Any

from stabsearch.core.settings import format_rate
from stabsearch.core.summary import Diagnosis
from stabsearch.diagnosis.case import TINY, TINY_RATE, Case, Scope, is_sudden
from stabsearch.diagnosis.causes.scope import NO_SETTING, larger_batch_helps, scope_of, scope_text
from stabsearch.diagnosis.findings import AVOID_SINGULARITY, first_bad_value, is_unsafe

REPLAYS = 4
GARBAGE_WEIGHT = 1e8
_UNTRIED_ADVICE = f"{AVOID_SINGULARITY}; that was not tried."


def bad_start(case: Case, name: str | None, flaw: str) -> Diagnosis:
    scope = scope_of(case, params_only=True)
    advice = f"{scope_text(scope)} Initialise it, or load a sound checkpoint; neither was tried."
    finding = f"{name} {flaw}."
    return case.diagnosis("bad_initial_state", finding, advice, scope, phase="init", where=name)


def garbage_weights(case: Case) -> Diagnosis | None:
    name, size = case.replay.largest_weight
    origin = case.replay.origin
    if origin.phase == "init" or (case.step == 1 and GARBAGE_WEIGHT < size < math.inf):
        return bad_start(case, origin.name or name, f"starts with values up to {size:.3g}")
    return None


def stale_state(case: Case, control: dict[str, Any]) -> Diagnosis | None:
    if not case.replay.carries_state:
        return None
    fresh = case.spec(control | {"cures.reset_optimizer": 1}, steps=case.trial.spec.steps)
    innocent = "carried-over optimizer state (it fails with fresh state too)"
    if not case.is_cured_by(fresh, else_rules_out=innocent):
        return None
    return case.diagnosis(
        "stale_state",
        "It fails with the optimizer state that the job carries over. With fresh state and "
        "the same weights, seed and data it is stable.",
        "Start from a fresh optimizer, keeping the weights.",
        scope_of(case, params_only=True) if control else None,
    )


def unsafe_operation(case: Case) -> Diagnosis | None:
    origin = case.replay.origin
    if not is_unsafe(origin):
        return None
    sound = {"backward": "The forward pass was finite.", "loss": "The model's outputs were finite."}
    scope = scope_of(case)
    samples = case.replay.batch.rare_samples
    finding = f"{sound.get(origin.phase or '', '')} {first_bad_value(origin)}"
    advice = _UNTRIED_ADVICE
    if size := larger_batch_helps(case):
        scope["batch_size"] = case.cell.batch_size
        samples = []
        case.figures["batch_size_that_clears"] = size
        advice += f" Or use a larger batch: at {size} the same seed and others stayed finite."
    advice = f"{scope_text(scope)} {advice}"
    return case.diagnosis("unsafe_operation", finding, advice, scope, samples=samples)


def singularity_reached_late(case: Case) -> Diagnosis | None:
    result = case.trial.result
    origin = case.replay.origin
    if not (is_sudden(result) and is_unsafe(origin)) or result.loss_scale_collapsed:
        return None
    return case.diagnosis(
        "unsafe_operation",
        f"{first_bad_value(origin)} Training had shown no sign of trouble before.",
        f"{_UNTRIED_ADVICE} A tiny learning rate avoided it, but perhaps only by not getting "
        "that far.",
    )


def exception(case: Case) -> Diagnosis:
    result = case.trial.result
    steps = case.trial.spec.steps
    replay, (control, _) = case.judged(case.spec(steps=steps), case.spec(TINY, steps=steps))
    case.count_replays([replay])
    failed, seeds = case.failing_seeds(REPLAYS)
    message = result.message or case.judgement.detail
    case.figures |= {"message": message, "traceback": result.detail}
    scope = None
    finding = f"{message.rstrip('.:')}. {failed} of {seeds} seeds failed."
    if control.crashed:
        case.ruled_out.append(f"the learning rate (it happens at lr {format_rate(TINY_RATE)} too)")
        scope = scope_of(case)
        advice = f"{scope_text(scope)} Fix that error; that was not tried."
        if failed < seeds:
            finding += " It follows the seed."
    elif case.replays and not case.reproduced:
        advice = "The same seed did not repeat it. Look for a cause outside the run's own numbers."
    elif case.reproduced and control.outcome.survived:
        advice = (
            "Fix that error, or lower the learning rate. A tiny one avoided it, but "
            "perhaps only by not getting that far."
        )
    else:
        advice = "Fix that error. Whether a lower learning rate avoids it is not known."
    return case.diagnosis("exception", finding, advice, scope, where=result.where)


def unexplained(case: Case) -> Diagnosis:
    if case.replay.samples_seen:
        spec = case.trial.spec
        if case.survives(case.spec(TINY, steps=spec.steps, order_seed=spec.seed + 1)) is False:
            case.ruled_out.append("the order of the data (it fails in another too)")
    return unknown(case, _on_the_cpu(case), scope_of(case))


def unknown(case: Case, more: str, scope: Scope | None) -> Diagnosis:
    what = first_bad_value(case.replay.origin) or f"{case.judgement.detail}."
    advice = "" if scope is None else scope_text(scope)
    advice += " No fix was found; start from the place named above."
    return case.diagnosis("unknown", f"{what} {more}", advice, scope)


def nondeterministic(case: Case, *, control_failed: bool) -> Diagnosis:
    steps = case.trial.spec.steps
    # Now any failure counts, at whichever step it comes.
    specs = [case.spec(steps=steps)] * REPLAYS + [case.spec(TINY, steps=steps)] * REPLAYS
    results = case.run(*specs)
    failed = [result.failed for result in results[:REPLAYS] if result.is_evidence]
    controls = [result.failed for result in results[REPLAYS:] if result.is_evidence]
    if failed:
        case.reproduced = sum(failed)
        case.replays = len(failed)
    at_tiny_rate = sum(controls) + control_failed
    if at_tiny_rate:
        count = f"{at_tiny_rate} of {len(controls) + 1} fail at lr {format_rate(TINY_RATE)}"
        case.ruled_out.append(f"the learning rate ({count})")
    verdict = "it did not reproduce" if not case.reproduced else "not all alike"
    count = f"{case.reproduced} of {case.replays} replays failed ({verdict})."
    sentences = count, first_bad_value(case.replay.origin), _on_the_cpu(case)
    return case.diagnosis(
        "nondeterministic",
        f"The same seed gives different results: {' '.join(filter(None, sentences))}",
        f"{NO_SETTING if at_tiny_rate else ''} Look for randomness that the seed does not set, "
        "state kept between runs, or a nondeterministic kernel; no fix was tried.",
        excludes={} if at_tiny_rate else None,
        fixable_by_settings=False,
    )


def _on_the_cpu(case: Case) -> str:
    if case.plan.has_only_curves:
        return "Leave {lr} out of the command, and the first bad value is traced to its line."
    if case.plan.command:
        return ""
    if case.facts.on_cpu:
        return "No other device was at hand to compare with."
    if case.plan.ranks > 1:  # their process group is for GPUs
        return "With `ranks`, it cannot be replayed on the CPU."
    outcome = case.run(case.spec(device="cpu"))[0].outcome
    if not outcome.is_evidence:
        return "It could not be replayed on the CPU."
    case.figures["on_cpu"] = outcome.value
    return f"On the CPU the same trial was {outcome}."
