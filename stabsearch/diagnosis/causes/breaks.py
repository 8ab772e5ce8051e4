"""Name the cause of a break that was reproduced, by which change made it hold."""

from stabsearch.core.settings import format_rate
from stabsearch.core.stretches import text_of
from stabsearch.core.summary import Diagnosis
from stabsearch.diagnosis.breaks import Break, Suspect
from stabsearch.diagnosis.case import Case, is_nonfinite, is_sudden
from stabsearch.diagnosis.causes.growth_faults import grew_until_it_broke
from stabsearch.diagnosis.findings import AVOID_SINGULARITY, as_sentence, first_bad_value, is_unsafe
from stabsearch.diagnosis.symptoms import Symptoms

_STILL_BREAKS = {
    Suspect.DATA: "it breaks without the odd steps too",
    Suspect.STATE: "it breaks with a fresh one too",
    Suspect.PRECISION: "it breaks in a wider one too",
    Suspect.WARMUP: "it breaks with one too",
    Suspect.OPTIONS: "it breaks with those held too",
    Suspect.RATE: "a lower one did not hold",
}


def explain_break(case: Case, found: Break) -> Diagnosis:
    if found.replay and found.replay.replay:
        case.replay = found.replay.replay
    case.reproduced = case.replays = 1
    case.ruled_out = _ruled_out(found)
    diagnosis = _cause(case, found)
    diagnosis.trials = [found.trial.number]
    if diagnosis.cause != "bad_batch":
        diagnosis.step = found.symptoms.step
    return diagnosis


def _cause(case: Case, found: Break) -> Diagnosis:
    guilty = next((suspect for suspect, held in found.contrasts.items() if held), None)
    rate_rose = found.symptoms.rate_rose
    if not guilty and found.fails_untrained:
        return _untrained_cause(case, found)
    if guilty is Suspect.DATA or (not guilty and found.data_changes and not rate_rose):
        return _bad_data(case, found)
    if guilty is Suspect.STATE:
        return _bad_state(case, found)
    if guilty is Suspect.OPTIONS:
        return _changed_options(case, found.symptoms)
    if guilty is Suspect.WARMUP or (guilty is Suspect.RATE and found.follows_a_late_start):
        return _no_warmup(case, found)
    if guilty is Suspect.RATE and rate_rose:
        return _high_rate(case, found)
    if grown := grew_until_it_broke(case, found.symptoms.step):
        return grown
    if guilty is Suspect.PRECISION:
        return _narrow_precision(case)
    return _sudden_cause(case, found, guilty)


def _ruled_out(found: Break) -> list[str]:
    if found.fails_untrained:
        return []
    cleared = [
        f"{suspect.value} ({_STILL_BREAKS[suspect]})"
        for suspect, held in found.contrasts.items()
        if not held
    ]
    if found.control.is_evidence and not found.has_odd_data:
        cleared.insert(0, "the data (the checkpoint's weights find nothing odd in those batches)")
    return cleared


def _untrained_cause(case: Case, found: Break) -> Diagnosis:
    control = found.control
    first = found.symptoms.odd_steps[-1].start
    if found.was_dead:
        finding = "The checkpoint is already broken: it gives the same output for every input."
        advice = "Rescue the job from an earlier checkpoint."
        return case.diagnosis("not_learning", finding, advice, fixable_by_settings=False)
    finding = f"The checkpoint's own weights, held still, fail from step {first:,} too"
    if control.crashed:
        finding += f": {control.headline.rstrip('.')}"
    return case.diagnosis(
        "bad_batch" if is_nonfinite(found.trial.result) else "exception",
        f"{finding}. So training is not to blame.",
        "Repair the data of that step, or any code that only runs then.",
        step=first,
        fixable_by_settings=False,
    )


def _bad_data(case: Case, found: Break) -> Diagnosis:
    odd = found.symptoms.odd_steps
    onset = found.symptoms.step
    first = next((each for each in reversed(odd) if each.start <= onset), odd[0]).start
    case.figures["odd_steps"] = text_of(odd)
    if found.data_changes:
        return case.diagnosis(
            "bad_batch",
            f"From step {odd[-1].start:,} to step {found.control.steps:,} at least, the "
            "checkpoint's own weights have a higher loss too. So the data changes there.",
            "If that is not meant, repair the data from that step on.",
            step=odd[-1].start,
            fixable_by_settings=False,
        )
    steps = "steps" if len(odd) > 1 or len(odd[0]) > 1 else "step"
    return case.diagnosis(
        "bad_batch",
        f"The data of {steps} {text_of(odd).replace(',', ', ')} is bad: the checkpoint's own "
        "weights have a wild loss or gradient there. With it skipped, the job holds.",
        "Repair or remove that data. It may come again in a later epoch.",
        step=first,
        phase="input",
        where=None,
    )


def _bad_state(case: Case, found: Break) -> Diagnosis:
    mismatch = found.trial.result.state_mismatch or 0.0
    case.figures["state_mismatch"] = float(f"{mismatch:.3g}")
    how = ""
    if found.has_mismatched_state:
        how = " It does not fit these weights' gradients, so its first updates are far too large."
    return case.diagnosis(
        "stale_state",
        f"It breaks with the optimizer state that it restores, and holds with a fresh one.{how}",
        "Reset the state. Check that it was saved with these weights, in this order and precision.",
    )


def _changed_options(case: Case, symptoms: Symptoms) -> Diagnosis:
    changes = [
        f"{name} from {symptoms.options[name]:g} to {value:g}"
        for name, value in symptoms.changed_options.items()
    ]
    return case.diagnosis(
        "bad_schedule",
        f"The job takes {' and '.join(changes)}. The same steps hold without that.",
        "Look at the code that schedules the optimizer's options.",
    )


def _no_warmup(case: Case, found: Break) -> Diagnosis:
    return case.diagnosis(
        "warmup",
        f"At step {found.trial.result.fresh_state_step:,}, weights begin to train with no "
        "optimizer state, at the full learning rate. The job holds if they begin more gently.",
        "Restore the optimizer's state from the checkpoint, or warm up again.",
    )


def _high_rate(case: Case, found: Break) -> Diagnosis:
    symptoms = found.symptoms
    finding = "The same steps hold at a lower learning rate."
    advice = "Lower the learning rate."
    if symptoms.rate_rose:
        held = format_rate(symptoms.held_rate)
        highest = format_rate(max(symptoms.rates))
        finding = f"The schedule takes the learning rate from {held} to {highest}. {finding}"
        advice = "Cap the learning rate. If that rise is not meant, check the scheduler's state."
    elif found.cured_by in ("optimizer.beta2", "cures.clip_update"):
        finding += " They do better still if Adam's updates are kept from outgrowing the rate."
        advice = "Adam's second moment lags behind the gradients. Lower beta2, or clip its updates."
    return case.diagnosis("learning_rate", finding, advice)


def _narrow_precision(case: Case) -> Diagnosis:
    origin = case.replay.origin
    result = case.trial.result
    precision = case.cell.precision
    if result.loss_scale_collapsed:
        cause = "loss_scale"
    elif is_sudden(result) and is_unsafe(origin):
        cause = "unsafe_operation"
    elif is_nonfinite(result) or precision.startswith("fp16"):
        cause = "overflow"
    else:
        cause = "lost_updates"
    return case.diagnosis(
        cause,
        f"It breaks in {precision}, and the same steps hold in a wider precision. "
        + first_bad_value(origin),
        "Use the wider precision.",
    )


def _sudden_cause(case: Case, found: Break, guilty: Suspect | None) -> Diagnosis:
    origin = case.replay.origin
    result = found.trial.result
    what = first_bad_value(origin)
    if found.was_put_off:
        what += " A lower learning rate meets it too, only later."
    if is_unsafe(origin) and (is_sudden(result) or found.was_put_off):
        return case.diagnosis("unsafe_operation", what, f"{AVOID_SINGULARITY}.")
    if found.was_put_off and origin.operation:
        return case.diagnosis("overflow", what, "Bound that operation's input, as with a clamp.")
    if result.crashed:
        return case.diagnosis("exception", result.headline, "Fix that error.", where=result.where)
    if guilty is Suspect.RATE:
        return _high_rate(case, found)
    finding = what or as_sentence(result.detail)
    return case.diagnosis("unknown", finding, "No single suspect explains it.")
