"""Causes that a tiny learning rate avoids: the rate itself, the warmup, growing attention."""

from stabsearch.core.settings import describe, format_rate
from stabsearch.core.summary import Diagnosis, Fix
from stabsearch.core.trial import Outcome
from stabsearch.diagnosis.case import Case, is_sane
from stabsearch.diagnosis.findings import first_bad_value

# The loss is known to suffer from about here.
LARGE_LOGITS = 1e3
WARMUP_SEEDS = 3


def attention_growth(case: Case) -> Diagnosis | None:
    """Logits that grew large while the loss was still sane, so that they came first."""
    losses = case.trial.result.losses
    trend = [
        (step, *peak)
        for step, peak in case.replay.attention_logits.items()
        if step <= len(losses) and is_sane(losses[step - 1], losses[0])
    ]
    if len(trend) < 3:
        return None
    step, layer, peak = max(trend, key=lambda reading: reading[2])
    if peak < max(LARGE_LOGITS, 10 * trend[0][2]):
        return None
    case.figures["attention_logits"] = [[step, float(f"{value:.3g}")] for step, _, value in trend]
    return case.diagnosis(
        "attention_growth",
        f"Attention logits in {layer or 'the model'} grew from {trend[0][2]:.3g} to {peak:.3g} by "
        f"step {step}. The same seed stays finite at a tiny learning rate.",
        f"Lower the learning rate. {_limit(case)} Normalising queries and keys (QK-norm) may "
        "allow a higher one; that was not tried.",
        where=layer or "attention",
    )


def short_warmup(case: Case, fixes: list[Fix] | None) -> Diagnosis | None:
    """`fixes` are those already confirmed for this very setting, if any were sought."""
    plan, cell = case.plan, case.cell
    same = [
        judged.outcome.failed
        for trial, judged in case.evidence.judgements.items()
        if trial.spec.settings == case.settings and judged.outcome.is_evidence
    ]
    if fixes is not None:
        fix = next((fix for fix in fixes if "warmup_steps" in fix.change), None)
        if fix is None:
            _not_the_warmup(case, "no longer warmup passed")
            return None
        longer, runs = fix.change["warmup_steps"], fix.runs
    else:
        if "warmup_steps" in case.facts.ignored:
            return None
        longer, runs = min(max(4 * cell.warmup_steps, 15), plan.trial_steps // 2), WARMUP_SEEDS
        if longer < 1.5 * cell.warmup_steps or case.step > plan.trial_length(cell):
            return None
        change, steps = {"warmup_steps": longer}, plan.trial_length(cell)
        if not case.survives(case.spec(change, steps=steps)):
            _not_the_warmup(case, f"it fails with {longer} steps too")
            return None
        others = [case.spec(change, steps=steps, seed=seed) for seed in range(1, runs)]
        if any(outcome is not Outcome.STABLE for outcome, _ in case.outcomes(*others)):
            _not_the_warmup(case, f"other seeds fail with {longer} steps")
            return None
        if len(same) < runs:
            repeats = [case.spec(steps=steps, seed=seed) for seed in range(1, runs)]
            same += [outcome.failed for outcome, _ in case.outcomes(*repeats)]
    case.figures |= {"seeds_failed": sum(same), "seeds": len(same), "warmup_that_clears": longer}
    return case.diagnosis(
        "warmup",
        f"At lr {format_rate(case.settings.lr)}, {sum(same)} of {len(same)} seeds fail with warmup "
        f"{cell.warmup_steps}, and 0 of {runs} with warmup {longer}.",
        f"Lengthen the warmup to {longer} steps, or lower the learning rate. {_limit(case)}",
    )


def high_rate(case: Case) -> Diagnosis:
    what = case.evidence.judgements[case.trial].detail.rpartition("\n")[2]
    what = first_bad_value(case.replay.origin) or f"{what[:1].upper()}{what[1:]}."
    return case.diagnosis(
        "learning_rate",
        f"lr {format_rate(case.settings.lr)} fails, and the same seed stays finite at a tiny one. "
        + what,
        f"Lower the learning rate. {_limit(case)}",
    )


def _not_the_warmup(case: Case, why: str) -> None:
    case.ruled_out.append(f"the warmup alone ({why})")


def _limit(case: Case) -> str:
    evidence, cell = case.evidence, case.cell
    if not evidence.is_modelled(cell) or not evidence.highest_survivor:
        return ""
    limit = 2 ** evidence.limit(cell)[0]
    case.figures["lr_limit"] = float(f"{limit:.3g}")
    axes = [axis for axis in ("warmup_steps", "batch_size") if axis not in case.facts.ignored]
    known = {axis: cell.axes()[axis] for axis in axes}
    return (
        f"Half of the runs fail within {case.plan.trial_length(cell):,} steps at "
        f"{describe({'lr': limit, **known})}."
    )
