"""Judge the baseline by its own first steps and the forecast, and fix it with what is left."""

import math
from dataclasses import replace

from stabsearch.core.settings import Settings, format_rate
from stabsearch.core.summary import BaselineVerdict
from stabsearch.core.trial import Kind, Trial
from stabsearch.judging.tally import tally
from stabsearch.mapping.forecast import forecast_of
from stabsearch.mapping.horizon import horizon_of, margin_of
from stabsearch.mapping.policy import FORECAST
from stabsearch.sweep.baseline import better_rate, verdict_on, without_evidence
from stabsearch.sweep.confirm import confirming_specs
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.policy import CONFIRMATION, PLANNING
from stabsearch.sweep.share.choice import confirming_runs
from stabsearch.sweep.share.recommend import RAISE_IT, run_on_real_schedule
from stabsearch.sweep.share.sizes import why_unconfirmed


def try_baseline(sweep: Sweep, baseline: Settings) -> list[Trial]:
    """On the job's real schedule. Early failures are cheap, so more seeds then give their rate."""
    plan, budget, cell = sweep.plan, sweep.budget, baseline.cell
    affordable = budget.affords(confirming_runs(sweep, cell, plan.required_runs))
    if not (affordable and plan.runs_job and sweep.facts.can_test(cell.precision)):
        return []
    sweep.meter.begin("Trying your config")
    trials = run_on_real_schedule(sweep, baseline, Kind.CONFIRM)
    if trials[0].result.failed:
        steps = min(
            plan.confirm_length(cell), 2 * trials[0].result.steps + CONFIRMATION.first_seeds
        )
        more = confirming_specs(plan, baseline, Kind.BASELINE, CONFIRMATION.first_seeds - 1, steps)
        if budget.price(more) <= min(budget.left, PLANNING.recount_share * budget.total()):
            return [*trials, *sweep.runner.run([replace(s, validation=None) for s in more])]
    return trials


def has_failed(sweep: Sweep, trials: list[Trial]) -> bool:
    return bool(trials and tally(trials, sweep.evidence.judgements).failures)


def judge_baseline(sweep: Sweep, baseline: Settings, trials: list[Trial]) -> BaselineVerdict:
    if (why := why_unconfirmed(sweep, baseline.cell)) and not has_failed(sweep, trials):
        return _by_forecast_alone(sweep, baseline, why)
    if not trials:
        reason = f"The budget cannot pay to run it past its warmup. {RAISE_IT}"
        if not sweep.facts.can_test(baseline.cell.precision):
            reason = "tf32 cannot be tested on a CPU."
        return without_evidence(baseline, reason)
    evidence = sweep.evidence
    verdict = verdict_on(evidence, baseline, trials, sweep.plan.required_runs)
    # Its own runs have hardly left their warmup, so a whole small job shows how well it learns.
    whole = [
        trial
        for trial in evidence.survivors
        if trial.spec.settings == baseline and trial.spec.steps == trial.spec.job_steps
    ]
    longest = max(whole, key=lambda trial: trial.spec.steps, default=None)
    if longest and evidence.judgements[longest].outdone_by and verdict.verdict != "no_go":
        verdict.verdict = "marginal"
        verdict.reason = "It is stable but degraded: a lower learning rate learns clearly better."
        verdict.better = better_rate(evidence, [longest], tally([longest], evidence.judgements), 0)
    elif verdict.verdict == "go" and (best := _far_lower_best(sweep, baseline)):
        verdict.verdict = "marginal"
        verdict.reason = (
            f"It is stable, but a job of this length is forecast to end better near lr "
            f"{format_rate(best)}."
        )
    return verdict


def _by_forecast_alone(sweep: Sweep, baseline: Settings, why: str) -> BaselineVerdict:
    """What has not been run is never a go."""
    verdict = without_evidence(baseline, why)
    if sweep.evidence.survivors:
        verdict.horizon = horizon_of(sweep.evidence, baseline.cell)
        verdict.margin = margin_of(verdict.horizon, baseline.lr)
    if verdict.margin and verdict.margin < 1:
        verdict.verdict, verdict.reason = "no_go", f"It is forecast to fail. {why}"
    return verdict


def _far_lower_best(sweep: Sweep, baseline: Settings) -> float | None:
    """The best rate falls with length, so one that suits every miniature may spoil the job."""
    forecast = forecast_of(sweep.evidence, baseline.cell, None)
    highest = FORECAST.plateau * (forecast.lr_best_high or math.inf)
    is_sure = forecast.judged_by == "held_out" or forecast.scale
    return forecast.lr_best if is_sure and baseline.lr > highest else None
