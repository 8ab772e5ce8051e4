"""What an extension of an ended sweep changes, and what that will add."""

from dataclasses import dataclass

from stabsearch.config.plan import Plan
from stabsearch.core.summary import Cost, Summary
from stabsearch.report.wording import percent
from stabsearch.service.form import of_the_job
from stabsearch.service.models import Overrides, Sweep
from stabsearch.service.workloads import EXTENDABLE, Vetting, Workload

BUDGETS = ("budget.share", "budget.trials", "budget.steps")


@dataclass(frozen=True)
class Addition:
    vetting: Vetting
    # Why a sweep that is done would run nothing new, by the key to raise.
    idle: dict[str, str]
    adds: str


def binding_budget(plan: Plan) -> str:
    """The one to raise."""
    values = plan.budget_share, plan.budget_trials, True
    return next(key for key, value in zip(BUDGETS, values, strict=True) if value)


def extended(
    workload: Workload, sweep: Sweep, summary: Summary | None, changes: Overrides
) -> Addition:
    before = workload.vet(sweep.set, sweep.kind).plan
    cost = (
        summary.cost
        if summary
        else Cost(trials=0, steps=0, search_trials=0, search_steps=0, seconds=0)
    )
    if before and changes.keys() & BUDGETS:  # or a cap that is spent would undo the new budget
        changes = dict.fromkeys(_spent_caps(before, cost)) | changes
    # Overrides apply in order, so the new ones go last.
    kept = {key: value for key, value in sweep.set.items() if key not in changes}
    vetting = workload.vet(kept | changes, sweep.kind)
    for key in changes.keys() - EXTENDABLE:
        vetting.problems[key] = (
            f"An extension may not set '{key}', only: {', '.join(EXTENDABLE)}. Submit a new sweep "
            "for that."
        )
    plan = vetting.plan
    if before and plan and cost.trials and bool(before.budget_share) != bool(plan.budget_share):
        vetting.problems["budget.share"] = (
            "budget.share cannot be added to a sweep or taken from it, since it changes what a "
            "trial is. Submit a new sweep for that."
        )
    if vetting.problems or not (before and plan):
        return Addition(vetting, {}, "")
    key, is_done = next(iter(changes), binding_budget(plan)), sweep.state == "done"
    if is_done and summary and any(each.rules_out == {} for each in summary.diagnoses):
        why = "It found a fault that no setting cures. Repair that, and submit a new sweep."
        return Addition(vetting, {key: why}, "It adds nothing.")
    if more := _more(before, plan, cost):
        confirms = ", and then confirms an answer" * bool(plan.confirm_runs)
        return Addition(vetting, {}, f"It adds {more}{confirms}.")
    if not is_done:
        return Addition(vetting, {}, f"It carries on from its {cost.trials} trials.")
    if changes.keys() - BUDGETS:
        fewer = f"It has already confirmed on {before.confirm_runs} runs. Give more than that."
        is_idle = changes.keys() == {"confirm.runs"} and plan.confirm_runs <= before.confirm_runs
        adds = f"It adds no trial to the search, and confirms on {plan.confirm_runs} runs in all."
        return Addition(vetting, {key: fewer} if is_idle else {}, adds)
    key = binding_budget(plan)
    spent = {
        "budget.share": f"The budget is already {percent(before.budget_share or 0)} of the job",
        "budget.trials": f"The search has already run {cost.search_trials:,} trials",
        "budget.steps": f"The search has already run {cost.search_steps:,} steps",
    }
    if plan.check and not plan.budget_share:
        return Addition(vetting, {key: "A check's search ends by itself. Raise confirm.runs."}, "")
    return Addition(vetting, {key: f"{spent[key]}. Give more than that."}, "It adds nothing.")


def _spent_caps(plan: Plan, cost: Cost) -> list[str]:
    is_spent = {
        "budget.trials": plan.budget_trials and cost.search_trials >= plan.budget_trials,
        "budget.steps": plan.budget_steps
        and cost.search_steps + plan.trial_steps > plan.budget_steps,
    }
    return [key for key in is_spent if is_spent[key]]


def _more(before: Plan, plan: Plan, cost: Cost) -> str:
    if (share := (plan.budget_share or 0) - (before.budget_share or 0)) > 0:
        return f"up to {of_the_job(share, plan)}"
    if plan.budget_share or plan.check or _spent_caps(plan, cost):
        return ""
    parts = [f"{plan.budget_trials - cost.search_trials:,} trials"] if plan.budget_trials else []
    parts += [f"{plan.budget_steps - cost.search_steps:,} steps"] if plan.budget_steps else []
    return f"up to {' or '.join(parts)} to the search" if parts else ""
