"""How large a plan is, in the terms that the service's limits have."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from stabsearch.config.plan import Plan
from stabsearch.service.models import Limits

_PREFLIGHT_TRIALS = 4


class Size(NamedTuple):
    # The key to lower.
    key: str
    name: str
    size: float
    limit: float
    fix: str = "Lower it."


def sizes_of(plan: Plan, limits: Limits, *, knows_length: bool) -> Iterator[Size]:
    """Give each size that has a limit. A share has none until the job's length is known."""
    cells = math.prod(map(len, plan.axes.values()))
    own: dict[str, Any] = plan.baseline.cell.axes() if plan.baseline else {}
    axes = {name: [*values, own.get(name, values[0])] for name, values in plan.axes.items()}
    # Under `job_samples`, a plan counts steps of the largest batch. The smallest takes more.
    stretch = max(axes["batch_size"]) / min(axes["batch_size"]) if plan.job_samples else 1
    warmup = max(axes["warmup_steps"]) * (stretch if plan.warmup_percentages else 1)
    trial = max(plan.trial_steps, 2 * warmup)
    # With no budget, a search ends by itself after about this many trials at most.
    trials = plan.budget_trials or (1 if plan.budget_steps else 40 + round(16 * cells**0.5))
    confirmation = plan.confirm_runs * max(plan.confirm_steps, trial)
    seconds = round(min(plan.budget_seconds or 0, 1e18))
    part = "baseline" if plan.check else "space"
    rates = len(plan.rates.values or [])

    yield Size("space", "The number of cells in space", cells, limits.cells)
    yield Size("space.lr", "The number of rates in space.lr", rates, limits.rates)
    yield Size(f"{part}.batch_size", "batch_size", max(axes["batch_size"]), limits.batch_size)
    yield Size("budget.steps", "budget.steps", plan.budget_steps or 0, limits.steps)
    if plan.share and knows_length:
        steps = round(stretch * (plan.share * plan.job_steps + plan.steps_on_top))
        yield _size_of_share(plan, steps, limits)
    yield Size("budget.time", "budget.time, in seconds,", seconds, limits.seconds)
    if plan.share:  # it caps both, but not the preflight, which may run a few whole trials
        trials = _PREFLIGHT_TRIALS
        trial = plan.trial_steps
        confirmation = 0
    yield Size("", "The search's budget (trials times their steps)", trials * trial, limits.steps)
    name = "The confirmation (runs times their steps)"
    yield Size("confirm.runs", name, confirmation, limits.steps)


def _size_of_share(plan: Plan, steps: int, limits: Limits) -> Size:
    if plan.budget_share:
        return Size("budget.share", "budget.share, in steps,", steps, limits.steps)
    fix = "Set a smaller budget.share."
    if plan.within:
        fix = "Give a smaller `within`, or set a budget.share."
    return Size("budget.share", "The default budget, in steps,", steps, limits.steps, fix)
