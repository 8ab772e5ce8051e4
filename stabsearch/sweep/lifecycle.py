"""What surrounds either pipeline: the preflight before it, and storing however it ends."""

from functools import partial

from stabsearch.config.plan import Plan
from stabsearch.core.errors import StabsearchError
from stabsearch.core.summary import Conclusion
from stabsearch.store.journal import Journal
from stabsearch.sweep.baseline import without_evidence
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.pipelines import check_config, run_sweep
from stabsearch.sweep.pool import OutOfTime, Pool, probe
from stabsearch.sweep.preflight import drop_ignored_axes, preflight
from stabsearch.sweep.script_preflight import preflight_script


def run_pipeline(plan: Plan, pool: Pool, journal: Journal, notes: list[str]) -> None:
    conclusion, pipeline = Conclusion(notes=notes), check_config if plan.check else run_sweep
    try:
        plan = _prepare(plan, pool, journal)
        journal.conclusion = conclusion
        # Later stages' runs join the evidence only as they are asked for. A repeated command
        # then decides as it did before, and finds its runs stored.
        searched = [trial for trial in journal.trials if trial.spec.kind.is_search]
        pipeline(Sweep(pool, journal, searched), conclusion)
    except OutOfTime:
        journal.plan = journal.plan or plan
        if conclusion.status == "inconclusive" and not (plan.check and conclusion.baseline):
            conclusion.reason = "The time budget ran out. Run the same command again to carry on."
        else:
            conclusion.warnings.append("The time budget ran out before every stage had ended.")
        if plan.baseline and not conclusion.baseline:
            conclusion.baseline = without_evidence(plan.baseline, "The time budget ran out.")
    finally:
        journal.abandon_running()
        journal.seconds += pool.meter.seconds
    journal.conclusion = conclusion


def _prepare(plan: Plan, pool: Pool, journal: Journal) -> Plan:
    pool.meter.begin("Checking the command" if plan.command else "Checking the factory")
    facts = (preflight_script if plan.command else preflight)(plan, partial(probe, pool, journal))
    before, now = journal.facts.environment.get("device"), facts.environment["device"]
    if journal.trials and before != now:
        raise StabsearchError(
            f"This folder holds trials from {before}, and these would run on {now}. Limits differ "
            "between devices: use another --out."
        )
    plan = drop_ignored_axes(plan, facts)
    journal.facts, journal.plan = facts, plan
    journal.declare_choices(plan.axes)
    return plan
