"""Price a sweep before it starts."""

import math
from statistics import fmean

from stabsearch.config import lengths
from stabsearch.config.plan import Plan
from stabsearch.core.facts import Facts
from stabsearch.core.price import Price, Stage
from stabsearch.core.settings import Cell
from stabsearch.core.summary import Conclusion
from stabsearch.core.trial import Kind
from stabsearch.diagnosis.scan import scanned_batches
from stabsearch.mapping.policy import SEARCH
from stabsearch.mapping.space import Space
from stabsearch.sweep.budget import Budget, most_steps
from stabsearch.sweep.policy import PLANNING
from stabsearch.sweep.search import search_share

# Without a share: the runs of a race and of its search for the limit, and the replays.
_LONGER_RUNS, _REPLAYS = 6, 5


def price_of(
    plan: Plan, facts: Facts, budget: Budget, workers: int, seconds_so_far: float
) -> Price:
    job = plan.job_cell(budget.prices.middle_cell(plan.mapped_cells))
    job = job.changed({"warmup_steps": max(plan.mapped_axes["warmup_steps"])})
    if plan.job_samples:  # it is priced in steps of the largest batch, as `job_steps` is
        job = job.changed({"batch_size": math.ceil(plan.job_samples / plan.job_steps)})
    stages = [stage for stage in _stages(plan, facts, budget, job) if stage.steps > 0]
    steps = sum(stage.steps for stage in stages)
    runs = sum(stage.runs for stage in stages)
    if plan.share:
        steps = math.floor(plan.share * plan.job_steps + 0.5)
    # The preflight ran the first batch size. After the search, runs often wait for each other.
    step_seconds = facts.target_step_seconds or facts.step_seconds
    step_seconds *= job.batch_size / plan.mapped_axes["batch_size"][0]
    training = max(0, steps - stages[0].steps) * step_seconds if stages else 0.0
    if plan.scale:  # a small model's step takes longer than its cost would say
        most = len(plan.scale.sizes) * PLANNING.race_runs * plan.job_steps
        small_steps = min(most, PLANNING.small_sizes_share * steps / plan.cost_ratio)
        training = training * plan.runs_job + small_steps * facts.step_seconds
    busy = min(workers, 2) if plan.share else workers
    seconds = seconds_so_far + (training + runs * facts.startup_seconds) / busy
    if not plan.budget_share:  # which has to hold them too
        steps += lengths.USUAL_RUNS * plan.start_steps
    return Price(
        job_steps=plan.job_steps,
        budget_share=plan.budget_share,
        default_share=None if plan.within else plan.default_share,
        stages=stages,
        steps=steps,
        steps_on_top=round(plan.steps_on_top),
        share_of_job=float(f"{steps / (plan.job_steps + plan.start_steps):.3g}"),
        seconds=round(min(seconds, plan.budget_seconds or math.inf), 1),
        startup_seconds=round(facts.startup_seconds, 2),
        workers=workers,
        least_share=share_that_would_do(plan),
    )


def share_that_would_do(plan: Plan) -> float:
    """The share that a sound answer needs, rounded up to two digits."""
    unit = 10.0 ** (math.floor(math.log10(plan.needed_share)) - 1)
    return float(f"{math.ceil(plan.needed_share / unit - 1e-9) * unit:.2g}")


def say_budget_is_too_small(conclusion: Conclusion, plan: Plan) -> None:
    needed = max(share_that_would_do(plan), float(f"{2 * (plan.share or 0):.2g}"))
    conclusion.needed_share = needed
    conclusion.reason = (
        f"The budget is too small for a sound answer. budget.share: {needed:g} would do. Set that, "
        "and run the same command again to carry on."
    )


def _stages(plan: Plan, facts: Facts, budget: Budget, job: Cell) -> list[Stage]:
    prices = budget.prices
    cells = plan.mapped_cells
    small_step = fmean(map(prices.of_step, cells)) / prices.of_step(job)
    trial = fmean(map(plan.trial_length, cells)) * small_step
    trials = SEARCH.check_trials if plan.check else SEARCH.usual_trials(len(cells))
    trials = plan.budget_trials or trials
    if plan.budget_steps:
        trials = min(plan.budget_trials or 10**12, math.ceil(plan.budget_steps / trial))
    total = (plan.share or math.inf) * plan.job_steps
    if plan.share:
        trials = min(trials, math.ceil(search_share(plan) * total / trial))
    checks = budget.spent / prices.of_step(job) + _scan_steps(plan, facts, job)
    before = [
        Stage(name="Preflight and scan", runs=0, steps=round(checks)),
        Stage(
            name=f"Trials of {plan.trial_steps:,} steps, to map the limits",
            runs=trials,
            steps=round(trials * trial),
        ),
    ]
    after = _confirmation(plan, "Your config", plan.baseline.cell) if plan.baseline else []
    if plan.share and not plan.check:  # its run on the race's seed will do
        after = []
    after += [] if plan.check else _confirmation(plan, "The recommendation", job)
    rivals = sum(min(len(values) - 1, lengths.MOST_RIVALS) for values in plan.mapped_axes.values())
    runs = (math.ceil(PLANNING.race_runs) if plan.share else _LONGER_RUNS) + rivals
    if plan.share:
        steps = math.floor(total) - sum(stage.steps for stage in [*before, *after])
    else:
        may_overfit = Space(plan, facts).needs_real_length(job)
        steps = runs * (plan.job_steps if may_overfit else plan.confirm_length(job))
        if not plan.confirm_runs:
            steps = 0
        after.append(Stage(name="Diagnosis", runs=_REPLAYS, steps=_REPLAYS * plan.trial_steps))
    race = Stage(name="Longer runs on one seed, to find the best setting", runs=runs, steps=steps)
    return [*before, race, *after]


def _confirmation(plan: Plan, what: str, cell: Cell) -> list[Stage]:
    if not plan.runs_job:
        return []
    runs = plan.confirm_count(cell)
    steps = plan.confirm_length(cell)
    cost = most_steps(plan.run(cell.at(1.0), Kind.CONFIRM, steps))
    name = f"{what}, for {steps:,} steps on fresh seeds"
    return [Stage(name=name, runs=runs, steps=round(runs * cost))]


def _scan_steps(plan: Plan, facts: Facts, job: Cell) -> float:
    if plan.scan_seconds == 0:
        return 0.0
    one_pass = min(plan.job_steps, (facts.data_size or math.inf) / job.batch_size)
    batches = min(scanned_batches(plan) or math.inf, one_pass)
    return batches * (plan.cost_ratio if plan.scale else 1.0)
