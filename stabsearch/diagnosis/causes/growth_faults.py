"""Causes that build up over a job: a magnitude grows until it does harm."""

from stabsearch.config.lengths import rounded
from stabsearch.core.summary import Diagnosis
from stabsearch.core.trial import Trial
from stabsearch.diagnosis.case import Case
from stabsearch.judging.dangers import Danger, trends_of
from stabsearch.mapping.late_breaks import LateBreak

# A run broke of a magnitude that had risen this many times, to this share of its harmful level.
RISE, NEAR = 1.3, 0.1
_ONLY_DELAYS = "A lower learning rate only puts it off."
_ADVICE = {
    "fp16_value": "Use bf16, which has fp32's range, or stop the growth with weight decay.",
    "exp_argument": "Clamp that argument, or use softplus, log_softmax or logsumexp there.",
    "fp16_exp_argument": "Compute that line in fp32, and clamp its argument.",
    "attention_logit": "Normalise the queries and keys in {place} (QK-norm), or add weight decay.",
    "output_logit": "Add a z-loss of 1e-4 * logsumexp(logits) ** 2 to the loss, or weight decay.",
    "loss_scale": "Use bf16, which needs no loss scale.",
    "grad_norm": "Lower the learning rate, or clip the gradients.",
}


def coming_break(found: LateBreak, job_steps: int) -> Diagnosis:
    """Diagnose the break that is forecast for a job whose runs all survived."""
    danger = found.danger
    trial = found.trial
    return Diagnosis(
        cause=danger.cause,
        step=found.step,
        where=found.place or None,
        fixable_by_settings=True,
        finding=f"{_growth(danger, found.place, found.first, found.last)} At that pace "
        f"{danger.harm}, near step {_rough_step(found)} of {job_steps:,}.",
        advice=_advice_on(danger, found.place),
        trial=trial.number,
        trials=[trial.number],
        evidence={"quantity": danger.name, "forecast_step": found.step, "level": danger.level},
    )


def forecast(found: LateBreak) -> str:
    danger = found.danger
    return f"{danger.subject} grow until {danger.harm}, near step {_rough_step(found)}."


def _rough_step(found: LateBreak) -> str:
    step = found.step or found.earliest_step or 0
    return f"{rounded(step):,}"


def _advice_on(danger: Danger, place: str) -> str:
    advice = _ADVICE[danger.name].format(place=place or "each attention layer")
    return advice if danger.name == "grad_norm" else f"{advice} {_ONLY_DELAYS}"


def grew_until_it_broke(case: Case, until: int | None = None) -> Diagnosis | None:
    """Blame what grew before a run failed, or before `until`: a blow-up makes all grow."""
    trial = case.trial
    until = until or case.step
    danger = growth_behind(trial, until)
    if not danger:
        return None
    samples = [each for each in trial.result.trends[danger.name] if each[0] <= until]
    place = trial.result.trend_layers.get(danger.name, "")
    first, last = ((int(step), value) for step, value in (samples[0], samples[-1]))
    case.figures |= {"quantity": danger.name, "level": danger.level}
    return case.diagnosis(
        danger.cause,
        f"{_growth(danger, place, first, last)} They go on until {danger.harm}.",
        _advice_on(danger, place),
        where=place or None,
    )


def growth_behind(trial: Trial, until: int) -> Danger | None:
    """What had grown nearest to its harmful level by that step."""
    shares = {}
    for danger, samples in trends_of(trial):
        values = [value for step, value in samples if step <= until]
        if danger.is_a_cause and len(values) > 3 and max(values[-3:]) > RISE * max(values[:2]):
            shares[danger] = max(values[-3:]) / danger.level
    nearest = max(shares, key=shares.__getitem__, default=None)
    return nearest if nearest and shares[nearest] > NEAR else None


def _growth(danger: Danger, place: str, first: tuple[int, float], last: tuple[int, float]) -> str:
    where = f" ({place})" if place else ""
    sizes = [f"{float(f'{value:.3g}'):,g} at step {step:,}" for step, value in (first, last)]
    return f"{danger.subject}{where} grow from {sizes[0]} to {sizes[1]}."
