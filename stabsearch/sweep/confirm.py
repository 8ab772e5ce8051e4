"""Run one setting on fresh seeds. They follow from it, so asking again cannot draw luckier ones."""

from stabsearch.core.settings import Settings
from stabsearch.core.summary import Attempt
from stabsearch.core.trial import Kind, Outcome, Trial
from stabsearch.judging.tally import assess, distinct
from stabsearch.sweep.context import Sweep


def confirm(sweep: Sweep, settings: Settings, kind: Kind, *, runs: int, steps: int) -> Attempt:
    trials = repeat(sweep, settings, kind, runs=runs, steps=steps)
    return assess(trials, sweep.evidence.judgements, runs)


def repeat(
    sweep: Sweep, settings: Settings, kind: Kind, *, runs: int, steps: int, to_the_end: bool = False
) -> list[Trial]:
    """It stops at the first run that fails or stalls, unless it is to go `to_the_end`."""

    def is_bad(trial: Trial) -> bool:
        outcome = sweep.evidence.judgements[trial].outcome
        return not to_the_end and outcome.is_evidence and outcome is not Outcome.STABLE

    def run(indices: range) -> list[Trial]:
        specs = [sweep.plan.spec(settings, kind, steps, settings, steps, each) for each in indices]
        return sweep.runner.run(specs, until=is_bad)

    trials = run(range(min(runs, 2)))
    if len(distinct(trials)) < len(trials):
        return trials
    if any(t.result.outcome.is_evidence for t in trials) and not any(map(is_bad, trials)):
        trials = run(range(runs))
    # A crash says nothing about stability, so a few may be made up for.
    lost = sum(not trial.result.outcome.is_evidence for trial in trials)
    if len(trials) == runs and 0 < lost <= max(2, runs // 3) and not any(map(is_bad, trials)):
        trials += run(range(runs, runs + lost))
    return trials
