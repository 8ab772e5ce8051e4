"""Will my config survive? The verdict on the settings that the user meant to launch."""

from functools import partial

from stabsearch.core.settings import Settings, format_rate
from stabsearch.core.summary import Attempt, BaselineVerdict, Tally, Verdict
from stabsearch.core.trial import Kind, Trial
from stabsearch.judging.tally import assess, tally
from stabsearch.mapping.evidence import Evidence
from stabsearch.sweep.confirm import repeat
from stabsearch.sweep.context import Sweep
from stabsearch.sweep.margin import horizon_of, margin_of, measure_horizon
from stabsearch.sweep.policy import CONFIRMATION


def first_look(sweep: Sweep, baseline: Settings) -> list[Trial]:
    """A few short trials; more of them if one fails."""
    sweep.meter.begin("Trying your config")
    steps = sweep.plan.trial_length(baseline.cell)
    run = partial(repeat, sweep, baseline, Kind.BASELINE, steps=steps, to_the_end=True)
    trials = run(runs=CONFIRMATION.first_seeds)
    failed = tally(trials, sweep.evidence.judgements).failures
    return run(runs=CONFIRMATION.counted_seeds) if failed else trials


def judge_baseline(sweep: Sweep, baseline: Settings) -> BaselineVerdict:
    plan, cell = sweep.plan, baseline.cell
    if not sweep.facts.can_test(cell.precision):
        return without_evidence(baseline, "tf32 cannot be tested on a CPU.")
    trials = first_look(sweep, baseline)
    attempt = assess(trials, sweep.evidence.judgements, CONFIRMATION.first_seeds)
    if attempt.passed and plan.confirm_runs and not sweep.evidence.diagnosed_in(cell):
        steps = plan.confirm_length(cell)
        sweep.meter.begin("Confirming your config", plan.confirm_runs * steps)
        trials = repeat(sweep, baseline, Kind.CONFIRM, runs=plan.confirm_runs, steps=steps)
        attempt = assess(trials, sweep.evidence.judgements, plan.confirm_runs)
        if attempt.passed:
            sweep.meter.begin("Measuring its margin", 2 * steps)
            measure_horizon(sweep, cell, baseline.lr)
    evidence, horizon = sweep.evidence, horizon_of(sweep.evidence, cell)
    # Any run of these very settings counts, the search's and the longer runs too.
    counts = tally([t for t in evidence.trials if t.spec.settings == baseline], evidence.judgements)
    if attempt.failures or attempt.stalled or not counts.failures:
        counts = tally(trials, evidence.judgements)
    verdict, reason = _verdict(evidence, baseline, attempt, counts, horizon.lr_safe_job)
    measured = evidence.survivors and not evidence.diagnosed_in(cell)
    return BaselineVerdict(
        **dict(counts),
        settings=baseline.to_dict(),
        verdict=verdict,
        reason=reason,
        margin=margin_of(horizon, baseline.lr) if measured else None,
        horizon=horizon if measured else None,
    )


def _verdict(
    evidence: Evidence, baseline: Settings, attempt: Attempt, counts: Tally, safe_lr: float
) -> tuple[Verdict, str]:
    if counts.failures or counts.stalled:
        return "no_go", "It fails." if counts.failures else "It does not learn."
    if exclusion := evidence.diagnosed_in(baseline.cell):
        return "no_go", f"These short runs missed it, but {exclusion.reason}."
    if not attempt.passed:
        reason = f"No run failed, but {attempt.reason}."
    elif evidence.nothing_has_learned:
        reason = "It stayed finite, but the budget ended before it could be told from a dead run."
    elif not evidence.space.plan.confirm_runs:
        reason = "It passed short trials, but confirmation is switched off."
    elif baseline.lr > safe_lr:
        reason = (
            "It passed, but is too close to the limit for a job of this length: a recommendation "
            f"would keep to lr {format_rate(safe_lr)} or less."
        )
    else:
        return "go", "It passed its confirmation, and keeps a margin."
    return "marginal", reason


def without_evidence(baseline: Settings, reason: str) -> BaselineVerdict:
    none = Tally(runs=0, failures=0, steps=0, risk_upper_95=1.0)
    return BaselineVerdict(
        **dict(none), settings=baseline.to_dict(), verdict="marginal", reason=reason
    )
