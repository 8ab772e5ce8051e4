"""The planner's stages for a job that has broken: reproduce it, find what is to blame, cure it.

Every run starts from the checkpoint, in the job's own order of data, and differs from the run that
broke in one thing. So a cure that holds is also the contrast that shows the cause.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stabsearch.config.lengths import RESCUE_RUNS, SHORTEST_BREAK
from stabsearch.core.errors import OutOfBudget
from stabsearch.core.experiment import Experiment
from stabsearch.core.settings import Settings, flattened
from stabsearch.core.summary import Conclusion
from stabsearch.core.trial import Kind, Trial, TrialResult
from stabsearch.diagnosis.breaks import Break
from stabsearch.diagnosis.case import TINY_RATE, Case, is_nonfinite
from stabsearch.diagnosis.causes.breaks import explain_break
from stabsearch.diagnosis.causes.growth_faults import coming_break, growth_behind
from stabsearch.diagnosis.cures import CURES, pointed_to_by
from stabsearch.diagnosis.odd_batches import ODD_GRADIENT, odd_stretches
from stabsearch.diagnosis.symptoms import Symptoms
from stabsearch.judging.relapse import WINDOW, Relapse, bar_over
from stabsearch.mapping.late_breaks import forecast_of_run
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.cure_trials import CureTrials, rescue_spec
from stabsearch.sweep.rescue_verdict import (
    cut_off_cures,
    verdict_on_changed_data,
    verdict_on_forecast,
    verdict_on_run,
)

# A break is given this many steps to show that it lasts.
GRACE_STEPS = 2 * WINDOW
# The control runs to this many times the steps to the break. If the odd data has not ended by
# then, it is run again this many times as long.
CONTROL_REACH, LONGER_CONTROL = 1.2, 2
# Cures are sought until this many hold.
ENOUGH_CURES = 3


def rescue(sweep: Sweep, conclusion: Conclusion) -> None:
    """Fill in the conclusion as each stage ends, so that it stands if the budget ends first."""
    plan = sweep.plan
    assert plan.baseline and plan.within
    sweep.meter.begin("Reproducing the break", plan.within)
    bar = _bar_at_the_checkpoint(sweep, plan.baseline)
    trial = _run_unchanged(sweep, plan.within + GRACE_STEPS, bar)
    conclusion.baseline = verdict_on_run(sweep.evidence, trial)
    try:
        if sweep.evidence.judgements[trial].failed:
            _explain_and_cure(sweep, trial, conclusion)
        elif (coming := forecast_of_run(sweep.evidence.space, trial)) and coming.step:
            conclusion.baseline = verdict_on_forecast(sweep.evidence, coming)
            conclusion.diagnoses = [coming_break(coming, plan.job_steps)]
    finally:
        conclusion.reason = conclusion.baseline.reason
        conclusion.diagnoses += sweep.triage.diagnoses
        conclusion.warnings += sweep.triage.warnings + cut_off_cures(sweep.evidence)


def _explain_and_cure(sweep: Sweep, trial: Trial, conclusion: Conclusion) -> None:
    assert conclusion.baseline
    conclusion.baseline.failed_steps = [_onset(sweep, trial)]
    if trial.result.phase == "init":
        sweep.triage.diagnose(trial, sweep.evidence)
        return
    found = _look_at_the_data(sweep, trial)
    if found.data_changes and not found.symptoms.rate_rose:
        found = _past_the_change(sweep, found)
        conclusion.baseline = verdict_on_changed_data(sweep.evidence, found)
    case = Case(sweep.probe, sweep.evidence, found.trial)
    if conclusion.baseline.verdict == "no_go":
        conclusion.baseline.failed_steps = [found.symptoms.step]
        with sweep.budget.keeping(_unneeded_budget(sweep, found)):
            _seek_cures(sweep, case, found).fill_in(conclusion.baseline)
    conclusion.diagnoses = [explain_break(case, found)]


def _seek_cures(sweep: Sweep, case: Case, found: Break) -> CureTrials:
    """Change one suspect at a time until a run holds, then try what the cause points to."""
    trials = CureTrials(sweep, found)
    with suppress(OutOfBudget):
        for suspect, cures in found.suspects.items():
            sweep.meter.begin(f"Testing {suspect.value}", trials.length)
            for cure in cures:
                trials.try_cure(cure)
                if found.contrasts.get(suspect):
                    break
            if found.contrasts.get(suspect):
                break
            _trace(sweep, found)
    with suppress(OutOfBudget):
        if found.may_be_put_off:
            _trace(sweep, found)
        if not found.fails_untrained:
            cause = explain_break(case, found).cause
            trials.try_all(pointed_to_by([cause]), until=ENOUGH_CURES)
            trials.try_all(CURES, until=1)
    trials.confirm_the_best()
    return trials


def _run_unchanged(sweep: Sweep, steps: int, bar: float | None) -> Trial:
    assert sweep.plan.baseline
    spec = rescue_spec(sweep, sweep.plan.baseline, Kind.BASELINE, steps, bar)
    return sweep.runner.run([spec])[0]


def _trace(sweep: Sweep, found: Break) -> None:
    """Follow a NaN to its operation, where nothing else has said where it arises."""
    trial = found.trial
    if found.replay or found.growth or not is_nonfinite(trial.result):
        return
    experiment = Experiment(trace_step=trial.result.steps)
    spec = rescue_spec(sweep, trial.spec.settings, Kind.DIAGNOSIS, trial.result.steps, None)
    (found.replay,) = sweep.probe([replace(spec, experiment=experiment)])


def _unneeded_budget(sweep: Sweep, found: Break) -> float:
    """The part of a default budget to leave unspent, where the break came before `within`."""
    if sweep.plan.budget_share or found.bar is None:  # a change of data has cost a second look
        return 0.0
    onset = max(found.symptoms.step, SHORTEST_BREAK)
    spent_waiting = max(0, found.trial.result.steps - 2 * onset)
    steps = RESCUE_RUNS * onset + spent_waiting
    cost = steps * sweep.budget.prices.of_step(found.trial.cell)
    return max(0.0, sweep.budget.total() - cost)


def _control(sweep: Sweep, settings: Settings, steps: int) -> TrialResult:
    """Hold the checkpoint's weights still on the job's batches, to see what the data does."""
    cures = {"max_lr": TINY_RATE, "reset_optimizer": 1, "skip_spikes": ODD_GRADIENT}
    change: dict[str, Any] = flattened({"cures": cures})
    if settings.cell.precision == "fp16-mixed" and sweep.facts.can_test("bf16-mixed"):
        change |= {"precision": "bf16-mixed"}
    spec = rescue_spec(sweep, settings.changed(change), Kind.DIAGNOSIS, steps, None)
    return sweep.probe([spec])[0]


def _bar_at_the_checkpoint(sweep: Sweep, settings: Settings) -> float:
    """The highest healthy loss, by the control: a run that breaks at once has none of its own."""
    losses = _control(sweep, settings, WINDOW).losses
    return bar_over(losses) if len(losses) >= WINDOW // 2 else math.inf


def _onset(sweep: Sweep, trial: Trial) -> int:
    """The step at which the loss left its healthy level, or else at which the run failed."""
    failed_step = sweep.evidence.judgements[trial].failed_step or trial.result.steps
    bar = trial.spec.loss_bar
    if bar is None or sweep.evidence.loss_says_nothing:
        return failed_step
    relapse = Relapse(bar or math.inf)
    for step, loss in trial.result.points("loss"):
        if loss is not None:
            relapse.see_step(step, loss)
    return relapse.onset or failed_step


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
    """Run the job on with no bar, since harder data raises any loss. It may yet meet its break."""
    assert sweep.plan.within
    steps = max(sweep.plan.within + GRACE_STEPS, found.control.steps)
    trial = _run_unchanged(sweep, steps, None)
    if trial.result.failed and trial.result.steps > found.trial.result.steps:
        return _look_at_the_data(sweep, trial)
    return replace(found, trial=trial)
