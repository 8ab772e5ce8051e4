"""A sweep's price: the line before it starts, and the table of `stabsearch plan`."""

from stabsearch.core.price import Price
from stabsearch.core.words import counted
from stabsearch.report.wording import duration, percent

# Above this share of the job, a sweep without a cap is told how to set one.
HIGH_SHARE, USUAL_SHARE = 0.25, 0.1


def price_line(price: Price) -> str:
    how = "at most" if price.budget_share else "about"
    line = (
        f"Price: {how} {price.steps:,} steps, {percent(price.share_of_job)} of the job, "
        f"in about {duration(price.seconds)}."
    )
    cap = max(USUAL_SHARE, price.least_share)
    if not price.budget_share and price.share_of_job > max(HIGH_SHARE, cap):
        line += f" To cap it, set job_steps and budget.share: --set budget.share={cap:g}."
    return line


def price_table(price: Price) -> str:
    rows = [("Stage", "Runs", "Steps")]
    rows += [(stage.name, str(stage.runs or ""), f"{stage.steps:,}") for stage in price.stages]
    width = max(len(name) for name, _, _ in rows)
    lines = [f"{name:{width}}  {runs:>5}  {steps:>9}" for name, runs, steps in rows]
    start = f", with {price.startup_seconds:g} s to start each run" * bool(price.startup_seconds)
    workers = counted(price.workers, "worker")
    timing = f"The time is from the preflight's steps{start}, on {workers}."
    return "\n".join([*lines, "", price_line(price), timing])
