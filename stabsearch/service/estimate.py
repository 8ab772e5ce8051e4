"""What a plan will cost, as far as that can be told before its workload has been built.

The planner is imported on first use: it needs SciPy, which would slow the server's start.
"""

from stabsearch.config.plan import Plan
from stabsearch.core.facts import Facts
from stabsearch.report.wording import percent


def estimate(plan: Plan) -> str:
    if plan.budget_share:
        return f"Estimated cost: at most {of_the_job(plan.budget_share, plan)}."
    from stabsearch.sweep.budget import Budget
    from stabsearch.sweep.price import price_of

    price = price_of(plan, Facts(), Budget(), workers=1, seconds_so_far=0)
    fixes = " A no-go's fixes come on top." if plan.baseline else ""
    return f"Estimated cost: about {of_the_job(price.share_of_job, plan)}.{fixes}"


def of_the_job(share: float, plan: Plan) -> str:
    steps = f"{round(share * plan.job_steps):,} of its steps"
    return f"{percent(share)} of a job of {plan.job_steps:,} steps, or the cost of {steps}"
