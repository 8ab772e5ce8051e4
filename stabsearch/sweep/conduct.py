"""A whole sweep or check, stage by stage."""

from dataclasses import asdict

from stabsearch.core.errors import StabsearchError
from stabsearch.core.settings import describe
from stabsearch.core.summary import Conclusion
from stabsearch.core.trial import Outcome
from stabsearch.sweep.baseline import first_look, judge_baseline, without_evidence
from stabsearch.sweep.fixes import find_fixes
from stabsearch.sweep.preflight import fitted, preflight
from stabsearch.sweep.recommend import expected_steps, recommend
from stabsearch.sweep.region import region_of
from stabsearch.sweep.runner import OutOfTime, Runner
from stabsearch.sweep.search import search
from stabsearch.sweep.stability_map import StabilityMap, Territory


def conduct(runner: Runner, notes: list[str]) -> None:
    """Runs the stages, storing the conclusion as it grows so that a cut-off sweep keeps it."""
    journal, conclusion = runner.journal, Conclusion(notes=notes)
    try:
        territory = _prepare(runner)
        journal.set("conclusion", conclusion.model_dump())
        _decide(runner, territory, conclusion)
    except OutOfTime:
        if journal.get("plan") is None:
            journal.set("plan", runner.plan.to_dict())
        if conclusion.status == "inconclusive":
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
    facts = preflight(runner)
    before = journal.get("facts", {}).get("environment", {}).get("device")
    if journal.trials and before != facts.environment["device"]:
        raise StabsearchError(
            f"This folder holds trials from {before}, and these would run on "
            f"{facts.environment['device']}. Limits differ between devices: use another --out."
        )
    journal.set("facts", asdict(facts))
    runner.plan = plan = fitted(plan, facts)
    journal.set("plan", plan.to_dict())
    journal.declare_choices(plan.axes)
    return Territory(plan, facts)


def _decide(runner: Runner, territory: Territory, conclusion: Conclusion) -> None:
    plan, baseline = runner.plan, runner.plan.baseline
    if (
        plan.check
        and baseline
        and not (baseline.cell.precision == "tf32" and territory.facts.on_cpu)
    ):
        first_look(runner, territory, baseline)
    search(runner, territory, expected_steps(runner))
    stability = StabilityMap(territory, runner.trials)
    _refuse_if_nothing_ran(stability)
    states = {entry.state for entry in region_of(stability).values()}
    if states <= {"no_rate_works", "untested", "oom", "error"} and _all_hopeless(stability):
        conclusion.status = "no_stable_setting"
        conclusion.reason = "Every setting that could be run fails, down to the lowest rate."
    elif plan.check:
        conclusion.reason = "A check judges one config. `stabsearch run` recommends one."
    elif not any(judged.outcome.survived for judged in stability.judgements.values()):
        conclusion.reason = _why_no_survivor(stability)
    elif not plan.confirm_runs:
        conclusion.reason = "Confirmation is switched off, so this is the map alone."
    else:
        found = recommend(runner, territory)
        for name in found.model_fields_set:
            setattr(conclusion, name, getattr(found, name))
    if baseline:
        conclusion.baseline = verdict = judge_baseline(runner, territory, baseline)
        if verdict.verdict == "no_go" and plan.confirm_runs:
            conclusion.baseline = find_fixes(runner, territory, baseline, verdict)
        if plan.check and verdict.verdict == "go":
            conclusion.status, conclusion.reason = "recommended", ""
            conclusion.recommended, conclusion.confirmation = verdict.settings, verdict
            conclusion.margin, conclusion.horizon = verdict.margin, verdict.horizon
        elif plan.check and conclusion.baseline.fixes:
            conclusion.status = "inconclusive"
            conclusion.reason = "A check judges one config. `stabsearch run` recommends one."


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
