"""The planner's stages for a job that has broken: reproduce it, find what is to blame, cure it.

Every run starts from the checkpoint, in the job's own order of data, and differs from the run that
broke in one thing. So a cure that holds is also the contrast that shows the cause.
"""

import math
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import Any

from stabsearch.config.lengths import RESCUE_RUNS, SHORTEST_BREAK
from stabsearch.core.errors import OutOfBudget
from stabsearch.core.experiment import Experiment
from stabsearch.core.settings import Settings, flattened
from stabsearch.core.summary import BaselineVerdict, Conclusion
from stabsearch.core.trial import Kind, Trial, TrialResult
from stabsearch.diagnosis.case import TINY_RATE, Case, is_nonfinite
from stabsearch.diagnosis.causes.breaks import Break, explain_break, suspects
from stabsearch.diagnosis.causes.growth_faults import coming_break, forecast, growth_behind
from stabsearch.diagnosis.cures import CURES, pointed_to_by
from stabsearch.diagnosis.odd_batches import ODD_GRADIENT, odd_stretches
from stabsearch.diagnosis.symptoms import Symptoms
from stabsearch.judging.relapse import WINDOW, Relapse, bar_over
from stabsearch.judging.tally import tally
from stabsearch.mapping.late_breaks import forecast_of_run
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.cure_trials import CureTrials, rescue_spec
from stabsearch.sweep.unjudged import why_we_cannot_tell

# A break is given this many steps to show that it lasts.
GRACE_STEPS = 2 * WINDOW
# The control runs to this many times the steps to the break. If the odd data has not ended by
# then, it is run again this many times as long.
CONTROL_REACH, LONGER_CONTROL = 1.2, 2
# Cures are sought until this many hold.
ENOUGH_CURES = 3
_NOT_REPRODUCED = (
    "The break did not come again in {steps:,} steps, in which the loss went from {first:.3g} to "
    "{last:.3g}. If the job's healthy loss was lower, it broke before: use an earlier checkpoint. "
    "If it broke later, raise --within. Otherwise look for a faulty device, a nondeterministic "
    "kernel, or a loader or random state that the checkpoint does not restore, and go on as it "
    "is, under the guard."
)


def rescue(sweep: Sweep, conclusion: Conclusion) -> None:
    plan = sweep.plan
    baseline = sweep.plan.baseline
    assert baseline and plan.within
    sweep.meter.begin("Reproducing the break", plan.within)
    bar = _bar_at_the_checkpoint(sweep, baseline)
    steps = plan.within + GRACE_STEPS
    (trial,) = sweep.runner.run([rescue_spec(sweep, baseline, Kind.BASELINE, steps, bar)])
    conclusion.baseline = _verdict(sweep, trial)
    try:
        if sweep.evidence.judgements[trial].failed:
            _cure(sweep, trial, conclusion)
        elif (coming := forecast_of_run(sweep.evidence.space, trial)) and coming.step:
            conclusion.diagnoses = [coming_break(coming, plan.job_steps)]
            conclusion.baseline.verdict = "no_go"
            conclusion.baseline.reason = (
                f"It did not break in {trial.result.steps:,} steps, but is forecast to. "
                f"{forecast(coming)} Raise --within past that step, for cures to be tried."
            )
    finally:
        conclusion.reason = conclusion.baseline.reason
        conclusion.diagnoses += sweep.triage.diagnoses
        conclusion.warnings += sweep.triage.warnings


def _cure(sweep: Sweep, trial: Trial, conclusion: Conclusion) -> None:
    verdict = conclusion.baseline
    assert verdict
    verdict.failed_steps = [_onset(sweep, trial)]
    if trial.result.phase == "init":
        sweep.triage.diagnose(trial, sweep.evidence)
        return
    found = _look_at_the_data(sweep, trial)
    if found.data_changes and not found.rate_rose:
        found = _past_the_change(sweep, found)
        verdict = conclusion.baseline = _verdict(sweep, found.trial)
    case = Case(sweep.probe, sweep.evidence, found.trial)
    if verdict.verdict != "no_go" and found.ends_well(found.trial):
        verdict.reason = "The loss rises because the data changes, and training goes on."
    else:
        if verdict.verdict != "no_go":
            verdict.verdict = "no_go"
            verdict.reason = "Its loss rises, and does not come back."
        verdict.failed_steps = [found.symptoms.step]
        with sweep.budget.keeping(_beyond_the_default(sweep, found)):
            _seek_cures(sweep, case, found).fill_in(verdict)
    conclusion.diagnoses = [explain_break(case, found)]


def _seek_cures(sweep: Sweep, case: Case, found: Break) -> CureTrials:
    trials = CureTrials(sweep, found)
    with suppress(OutOfBudget):
        for suspect, cures in suspects(found):
            sweep.meter.begin(f"Testing {suspect.value}", trials.length)
            for cure in cures:
                if not trials.has_cured(cures):
                    trials.try_cure(cure)
            if trials.has_cured(cures):
                break
            _trace(sweep, found)
    _note_contrasts(found, trials)
    with suppress(OutOfBudget):
        if found.may_be_put_off or found.was_put_off:
            _trace(sweep, found)
        if not found.fails_untrained:
            cause = explain_break(case, found).cause
            trials.try_all(pointed_to_by([cause]), until=ENOUGH_CURES)
            trials.try_all(CURES, until=1)
    trials.confirm_the_best()
    _note_contrasts(found, trials)
    return trials


def _note_contrasts(found: Break, trials: CureTrials) -> None:
    tested = ((suspect, trials.has_cured(cures)) for suspect, cures in suspects(found))
    found.contrasts = {suspect: held for suspect, held in tested if held is not None}
    found.was_put_off = trials.only_put_it_off


def _trace(sweep: Sweep, found: Break) -> None:
    """Follow a NaN to its operation, where nothing else has said where it arises."""
    trial = found.trial
    if found.replay or found.growth or not is_nonfinite(trial.result):
        return
    experiment = Experiment(trace_step=trial.result.steps)
    spec = rescue_spec(sweep, trial.spec.settings, Kind.DIAGNOSIS, trial.result.steps, None)
    (found.replay,) = sweep.probe([replace(spec, experiment=experiment)])


def _beyond_the_default(sweep: Sweep, found: Break) -> float:
    """The default budget was priced from `within`, and the break may have come sooner."""
    if sweep.plan.budget_share or found.bar is None:  # a change of data has cost a second look
        return 0.0
    trial = found.trial
    onset = found.symptoms.step
    steps = RESCUE_RUNS * max(onset, SHORTEST_BREAK)
    spent_waiting = max(0, trial.result.steps - 2 * max(onset, SHORTEST_BREAK))
    cost = (steps + spent_waiting) * sweep.budget.prices.of_step(trial.cell)
    return max(0.0, sweep.budget.total() - cost)


def _control(sweep: Sweep, settings: Settings, steps: int) -> TrialResult:
    """The checkpoint's weights on the job's batches: whatever changes there is the data's doing."""
    cures = {"max_lr": TINY_RATE, "reset_optimizer": 1, "skip_spikes": ODD_GRADIENT}
    change: dict[str, Any] = flattened({"cures": cures})
    if settings.cell.precision == "fp16-mixed" and sweep.facts.can_test("bf16-mixed"):
        change |= {"precision": "bf16-mixed"}
    spec = rescue_spec(sweep, settings.changed(change), Kind.DIAGNOSIS, steps, None)
    return sweep.probe([spec])[0]


def _bar_at_the_checkpoint(sweep: Sweep, settings: Settings) -> float:
    """A run that breaks at once has no healthy losses of its own."""
    losses = _control(sweep, settings, WINDOW).losses
    return bar_over(losses) if len(losses) >= WINDOW // 2 else math.inf


def _onset(sweep: Sweep, trial: Trial) -> int:
    """The step at which the loss left its healthy level, or else at which the run failed."""
    relapse = Relapse(trial.spec.loss_bar or math.inf)
    for step, loss in trial.result.points("loss"):
        if (
            loss is not None
            and trial.spec.loss_bar is not None
            and not sweep.evidence.loss_says_nothing
        ):
            relapse.see_step(step, loss)
    return relapse.onset or sweep.evidence.judgements[trial].failed_step or trial.result.steps


def _look_at_the_data(sweep: Sweep, trial: Trial) -> Break:
    onset = _onset(sweep, trial)
    settings = trial.spec.settings
    result = trial.result
    job_steps = sweep.plan.job_steps
    steps = min(job_steps, max(math.ceil(CONTROL_REACH * onset), onset + GRACE_STEPS))
    sweep.meter.begin("Looking at the data", steps)
    control = _control(sweep, settings, steps)
    odd = odd_stretches(control, steps, onset)
    if _goes_on(odd, control, steps, job_steps):
        steps = min(job_steps, LONGER_CONTROL * steps)
        control = _control(sweep, settings, steps)
        odd = odd_stretches(control, steps, onset)
    growth = growth_behind(trial, onset)
    first_odd = min([onset, *(stretch.start for stretch in odd)])
    symptoms = Symptoms(
        space=sweep.evidence.space,
        settings=settings,
        run=result,
        step=onset,
        healthy_norms=_norms_before(result, first_odd) or _norms_before(control, first_odd),
        odd_steps=odd,
        module=result.trend_layers.get("fp16_value") if growth else None,
        carries_state=result.state_mismatch is not None,
    )
    data_changes = _goes_on(odd, control, steps, job_steps)
    return Break(
        trial=trial,
        symptoms=symptoms,
        control=control,
        growth=growth,
        bar=None if data_changes else trial.spec.loss_bar,
        data_changes=data_changes,
    )


def _norms_before(result: TrialResult, last_step: int) -> list[float]:
    norms = [norm for step, norm in result.points("grad_norm") if norm and step < last_step]
    return norms if len(norms) >= WINDOW // 2 else []


def _goes_on(odd: list[range], control: TrialResult, steps: int, job_steps: int) -> bool:
    """Whether the odd data had not ended when a sound control of that many steps did."""
    if not odd or control.failed or steps >= job_steps:
        return False
    return len(odd[-1]) >= WINDOW // 2 and odd[-1].stop > steps - WINDOW // 4


def _past_the_change(sweep: Sweep, found: Break) -> Break:
    """Harder data raises any model's loss. So the job is run on, and may yet meet its break."""
    plan = sweep.plan
    settings = found.trial.spec.settings
    assert plan.within
    steps = max(plan.within + GRACE_STEPS, found.control.steps)
    (trial,) = sweep.runner.run([rescue_spec(sweep, settings, Kind.BASELINE, steps, None)])
    if trial.result.failed and trial.result.steps > found.trial.result.steps:
        return _look_at_the_data(sweep, trial)
    return replace(found, trial=trial)


def _verdict(sweep: Sweep, trial: Trial) -> BaselineVerdict:
    judged = sweep.evidence.judgements[trial]
    if not judged.is_evidence:
        reason = f"It could not be run ({judged.outcome}: {trial.result.headline})."
    elif judged.failed:
        reason = f"It broke again: {judged.detail.rpartition(chr(10))[2].rstrip('.')}."
    elif judged.run is None:
        reason = why_we_cannot_tell(sweep.evidence, [trial]) or judged.detail
    else:
        losses = trial.result.losses
        first, last = median(losses[:WINDOW]), median(losses[-WINDOW:])
        reason = _NOT_REPRODUCED.format(steps=trial.result.steps, first=first, last=last)
    return BaselineVerdict(
        **dict(tally([trial], sweep.evidence.judgements)),
        settings=trial.spec.settings.to_dict(),
        verdict="no_go" if judged.failed else "marginal",
        reason=reason,
    )
