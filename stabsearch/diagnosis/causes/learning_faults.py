"""Causes for which runs stay finite and do not learn, whatever the learning rate."""

from dataclasses import dataclass, replace
from statistics import median

from stabsearch.core.errors import OutOfBudget
from stabsearch.core.settings import format_rate
from stabsearch.core.summary import Diagnosis
from stabsearch.core.torch_warnings import broadcast_warning
from stabsearch.core.trial import Outcome, TrialResult
from stabsearch.diagnosis.case import Case, NoEvidence, Scope
from stabsearch.diagnosis.causes.broken_links import (
    SUSPECTS,
    Fault,
    features_collapse,
    ignores_input,
    loss_cannot_move,
    weights_are_still,
)
from stabsearch.diagnosis.causes.precision_faults import FP32, learns_only_in_fp32
from stabsearch.diagnosis.causes.scope import params_of, scope_text, scope_where
from stabsearch.diagnosis.findings import as_sentence
from stabsearch.judging.comparison import surely_uses_input
from stabsearch.judging.policy import JUDGING
from stabsearch.judging.signs import (
    FLAT_STEPS,
    depth_of,
    loss_never_moved,
    never_had_a_gradient,
    owes_much_to_its_input,
    owes_something_to_its_input,
)

# Seeds whose first two steps are looked at, to count those that start dead.
COUNTED_SEEDS = 12
# The learning rates at which a model is given its chance to learn, as shares of the usual limit.
USUAL_SHARES = (1 / 8, 1, 1 / 64)
# Where the budget ends first, this many of them will do.
LEAST_RATES = 2
HIGHER_RATES = (10, 100, 1000, 10_000)
LOWER_RATE = 4
# A model is still on its way if a constant output would save it this share of its loss.
FAR_WORSE = 0.5


@dataclass(frozen=True)
class _Chance:
    """A run that survived, and was not clearly seen to learn."""

    lr: float
    steps: int
    result: TrialResult
    uses_input: bool

    @property
    def loss(self) -> float:
        return _final_loss(self.result)


def broadcast_loss(case: Case) -> Diagnosis | None:
    def has_it(result: TrialResult) -> bool:
        return broadcast_warning(result.warnings) is not None

    scope = scope_where(case, has_it)
    case.ruled_out.append("the learning rate and the precision (the shapes are wrong in fp32 too)")
    return case.diagnosis(
        "not_learning",
        "The loss compares every prediction with every target of its batch, so the model learns "
        f"only the mean. Torch warned: {broadcast_warning(case.trial.result.warnings)}",
        f"{scope_text(scope)} Give the prediction and the target the same shape.",
        scope,
        phase="loss",
    )


def unbounded_loss(case: Case) -> Diagnosis | None:
    """Test whether higher rates take the loss ever lower. A bounded one stops at its bound."""
    depth = depth_of(case.trial.result)
    for factor in HIGHER_RATES:
        lr = factor * case.settings.lr
        (result,) = case.run(case.spec({"lr": lr}))
        if not result.is_evidence:
            raise NoEvidence
        before = depth
        depth = depth_of(result)
        if depth < 2 * before and not result.outcome.failed:
            return None
        if depth > JUDGING.floorless_factor:
            break
    else:
        return None
    scope = scope_where(case, lambda other: depth_of(other) > JUDGING.runaway_factor, lr=lr)
    return case.diagnosis(
        "not_learning",
        f"The loss is unbounded below: the higher the learning rate, the further it falls. At "
        f"lr {format_rate(lr)} it went from {result.losses[0]:.3g} to {result.losses[-1]:.3g}.",
        f"{scope_text(scope)} Look for a wrong sign, targets out of range, or raw logits given to "
        "a loss that takes log-probabilities.",
        scope,
        phase="loss",
    )


def flat_loss(case: Case) -> Diagnosis | None:
    """Test whether the loss can move at all. It is also flat for a dead or a perfect model."""
    (result,) = case.run(case.spec(steps=FLAT_STEPS, ablate_layers=True))
    if not (fault := loss_cannot_move(result)):
        return None
    scope = scope_where(case, lambda other: loss_never_moved(other) or never_had_a_gradient(other))
    case.ruled_out.append("the learning rate (no weights would give another loss)")
    return case.diagnosis(
        fault.cause, fault.finding, f"{scope_text(scope)} {fault.advice}", scope, where=fault.where
    )


def no_gradient(case: Case) -> Diagnosis | None:
    precision = case.cell.precision
    scope = Scope()
    if precision not in ("fp32", "tf32"):
        if not never_had_a_gradient(case.run(case.spec(FP32, steps=2))[0]):
            scope["precision"] = precision
        else:
            case.ruled_out.append("the precision (it is so in fp32 too)")
    if not scope and (found := flat_loss(case)):
        return found
    others = case.run(*(case.spec(steps=2, seed=seed) for seed in range(1, COUNTED_SEEDS)))
    dead = 1 + sum(map(never_had_a_gradient, others))
    seeds = 1 + sum(result.is_evidence for result in others)
    scope |= scope_where(case, never_had_a_gradient)
    case.figures |= {"seeds_failed": dead, "seeds": seeds}
    case.ruled_out.append("the learning rate (it scales a gradient that is zero)")
    follows = " The fault follows the seed." if dead < seeds else ""
    return case.diagnosis(
        "not_learning",
        f"On {dead} of {seeds} seeds every gradient is exactly zero from the first step, "
        f"so the model never learns.{follows}",
        f"{scope_text(scope)} Look for a ReLU, clamp or saturated activation on the output, a "
        "`round`, `sign` or threshold before the loss, or weights that start at zero.",
        scope,
    )


def dead_seed(case: Case) -> Diagnosis | None:
    """Test for a seed that does not learn at two rates at which another seed does."""
    evidence = case.evidence
    own = case.trial.spec
    learners = [t for t in evidence.learners if t.cell.params == case.cell.params]
    best = min(learners, key=lambda t: evidence.judgements[t].final_loss or 0.0, default=None)
    if not best or best.spec.seed == own.seed:
        return None
    rates = [best.lr, best.lr / LOWER_RATE]
    # Briefly first: most seeds learn at once, and a slow one may only need longer.
    for steps in sorted({case.plan.trial_length(best.cell), case.plan.confirm_length(best.cell)}):
        for lr in rates:
            spec = replace(case.spec(steps=steps), settings=best.cell.at(lr), seed=best.spec.seed)
            judged = case.must_judge(replace(spec, seed=own.seed))
            is_dead = judged.outcome in (Outcome.COLLAPSED, Outcome.STALLED)
            if not (is_dead or judged.is_yet_to_learn):
                return None
    if not case.must_judge(spec).learns:
        return None
    named = " and ".join(map(format_rate, rates))
    case.ruled_out.append(f"the learning rate (another seed learns at {named}, and this does not)")
    params = params_of(case.cell).items()
    scope = {axis: value for axis, value in params if len(case.plan.axes.get(axis, [])) > 1}
    return case.diagnosis(
        "not_learning",
        f"Seed {own.seed} does not learn in {steps:,} steps, where others do. The fault follows "
        "the seed.",
        f"{scope_text(scope)} Look at the initialisation, and for units that start dead.",
        scope,
    )


def collapse_at_a_high_rate(case: Case) -> Diagnosis | None:
    """Blame the rate with no replay, where trials of the same seed learn at far lower ones."""
    evidence = case.evidence
    judged = case.judgement
    if judged.outcome is not Outcome.COLLAPSED or case.cut_off_note:
        return None
    lower = [
        trial
        for trial in evidence.seen_to_learn
        if (trial.cell, trial.spec.seed) == (case.cell, case.trial.spec.seed)
        and LOWER_RATE * trial.lr <= case.settings.lr
        and trial.result.steps >= case.step
    ]
    if not lower:
        return None
    return case.diagnosis(
        "learning_rate",
        f"lr {format_rate(case.settings.lr)} fails, and the same seed learns at lr "
        f"{format_rate(max(trial.lr for trial in lower))}. "
        f"{as_sentence(judged.detail)}",
        "Lower the learning rate.",
    )


def nothing_learns(case: Case) -> Diagnosis | None:
    """Look for a fault in the best run of a sweep in which none was seen to learn much.

    That is no fault in a converged checkpoint, or in a model that only needs more steps.
    """
    usual = [share * 2**case.evidence.space.centre for share in USUAL_SHARES]
    rates = [case.settings.lr] if "lr" in case.facts.ignored else [*usual, case.settings.lr]
    rates = list(dict.fromkeys(float(f"{lr:.2g}") for lr in rates))
    is_half = case.cell.precision not in ("fp32", "tf32") and "precision" not in case.facts.ignored
    for lr in rates if is_half else ():
        (half, _), (full, _) = case.judged(case.spec({"lr": lr}), case.spec({"lr": lr} | FP32))
        if not half.is_evidence:
            continue
        if full.learns and (half.outcome is not Outcome.STABLE or full.outdoes(half)):
            return learns_only_in_fp32(case, lr)
        if half.learns:
            break
    if case.trial.result.input_gain is None:
        return None
    if surely_uses_input(case.trial, case.judgement):
        case.uses_input = True
        return None
    return _why_nothing_is_learnt(case, rates, FP32 if is_half else {})


def _why_nothing_is_learnt(
    case: Case, rates: list[float], change: dict[str, str]
) -> Diagnosis | None:
    """Give the model a chance at each rate, with its layers ablated at the end."""
    chances: list[_Chance] = []
    unpaid = cut_off = False
    collapse: Fault | None = None
    for number, (lr, steps) in enumerate(_rates_and_lengths(case, rates)):
        try:
            (result,) = case.run(case.spec({"lr": lr} | change, steps=steps, ablate_layers=True))
        except OutOfBudget:
            unpaid = True
            continue
        cut_off |= not result.is_evidence
        if result.outcome is Outcome.COLLAPSED:
            collapse = collapse or features_collapse(result)
        if not result.outcome.survived:
            continue
        use = result.replay.input_use if result.replay else None
        fault = _collapse_that_pays(result) if number == 0 else None
        if fault:
            case.ruled_out.append("the learning rate (the collapse gives the lowest loss of all)")
            return _no_setting_helps(case, fault)
        if use is None and not owes_much_to_its_input(result):
            use = "slight"
        case.uses_input |= use != "none"
        if use is None or use == "clear":
            return None
        chances.append(_Chance(lr, steps, result, uses_input=use == "slight"))
        # That is no fault whatever other rates do, and the forecast needs the rest of the share.
        if use == "slight" and case.plan.share:
            case.warnings.append(
                f"After {steps:,} steps at lr {format_rate(lr)} the model is barely better than a "
                f"constant guess. If it is only slow to start, a larger budget.share gives a surer "
                f"forecast. Otherwise look for {SUSPECTS}."
            )
            return None
    if unpaid and owes_something_to_its_input(case.trial.result):
        # Shorter runs cannot speak against what the longest showed.
        case.uses_input = True
        chances = [_Chance(case.settings.lr, case.step, case.trial.result, uses_input=True)]
    elif unpaid and len(chances) < LEAST_RATES:
        raise OutOfBudget
    if not chances or (cut_off and len(chances) < LEAST_RATES):
        return None
    return _conclude(case, chances, collapse)


def _conclude(case: Case, chances: list[_Chance], collapse: Fault | None) -> Diagnosis | None:
    """Name the broken link, or only warn where the model may be slow.

    `collapse` is that of a replay which was stopped for its constant output.
    """
    best = min(chances, key=lambda each: each.loss)
    steps = max(each.steps for each in chances)
    more = "budget.share" if case.plan.share else "confirm.steps"
    longer = ""
    if steps < case.plan.steps_of_job(case.cell):
        longer = f" If it is known to start slowly, raise {more}."
    if best.uses_input:
        case.warnings.append(
            f"After {steps:,} steps the model is barely better than a constant guess, at any "
            f"learning rate. Look for {SUSPECTS}.{longer}"
        )
        return None
    listed = ", ".join(map(format_rate, sorted({each.lr for each in chances})))
    case.ruled_out += [f"the learning rate ({listed})", "the precision (it is so in fp32)"]
    fastest = max(chances, key=lambda each: each.lr)
    fault = (
        loss_cannot_move(best.result)
        or weights_are_still(fastest.result)
        or features_collapse(best.result)
        or collapse
    )
    if fault is None and (best.result.input_gain or 0.0) < -FAR_WORSE * abs(best.loss):
        case.warnings.append(
            f"After {steps:,} steps the model's output depends on its input, and is still far "
            f"worse than its own mean. Look for targets far from its first outputs.{longer}"
        )
        return None
    if fault is None:
        fault = ignores_input(best.result, best.loss)
        said = "".join(f" Torch warned: {line}" for line in case.trial.result.warnings)
        fault = replace(fault, finding=fault.finding + said, advice=fault.advice + longer)
    return _no_setting_helps(case, fault)


def _collapse_that_pays(result: TrialResult) -> Fault | None:
    """Find a collapse that gave the best run its low loss. Slower rates only get there later."""
    is_self_made = result.replay and result.replay.loss_is_self_made
    if not is_self_made or owes_something_to_its_input(result):
        return None
    # A classifier's uniform guess has one loss for all batches too, but it starts near that.
    first = result.losses[0]
    final = _final_loss(result)
    has_paid = final < 0 or final < JUDGING.no_progress * first
    return features_collapse(result) if has_paid else None


def _no_setting_helps(case: Case, fault: Fault) -> Diagnosis:
    advice = f"No setting that was tried will help. {fault.advice}"
    return case.diagnosis(fault.cause, fault.finding, advice, {}, where=fault.where)


def _final_loss(result: TrialResult) -> float:
    return median(result.losses[-10:])


def _rates_and_lengths(case: Case, rates: list[float]) -> list[tuple[float, int]]:
    """Rates and lengths at which to run it, the likeliest to learn first."""
    own = float(f"{case.settings.lr:.2g}")
    steps = case.plan.confirm_length(case.cell)
    others = [(lr, steps) for lr in reversed(rates) if lr != own]
    return [(own, max(steps, case.trial.spec.steps)), *others]
