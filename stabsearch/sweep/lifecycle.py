"""What surrounds the planner: the preflight before it, and storing however it ends."""

import platform
from collections.abc import Callable
from dataclasses import replace

import stabsearch
from stabsearch.config.own_settings import PROVISIONAL
from stabsearch.config.plan import Plan
from stabsearch.config.target import Request
from stabsearch.core.errors import OutOfBudget
from stabsearch.core.price import Price
from stabsearch.core.summary import Conclusion
from stabsearch.core.trial import Kind, TrialResult
from stabsearch.store.definition import accept_change, with_fresh_seeds
from stabsearch.store.journal import Journal
from stabsearch.store.records import Answer
from stabsearch.sweep import pipeline
from stabsearch.sweep.answers import keep_answer, review_answers
from stabsearch.sweep.attached_preflight import preflight_attached, survey_spec, take_survey
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.pool import OutOfTime, Pool
from stabsearch.sweep.preflight import HasOwnSettings, adapt_plan, preflight
from stabsearch.sweep.price import price_of, say_budget_is_too_small
from stabsearch.sweep.probes import Probes
from stabsearch.sweep.recheck import changed_behaviour
from stabsearch.sweep.repairs import refuse_if_repaired
from stabsearch.sweep.script_preflight import preflight_script
from stabsearch.sweep.verdict import without_evidence


def price_sweep(plan: Plan, pool: Pool, journal: Journal, request: Request) -> Price:
    """Run the preflight, which settles the plan and stores it."""
    pool.meter.begin("Checking the command" if plan.command else "Checking the factory")
    if plan.is_attached:
        plan = _with_own_settings(plan, pool, journal, request)
    try:
        plan = _prepare(plan, pool, journal, request)
    except HasOwnSettings as found:
        declared = request.plan(check=plan.check, declared=found.declared)
        plan = _prepare(_replanned(declared, plan, pool, journal), pool, journal, request)
    return price_of(plan, journal.facts, pool.budget, pool.slots, pool.meter.seconds)


def run_pipeline(
    plan: Plan, pool: Pool, journal: Journal, request: Request, on_price: Callable[[Price], None]
) -> None:
    conclusion = Conclusion(notes=list(request.notes))
    began = False
    is_whole = True
    review_answers(journal)
    journal.settle_spending()
    pool.on_spending = journal.note_spending
    try:
        pool.device = journal.facts.environment.get("device", "") if journal.trials else ""
        pool.meter.begin("Checking that nothing has changed")
        if change := changed_behaviour(journal, pool.run_uncounted):
            accept_change(journal, change, is_allowed=request.config.allow_changed)
        plan = with_fresh_seeds(plan, journal)
        conclusion.notes += journal.allowed_changes
        on_price(price_sweep(plan, pool, journal, request))
        plan = journal.plan or plan
        pool.budget.open(plan)
        pool.budget.resume(journal.trials, journal.settled.cost)
        # Later stages' runs join the evidence only as they are asked for. A repeated command
        # then decides as it did before, and finds its runs stored.
        known = [
            t for t in journal.trials if t.spec.kind.is_search or t.number < journal.carried_over
        ]
        if not plan.budget_share:  # each question has a default budget of its own
            pool.budget.leave_out(t for t in known if t.number < journal.carried_over)
        sweep = Sweep(pool, journal, known)
        earlier = journal.conclusion.diagnoses
        sweep.triage.audit_space()
        refuse_if_repaired(sweep, journal.trials, earlier)
        if answer := _answer_to_repeat(sweep, journal):
            journal.conclusion = answer.conclusion
            journal.job_cell = answer.job_cell
            keep_answer(journal, is_whole=True)
            return
        journal.conclusion = conclusion
        began = True
        pipeline.answer(sweep, conclusion)
    except OutOfBudget:
        journal.plan = plan = journal.plan or plan
        _out_of_budget(conclusion, plan)
    except OutOfTime:
        is_whole = False
        journal.plan = journal.plan or plan
        _cut_short(conclusion, plan, "The time budget ran out")
        if plan.baseline and not conclusion.baseline:
            conclusion.baseline = without_evidence(plan.baseline, "The time budget ran out.")
    except KeyboardInterrupt:
        if began and (conclusion.recommended or conclusion.baseline or conclusion.diagnoses):
            _cut_short(conclusion, plan, "The sweep was interrupted")
            journal.conclusion = conclusion
            keep_answer(journal, is_whole=False)
        raise
    finally:
        journal.abandon_running()
        if pool.budget.job:
            journal.job_cell = pool.budget.job.to_dict()
        journal.note_spending(pool.spent)
        journal.settle_spending()
    journal.conclusion = conclusion
    keep_answer(journal, is_whole=is_whole)
    if is_whole:
        journal.decisions = {}


def _answer_to_repeat(sweep: Sweep, journal: Journal) -> Answer | None:
    """The folder's answer to this very question, unless a fault has come to light since."""
    answer = next((each for each in journal.answers if each.plan == sweep.plan), None)
    if not (answer and answer.is_whole):
        return None
    spent = sweep.budget.spent
    sweep.triage.scan()
    sweep.budget.spent = spent  # if the pipeline is run after all, it pays for the scan
    known = {each.cause for each in answer.conclusion.diagnoses}
    return answer if all(each.cause in known for each in sweep.triage.diagnoses) else None


def _out_of_budget(conclusion: Conclusion, plan: Plan) -> None:
    if conclusion.status != "inconclusive":
        conclusion.warnings.append("The budget ran out before every stage had ended.")
        return
    say_budget_is_too_small(conclusion, plan)
    if plan.baseline and not conclusion.baseline:
        conclusion.baseline = without_evidence(plan.baseline, conclusion.reason)


def _cut_short(conclusion: Conclusion, plan: Plan, why: str) -> None:
    """What has been confirmed stands."""
    if conclusion.status == "inconclusive" and not (plan.check and conclusion.baseline):
        conclusion.reason = f"{why}. Run the same command again to carry on."
    else:
        conclusion.warnings.append(f"{why} before every stage had ended.")


def _with_own_settings(plan: Plan, pool: Pool, journal: Journal, request: Request) -> Plan:
    """A sweep that carries on keeps those that it read, unless the script has changed since."""
    own = plan.own
    is_new = own is None or journal.changed_at == journal.next_trial
    if own is None or is_new:
        own = take_survey(plan, request, pool)
        plan = _replanned(request.plan(check=plan.check, own=own), plan, pool, journal)
    cost = pool.budget.charge(
        survey_spec(plan), TrialResult(steps=own.steps, parameters=own.parameters)
    )
    if is_new:
        journal.add_probe(Kind.PREFLIGHT, own.steps, cost)
    return plan


def _replanned(plan: Plan, provisional: Plan, pool: Pool, journal: Journal) -> Plan:
    pool.plan = plan = replace(plan, seed=provisional.seed)
    if journal.definition:
        journal.definition = replace(
            journal.definition,
            trial_steps=plan.trial_steps,
            job_steps=plan.job_steps,
            job_samples=plan.job_samples,
        )
    return plan


def _prepare(plan: Plan, pool: Pool, journal: Journal, request: Request) -> Plan:
    if plan.budget_share:
        pool.budget.open(plan)
    probe = Probes(pool, journal)
    of_script = preflight_attached if plan.is_attached else preflight_script
    with probe.kept_if_passed():
        if plan.command:
            facts = of_script(plan, probe)
        else:
            # A folder's earlier trials were run without them.
            is_open = plan.declared in (None, PROVISIONAL) and not journal.trials
            facts = preflight(plan, probe, asks_what_is_declared=is_open)
    if plan.declared == PROVISIONAL:
        request.plan(check=plan.check)  # which raises for what the config lacks
    pool.refuse_other_device(facts.environment["device"])
    plan = adapt_plan(plan, facts, pool.budget.prices)
    if journal.trials and (stored := journal.plan) and plan.share:
        plan = _continuing(plan, stored)
    if plan != journal.plan:
        journal.clear_conclusion()
        if plan.share and journal.trials:
            journal.carried_over = journal.next_trial
    versions = {"stabsearch": stabsearch.__version__, "python": platform.python_version()}
    journal.facts = replace(facts, environment=versions | facts.environment)
    journal.plan = plan
    journal.declare_choices(plan.axes)
    return plan


def _continuing(plan: Plan, stored: Plan) -> Plan:
    """Defaults follow the share, but a larger one must add to the trials that the folder holds."""
    if "trial_steps" not in plan.chosen:
        plan = replace(plan, trial_steps=stored.trial_steps)
    if "warmup_steps" not in [*plan.chosen, *stored.chosen] and not (plan.check or stored.check):
        plan = plan.with_axis("warmup_steps", stored.axes["warmup_steps"])
    return plan
