"""The cause of a break that was reproduced from a checkpoint, by which change made it hold."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from statistics import median

from stabsearch.core.settings import OPTIMIZER_PREFIX, format_rate
from stabsearch.core.stretches import text_of
from stabsearch.core.summary import Diagnosis
from stabsearch.core.trial import Outcome, Trial, TrialResult
from stabsearch.diagnosis.case import Case, is_nonfinite, is_sudden
from stabsearch.diagnosis.causes.growth_faults import grew_until_it_broke
from stabsearch.diagnosis.cures import CURES, Cure
from stabsearch.diagnosis.findings import first_bad_value, is_unsafe
from stabsearch.diagnosis.symptoms import Symptoms
from stabsearch.judging.dangers import Danger
from stabsearch.judging.relapse import WINDOW, bar_over

# A restored state does not fit the weights if its first update is this many times too large.
MISMATCH = 10.0


class Suspect(Enum):
    DATA = "the data"
    STATE = "the optimizer's state"
    PRECISION = "the precision"
    WARMUP = "the lack of a warmup"
    OPTIONS = "the options that the job changes"
    RATE = "the learning rate"


_AXES = {
    Suspect.DATA: ("cures.skip_spikes", "cures.skip_steps"),
    Suspect.STATE: ("cures.reset_optimizer",),
    Suspect.PRECISION: ("precision",),
    Suspect.WARMUP: ("cures.new_warmup",),
    Suspect.RATE: ("cures.max_lr", "lr"),
}
_STILL_BREAKS = {
    Suspect.DATA: "it breaks without the odd steps too",
    Suspect.STATE: "it breaks with a fresh one too",
    Suspect.PRECISION: "it breaks in a wider one too",
    Suspect.WARMUP: "it breaks with one too",
    Suspect.OPTIONS: "it breaks with those held too",
    Suspect.RATE: "a lower one did not hold",
}


@dataclass(kw_only=True)
class Break:
    trial: Trial
    symptoms: Symptoms
    # The checkpoint's weights, held still on the same batches.
    control: TrialResult
    # What had grown towards harm before the break.
    growth: Danger | None
    # The highest loss that is healthy. There is none where the data changes for good.
    bar: float | None
    data_changes: bool
    # For each suspect that was changed, whether the job then held.
    contrasts: dict[Suspect, bool] = field(default_factory=dict)
    # A lower rate met the same NaN, only later.
    was_put_off: bool = False
    # The axis of the best cure.
    cured_by: str | None = None
    # The run again, with its last step traced.
    replay: TrialResult | None = None

    @property
    def may_be_put_off(self) -> bool:
        """With no blow-up, the weights may have got somewhere that any rate reaches in time."""
        result = self.trial.result
        return not self.rate_rose and bool(self.growth or result.crashed or is_sudden(result))

    @property
    def fails_untrained(self) -> bool:
        """The checkpoint's weights fail too, held still. So no change to training can help."""
        return self.control.failed and bool(self.control.losses) and self.has_odd_data

    @property
    def was_dead(self) -> bool:
        return self.control.outcome is Outcome.COLLAPSED

    @property
    def has_odd_data(self) -> bool:
        return any(each.start <= self.trial.result.steps for each in self.symptoms.odd_steps)

    @property
    def rate_rose(self) -> bool:
        return self.symptoms.rate_rose

    @property
    def follows_a_late_start(self) -> bool:
        """Whether it broke just after a layer that was frozen began to train, with no state."""
        start = self.trial.result.fresh_state_step or 1
        return start > 1 and 0 <= self.symptoms.step - start < WINDOW and not self.rate_rose

    @property
    def has_mismatched_state(self) -> bool:
        return (self.trial.result.state_mismatch or 0.0) > MISMATCH

    def ends_well(self, trial: Trial) -> bool:
        """On data that has changed, a run must end no worse than the checkpoint's weights do."""
        if self.bar is not None:
            return True
        return median(trial.result.losses[-WINDOW:]) <= bar_over(self.control.losses[-WINDOW:])


def suspects(found: Break) -> Iterator[tuple[Suspect, list[Cure]]]:
    """Each with the cures that change it alone. A lower rate helps with most, so it comes last."""
    symptoms = found.symptoms
    result = found.trial.result
    is_fp16 = symptoms.settings.cell.precision.startswith("fp16")
    order = {
        Suspect.DATA: found.has_odd_data and not found.data_changes,
        Suspect.STATE: found.has_mismatched_state,
        Suspect.PRECISION: is_nonfinite(result) or is_fp16 or not found.rate_rose,
        Suspect.WARMUP: result.fresh_state_step is not None and not found.rate_rose,
        Suspect.OPTIONS: not found.rate_rose,
        Suspect.RATE: True,
    }
    if symptoms.is_early and not found.rate_rose:
        order[Suspect.STATE] = True
    if found.fails_untrained:  # a skipped step is still run, and would still raise
        order = {Suspect.DATA: not (found.control.crashed or found.was_dead)}
    changed = tuple(OPTIMIZER_PREFIX + name for name in symptoms.changed_options)
    axes = _AXES | {Suspect.OPTIONS: changed}
    for suspect, is_suspect in order.items():
        cures = [each for each in CURES if each.axis in axes[suspect] and each.values(symptoms)]
        if is_suspect and cures:
            yield suspect, cures


def explain_break(case: Case, found: Break) -> Diagnosis:
    if found.replay and found.replay.replay:
        case.replay = found.replay.replay
    case.reproduced = case.replays = 1
    case.ruled_out[:] = _ruled_out(found)
    guilty = next((suspect for suspect, held in found.contrasts.items() if held), None)
    if found.fails_untrained and not guilty:
        diagnosis = _untrained_cause(case, found)
    elif guilty is Suspect.DATA or (found.data_changes and not (guilty or found.rate_rose)):
        diagnosis = _bad_data(case, found)
    elif guilty is Suspect.STATE:
        diagnosis = _bad_state(case, found)
    elif guilty is Suspect.OPTIONS:
        diagnosis = _changed_options(case, found.symptoms)
    elif guilty is Suspect.WARMUP or (guilty is Suspect.RATE and found.follows_a_late_start):
        diagnosis = _no_warmup(case, found)
    elif guilty is Suspect.RATE and found.rate_rose:
        diagnosis = _high_rate(case, found)
    else:
        grown = grew_until_it_broke(case, found.symptoms.step)
        diagnosis = grown or _sudden_cause(case, found, guilty)
    diagnosis.trials = [found.trial.number]
    if diagnosis.cause != "bad_batch":
        diagnosis.step = found.symptoms.step
    return diagnosis


def _ruled_out(found: Break) -> list[str]:
    if found.fails_untrained:
        return []
    cleared = [
        f"{suspect.value} ({_STILL_BREAKS[suspect]})"
        for suspect, held in found.contrasts.items()
        if not held
    ]
    if not found.has_odd_data:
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
    if found.rate_rose:
        held = format_rate(symptoms.held_rate)
        highest = format_rate(max(symptoms.rates))
        finding = f"The schedule takes the learning rate from {held} to {highest}. {finding}"
        advice = "Cap the learning rate. If that rise is not meant, check the scheduler's state."
    elif found.cured_by in ("optimizer.beta2", "cures.clip_update"):
        finding += " They do better still if Adam's updates are kept from outgrowing the rate."
        advice = "Adam's second moment lags behind the gradients. Lower beta2, or clip its updates."
    return case.diagnosis("learning_rate", finding, advice)


def _sudden_cause(case: Case, found: Break, guilty: Suspect | None) -> Diagnosis:
    origin = case.replay.origin
    result = found.trial.result
    what = first_bad_value(origin)
    if guilty is Suspect.PRECISION:
        precision = case.cell.precision
        cause = "overflow" if precision.startswith("fp16") else "lost_updates"
        if is_nonfinite(result):
            cause = "unsafe_operation" if is_unsafe(origin) and is_sudden(result) else "overflow"
        return case.diagnosis(
            "loss_scale" if result.loss_scale_collapsed else cause,
            f"It breaks in {precision}, and the same steps hold in a wider precision. {what}",
            "Use the wider precision.",
        )
    if found.was_put_off:
        what += " A lower learning rate meets it too, only later."
    if is_unsafe(origin) and (is_sudden(result) or found.was_put_off):
        advice = (
            "Keep that operation's input away from its singularity, with an epsilon or a clamp."
        )
        return case.diagnosis("unsafe_operation", what, advice)
    if found.was_put_off and origin.operation:
        return case.diagnosis("overflow", what, "Bound that operation's input, as with a clamp.")
    if result.crashed:
        return case.diagnosis("exception", result.headline, "Fix that error.", where=result.where)
    if guilty is Suspect.RATE:
        return _high_rate(case, found)
    advice = "No single suspect explains it."
    return case.diagnosis(
        "unknown", what or f"{result.detail[:1].upper()}{result.detail[1:]}.", advice
    )
