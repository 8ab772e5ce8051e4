"""Run the settings that the user meant to launch, and judge them."""

from contextlib import suppress

from stabsearch.core.errors import OutOfBudget
from stabsearch.core.settings import Settings
from stabsearch.core.summary import BaselineVerdict
from stabsearch.core.trial import Kind, Trial
from stabsearch.diagnosis.causes.growth_faults import forecast
from stabsearch.mapping.job_limits import margin_of
from stabsearch.mapping.late_breaks import late_break
from stabsearch.mapping.outlook import Outlook
from stabsearch.sweep.confirm import (
    confirm,
    follow_growth,
    fresh_seeds,
    price_of_confirmation,
    telling_length,
)
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.limit_runs import place_limit
from stabsearch.sweep.policy import PLANNING
from stabsearch.sweep.price import share_that_would_do
from stabsearch.sweep.race import race_spec
from stabsearch.sweep.target import why_target_cannot_run
from stabsearch.sweep.verdict import failures_of, verdict_on, without_evidence


def screen_baseline(sweep: Sweep) -> None:
    """Failures that follow the seed are mostly early, and a few long runs would miss them."""
    plan = sweep.plan
    baseline = sweep.plan.baseline
    if not (baseline and plan.share and _can_run_first(sweep, baseline)):
        return
    if plan.past_warmup(baseline.cell) <= plan.trial_steps:
        sweep.meter.begin("Trying your config")
        seeds = 1 if plan.ignores_seeds else PLANNING.short_seeds
        for spec in fresh_seeds(sweep, baseline, Kind.BASELINE, seeds, plan.trial_steps):
            # By each run alone, since a resumed sweep already knows the trials that follow.
            if not any(t.result.failed for t in sweep.evidence.trials if t.spec.kind is spec.kind):
                sweep.run_affordable([spec])


def try_baseline(sweep: Sweep, steps: int) -> None:
    """On the race's seed, so that it can be set beside the other rates."""
    plan = sweep.plan
    baseline = sweep.plan.baseline
    if not (baseline and _can_run_first(sweep, baseline)) or failures_of(sweep.evidence, baseline):
        return
    if sweep.evidence.diagnosed_in(baseline.cell):
        steps = min(steps, plan.trial_steps)
    if not plan.share:  # a longer warmup than the race's cell has is not shortened
        steps = max(steps, plan.past_warmup(baseline.cell))
    sweep.meter.begin("Trying your config", steps)
    sweep.run_affordable([race_spec(sweep, baseline, steps)])
    sweep.look_into_suspects()


def _can_run_first(sweep: Sweep, baseline: Settings) -> bool:
    return not sweep.plan.scale and sweep.facts.can_test(baseline.cell.precision)


def kept_for_baseline(sweep: Sweep) -> float:
    """The price of what the baseline still needs: its own confirmation, or else its fixes."""
    plan = sweep.plan
    baseline = sweep.plan.baseline
    if not (baseline and plan.share):
        return 0.0
    if any(trial.spec.settings == baseline for trial in sweep.evidence.failures):
        left = max(0.0, sweep.budget.total() - sweep.budget.spent)
        share = PLANNING.check_fix_share if plan.check else PLANNING.fix_share
        return share * left if plan.budget_share else 0.0
    needs_own_runs = not plan.check and (plan.required_runs > 1 or plan.scale)
    return price_of_confirmation(sweep, baseline.cell) if needs_own_runs else 0.0


def judge_baseline(sweep: Sweep, baseline: Settings) -> BaselineVerdict:
    if not sweep.facts.can_test(baseline.cell.precision):
        return without_evidence(baseline, "tf32 cannot be tested on a CPU.")
    if why := why_target_cannot_run(sweep, baseline.cell):
        return _by_forecast_alone(sweep, baseline, why)
    sweep.meter.begin("Confirming your config")
    trials = [] if failures_of(sweep.evidence, baseline) else _confirmed(sweep, baseline)
    coming = late_break(sweep.evidence, baseline)
    if failures := failures_of(sweep.evidence, baseline):
        _count_failures(sweep, failures[0])
    elif not (coming and coming.step):
        with sweep.budget.on_top():  # or else its fixes would be sought
            place_limit(sweep, baseline.cell, baseline.lr, telling_length(sweep, baseline.cell))
    sweep.look_into_suspects()
    trials = trials or [t for t in sweep.evidence.trials if t.spec.settings == baseline]
    if not trials:
        share = share_that_would_do(sweep.plan)
        why = f"The budget cannot pay to run it. budget.share: {share:g} would do."
        return _by_forecast_alone(sweep, baseline, why)
    verdict = verdict_on(sweep.evidence, baseline, trials)
    if coming and coming.step and verdict.verdict != "no_go":
        verdict.verdict = "no_go"
        verdict.better = None
        verdict.reason = f"Its runs passed, but it will break later. {forecast(coming)}"
    return verdict


def _confirmed(sweep: Sweep, baseline: Settings) -> list[Trial]:
    plan = sweep.plan
    with suppress(OutOfBudget):
        if plan.confirm_runs and not sweep.evidence.diagnosed_in(baseline.cell):
            has_failed = any(t.spec.settings == baseline for t in sweep.evidence.failures)
            with sweep.budget.on_top(has_failed):
                return confirm(sweep, baseline, Kind.CONFIRM)
        steps = max(plan.trial_steps, plan.past_warmup(baseline.cell))
        specs = fresh_seeds(sweep, baseline, Kind.BASELINE, PLANNING.short_seeds, steps)
        return sweep.runner.run(specs)
    return follow_growth(sweep, baseline)


def _count_failures(sweep: Sweep, failure: Trial) -> None:
    """More seeds, for long enough to fail again, so that the failure comes as a rate."""
    plan = sweep.plan
    budget = sweep.budget
    settings = failure.spec.settings
    failed_step = sweep.evidence.judgements[failure].failed_step or failure.spec.steps
    steps = min(failure.spec.steps, max(plan.trial_steps, 2 * failed_step))
    wanted = PLANNING.counted_seeds if steps <= plan.trial_steps else PLANNING.counted_long_seeds
    if plan.ignores_seeds:
        return
    own = [t for t in sweep.evidence.trials if t.spec.settings == settings]
    seeds = range(wanted - sum(not trial.spec.is_shortened for trial in own))
    specs = [plan.spec(settings, Kind.BASELINE, steps, settings, steps, n) for n in seeds]
    allowed = budget.spent + PLANNING.recount_share * budget.total()
    with budget.on_top():
        for spec in specs if plan.share else ():
            if budget.spent + budget.price([spec]) / 2 > allowed:
                return
            sweep.run_affordable([spec])
        sweep.run_affordable(specs)


def _by_forecast_alone(sweep: Sweep, baseline: Settings, why: str) -> BaselineVerdict:
    """What has not been run is never a go."""
    verdict = without_evidence(baseline, why)
    if sweep.evidence.survivors:
        verdict.horizon = Outlook(sweep.evidence, baseline.cell).horizon()
        verdict.margin = margin_of(verdict.horizon, baseline.lr)
    if sweep.plan.scale and verdict.margin and verdict.margin < 1:
        verdict.verdict = "no_go"
        verdict.reason = f"It is forecast to fail. {why}"
    return verdict
