"""Promote a cell to longer runs, and find the highest rate that keeps a margin for the job."""

import math
from collections.abc import Sequence

from stabsearch.core.settings import Cell, round_down
from stabsearch.core.summary import Horizon
from stabsearch.core.trial import Kind, Trial
from stabsearch.mapping.evidence import StabilityMap, Territory
from stabsearch.stats.horizon import HorizonModel, LongRun
from stabsearch.sweep.runner import Runner

# The modelled risk that a recommendation may carry, and the least factor below the job's limit.
ACCEPTED_RISK = 0.01
MIN_MARGIN = 2.0
# Each round promotes a rate with each of these risks: failures place the limit, and are short.
PROBE_RISKS = (0.45, 0.2)
USUAL_ROUNDS, MAX_ROUNDS = 2, 4


def measure_horizon(runner: Runner, territory: Territory, cell: Cell, lr: float) -> Horizon:
    """Run longer until `lr` is seen to keep its margin, or the margin is known well enough."""
    plan, steps = runner.plan, runner.plan.confirm_length(cell)
    usual_rounds = USUAL_ROUNDS if plan.confirm_runs >= 6 else 1
    for round_number in range(MAX_ROUNDS if steps > plan.trial_length(cell) else 0):
        model, runs, horizon = _fit(territory, runner.trials, cell)
        survived = any(not run.failed and run.steps >= steps for run in runs)
        if lr <= horizon.lr_safe_job or (round_number >= usual_rounds and survived):
            break
        rates = [plan.rates.nearest(2 ** model.log_rate_at(risk, steps)) for risk in PROBE_RISKS]
        runner.run(
            [
                runner.spec(cell.at(rate), Kind.LONGER, steps, "horizon", round_number, index)
                for index, rate in enumerate(rates)
            ]
        )
    return horizon_of(territory, runner.trials, cell)


def horizon_of(territory: Territory, trials: Sequence[Trial], cell: Cell) -> Horizon:
    return _fit(territory, trials, cell)[2]


def _fit(
    territory: Territory, trials: Sequence[Trial], cell: Cell
) -> tuple[HorizonModel, list[LongRun], Horizon]:
    plan, length = territory.plan, territory.plan.trial_length(cell)
    long = [t for t in trials if t.spec.settings.cell == cell and t.spec.steps > length]
    # The long runs are left out of the map here, or they would count twice.
    stability = StabilityMap(territory, [trial for trial in trials if trial not in long])
    judgements = territory.judge(trials)
    runs = [
        LongRun(
            math.log2(trial.spec.settings.lr),
            (judged.failed_step or length) if judged.outcome.failed else trial.spec.steps,
            judged.outcome.failed,
        )
        for trial in long
        if (judged := judgements[trial]).outcome.is_evidence
    ]
    model = HorizonModel(*stability.limit(cell), stability.model.seed_sd, length, runs)
    tested = min(plan.confirm_length(cell), max(plan.job_steps, length))
    beyond = model.slope * max(0.0, math.log2(plan.job_steps / tested))
    limits = [model.log_rate_at(0.5, length), model.log_rate_at(0.5, tested)]
    limits.append(limits[1] - beyond)
    safe = min(model.log_rate_at(ACCEPTED_RISK, tested), limits[1] - math.log2(MIN_MARGIN))
    reported = StabilityMap(territory, trials) if long else stability
    safe = min(safe, reported.safe_limit(cell)) - beyond
    reached = min(tested, max((trial.spec.steps for trial in long), default=length))
    limits[1] = model.log_rate_at(0.5, reached)
    bounded = any(each.failed for each in stability.observations) or any(run.failed for run in runs)
    shown = [float(f"{2**limit:.3g}") if bounded else None for limit in limits]
    horizon = Horizon(
        cell=cell.to_dict(),
        trial_steps=length,
        tested_steps=reached,
        long_runs=len(runs),
        lr_limit=shown[0],
        lr_limit_tested=shown[1],
        lr_limit_job=shown[2],
        lr_safe_job=round_down(2**safe),
        octaves_per_doubling=round(model.slope, 3),
        extrapolated=plan.job_steps > reached,
    )
    return model, runs, horizon


def margin_of(horizon: Horizon, lr: float) -> float | None:
    return horizon.lr_limit_job and float(f"{horizon.lr_limit_job / lr:.3g}")
