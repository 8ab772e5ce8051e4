"""Will my config survive? The verdict on the settings that the user meant to launch."""

from stabsearch.core.settings import Settings, format_rate
from stabsearch.core.summary import BaselineVerdict, Verdict
from stabsearch.core.trial import Kind, Trial
from stabsearch.mapping.evidence import StabilityMap, Territory
from stabsearch.sweep.confirm import assess, repeat, tally
from stabsearch.sweep.margin import horizon_of, margin_of, measure_horizon
from stabsearch.sweep.runner import Runner

FIRST_SEEDS = 3
# A failing baseline is run this often, so that its failure comes as a rate.
COUNTED_SEEDS = 10


def first_look(runner: Runner, territory: Territory, baseline: Settings) -> list[Trial]:
    """A few short trials; more of them if one fails."""
    runner.begin("Trying your config")
    steps = runner.plan.trial_length(baseline.cell)

    def run(runs: int) -> list[Trial]:
        return repeat(
            runner,
            territory.judge,
            baseline,
            Kind.BASELINE,
            runs=runs,
            steps=steps,
            stop_at_failure=False,
        )

    trials = run(FIRST_SEEDS)
    failed = tally(trials, territory.judge(runner.trials)).failures
    return run(COUNTED_SEEDS) if failed else trials


def judge_baseline(runner: Runner, territory: Territory, baseline: Settings) -> BaselineVerdict:
    plan, judge, cell = runner.plan, territory.judge, baseline.cell
    if cell.precision == "tf32" and territory.facts.on_cpu:
        return without_evidence(baseline, "tf32 cannot be tested on a CPU.")
    trials = first_look(runner, territory, baseline)
    attempt = assess(trials, judge(runner.trials), FIRST_SEEDS)
    doomed = territory.doom_of(cell)
    if attempt.passed and plan.confirm_runs and not doomed:
        steps = plan.confirm_length(cell)
        runner.begin("Confirming your config", plan.confirm_runs * steps)
        trials = repeat(runner, judge, baseline, Kind.CONFIRM, runs=plan.confirm_runs, steps=steps)
        attempt = assess(trials, judge(runner.trials), plan.confirm_runs)
        if attempt.passed:
            runner.begin("Measuring its margin", 2 * steps)
            measure_horizon(runner, territory, cell, baseline.lr)
    horizon = horizon_of(territory, runner.trials, cell)
    # Any run of these very settings counts, the search's and the longer runs too.
    judgements = judge(runner.trials)
    own = [trial for trial in runner.trials if trial.spec.settings == baseline]
    counts = tally(own, judgements)
    if attempt.failures or attempt.stalled or not counts.failures:
        counts = tally(trials, judgements)
    verdict: Verdict = "marginal"
    if counts.failures or counts.stalled:
        verdict, reason = "no_go", "It fails." if counts.failures else "It does not learn."
    elif doomed:
        verdict, reason = "no_go", f"These short runs missed it, but {doomed.reason}."
    elif not attempt.passed:
        reason = f"No run failed, but {attempt.reason}."
    elif StabilityMap(territory, runner.trials).nothing_has_learned:
        reason = "It stayed finite, but the budget ended before it could be told from a dead run."
    elif not plan.confirm_runs:
        reason = "It passed short trials, but confirmation is switched off."
    elif baseline.lr > horizon.lr_safe_job:
        reason = (
            "It passed, but is too close to the limit for a job of this length: a recommendation "
            f"would keep to lr {format_rate(horizon.lr_safe_job)} or less."
        )
    else:
        verdict, reason = "go", "It passed its confirmation, and keeps a margin."
    measured = not doomed and any(each.outcome.survived for each in judgements.values())
    return BaselineVerdict(
        **counts.model_dump(),
        settings=baseline.to_dict(),
        verdict=verdict,
        reason=reason,
        margin=margin_of(horizon, baseline.lr) if measured else None,
        horizon=horizon if measured else None,
    )


def without_evidence(baseline: Settings, reason: str) -> BaselineVerdict:
    return BaselineVerdict(
        runs=0,
        failures=0,
        steps=0,
        risk_upper_95=1.0,
        settings=baseline.to_dict(),
        verdict="marginal",
        reason=reason,
    )
