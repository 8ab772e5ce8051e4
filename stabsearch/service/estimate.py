"""What a plan will cost, as far as that can be told before its workload has been built.

The planner is imported on first use: it needs SciPy, which would slow the server's start.
"""

from stabsearch.config.lengths import RESCUE_RUNS
from stabsearch.config.plan import Plan
from stabsearch.core.facts import Facts
from stabsearch.report.wording import percent


def estimate(plan: Plan, *, knows_length: bool = True) -> str:
    cost = _cost(plan) if knows_length else _cost_at_any_length(plan)
    if plan.steps_on_top:
        return f"Estimated cost: {cost}. Explaining and fixing a failure may come on top."
    if plan.baseline and not plan.share:
        return f"Estimated cost: {cost}. A no-go's fixes come on top."
    return f"Estimated cost: {cost}."


def _cost(plan: Plan) -> str:
    if plan.budget_share:
        return f"at most {of_the_job(plan.budget_share, plan)}"
    if plan.within:
        return f"up to {of_the_job(plan.share or 0, plan)}"
    from stabsearch.sweep.budget import Budget
    from stabsearch.sweep.price import price_of

    price = price_of(plan, Facts(), Budget(), workers=1, seconds_so_far=0)
    return f"about {of_the_job(price.share_of_job, plan)}"


def _cost_at_any_length(plan: Plan) -> str:
    if plan.within and plan.budget_steps:
        return f"at most {plan.budget_steps:,} steps"
    if plan.budget_share:
        return (
            f"at most {percent(plan.budget_share)} of the job, whose length is read when it starts"
        )
    if plan.within:
        return f"up to {RESCUE_RUNS} times the steps to the break"
    return "known once the job's length has been read, when it starts"


def of_the_job(share: float, plan: Plan) -> str:
    steps = f"{round(share * plan.job_steps):,} of its steps"
    return f"{percent(share)} of a job of {plan.job_steps:,} steps, or the cost of {steps}"
