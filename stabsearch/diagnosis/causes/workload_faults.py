"""Causes that lie in the workload itself: its starting state, its arithmetic, its randomness."""

from typing import Any

from stabsearch.core.summary import Diagnosis
from stabsearch.diagnosis.case import TINY, TINY_RATE, Case
from stabsearch.diagnosis.causes.scope import NO_SETTING, scope_of, scope_text
from stabsearch.diagnosis.findings import first_bad_value, is_unsafe

REPLAYS = 4


def bad_start(case: Case, name: str, flaw: str) -> Diagnosis:
    rules_out = scope_of(case, params_only=True)
    return case.diagnosis(
        "bad_initial_state",
        f"{name} {flaw}.",
        f"{scope_text(rules_out)} Initialise it, or load a sound checkpoint; neither was tried.",
        phase="init",
        where=name,
        rules_out=rules_out,
    )


def stale_state(case: Case, control: dict[str, Any]) -> Diagnosis | None:
    if not case.seen.get("carries_state"):
        return None
    if not case.survives(case.spec(control, steps=case.trial.spec.steps, fresh_optimizer=True)):
        case.ruled_out.append("carried-over optimizer state (it fails with fresh state too)")
        return None
    rules_out = scope_of(case, params_only=True) if control else None
    return case.diagnosis(
        "stale_state",
        "It fails with the optimizer state that the factory carries over. With fresh state and "
        "the same weights, seed and data it is stable.",
        "Start from a fresh optimizer, keeping the weights.",
        rules_out=rules_out,
    )


def unsafe_operation(case: Case) -> Diagnosis | None:
    if not is_unsafe(case.origin):
        return None
    sound = {"backward": "The forward pass was finite.", "loss": "The model's outputs were finite."}
    rules_out = scope_of(case)
    few = len(case.seen.get("samples", [])) <= case.seen.get("batch_rows", 0) / 4
    return case.diagnosis(
        "unsafe_operation",
        f"{sound.get(case.origin['phase'], '')} {first_bad_value(case.origin)}".strip(),
        f"{scope_text(rules_out)} Keep that operation's input off its pole, with an epsilon or a "
        "clamp; that was not tried.",
        samples=case.seen.get("samples", []) if few else [],
        rules_out=rules_out,
    )


def unexplained(case: Case) -> Diagnosis:
    if case.seen.get("samples_seen"):
        other_order = case.spec(
            TINY, steps=case.trial.spec.steps, order_seed=case.trial.spec.seed + 1
        )
        if not case.survives(other_order):
            case.ruled_out.append("the order of the data (it fails in another too)")
    return unknown(case, _on_the_cpu(case), scope_of(case))


def unknown(case: Case, more: str, rules_out: dict[str, Any] | None) -> Diagnosis:
    what = first_bad_value(case.origin) or f"{case.stability.judgements[case.trial].detail}."
    advice = "" if rules_out is None else scope_text(rules_out)
    advice += " No fix was found; start from the place named above."
    return case.diagnosis("unknown", f"{what} {more}".strip(), advice.strip(), rules_out=rules_out)


def nondeterministic(case: Case, *, control_failed: bool) -> Diagnosis:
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
