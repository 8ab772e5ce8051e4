"""Count what one setting's runs did, and say whether they confirm it."""

from collections.abc import Mapping, Sequence

from stabsearch.core.command import COMMAND_DEVICE
from stabsearch.core.summary import Attempt, Tally
from stabsearch.core.trial import Outcome, Trial
from stabsearch.judging.comparison import Judgement
from stabsearch.judging.trends import trend_alarm
from stabsearch.stats.risk import risk_upper_95


def distinct(trials: Sequence[Trial]) -> list[Trial]:
    """A script that does not take the seed gives one run, however often it is started."""

    def identity(trial: Trial) -> object:
        result = trial.result
        by_script = result.device == COMMAND_DEVICE and result.outcome.is_evidence
        return (trial.spec.steps, *result.losses) if by_script and result.losses else trial

    return list({identity(trial): trial for trial in trials}.values())


def tally(trials: Sequence[Trial], judgements: Mapping[Trial, Judgement]) -> Tally:
    repeats = len(trials) - len(trials := distinct(trials))
    lengths = [t.result.steps for t in trials if t.result.ended_early]
    judged = [judgements[trial] for trial in trials if judgements[trial].outcome.is_evidence]
    failures = [each for each in judged if each.outcome.failed]
    return Tally(
        runs=len(judged),
        failures=len(failures),
        steps=min(lengths, default=max(trial.spec.steps for trial in trials)),
        repeats=repeats,
        risk_upper_95=round(risk_upper_95(len(failures), len(judged)), 4),
        stalled=sum(each.outcome is Outcome.STALLED for each in judged),
        lost=len(trials) - len(judged),
        nonfinite=sum(each.outcome is Outcome.NONFINITE for each in judged),
        failed_steps=sorted(each.failed_step for each in failures if each.failed_step is not None),
    )


def assess(trials: Sequence[Trial], judgements: Mapping[Trial, Judgement], runs: int) -> Attempt:
    """Whether these runs confirm their setting."""
    counts = tally(trials, judgements)
    if counts.failures:
        reason = f"{counts.failures} of {counts.runs} runs failed"
    elif counts.stalled:
        reason = f"{counts.stalled} of {counts.runs} runs did not learn"
    elif counts.runs < runs and not counts.repeats:
        lost = [trial.result for trial in trials if not trial.result.outcome.is_evidence]
        why = f" ({lost[0].outcome}: {lost[0].last_line})" if lost else ""
        reason = f"only {counts.runs} of {runs} runs ended{why}"
    else:
        reason = trend_alarm([t for t in trials if t.result.outcome.is_evidence]) or ""
    settings = trials[0].spec.settings.to_dict()
    return Attempt(**dict(counts), settings=settings, passed=not reason, reason=reason)
