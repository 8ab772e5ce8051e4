"""What an extension of an ended sweep changes, and what that will add."""

import json
import math
from dataclasses import dataclass
from functools import lru_cache

from stabsearch.config.plan import Plan
from stabsearch.core.summary import Cost, Summary
from stabsearch.core.words import counted
from stabsearch.report.wording import duration, percent
from stabsearch.service.estimate import of_the_job
from stabsearch.service.models import Kind, Overrides, Sweep
from stabsearch.service.workloads import EXTENDABLE, Vetting, Workload

BUDGETS = ("budget.share", "budget.trials", "budget.steps")
_NO_COST = Cost(trials=0, steps=0, search_trials=0, search_steps=0, seconds=0)


@dataclass(frozen=True)
class Addition:
    vetting: Vetting
    adds: str = ""
    # Why a sweep that is done would run nothing new.
    why_nothing: str = ""


def budget_to_raise(workload: Workload, sweep: Sweep, stored: Plan | None = None) -> str | None:
    """The key that the page offers beside the time limit. None if the sweep has no plan."""
    plan = stored or _plan_of(workload, json.dumps(sweep.set), sweep.kind, sweep.within)
    return _binding_budget(plan) if plan else None


@lru_cache(maxsize=64)  # the page polls a cancelled sweep, and vetting reads the config's files
def _plan_of(workload: Workload, overrides: str, kind: Kind, within: int | None) -> Plan | None:
    return workload.vet(json.loads(overrides), kind, within).plan


def _binding_budget(plan: Plan) -> str:
    if plan.share:
        return "budget.share"
    if plan.check:  # its search ends by itself
        return "confirm.runs"
    return "budget.trials" if plan.budget_trials else "budget.steps"


def extended(
    workload: Workload,
    sweep: Sweep,
    summary: Summary | None,
    changes: Overrides,
    stored: Plan | None = None,
) -> Addition:
    """Check an extension, and say what it adds. `stored` is the plan in the sweep's folder."""
    before = workload.vet_again(sweep, stored).plan
    cost = summary.cost if summary else _NO_COST
    if before and changes.keys() & BUDGETS:  # or a cap that is spent would undo the new budget
        changes = dict.fromkeys(_spent_caps(before, cost)) | changes
    # Overrides apply in order, so the new ones go last.
    kept = {key: value for key, value in sweep.set.items() if key not in changes}
    vetting = workload.vet(kept | changes, sweep.kind, sweep.within, stored)
    if stored and stored.share and vetting.plan and not vetting.plan.share:
        # A count lifts the default budget, from which the stored trials have their length.
        kept["trial_steps"] = stored.trial_steps
        vetting = workload.vet(kept | changes, sweep.kind, sweep.within, stored)
    for key in changes.keys() - EXTENDABLE:
        vetting.problems[key] = (
            f"An extension may not set '{key}', only: {', '.join(EXTENDABLE)}. Submit a new sweep "
            "for that."
        )
    plan = vetting.plan
    if plan and cost.seconds >= (plan.budget_seconds or math.inf):
        vetting.problems["budget.time"] = (
            f"The sweep has run for {duration(cost.seconds)}, which is all of its time limit. "
            "Raise budget.time."
        )
    if vetting.problems or not (before and plan):
        return Addition(vetting)
    is_done = sweep.state == "done"
    is_incurable = summary and any(each.rules_out == {} for each in summary.diagnoses)
    if is_done and is_incurable and not plan.within:
        why = "It found a fault that no setting cures. Repair that, and submit a new sweep."
        return Addition(vetting, "It adds nothing.", why)
    if before.share and not (plan.share or plan.has_budget):
        adds = "It lifts the default budget: it searches until the map is sharp"
        if plan.confirm_runs:
            adds += f", and confirms on {counted(plan.confirm_runs, 'run')}"
        return Addition(vetting, f"{adds}.")
    if more := _more(before, plan, cost, knows_length=vetting.knows_length):
        confirms = ", and then confirms an answer" if plan.confirm_runs and not plan.within else ""
        return Addition(vetting, f"It adds {more}{confirms}.")
    if not is_done:
        return Addition(vetting, f"It carries on from its {counted(cost.trials, 'trial')}.")
    if (plan.budget_seconds or math.inf) > (before.budget_seconds or math.inf):
        return Addition(vetting, "It carries on within the new time limit.")
    if changes.keys() - {*BUDGETS, "budget.time"}:
        runs = counted(plan.confirm_runs, "run")
        had = counted(before.confirm_runs, "run")
        adds = f"It adds no trial to the search, and confirms on {runs} in all."
        if changes.keys() == {"confirm.runs"} and plan.confirm_runs <= before.confirm_runs:
            why = f"It has already confirmed on {had}. Give more than that."
            return Addition(vetting, adds, why)
        return Addition(vetting, adds)
    key = _binding_budget(plan)
    if key == "confirm.runs":
        return Addition(vetting, why_nothing="A check's search ends by itself. Raise confirm.runs.")
    spent = {
        "budget.share": f"It has already had {percent(_share_had(before, cost))} of the job",
        "budget.trials": f"The search has already run {counted(cost.search_trials, 'trial')}",
        "budget.steps": f"The search has already run {counted(cost.search_steps, 'step')}",
    }
    return Addition(vetting, "It adds nothing.", f"{spent[key]}. Give more than that.")


def _spent_caps(plan: Plan, cost: Cost) -> list[str]:
    spent = []
    if plan.budget_trials and cost.search_trials >= plan.budget_trials:
        spent.append("budget.trials")
    if plan.budget_steps and cost.search_steps + plan.trial_steps > plan.budget_steps:
        spent.append("budget.steps")
    return spent


def _share_had(before: Plan, cost: Cost) -> float:
    """Return the share of the job that the sweep has been given.

    Some costs come on top of the default budget, and a share that is set counts them too.
    """
    return before.budget_share or max(before.default_share or 0, cost.share_of_job or 0)


def _more(before: Plan, plan: Plan, cost: Cost, *, knows_length: bool) -> str:
    share = (plan.budget_share or 0) - _share_had(before, cost)
    if share > 0 and knows_length:
        return f"up to {of_the_job(share, plan)}"
    if share > 0:
        return f"up to {percent(share)} of the job"
    if plan.share or plan.check or _spent_caps(plan, cost):
        return ""
    parts = []
    if plan.budget_trials:
        parts.append(counted(plan.budget_trials - cost.search_trials, "trial"))
    if plan.budget_steps:
        parts.append(counted(plan.budget_steps - cost.search_steps, "step"))
    return f"up to {' or '.join(parts)} to the search" if parts else ""
