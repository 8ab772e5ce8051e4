"""Will this setting survive? One rule judges a recommendation, the user's config and its fixes."""

from statistics import median

from stabsearch.core.settings import Settings
from stabsearch.core.summary import BaselineVerdict, BetterRate, Tally, Verdict
from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.rewards import rewards_of
from stabsearch.judging.tally import assess, is_degraded, tally
from stabsearch.mapping.evidence import Evidence
from stabsearch.mapping.job_limits import margin_of
from stabsearch.mapping.outlook import Outlook
from stabsearch.sweep.unjudged import why_we_cannot_tell

TOO_CLOSE = "It is too close to the rate at which a job of this length would break."
LOST_ITS_MARGIN = "A setting passed, but later runs put it too close to the rate that breaks it."


def verdict_on(
    evidence: Evidence, settings: Settings, trials: list[Trial], *, is_offered: bool = False
) -> BaselineVerdict:
    """Judge a setting by its own runs, and by the outlook for its job.

    Args:
        evidence: All the runs. Any run of the setting that failed counts against it.
        settings: What is judged.
        trials: The runs that were to confirm it.
        is_offered: Whether it is a fix, which must leave room for another check to differ.
    """
    outlook = Outlook(evidence, settings.cell)
    own = [trial for trial in evidence.trials if trial.spec.settings == settings]
    if failures_of(evidence, settings):
        trials = [trial for trial in own if not trial.spec.is_shortened]
    counts = tally(trials, evidence.judgements)
    longest = _longest(evidence, own)
    verdict, reason = _verdict(outlook, settings, trials, longest, is_offered)
    is_measured = evidence.survivors and not evidence.diagnosed_in(settings.cell)
    horizon = outlook.horizon(settings.lr) if is_measured else None
    return BaselineVerdict(
        **dict(counts),
        settings=settings.to_dict(),
        verdict=verdict,
        reason=reason,
        margin=margin_of(horizon, settings.lr) if horizon else None,
        horizon=horizon,
        better=_better_rate(outlook, longest) if longest and verdict != "no_go" else None,
    )


def keeps_margin(evidence: Evidence, settings: Settings) -> bool:
    """False only where its rate is what makes it unsafe for the job."""
    if "lr" in evidence.space.facts.ignored or evidence.diagnosed_in(settings.cell):
        return True
    return Outlook(evidence, settings.cell).accepts(settings.lr)


def as_shortfall(reason: str) -> str:
    """A verdict's reason, as a clause."""
    return reason[0].lower() + reason[1:].removesuffix(".")


def failures_of(evidence: Evidence, settings: Settings) -> list[Trial]:
    """Those on the job's own schedule."""
    own = (trial for trial in evidence.failures if trial.spec.settings == settings)
    return [trial for trial in own if not trial.spec.is_shortened]


def without_evidence(settings: Settings, reason: str) -> BaselineVerdict:
    none = Tally(runs=0, failures=0, steps=0, risk_upper_95=1.0)
    return BaselineVerdict(
        **dict(none), settings=settings.to_dict(), verdict="marginal", reason=reason
    )


def _verdict(
    outlook: Outlook,
    settings: Settings,
    trials: list[Trial],
    longest: list[Trial],
    is_offered: bool,
) -> tuple[Verdict, str]:
    evidence = outlook.evidence
    plan = evidence.space.plan
    facts = evidence.space.facts
    attempt = assess(trials, evidence.judgements, plan.required_runs)
    lost = [t.result for t in trials if t.result.outcome in (Outcome.ERROR, Outcome.OOM)]
    if failures_of(evidence, settings):
        return "no_go", "It fails."
    if attempt.stalled:
        return "no_go", "It does not learn."
    if exclusion := evidence.diagnosed_in(settings.cell):
        return "no_go", f"A fault rules it out, and {exclusion.reason}."
    if any(not result.killed for result in lost):
        return "no_go", f"{len(lost)} of {len(trials)} seeds could not be run: {lost[0].headline}"
    takes_rate = "lr" not in facts.ignored
    is_safe = settings.lr <= outlook.lr_safe if is_offered else outlook.accepts(settings.lr)
    if attempt.failures:
        reason = "It failed with a shortened warmup, and the budget cannot pay for its own."
    elif is_degraded(tally(longest, evidence.judgements)):
        reason = "A lower learning rate learns clearly better."
    elif not attempt.passed:
        reason = f"{attempt.reason[0].upper()}{attempt.reason[1:]}."
    elif unjudged := why_we_cannot_tell(evidence, longest):
        reason = unjudged
    elif not evidence.shows_learning:
        reason = "No run was seen to learn, so it may be dead although it stayed finite."
    elif not plan.confirm_runs:
        reason = "It passed short trials, but confirmation is switched off."
    elif takes_rate and not is_safe:
        reason = TOO_CLOSE
    elif takes_rate and outlook.far_better_rate(settings.lr):
        reason = "A job of this length is forecast to end better at a far lower rate."
    elif takes_rate and outlook.limits.is_bounded:
        return "go", "It passed, well below the rate at which the job would break."
    else:
        return "go", "It passed."
    return "marginal", reason


def _longest(evidence: Evidence, own: list[Trial]) -> list[Trial]:
    """The setting's longest runs that survived. They show best how well it learns."""
    alive = [trial for trial in own if evidence.judgements[trial].outcome.survived]
    steps = max((trial.spec.steps for trial in alive), default=0)
    return [trial for trial in alive if trial.spec.steps == steps]


def _better_rate(outlook: Outlook, runs: list[Trial]) -> BetterRate | None:
    """A rate that does clearly better in runs as long: a lower one, or a safe higher one."""
    judged = outlook.evidence.judgements
    own = runs[0]
    if is_degraded(tally(runs, judged)):
        rivals = [rival for trial in runs if (rival := judged[trial].outdone_by)]
    else:
        rivals = [
            trial
            for trial in outlook.evidence.learners
            if (trial.cell, trial.spec.steps) == (own.cell, own.spec.steps)
            and own.lr < trial.lr
            and outlook.accepts(trial.lr)
            and all(judged[trial].outdoes(judged[each]) for each in runs)
        ]
    losses = {t: loss for t in [*runs, *rivals] if (loss := judged[t].ranked_loss) is not None}
    if not rivals or own not in losses:
        return None
    best = min(rivals, key=losses.__getitem__)
    by_reward = outlook.evidence.loss_says_nothing and bool(rewards_of(own.result))
    return BetterRate(
        lr=best.lr,
        loss=float(f"{losses[best]:.4g}"),
        own_loss=float(f"{median(losses[t] for t in runs if t in losses):.4g}"),
        steps=own.result.steps,
        held_out=own.result.held_out_loss is not None and not by_reward,
        by_reward=by_reward,
    )
