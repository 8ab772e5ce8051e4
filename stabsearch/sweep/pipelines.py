"""A whole sweep or check, stage by stage."""

from dataclasses import asdict
from typing import Any

from stabsearch.core.errors import StabsearchError
from stabsearch.core.settings import PARAM_PREFIX, Settings, describe
from stabsearch.core.summary import Conclusion, Fix
from stabsearch.core.trial import Outcome
from stabsearch.diagnosis.scan import scan_data
from stabsearch.diagnosis.triage import Diagnostician
from stabsearch.mapping.evidence import StabilityMap, Territory
from stabsearch.mapping.exclusions import DeadZone
from stabsearch.mapping.region import region_of
from stabsearch.sweep.baseline import first_look, judge_baseline, without_evidence
from stabsearch.sweep.fixes import find_fixes
from stabsearch.sweep.preflight import drop_ignored_axes, preflight
from stabsearch.sweep.recommend import expected_steps, recommend
from stabsearch.sweep.runner import OutOfTime, Runner
from stabsearch.sweep.script_preflight import preflight_script
from stabsearch.sweep.search import search

TRIALS_WHEN_DOOMED = 4


def run_sweep(runner: Runner, notes: list[str]) -> None:
    """Runs the stages, storing the conclusion as it grows so that a cut-off sweep keeps it."""
    journal, conclusion = runner.journal, Conclusion(notes=notes)
    try:
        territory = _prepare(runner)
        journal.set("conclusion", conclusion.model_dump())
        _decide(runner, territory, conclusion)
    except OutOfTime:
        if journal.get("plan") is None:
            journal.set("plan", runner.plan.to_dict())
        if conclusion.status == "inconclusive" and not (runner.plan.check and conclusion.baseline):
            conclusion.reason = "The time budget ran out. Run the same command again to carry on."
        else:
            conclusion.warnings.append("The time budget ran out before every stage had ended.")
        if runner.plan.baseline and not conclusion.baseline:
            conclusion.baseline = without_evidence(runner.plan.baseline, "The time budget ran out.")
    finally:
        journal.abandon_running()
        journal.set("seconds", journal.get("seconds", 0.0) + runner.seconds)
    journal.set("conclusion", conclusion.model_dump())


def _prepare(runner: Runner) -> Territory:
    journal, plan = runner.journal, runner.plan
    facts = preflight_script(runner) if plan.command else preflight(runner)
    before = journal.get("facts", {}).get("environment", {}).get("device")
    if journal.trials and before != facts.environment["device"]:
        raise StabsearchError(
            f"This folder holds trials from {before}, and these would run on "
            f"{facts.environment['device']}. Limits differ between devices: use another --out."
        )
    journal.set("facts", asdict(facts))
    runner.plan = plan = drop_ignored_axes(plan, facts)
    journal.set("plan", plan.to_dict())
    journal.declare_choices(plan.axes)
    return Territory(plan, facts)


def _decide(runner: Runner, territory: Territory, conclusion: Conclusion) -> None:
    scan = scan_data(runner, territory)
    conclusion.data_scan, conclusion.warnings = scan.coverage, scan.warnings
    diagnostician = Diagnostician(runner, territory, scan)
    try:
        if any(each.rules_out == {} for each in scan.diagnoses) and not runner.plan.check:
            # A trial that meets the fault gives the user something to replay.
            search(runner, territory, diagnostician, steps_after=0, most=TRIALS_WHEN_DOOMED)
        territory.condemn(scan.diagnoses)
        _map_and_recommend(runner, territory, diagnostician, conclusion)
        if runner.plan.baseline:
            _judge_and_fix(runner, territory, diagnostician, conclusion, runner.plan.baseline)
        diagnostician.explain_the_rest(conclusion.baseline)
    finally:
        conclusion.diagnoses = diagnostician.diagnoses
        _withdraw_what_is_doomed(runner, territory, conclusion)


def _map_and_recommend(
    runner: Runner, territory: Territory, diagnostician: Diagnostician, conclusion: Conclusion
) -> None:
    plan, baseline = runner.plan, runner.plan.baseline
    if plan.check and baseline and not StabilityMap(territory, []).zone_of(baseline.cell):
        first_look(runner, territory, baseline)
    search(runner, territory, diagnostician, steps_after=expected_steps(runner))
    stability = StabilityMap(territory, runner.trials)
    if not territory.condemned:
        _refuse_if_nothing_ran(stability)
    if plan.check:
        conclusion.reason = "A check judges one config. `stabsearch run` recommends one."
    elif not any(judged.outcome.survived for judged in stability.judgements.values()):
        conclusion.reason = _why_no_survivor(stability)
    elif stability.nothing_has_learned:
        conclusion.reason = "The budget ended before any run was seen to learn. Raise it."
    elif not plan.confirm_runs:
        conclusion.reason = "Confirmation is switched off, so this is the map alone."
    else:
        found = recommend(runner, territory, diagnostician)
        for name in found.model_fields_set:
            setattr(conclusion, name, getattr(found, name))


def _judge_and_fix(
    runner: Runner,
    territory: Territory,
    diagnostician: Diagnostician,
    conclusion: Conclusion,
    baseline: Settings,
) -> None:
    conclusion.baseline = verdict = judge_baseline(runner, territory, baseline)
    diagnostician.look_into_suspects()
    if verdict.verdict == "no_go" and runner.plan.confirm_runs:
        conclusion.baseline = find_fixes(runner, territory, baseline, verdict)
    if runner.plan.check and verdict.verdict == "go":
        conclusion.status, conclusion.reason = "recommended", ""
        conclusion.recommended, conclusion.confirmation = verdict.settings, verdict
        conclusion.margin, conclusion.horizon = verdict.margin, verdict.horizon


def _withdraw_what_is_doomed(runner: Runner, territory: Territory, conclusion: Conclusion) -> None:
    """A setting that passed in spite of a fault that no rate cures has only been lucky."""

    def doom(settings: Settings) -> DeadZone | None:
        return territory.doom_of(settings.cell)

    if conclusion.recommended and (zone := doom(Settings.from_dict(conclusion.recommended))):
        conclusion.status, conclusion.reason = (
            "inconclusive",
            f"One setting passed, but {zone.reason}.",
        )
        conclusion.recommended = conclusion.confirmation = conclusion.margin = (
            conclusion.horizon
        ) = None
    verdict, baseline = conclusion.baseline, runner.plan.baseline
    if verdict and baseline and (zone := doom(baseline)):
        verdict.fixes = [fix for fix in verdict.fixes if not doom(baseline.changed(_axes_of(fix)))]
        verdict.margin = verdict.horizon = None
        if verdict.verdict != "no_go":
            verdict.verdict, verdict.reason = "no_go", f"Its own runs missed it, but {zone.reason}."
    # A check looks at one cell, which says nothing of the others.
    everywhere = any(not zone.conditions for zone in territory.condemned)
    hopeless = not runner.plan.check and _all_hopeless(StabilityMap(territory, runner.trials))
    if (everywhere or hopeless) and not conclusion.recommended:
        conclusion.status = "no_stable_setting"
        for diagnosis in conclusion.diagnoses:
            diagnosis.fixable_by_settings &= diagnosis.cause != "bad_sample"
        conclusion.reason = (
            "The failure does not depend on the settings."
            if everywhere
            else "Every setting that could be run fails, down to the lowest rate allowed."
        )


def _axes_of(fix: Fix) -> dict[str, Any]:
    params = fix.change.get("params")
    return {PARAM_PREFIX + name: value for name, value in params.items()} if params else fix.change


def _all_hopeless(stability: StabilityMap) -> bool:
    """Failures at the floor were seen, and every other cell is known not to run."""
    region = region_of(stability)
    reached_floor = any(
        failed and trial.spec.settings.lr <= 4 * stability.floor
        for trial, failed in stability.failed.items()
    )
    return (
        reached_floor or any(zone.state == "no_rate_works" for zone in stability.zones)
    ) and all(
        entry.state == "no_rate_works" or stability.zone_of(cell) for cell, entry in region.items()
    )


def _refuse_if_nothing_ran(stability: StabilityMap) -> None:
    errors = [t for t, judged in stability.judgements.items() if judged.outcome is Outcome.ERROR]
    if errors and not any(judged.outcome.survived for judged in stability.judgements.values()):
        latest = min(errors, key=lambda trial: trial.spec.settings.lr)
        raise StabsearchError(
            f"No trial ran to its end. With {describe(latest.spec.settings.to_dict())}:\n"
            f"{latest.result.detail}"
        )


def _why_no_survivor(stability: StabilityMap) -> str:
    zones = [stability.zone_of(cell) for cell in stability.territory.reported]
    if all(zones) and zones[0]:
        return f"No cell could be tested: {zones[0].reason}."
    return "The budget ended before any trial survived. Raise it, and run the same command again."
