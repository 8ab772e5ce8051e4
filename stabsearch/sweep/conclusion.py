"""Hold a sweep's conclusion against all that it found."""

import math
from typing import Any

from stabsearch.config.plan import Plan
from stabsearch.core.settings import PRECISIONS, Cell, Settings, format_rate
from stabsearch.core.summary import Conclusion, Horizon
from stabsearch.core.trial import Kind, Outcome, Trial
from stabsearch.diagnosis.causes.growth_faults import coming_break, forecast
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.forecast import forecast_of
from stabsearch.mapping.job_limits import margin_of
from stabsearch.mapping.late_breaks import late_break
from stabsearch.mapping.outlook import Outlook
from stabsearch.mapping.policy import SEARCH
from stabsearch.mapping.region import region_of
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.policy import PLANNING
from stabsearch.sweep.price import say_budget_is_too_small
from stabsearch.sweep.target import why_target_cannot_run
from stabsearch.sweep.verdict import (
    LOST_ITS_MARGIN,
    TOO_CLOSE,
    as_shortfall,
    failures_of,
    keeps_margin,
)


def _every_cell_fails(evidence: Evidence) -> bool:
    """Failures at the lowest learning rate were seen, and every other cell is known not to run."""
    lowest = SEARCH.floor_slack * evidence.floor
    seen = any(failed and t.lr <= lowest for t, failed in evidence.labels.items())
    return (seen or any(each.state == "no_rate_works" for each in evidence.exclusions)) and all(
        entry.state == "no_rate_works" or evidence.exclusion_of(cell)
        for cell, entry in region_of(evidence).items()
    )


def conclude(sweep: Sweep, conclusion: Conclusion) -> None:
    # A check looked at one cell alone.
    nothing_works = not sweep.plan.check and _every_cell_fails(sweep.evidence)
    sweep.add_stored_trials()
    conclusion.diagnoses = sweep.triage.diagnoses
    conclusion.warnings = sweep.triage.warnings
    if sweep.plan.check:
        _accept_if_go(sweep.plan, conclusion)
    _apply_diagnoses(sweep, conclusion, nothing_works=nothing_works)
    _own_up_to_undiagnosed(sweep, conclusion)
    _withdraw_unsafe(sweep.evidence, conclusion)
    _restate_limits(sweep.evidence, conclusion)
    _forecast(sweep, conclusion)
    _name_growth(sweep, conclusion)


def _name_growth(sweep: Sweep, conclusion: Conclusion) -> None:
    """What will break the user's config, or else holds the recommended rate down."""
    evidence = sweep.evidence
    plan = sweep.plan
    own = [plan.baseline] if plan.baseline else []
    chosen = [Settings.from_dict(conclusion.recommended)] if conclusion.recommended else []
    higher = sorted(
        {t.spec.settings for t in evidence.survivors for each in chosen if t.cell == each.cell},
        key=lambda settings: settings.lr,
    )
    for settings in [*own, *higher]:
        coming = late_break(evidence, settings)
        if coming and coming.step and not evidence.diagnosed_in(settings.cell):
            found = coming_break(coming, plan.steps_of_job(settings.cell))
            others = [each for each in conclusion.diagnoses if each.cause != found.cause]
            is_own = settings in own and not failures_of(evidence, settings)
            if is_own or len(others) == len(conclusion.diagnoses):
                conclusion.diagnoses = [found, *others] if is_own else [*others, found]
            break
    for settings in conclusion.offered[:1]:
        coming = late_break(evidence, settings)
        if coming and coming.is_possible and not coming.step:
            conclusion.warnings.append(
                f"At lr {format_rate(settings.lr)} a late break is unlikely, but not ruled out. "
                f"At the worst likely pace: {forecast(coming)}"
            )


def _withdraw_unsafe(evidence: Evidence, conclusion: Conclusion) -> None:
    """Runs that came after a setting had passed may have lowered its limit."""
    verdict = conclusion.baseline
    recommended = conclusion.recommended
    if recommended and not keeps_margin(evidence, Settings.from_dict(recommended)):
        conclusion.withdraw(LOST_ITS_MARGIN)
    if not verdict:
        return
    if verdict.verdict == "go" and not keeps_margin(evidence, Settings.from_dict(verdict.settings)):
        verdict.verdict = "marginal"
        verdict.reason = TOO_CLOSE
    for fix in list(verdict.fixes):
        if not keeps_margin(evidence, verdict.with_fix(fix)):
            fix.shortfall = as_shortfall(TOO_CLOSE)
            verdict.fixes.remove(fix)
            verdict.partial_fixes.append(fix)


def _accept_if_go(plan: Plan, conclusion: Conclusion) -> None:
    if not (verdict := conclusion.baseline):
        return
    conclusion.reason = "A check judges one config. `stabsearch run` recommends one."
    lacks_runs = verdict.runs + verdict.lost + verdict.repeats < plan.required_runs
    if verdict.verdict == "go":
        conclusion.recommend(verdict.settings, verdict, verdict.margin, verdict.horizon)
    elif verdict.verdict == "marginal" and lacks_runs and plan.budget_share:
        say_budget_is_too_small(conclusion, plan)


def _forecast(sweep: Sweep, conclusion: Conclusion) -> None:
    """For the recommendation, or for the config that is checked; else for the cell being tried."""
    plan = sweep.plan
    evidence = sweep.evidence
    if conclusion.recommended:
        settings = Settings.from_dict(conclusion.recommended)
        cell = settings.cell
        lr = settings.lr
    elif plan.check and plan.baseline:
        cell = plan.baseline.cell
        lr = plan.baseline.lr
    elif conclusion.forecast:
        cell = Cell.from_dict(conclusion.forecast.cell)
        lr = None
    else:
        cell = plan.job_cell(sweep.budget.job or plan.mapped_cells[0])
        lr = None
    has_answer = plan.confirm_runs or plan.scale or plan.check
    is_open = not evidence.exclusion_of(cell) and conclusion.status != "no_stable_setting"
    if not (has_answer and is_open and (evidence.survivors or not plan.check)):
        conclusion.forecast = None
        conclusion.choices = []
        return
    outlook = Outlook(evidence, cell)
    is_unconfirmed = why_target_cannot_run(sweep, cell) if plan.check else not lr
    guess = _best_guess(outlook) if is_unconfirmed else None
    conclusion.forecast = forecast_of(outlook, lr or guess, conclusion.horizons.get(cell))
    conclusion.forecast.lr_unconfirmed = guess


def _best_guess(outlook: Outlook) -> float | None:
    """The pick, below any whose confirmation showed that it is too high."""
    too_high = [
        trial.lr
        for trial, judged in outlook.evidence.judgements.items()
        if trial.cell == outlook.cell and trial.spec.kind is Kind.CONFIRM
        if judged.failed or judged.outdone_by
    ]
    return outlook.pick(high=min(too_high, default=math.inf) / PLANNING.back_off)


def _own_up_to_undiagnosed(sweep: Sweep, conclusion: Conclusion) -> None:
    """The sign of a fault that the budget could not pay to look into stands in the way of a go."""
    evidence = sweep.evidence
    verdict = conclusion.baseline
    unpaid = [t for t in sweep.triage.undiagnosed if not evidence.diagnosed_in(t.cell)]
    launched = [
        each["lr"] for each in (conclusion.recommended, verdict and verdict.settings) if each
    ]
    odd = [t for t in unpaid if not _is_expected(t, evidence, min(launched, default=math.inf))]

    def doubt_of(fields: dict[str, Any]) -> str | None:
        cell = Settings.from_dict(fields).cell
        job_cell = sweep.plan.job_cell
        alike = (
            t for t in odd if job_cell(t.cell).params == cell.params and _is_as_safe(t.cell, cell)
        )
        return next(map(_unexplained, alike), None)

    if verdict and verdict.verdict == "go" and (doubt := doubt_of(verdict.settings)):
        verdict.verdict = "marginal"
        verdict.reason = doubt
    if conclusion.recommended and (doubt := doubt_of(conclusion.recommended)):
        conclusion.withdraw(doubt)
    elif conclusion.needed_share and not verdict:
        return  # nothing is offered, and the reason already asks for a larger budget
    elif odd or not (conclusion.recommended or conclusion.diagnoses):
        conclusion.warnings += map(_unexplained, (odd or unpaid)[:1])


def _is_expected(trial: Trial, evidence: Evidence, lr: float) -> bool:
    """A run near the limit may well fail, and a long one far above `lr` may well collapse."""
    judged = evidence.judgements[trial]
    gradual = judged.outcome is Outcome.COLLAPSED and trial not in evidence.out_of_order
    if gradual and trial.lr >= SEARCH.floor_slack * lr:
        return True
    if not (judged.failed and evidence.is_modelled(trial.cell)):
        return judged.failed
    return math.log2(trial.lr) >= evidence.limit(trial.cell)[0] - SEARCH.stride


def _is_as_safe(cell: Cell, other: Cell) -> bool:
    return PRECISIONS.index(cell.precision) <= PRECISIONS.index(other.precision)


def _unexplained(trial: Trial) -> str:
    return (
        f"Trial {trial.number} may show a fault, but its replay was cut off or the budget ended "
        "first. Raise budget.share, or give its number to `stabsearch diagnose` as --trial."
    )


def _restate_limits(evidence: Evidence, conclusion: Conclusion) -> None:
    """State each cell's limits from all the trials, so that a report has one figure for each."""
    verdict = conclusion.baseline

    def horizon_of(settings: Settings) -> Horizon:
        rates = [each.lr for each in conclusion.offered if each.cell == settings.cell]
        horizon = Outlook(evidence, settings.cell).horizon(*rates)
        if not evidence.shows_learning:
            horizon.lr_safe_job = None
        return horizon

    for part, fields in [
        (conclusion, conclusion.recommended),
        (verdict, verdict and verdict.settings),
    ]:
        if part and fields and part.horizon:
            settings = Settings.from_dict(fields)
            part.horizon = horizon_of(settings)
            part.margin = margin_of(part.horizon, settings.lr)
    if verdict:
        for fix in verdict.fixes:
            settings = verdict.with_fix(fix)
            fix.horizon = horizon_of(settings)
            fix.modelled_risk = Outlook(evidence, settings.cell).risk(settings.lr)


def _apply_diagnoses(sweep: Sweep, conclusion: Conclusion, *, nothing_works: bool) -> None:
    """A setting that passed in spite of a fault that no learning rate cures has only been lucky."""
    fault_in = sweep.evidence.diagnosed_in
    recommended = conclusion.recommended
    if recommended and (fault := fault_in(Settings.from_dict(recommended).cell)):
        conclusion.withdraw(f"One setting passed, but {fault.reason}.")
    verdict = conclusion.baseline
    baseline = sweep.plan.baseline
    if verdict and baseline and (fault := fault_in(baseline.cell)):
        for fixes in (verdict.fixes, verdict.partial_fixes):
            fixes[:] = [f for f in fixes if not fault_in(verdict.with_fix(f).cell)]
        verdict.margin = verdict.horizon = verdict.better = None
        if verdict.verdict != "no_go":
            verdict.verdict = "no_go"
            verdict.reason = f"Its own runs missed it, but {fault.reason}."
    everywhere = any(not each.levels for each in sweep.evidence.diagnosed)
    if (everywhere or nothing_works) and not conclusion.recommended:
        conclusion.status = "no_stable_setting"
        conclusion.needed_share = None
        for diagnosis in conclusion.diagnoses:
            diagnosis.fixable_by_settings &= diagnosis.cause != "bad_sample"
        conclusion.reason = (
            "The failure does not depend on the settings."
            if everywhere
            else "Every setting that could be run fails, down to the lowest learning rate allowed."
        )
