"""A sweep's price: the line before it starts, and the table of `stabsearch plan`."""

from stabsearch.config.lengths import DEFAULT_SHARE
from stabsearch.core.price import Price
from stabsearch.core.words import counted
from stabsearch.report.wording import duration, percent

# Above this share of the job, a sweep without a cap is told how to set one.
HIGH_SHARE = 0.25


def price_line(price: Price) -> str:
    how = "at most" if price.budget_share else "about"
    line = (
        f"Price: {how} {price.steps:,} steps, {percent(price.share_of_job)} of the job, "
        f"in about {duration(price.seconds)}."
    )
    if price.budget_share:
        if price.budget_share < price.least_share / 2:
            line += f" A sound answer may need budget.share: {price.least_share:g}."
    elif price.default_share:
        if price.default_share > DEFAULT_SHARE:
            line = f"A tenth of this job is too little for a sound answer. {line}"
        line += f" A slow start, or a failure to explain, may add {price.steps_on_top:,} steps."
    elif price.share_of_job > max(HIGH_SHARE, cap := max(DEFAULT_SHARE, price.least_share)):
        line += f" To cap it, set job_steps and budget.share: --set budget.share={cap:g}."
    return line


def price_table(price: Price) -> str:
    rows = [("Stage", "Runs", "Steps")]
    rows += [(stage.name, str(stage.runs or ""), f"{stage.steps:,}") for stage in price.stages]
    width = max(len(name) for name, _, _ in rows)
    lines = [f"{name:{width}}  {runs:>5}  {steps:>9}" for name, runs, steps in rows]
    start = f", with {price.startup_seconds:g} s to start each run" if price.startup_seconds else ""
    workers = counted(price.workers, "worker")
    timing = f"The time is from the preflight's steps{start}, on {workers}."
    return "\n".join([*lines, "", price_line(price), timing])
