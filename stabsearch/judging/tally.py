"""Count what one setting's runs did, and say whether they confirm it."""

from collections.abc import Iterable, Mapping, Sequence

from stabsearch.core.summary import Attempt, Tally
from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.comparison import Judgement
from stabsearch.stats.risk import risk_upper_95


def distinct(trials: Iterable[Trial]) -> list[Trial]:
    """A workload that sets its own seed gives one run, however often it is started."""

    def identity(trial: Trial) -> object:
        result = trial.result
        spec = trial.spec
        comparable = result.is_evidence and result.losses
        return (spec.settings, spec.steps, result.outcome, *result.losses) if comparable else trial

    return list({identity(trial): trial for trial in trials}.values())


def tally(trials: Sequence[Trial], judgements: Mapping[Trial, Judgement]) -> Tally:
    started = len(trials)
    trials = distinct(trials)
    judged = [judgements[trial] for trial in trials if judgements[trial].is_evidence]
    failures = [each for each in judged if each.failed]
    survived = [trial.result.steps for trial in trials if judgements[trial].outcome.survived]
    # Failures came within the length that was planned. Survivors vouch for the steps that they ran.
    steps = max(trial.spec.steps for trial in trials) if failures else min(survived, default=0)
    return Tally(
        runs=len(judged),
        failures=len(failures),
        steps=steps,
        repeats=started - len(trials),
        risk_upper_95=round(risk_upper_95(len(failures), len(judged)), 4),
        stalled=sum(each.outcome is Outcome.STALLED for each in judged),
        degraded=sum(each.outdone_by is not None for each in judged),
        lost=len(trials) - len(judged),
        nonfinite=sum(each.outcome is Outcome.NONFINITE for each in judged),
        crashed=sum(each.crashed for each in judged),
        failed_steps=sorted(each.failed_step for each in failures if each.failed_step is not None),
    )


def is_degraded(counts: Tally) -> bool:
    """One run may be unlucky."""
    return 2 * counts.degraded > counts.runs


def assess(trials: Sequence[Trial], judgements: Mapping[Trial, Judgement], runs: int) -> Attempt:
    """Whether these runs confirm their setting."""
    counts = tally(trials, judgements)
    lost = [trial.result for trial in trials if not judgements[trial].is_evidence]
    if counts.failures:
        reason = f"{counts.failures} of {counts.runs} runs failed"
    elif counts.stalled:
        reason = f"{counts.stalled} of {counts.runs} runs did not learn"
    elif lost or (counts.runs < runs and not counts.repeats):
        why = f" ({lost[0].outcome}: {lost[0].headline})" if lost else ""
        reason = f"only {counts.runs} of {runs} runs ended{why}"
    elif is_degraded(counts):
        reason = f"{counts.degraded} of {counts.runs} runs learnt less well than a lower rate"
    else:
        reason = ""
    settings = trials[0].spec.settings.to_dict()
    return Attempt(**dict(counts), settings=settings, passed=not reason, reason=reason)
