"""Longer runs near a cell's limit, which show how it falls with length."""

import math

from stabsearch.core.settings import Cell, round_down
from stabsearch.core.trial import Kind
from stabsearch.diagnosis.case import is_sudden
from stabsearch.mapping.job_limits import Limits
from stabsearch.mapping.outlook import Outlook
from stabsearch.mapping.policy import FORECAST, SEARCH
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.policy import PLANNING
from stabsearch.sweep.race import affordable_length, learning_length, longest_race
from stabsearch.sweep.target import why_target_cannot_run


def place_limit(sweep: Sweep, cell: Cell, lr: float | None = None, steps: int = 0) -> None:
    """Run near the limit for as long as that may change the answer, and can be paid for.

    Args:
        sweep: The sweep.
        cell: Where to run.
        lr: A rate whose safety is in question. With none, the question is the rate to launch.
        steps: The length of the runs, if not that of the cell's race.
    """
    plan = sweep.plan
    if not plan.confirm_runs or "lr" in sweep.facts.ignored or why_target_cannot_run(sweep, cell):
        return
    steps = steps or longest_race(sweep, cell) or plan.confirm_length(cell)
    for number in range(PLANNING.most_limit_runs):
        evidence = sweep.evidence
        if evidence.diagnosed_in(cell) or not evidence.shows_learning:
            return
        length = min(steps, affordable_length(sweep, cell, 1)) if plan.share else steps
        if length < min(steps, max(plan.trial_steps, learning_length(sweep))):
            return
        shape = plan.run(cell.at(1.0), Kind.LONGER, length)
        if shape.is_shortened and length < steps and lr:
            return  # its failure would say little of the job's own warmup
        outlook = Outlook(evidence, cell)
        log_rate = outlook.limits.log_rate_at(PLANNING.limit_risk, shape)
        if not outlook.limits.is_bounded:  # far from its prior, the model creeps
            highest = max(trial.lr for trial in evidence.survivors)
            log_rate = max(log_rate, math.log2(highest) + SEARCH.stride)
        if lr:  # only a survivor well above it can show that it keeps a margin
            alive = [trial.lr for trial in outlook.limits.trials if trial in evidence.survivors]
            highest = FORECAST.least_ratio * max(alive, default=0.0)
            log_rate = max(log_rate, math.log2(max(PLANNING.back_off * lr, highest)))
        if _is_settled(outlook, lr, 2**log_rate, number):
            return
        sweep.meter.begin("Looking for the limit", length)
        settings = cell.at(plan.rates.nearest(float(f"{2**log_rate:.2g}")))
        if not sweep.run_affordable([plan.run(settings, Kind.LONGER, length, "limit", number)]):
            return
        sweep.look_into_suspects()


def look_for_a_delayed_break(sweep: Sweep, cell: Cell) -> None:
    """A run that broke with no blow-up may have got somewhere that any rate reaches in time.

    So a lower rate is run until its rates add up to more, unless some run's already have.
    """
    plan = sweep.plan
    if not plan.confirm_runs or sweep.evidence.diagnosed_in(cell):
        return
    limits = Limits(sweep.evidence, cell)
    if not limits.breaks_beyond_survivors or limits.rates_add_up:
        return
    lowest = limits.breaks_beyond_survivors[0]
    if lowest.result.crashed or is_sudden(lowest.result):
        lr = plan.rates.nearest(round_down(lowest.lr / FORECAST.sum_rates_apart))
        at_peak = 4**FORECAST.same_sum * limits.sum_of_rates(lowest) / lr
        steps = min(plan.steps_of_job(cell), math.ceil(at_peak + plan.real_warmup(cell) / 2))
        with sweep.budget.on_top():
            sweep.run_affordable([plan.run(cell.at(lr), Kind.LONGER, steps, "delay")])
        sweep.look_into_suspects()


def _is_settled(outlook: Outlook, lr: float | None, next_lr: float, runs: int) -> bool:
    judged = outlook.evidence.judgements
    failed = [trial.lr for trial in outlook.limits.trials if judged[trial].failed]
    if lr:
        return (
            lr <= outlook.lr_safe or min(failed, default=math.inf) < FORECAST.least_ratio * next_lr
        )
    best = outlook.best_rates.for_job
    is_held_down = best is not None and 2**best.mean > outlook.lr_safe
    return not is_held_down and (bool(failed) or runs >= PLANNING.most_limit_runs // 2)
