"""`run` and `check` under `budget.share`, stage by stage."""

from stabsearch.core.settings import Settings
from stabsearch.core.summary import BaselineVerdict, Conclusion
from stabsearch.core.trial import Trial
from stabsearch.sweep.conclusion import conclude
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.pipelines import accept_if_go, draw_map, scan_data
from stabsearch.sweep.policy import PLANNING
from stabsearch.sweep.share.baseline import has_failed, judge_baseline, try_baseline
from stabsearch.sweep.share.choice import confirming_runs, price_of_a_replay
from stabsearch.sweep.share.fixes import find_fixes
from stabsearch.sweep.share.planner import Planner
from stabsearch.sweep.share.recommend import recommend
from stabsearch.sweep.share.sizes import (
    forecast_job,
    run_lower_if_in_doubt,
    sweep_small_sizes,
    why_unconfirmed,
)


def run_sweep(sweep: Sweep, conclusion: Conclusion) -> None:
    """Map the limits with miniatures, forecast the job, and run the setting that follows."""
    baseline, budget = sweep.plan.baseline, sweep.budget
    try:
        scan_data(sweep, conclusion)
        draw_map(sweep, share=sweep.plan.search_share)
        trials = []
        if baseline:  # the recommendation is its likeliest fix, and comes first
            with budget.keeping(budget.price(confirming_runs(sweep, budget.job or baseline.cell))):
                trials = try_baseline(sweep, baseline)
        with budget.keeping(_kept_for_a_fix(sweep, trials)):
            recommend(sweep, conclusion)
        if baseline:
            chosen = Settings.from_dict(fields) if (fields := conclusion.recommended) else None
            conclusion.baseline = _judge_and_fix(sweep, baseline, trials, chosen)
        sweep.triage.explain(conclusion.baseline)  # with whatever is left
    finally:
        conclude(sweep, conclusion)


def check_config(sweep: Sweep, conclusion: Conclusion) -> None:
    """Run the baseline past its warmup. Then forecast its job, or else look for its fixes."""
    baseline = sweep.plan.baseline
    assert baseline
    try:
        scan_data(sweep, conclusion)
        trials = try_baseline(sweep, baseline)
        broke = any(trial.result.failed for trial in trials)
        draw_map(sweep, share=PLANNING.brief_search_share if broke else sweep.plan.search_share)
        if sweep.evidence.survivors and not sweep.evidence.exclusion_of(baseline.cell):
            sweep.meter.begin("Forecasting the job", int(sweep.budget.steps_left(baseline.cell)))
            _forecast_for(sweep, baseline, trials)
        conclusion.baseline = _judge_and_fix(sweep, baseline, trials)
        accept_if_go(conclusion, conclusion.baseline)
        sweep.triage.explain(conclusion.baseline, only=baseline)
    finally:
        conclude(sweep, conclusion)


def _kept_for_a_fix(sweep: Sweep, trials: list[Trial]) -> float:
    """For a baseline that failed: a fix and its cause, where that leaves the forecast enough."""
    if not has_failed(sweep, trials):
        return 0.0
    cell, budget = trials[0].cell, sweep.budget
    price = budget.price(confirming_runs(sweep, cell, PLANNING.fix_runs))
    price += PLANNING.replays * price_of_a_replay(sweep, cell)
    return price if price <= PLANNING.fix_share * budget.total() else 0.0


def _forecast_for(sweep: Sweep, baseline: Settings, trials: list[Trial]) -> None:
    cell, budget = baseline.cell, sweep.budget
    if not has_failed(sweep, trials):
        with budget.keeping(price_of_a_replay(sweep, cell)):
            forecast_job(sweep, cell, own=baseline.lr)
        if trials:
            run_lower_if_in_doubt(sweep, trials[0])
    elif sweep.plan.scale:  # the fix takes its rate from the small sizes
        with budget.keeping(budget.price(confirming_runs(sweep, cell, 2))):
            sweep_small_sizes(sweep, cell)
    else:
        Planner(sweep, cell).bracket(sweep.plan.trial_steps, PLANNING.short_rungs)


def _judge_and_fix(
    sweep: Sweep, baseline: Settings, trials: list[Trial], recommended: Settings | None = None
) -> BaselineVerdict:
    sweep.triage.look_into_suspects()
    verdict = judge_baseline(sweep, baseline, trials)
    can_run = sweep.plan.confirm_runs and not why_unconfirmed(sweep, baseline.cell)
    if verdict.verdict != "no_go" or not can_run:
        return verdict
    budget, steps = sweep.budget, min(verdict.failed_steps, default=0) + PLANNING.extra_steps
    replays = PLANNING.replays * steps * budget.prices.of_step(baseline.cell)
    # Its cause is worth more than its last fix, unless finding it would take most of what is left.
    with budget.keeping(replays if replays < budget.left / 3 else 0.0):
        return find_fixes(sweep, baseline, verdict, recommended)
