"""Causes that a tiny learning rate avoids: the rate itself, the warmup, growing attention."""

from stabsearch.core.settings import Cell, describe, format_rate
from stabsearch.core.summary import Diagnosis, Fix
from stabsearch.core.trial import Outcome
from stabsearch.diagnosis.case import Case, is_sane
from stabsearch.diagnosis.findings import as_sentence, first_bad_value
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.region import as_printed

# The loss is known to suffer from about here.
LARGE_LOGITS = 1e3
WARMUP_SEEDS = 3
RATE_CAUSES = ("learning_rate", "warmup", "attention_growth")


def attention_growth(case: Case) -> Diagnosis | None:
    """Blame logits that grew large while the loss was still sane, and so came first."""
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
        f"Lower the learning rate. Normalising the queries and keys in {layer or 'each layer'} "
        "(QK-norm) may allow a higher one; that was not tried.",
        where=layer or "attention",
    )


def short_warmup(case: Case, fixes: list[Fix] | None) -> Diagnosis | None:
    """Test a longer warmup, unless `fixes` were already sought for this very setting."""
    if "warmup_steps" in case.facts.ignored:
        return None
    if fixes is None:
        longer = _warmup_that_clears(case)
        return _too_short(case, longer, is_a_cure=False) if longer is not None else None
    for fix in fixes:
        if "warmup_steps" in fix.change:
            return _too_short(case, fix.change["warmup_steps"], is_a_cure=not fix.shortfall)
    if failing := _failing_warmups(case):
        case.ruled_out.append(_not_the_warmup(max(failing), "it fails too"))
    return None


def _warmup_that_clears(case: Case) -> int | None:
    """Try one longer warmup on this seed and on others. Return it if all of them survive."""
    warmup = case.cell.warmup_steps
    longer = min(max(4 * warmup, 15), case.plan.trial_steps // 2)
    steps = case.plan.trial_length(case.cell)
    if longer < 1.5 * warmup or case.step > steps:
        return None
    seeds = range(case.distinct_seeds(WARMUP_SEEDS))
    own, *others = (case.spec({"warmup_steps": longer}, steps=steps, seed=seed) for seed in seeds)
    if not case.is_cured_by(own, else_rules_out=_not_the_warmup(longer, "it fails too")):
        return None
    ran = [judged for judged, _ in case.judged(*others) if judged.is_evidence]
    if any(judged.outcome is not Outcome.STABLE for judged in ran):
        case.ruled_out.append(_not_the_warmup(longer, "other seeds fail with it"))
        return None
    return longer if len(ran) == len(others) else None


def _too_short(case: Case, longer: int, *, is_a_cure: bool) -> Diagnosis:
    case.figures["warmup_that_clears"] = longer
    how_far = f" to {longer} steps" if is_a_cure else ""
    return case.diagnosis(
        "warmup",
        f"At lr {format_rate(case.settings.lr)}, it fails with a warmup of "
        f"{case.cell.warmup_steps} steps, and not with one of {longer}.",
        f"Lengthen the warmup{how_far}, or lower the learning rate.",
    )


def high_rate(case: Case) -> Diagnosis:
    last_line = case.judgement.detail.rpartition("\n")[2]
    what = first_bad_value(case.replay.origin) or as_sentence(last_line)
    return case.diagnosis(
        "learning_rate",
        f"lr {format_rate(case.settings.lr)} fails, and the same seed does not at a tiny one. "
        + what,
        "Lower the learning rate.",
    )


def _failing_warmups(case: Case) -> list[int]:
    """The longer warmups with which trials of the same settings have failed."""
    own = {"warmup_steps": case.cell.warmup_steps}
    return [
        trial.cell.warmup_steps
        for trial in case.evidence.failures
        if trial.cell.warmup_steps > case.cell.warmup_steps
        and trial.spec.settings.changed(own) == case.settings
    ]


def _not_the_warmup(steps: int, why: str) -> str:
    return f"a warmup of {steps} steps as the cure ({why})"


def with_limit(diagnosis: Diagnosis, evidence: Evidence, cell: Cell) -> Diagnosis:
    """Copy it with the cell's limit added.

    That is done last, since the limit moves with each trial and a report must give one figure.
    """
    known = evidence.is_modelled(cell) and evidence.highest_survivor
    if diagnosis.cause not in RATE_CAUSES or not known:
        return diagnosis.model_copy()
    space = evidence.space
    limit = as_printed(evidence.limit(cell)[0])
    axes = [axis for axis in ("warmup_steps", "batch_size") if axis not in space.facts.ignored]
    shown = {"lr": limit, **{axis: cell.axes()[axis] for axis in axes}}
    settings = describe(shown | {"params": cell.params, "optimizer": cell.optimizer})
    said = f"Half of the runs fail within {space.plan.trial_length(cell):,} steps at {settings}."
    figures = diagnosis.evidence | {"lr_limit": limit}
    return diagnosis.model_copy(
        update={"advice": f"{diagnosis.advice} {said}", "evidence": figures}
    )
