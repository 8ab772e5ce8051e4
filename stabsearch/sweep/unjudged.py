"""Why a job whose loss says nothing of its quality cannot be judged, and what it should give."""

from collections.abc import Sequence

from stabsearch.core.trial import Trial
from stabsearch.judging.rewards import rewards_of
from stabsearch.mapping.evidence import Evidence

_SAYS_NOTHING = "The loss says nothing of the model's quality, as in a policy gradient"


def lacks_a_measure(evidence: Evidence) -> bool:
    """Whether no longer run could tell either. A script may only print its reward seldom."""
    results = [trial.result for trial in evidence.trials]
    has_one = any(rewards_of(result) or result.losses_before for result in results)
    return evidence.loss_says_nothing and not (has_one or evidence.space.plan.command)


def why_we_cannot_tell(evidence: Evidence, trials: Sequence[Trial]) -> str | None:
    """None where those runs were judged, by their loss or by what takes its place."""
    judged = [evidence.judgements[trial] for trial in trials]
    survivors = [each for each in judged if each.outcome.survived]
    if not (evidence.loss_says_nothing and survivors):
        return None
    if any(each.run for each in survivors):
        if evidence.shows_learning:
            return None
        return (
            f"{_SAYS_NOTHING}, and no run was seen to improve its reward or its evaluation. So we "
            "cannot tell whether it learns. Check the sign of the loss, or raise budget.share."
        )
    if any(rewards_of(trial.result) for trial in evidence.trials):
        fix = "Report the reward more often, such as every 10 steps."
    elif evidence.space.plan.command:
        fix = "Have the script print its mean reward every few steps, as in `reward 0.42`."
    elif evidence.space.facts.launch:
        fix = "Check it as a script that prints its mean reward every few steps."
    else:
        fix = (
            'Return the reward beside the loss, as `{"loss": loss, "reward": reward.mean()}`, or '
            "give `validation` and `evaluate`."
        )
    return f"{_SAYS_NOTHING}, so we cannot tell whether it learns. {fix}"
